//! Naive models of the crate, and scenarios that check it against them.
//!
//! Scenarios are generated from arbitrary bytes, so property tests and fuzz targets share them.
#![allow(dead_code, reason = "each fuzz target runs only one scenario")]

mod discovery;
#[cfg(feature = "serde")]
pub mod fleet_scenario;
mod health;
pub mod inputs;
pub mod order;
pub mod ring_scenario;
pub mod router_scenario;
pub mod scores;
mod selection;
