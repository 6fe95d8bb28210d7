//! The allocator, and when it gives memory back.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// By default the allocator keeps freed memory for a second, which during a fast write doubles what is resident. A
/// command's own use is far below the limit, and taking pages afresh would slow it. Call it before starting threads.
#[expect(unsafe_code)]
pub fn return_memory_at_once() {
    // SAFETY: options are plain integers, and no thread is at work that could read this one meanwhile.
    unsafe { libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_purge_delay, 0) }
}

/// Huge pages stay partly empty, which takes up to a fifth of the budget, and they make a mount no faster.
pub fn use_small_pages() {
    let _ = rustix::thread::disable_transparent_huge_pages(true);
}

/// Each thread keeps the pages that it has emptied, a few MiB after large frames.
#[expect(unsafe_code)]
pub fn empty_this_threads_cache() {
    // SAFETY: it frees only pages that hold nothing, and may be called at any time.
    unsafe { libmimalloc_sys::mi_collect(true) }
}
