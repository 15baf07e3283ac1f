//! compact-ketama, under pingora-ketama's name.

pub use compact_ketama::{Bucket, Continuum, DEFAULT_POINT_MULTIPLE, NodeIterator, Version};
