//! Shards the values that every request writes, so that threads do not contend for a cache line.
//!
//! Each thread holds a number until it exits. A number below `SHARD_COUNT` owns a shard, and higher
//! numbers share one. A service mesh may hold thousands of routers, so a shard is allocated only
//! when a thread first uses it.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

const SHARD_COUNT: u8 = 16;
const NO_THREAD: u8 = u8::MAX;

static IS_TAKEN: [AtomicBool; SHARD_COUNT as usize] = [const { AtomicBool::new(false) }; _];

thread_local!(static THREAD_NUMBER: NumberGuard = NumberGuard::acquire());

/// A thread's shard number. A number below [`SHARD_COUNT`] is unique among live threads.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ThreadNumber(u8);

impl ThreadNumber {
    #[inline]
    pub(super) fn current() -> Self {
        Self(THREAD_NUMBER.try_with(|guard| guard.0).unwrap_or(SHARD_COUNT))
    }

    #[inline]
    pub(super) fn is_exclusive(self) -> bool {
        self.0 < SHARD_COUNT
    }
}

/// Holds a [`ThreadNumber`], and releases it on drop.
struct NumberGuard(u8);

impl NumberGuard {
    fn acquire() -> Self {
        static SHARING_THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);
        let try_claim =
            |is_taken: &AtomicBool| !is_taken.load(Relaxed) && !is_taken.swap(true, Acquire);
        // A shared number is in `SHARD_COUNT..2 * SHARD_COUNT`, assigned round-robin.
        let assign_shared_number =
            || SHARD_COUNT + SHARING_THREAD_COUNT.fetch_add(1, Relaxed) as u8 % SHARD_COUNT;
        Self(
            IS_TAKEN
                .iter()
                .position(try_claim)
                .map_or_else(assign_shared_number, |index| index as u8),
        )
    }
}

impl Drop for NumberGuard {
    fn drop(&mut self) {
        if let Some(is_taken) = IS_TAKEN.get(usize::from(self.0)) {
            is_taken.store(false, Release);
        }
    }
}

/// A value for each shard of threads. The first thread to request one gets none, and uses the value
/// in the containing struct instead.
pub(super) struct Shards<V> {
    first_thread: AtomicU8,
    values: OnceLock<Box<[OnceLock<V>; SHARD_COUNT as usize]>>,
}

impl<V> Shards<V> {
    /// Returns the value of the shard of `thread`, or `None` if `thread` is the first thread.
    #[inline(always)]
    pub(super) fn get_or_create(
        &self,
        thread: ThreadNumber,
        create: impl FnOnce() -> V,
    ) -> Option<&V> {
        if self.first_thread.load(Relaxed) == thread.0 {
            return None;
        }
        let index = usize::from(thread.0 % SHARD_COUNT);
        let existing_value = self.values.get().and_then(|values| values[index].get());
        existing_value.or_else(|| self.register_thread(thread, create))
    }

    #[cold]
    fn register_thread(&self, thread: ThreadNumber, create: impl FnOnce() -> V) -> Option<&V> {
        if self.first_thread.compare_exchange(NO_THREAD, thread.0, Relaxed, Relaxed).is_ok() {
            return None;
        }
        let values = self.values.get_or_init(Box::default);
        Some(values[usize::from(thread.0 % SHARD_COUNT)].get_or_init(create))
    }

    /// Creates new values for the same threads, so that their next requests allocate nothing.
    pub(super) fn recreate(&self, create: impl Fn() -> V) -> Self {
        let recreate =
            |old: &OnceLock<V>| old.get().map_or_else(OnceLock::new, |_| create().into());
        let values = self.values.get().map(|values| Box::new(values.each_ref().map(recreate)));
        Self {
            first_thread: self.first_thread.load(Relaxed).into(),
            values: values.map_or_else(OnceLock::new, OnceLock::from),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &V> {
        self.values.get().into_iter().flat_map(|values| values.iter()).filter_map(OnceLock::get)
    }
}

impl<V> Default for Shards<V> {
    fn default() -> Self {
        Self { first_thread: NO_THREAD.into(), values: OnceLock::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::{NumberGuard, SHARD_COUNT};

    #[test]
    fn a_shard_has_one_owner_and_is_free_again_afterwards() {
        for _ in 0..SHARD_COUNT {
            let (first, second) = (NumberGuard::acquire(), NumberGuard::acquire());
            assert_ne!(first.0, second.0);
            assert!(first.0.max(second.0) < SHARD_COUNT);
        }
    }
}
