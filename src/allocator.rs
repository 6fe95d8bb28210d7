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

/// With many threads that each use a little, huge pages would be mostly empty.
pub fn use_small_pages() {
    let _ = rustix::thread::disable_transparent_huge_pages(true);
}

/// Huge pages are faster, but the parts of them that are not in use can take two fifths of the budget.
pub fn use_small_pages_near(budget_bytes: u64) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse().ok());
    if kib > Some(budget_bytes / 1024 / 5 * 3) {
        use_small_pages();
    }
}

/// Each thread keeps the pages that it has emptied, a few MiB after large frames.
#[expect(unsafe_code)]
pub fn empty_this_threads_cache() {
    // SAFETY: it frees only pages that hold nothing, and may be called at any time.
    unsafe { libmimalloc_sys::mi_collect(true) }
}
