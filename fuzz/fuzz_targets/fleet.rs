#![no_main]

#[path = "../../tests/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|scenario: model::fleet_scenario::Scenario| scenario.run());
