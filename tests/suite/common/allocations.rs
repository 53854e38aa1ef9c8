//! Watches what is allocated.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, Ordering};

thread_local! {
    /// Bytes held, the most held, and the largest single allocation.
    static USE: Cell<(isize, isize, usize)> = const { Cell::new((0, 0, 0)) };
}

static HELD: AtomicIsize = AtomicIsize::new(0);

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

fn note(change: isize) {
    HELD.fetch_add(change, Ordering::Relaxed);
    let (held, peak, largest) = USE.get();
    USE.set((held + change, peak.max(held + change), largest.max(change.max(0) as usize)));
}

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note(layout.size() as isize);
        // SAFETY: the caller's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        note(layout.size() as isize);
        // SAFETY: the caller's.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        note(-(layout.size() as isize));
        // SAFETY: the caller's.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// What a function allocated on its thread, in bytes.
pub struct Allocated {
    /// Still held at its end. Negative if it freed more than it allocated.
    pub kept: isize,
    pub peak: isize,
    pub largest: usize,
}

pub fn measure<T>(f: impl FnOnce() -> T) -> (T, Allocated) {
    USE.set((0, 0, 0));
    let result = f();
    let (kept, peak, largest) = USE.get();
    (result, Allocated { kept, peak, largest })
}

/// The bytes that all threads hold.
pub fn held() -> isize {
    HELD.load(Ordering::Relaxed)
}
