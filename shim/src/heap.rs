//! Keeping the heap small, since a node pays for it once for each pod.
#![allow(unsafe_code)]

/// Call it before any thread starts.
pub fn tune() {
    // A log's thread allocates next to nothing, and would get a heap of its own. A busy log's
    // buffers would go back to the kernel after each write, rather than at [`trim`].
    for (setting, value) in [(libc::M_ARENA_MAX, 1), (libc::M_TRIM_THRESHOLD, 512 << 10)] {
        // SAFETY: it only sets a number in the allocator.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Gives the kernel the pages that a burst of work has left free.
pub fn trim() {
    // SAFETY: it takes the allocator's lock, and touches only memory that is free.
    unsafe { libc::malloc_trim(0) };
}
