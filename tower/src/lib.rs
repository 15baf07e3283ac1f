#![doc = include_str!("../README.md")]

mod attempt;
mod backend;
mod balance;
mod call;
mod clock;
mod discovery;
mod error;
#[cfg(feature = "serde")]
mod fleet_file;
mod future;
#[cfg(feature = "http")]
mod http;
mod listing;
mod queue;
mod reporter;
mod selector;
mod settings;
mod timer;
mod verdict;

pub use attempt::Attempt;
pub use backend::{Backend, Handle};
pub use balance::Balance;
pub use clock::now;
pub use error::{Error, ErrorKind};
#[cfg(feature = "serde")]
pub use fleet_file::follow_fleet_file;
pub use future::ResponseFuture;

#[cfg(feature = "http")]
pub use self::http::{
    backend::HttpBackend,
    balance::{HttpBalance, HttpFuture},
    body::LeasedBody,
    replay::RequestBody,
    upgrade::{Upgraded, upgrade},
};
