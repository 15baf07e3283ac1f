//! HTTP and gRPC against real hyper, h2 and tonic servers on loopback.

mod gateway;
mod grpc;
mod http;
mod support;
