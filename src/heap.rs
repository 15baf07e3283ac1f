//! Measures heap usage.

use std::sync::Arc;

/// Returns the size of an `Arc`'s allocation: the strong and weak counts, followed by the value.
pub(crate) fn measure_arc_bytes<V: ?Sized>(value: &Arc<V>) -> usize {
    let header_bytes = size_of::<[usize; 2]>().next_multiple_of(align_of_val(&**value));
    (header_bytes + size_of_val(&**value)).next_multiple_of(align_of::<usize>())
}
