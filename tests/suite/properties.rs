//! The model's scenarios, on seeded random bytes.

use arbitrary::{Arbitrary, Unstructured};
use proptest::collection::vec;
use proptest::prelude::any;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::model;

fn check_scenarios<S: for<'a> Arbitrary<'a>>(case_count: u32, run_scenario: fn(&S)) {
    let config = Config {
        cases: case_count,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&vec(any::<u8>(), 2000), |bytes| {
        run_scenario(&S::arbitrary(&mut Unstructured::new(&bytes)).unwrap());
        Ok(())
    });
    result.unwrap();
}

#[test]
fn rings_follow_the_model() {
    check_scenarios(300, model::ring_scenario::Scenario::run);
}

#[test]
fn routers_follow_the_model() {
    check_scenarios(150, model::router_scenario::Scenario::run);
}

#[cfg(feature = "serde")]
#[test]
fn fleet_files_follow_the_model() {
    check_scenarios(100, model::fleet_scenario::Scenario::run);
}
