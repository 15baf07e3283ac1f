//! Tracks the memory of replaced rings that requests still keep alive.

use std::sync::{Mutex, MutexGuard, PoisonError, Weak};

use super::rings::Rings;

struct RetiredRing {
    /// The ring's lookup table, which is alive for as long as the ring is.
    table: Weak<dyn Send + Sync>,
    memory_bytes: usize,
}

#[derive(Default)]
pub(super) struct RetiredRings(Mutex<Vec<RetiredRing>>);

impl RetiredRings {
    /// Records each ring of `before` whose table no ring of `after` shares.
    pub(super) fn record_replaced<T>(&self, before: &Rings<T>, after: &Rings<T>) {
        for (_, ring) in before.iter() {
            let table = ring.placement.downgrade();
            let is_kept = after.iter().any(|(_, kept)| kept.placement.downgrade().ptr_eq(&table));
            if !is_kept && self.lock_and_prune().iter().all(|entry| !entry.table.ptr_eq(&table)) {
                self.lock_and_prune()
                    .push(RetiredRing { table, memory_bytes: ring.memory_usage() });
            }
        }
    }

    /// The total size in bytes of the retired rings that are still alive.
    pub(super) fn memory_usage(&self) -> usize {
        self.lock_and_prune().iter().map(|entry| entry.memory_bytes).sum()
    }

    /// Locks the list, and removes the rings that have been freed.
    fn lock_and_prune(&self) -> MutexGuard<'_, Vec<RetiredRing>> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.retain(|entry| entry.table.strong_count() > 0);
        entries
    }
}
