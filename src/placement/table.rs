//! Allocation of the large arrays, in huge pages on Linux.
#![allow(unsafe_code)]

use bytemuck::Zeroable;
use std::alloc::{Allocator, Layout};

use crate::error::BuildError;

/// A fixed-length array whose allocation may fail.
pub(crate) type Table<V> = Box<[V], HugePages>;

/// Allocates a table of `len` zeroed values, or returns [`BuildError::OutOfMemory`].
pub(crate) fn zeroed<V: Zeroable>(len: usize) -> Result<Table<V>, BuildError> {
    let out_of_memory = || BuildError::OutOfMemory { bytes: len as u64 * size_of::<V>() as u64 };
    let layout = Layout::array::<V>(len).map_err(|_| out_of_memory())?;
    let block = HugePages.allocate_zeroed(layout).map_err(|_| out_of_memory())?;
    let values = std::ptr::slice_from_raw_parts_mut(block.as_ptr().cast(), len);
    // SAFETY: the block is this allocator's, has the slice's layout, and zeros are a valid `V`.
    Ok(unsafe { Box::from_raw_in(values, HugePages) })
}

#[cfg(target_os = "linux")]
pub(crate) use linux::HugePages;
#[cfg(not(target_os = "linux"))]
pub(crate) use std::alloc::Global as HugePages;

#[cfg(target_os = "linux")]
mod linux {
    use std::alloc::{AllocError, Allocator, Global, Layout};
    use std::ptr::{NonNull, null_mut};

    /// A block of at least this many bytes gets its own memory map, which is returned to the system
    /// when it is freed. A general-purpose allocator might retain it.
    const MIN_MAP_BYTES: usize = 1 << 20;
    const HUGE_PAGE_BYTES: usize = 2 << 20;

    pub(crate) struct HugePages;

    /// Linux aligns a map for huge pages only if its length is a multiple of their size. The
    /// padding is never touched, so it uses no physical memory.
    fn compute_map_len(layout: Layout) -> usize {
        layout.size().next_multiple_of(HUGE_PAGE_BYTES)
    }

    // SAFETY: a block stays valid until it is freed, and its size selects the same mechanism for
    // allocation and deallocation. Tables hold integers, for which page alignment is sufficient.
    unsafe impl Allocator for HugePages {
        fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
            self.allocate_zeroed(layout)
        }

        fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
            let bytes = layout.size();
            let len = compute_map_len(layout);
            if bytes < MIN_MAP_BYTES {
                return Global.allocate_zeroed(layout);
            }
            let protection = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: a new anonymous map touches no memory that is in use.
            let map = unsafe { libc::mmap(null_mut(), len, protection, flags, -1, 0) };
            let map = NonNull::new(map).filter(|_| map != libc::MAP_FAILED).ok_or(AllocError)?;
            let huge_page_end = bytes - bytes % HUGE_PAGE_BYTES;
            for (advice, start, end) in [
                (libc::MADV_HUGEPAGE, 0, huge_page_end),
                (libc::MADV_NOHUGEPAGE, huge_page_end, len),
                // Every table is written in full, and one call costs less than a fault per small
                // page.
                (libc::MADV_POPULATE_WRITE, huge_page_end, bytes),
            ] {
                // SAFETY: the range is in the map. The call is advisory, so a failure is harmless.
                unsafe { libc::madvise(map.as_ptr().byte_add(start), end - start, advice) };
            }
            Ok(NonNull::slice_from_raw_parts(map.cast(), bytes))
        }

        unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
            if layout.size() < MIN_MAP_BYTES {
                // SAFETY: a block of this size came from `Global`.
                unsafe { Global.deallocate(block, layout) };
            } else {
                // SAFETY: a block of this size is a whole map.
                unsafe { libc::munmap(block.as_ptr().cast(), compute_map_len(layout)) };
            }
        }
    }
}
