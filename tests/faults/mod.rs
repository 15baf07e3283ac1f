//! A simulator of failing fleets, for the tests and the `faults` benchmark.
//!
//! The router and a model of Envoy's outlier detection get the same requests, the same order of
//! nodes and the same retry rules: any number of retries after refused connections, and one after a
//! 5xx or a timeout. They differ only in which nodes they skip. Equal seeds give equal results.
#![allow(dead_code, reason = "the tests and the benchmark each read only some results")]

pub mod balancers;
pub mod fleet;
pub mod scenarios;
pub mod simulation;
