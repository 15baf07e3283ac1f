//! Reports an allocation failure with an error message and exit code 2, instead of aborting.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;

#[global_allocator]
static ALLOCATOR: ExitOnFailureAllocator = ExitOnFailureAllocator;

struct ExitOnFailureAllocator;

#[inline]
fn exit_if_null(pointer: *mut u8, size: usize) -> *mut u8 {
    if pointer.is_null() { exit_out_of_memory(size) } else { pointer }
}

/// Standard error has no buffer, so writing to it allocates nothing.
#[cold]
fn exit_out_of_memory(size: usize) -> ! {
    let _ = writeln!(std::io::stderr(), "error: out of memory: could not allocate {size} bytes");
    std::process::exit(2)
}

// SAFETY: every call is forwarded to `System` unchanged. Its result is returned unchanged, or the
// process exits.
unsafe impl GlobalAlloc for ExitOnFailureAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the `GlobalAlloc` contract, which is all `System` requires.
        exit_if_null(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        exit_if_null(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as in `alloc`.
        exit_if_null(unsafe { System.realloc(pointer, layout, size) }, size)
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(pointer, layout) }
    }
}
