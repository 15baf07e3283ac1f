//! What changes about a node while it serves: its load, its health and its warm-up.
//!
//! Rings are immutable, and share each node's state through their registries. All of that state is
//! in atomic words, so no request waits for another.

pub(crate) mod attempt;
pub(crate) mod cause;
pub(crate) mod clock;
pub(crate) mod detector;
pub(crate) mod events;
pub(crate) mod load;
pub(crate) mod node_state;
mod notifier;
pub(crate) mod outcome;
mod peers;
pub(crate) mod registry;
pub(crate) mod rules;
pub(crate) mod slab;
mod status_word;
mod unanswered;
pub(crate) mod warm_up;

// The loom tests compile `load`, `notifier` and `status_word` against their own `atomic`.
use std::sync::atomic;
