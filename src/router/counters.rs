//! Counts a router's routes on each side.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use super::shards::{Shards, ThreadNumber};
use super::side::Side;

/// The route counts for each side, on their own cache line.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Counts {
    /// Indexed by [`Side`], and written by one thread only.
    exclusive: [AtomicU64; 2],
    /// Indexed by [`Side`], and written by the threads that have no exclusive shard.
    shared: [AtomicU64; 2],
}

impl Counts {
    /// Increments with a plain load and store, so the caller must be the only writer. An atomic add
    /// would cost as much as a lookup.
    #[inline(always)]
    pub(super) fn increment_exclusively(&self, side: Side) {
        let count = &self.exclusive[side as usize];
        count.store(count.load(Relaxed) + 1, Relaxed);
    }
}

#[derive(Default)]
pub(super) struct Counters {
    first_thread: Box<Counts>,
    other_threads: Shards<Box<Counts>>,
    readers: Mutex<Vec<Arc<Counts>>>,
}

impl Counters {
    /// Returns a function that increments this thread's route count for a side.
    #[inline(always)]
    pub(super) fn get_incrementer(&self) -> impl Fn(Side) {
        let thread = ThreadNumber::current();
        let counts =
            self.other_threads.get_or_create(thread, Box::default).unwrap_or(&self.first_thread);
        move |side| {
            if thread.is_exclusive() {
                counts.increment_exclusively(side);
            } else {
                counts.shared[side as usize].fetch_add(1, Relaxed);
            }
        }
    }

    /// Returns counts that no live reader uses, reusing those of a dropped reader if possible.
    pub(super) fn get_for_reader(&self) -> Arc<Counts> {
        let mut readers = self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        match readers.iter_mut().position(|counts| Arc::get_mut(counts).is_some()) {
            Some(free_index) => readers[free_index].clone(),
            None => readers.push_mut(Arc::default()).clone(),
        }
    }

    pub(super) fn sum(&self, side: Side) -> u64 {
        let readers = self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        let threads = self.other_threads.iter().chain([&self.first_thread]).map(|counts| &**counts);
        let all_counts = threads.chain(readers.iter().map(|counts| &**counts));
        all_counts
            .flat_map(|counts| [&counts.exclusive, &counts.shared])
            .map(|counts| counts[side as usize].load(Relaxed))
            .sum()
    }
}
