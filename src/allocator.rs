//! The allocator, what it wipes, and when it gives memory back.

use std::alloc::{GlobalAlloc, Layout};

use mimalloc::MiMalloc;

/// Enough for any message that holds a passphrase. Content is mostly in larger blocks, so the cost
/// is small.
const WIPED_UP_TO_BYTES: usize = 32 << 10;

#[global_allocator]
static ALLOCATOR: Wiping = Wiping;

/// Wipes small blocks as they are freed. A secret passes through the buffers of parsers, sockets
/// and growing vectors on its way to locked memory, and what stayed in those could reach swap.
struct Wiping;

// SAFETY: every block comes from mimalloc and goes back to it with its own layout, and is written
// only within its size.
#[expect(unsafe_code)]
unsafe impl GlobalAlloc for Wiping {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { MiMalloc.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if layout.size() <= WIPED_UP_TO_BYTES {
            unsafe { block.write_bytes(0, layout.size()) };
        }
        // The compiler would drop a write to a block that it knows is about to be freed.
        unsafe { MiMalloc.dealloc(std::hint::black_box(block), layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        if layout.size() > WIPED_UP_TO_BYTES {
            return unsafe { MiMalloc.realloc(block, layout, new_size) };
        }
        // The caller vouches that this is a valid layout.
        let moved =
            unsafe { self.alloc(Layout::from_size_align_unchecked(new_size, layout.align())) };
        if !moved.is_null() {
            unsafe { moved.copy_from_nonoverlapping(block, layout.size().min(new_size)) };
            unsafe { self.dealloc(block, layout) };
        }
        moved
    }
}

/// By default the allocator keeps freed memory for a second, which during a fast write doubles what
/// is resident. A command's own use is far below the limit, and taking pages afresh would slow it.
/// Call it before starting threads.
#[expect(unsafe_code)]
pub fn return_memory_at_once() {
    // SAFETY: options are plain integers, and no thread is at work that could read this one
    // meanwhile.
    unsafe { libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_purge_delay, 0) }
}

/// Huge pages stay partly empty, which takes up to a fifth of a mount's budget, and makes it no
/// faster. Zeroing them takes a tenth of a search's time.
pub fn use_small_pages() {
    let _ = rustix::thread::disable_transparent_huge_pages(true);
}

/// Each thread keeps the pages that it has emptied, a few MiB after large frames.
#[expect(unsafe_code)]
pub fn empty_this_threads_cache() {
    // SAFETY: it frees only pages that hold nothing, and may be called at any time.
    unsafe { libmimalloc_sys::mi_collect(true) }
}
