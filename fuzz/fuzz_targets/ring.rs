#![no_main]

#[path = "../../tests/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|scenario: model::ring_scenario::Scenario| scenario.run());
