//! The fleet file: nodes, rings and the dial, in TOML or JSON. Needs the `serde` feature.
//!
//! Where keys go depends only on the file and the router's site, so a process that has just
//! started agrees with one that has applied every version. The types are plain serde types, and
//! can be part of a configuration of your own.
//!
//! ```
//! use compact_ketama::config::{Fleet, Format};
//! use compact_ketama::Router;
//!
//! let file = |percent: u32| format!(r#"
//!     migration = {{ percent = {percent} }}
//!     nodes = [
//!         {{ name = "cache-a", addr = "10.0.0.1:80" }},
//!         {{ name = "cache-b", addr = "10.0.0.2:80", stage = "joining" }},
//!     ]"#);
//! let router: Router<std::net::SocketAddr> = Fleet::parse(file(0), Format::Toml)?.router(None)?;
//!
//! let applied = Fleet::parse(file(25), Format::Toml)?.apply(&router)?;
//! assert_eq!(applied.to_string(), "dial changed (tables reused)");
//! # Ok::<(), compact_ketama::config::FleetError>(())
//! ```

mod address;
mod build;
mod control_table;
mod error;
mod escaped;
mod fleet;
mod keywords;
mod parse;
mod removals;

pub use crate::router::overrides::Stage;
pub use address::Address;
pub use error::FleetError;
pub use escaped::Escaped;
pub use fleet::{Fleet, MigrationSpec, NodeSpec};
pub use parse::{Format, MAX_FILE_BYTES};
