//! HTTP and gRPC support.

pub(crate) mod backend;
pub(crate) mod balance;
pub(crate) mod body;
mod classify;
mod exchange;
mod grpc;
pub(crate) mod replay;
mod slot;
pub(crate) mod upgrade;
