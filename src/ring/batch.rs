//! Batches lookups, so that their cache misses overlap.

use crate::placement::BATCH_LEN;

/// Yields `items` unchanged, but reads up to [`BATCH_LEN`] ahead and passes each batch to
/// `prefetch` before yielding it.
#[inline]
pub(crate) fn prefetch_in_batches<V: Copy + Default>(
    items: impl Iterator<Item = V>,
    prefetch: impl Fn(&[V]),
) -> impl Iterator<Item = V> {
    let mut items = items.fuse();
    let mut batch = [V::default(); BATCH_LEN];
    let mut unread_range = 0..0;
    std::iter::from_fn(move || {
        if unread_range.is_empty() {
            let filled_count =
                batch.iter_mut().zip(&mut items).map(|(slot, item)| *slot = item).count();
            unread_range = 0..filled_count;
            prefetch(&batch[unread_range.clone()]);
        }
        // `index` is always below `BATCH_LEN`; the modulo removes the bounds check.
        unread_range.next().map(|index| batch[index % BATCH_LEN])
    })
}
