//! The C library's allocator, which left to itself keeps most of what a burst has made it take.

#![allow(unsafe_code)]

/// Has large blocks go back to the kernel as they are freed. Call it before any thread starts.
pub fn keep_little() {
    // Unless they are set, the first two rise with the largest block so far, to 32 and 64 MiB, and
    // there are eight arenas for each core, each with a surplus of its own.
    let settings = [
        (libc::M_MMAP_THRESHOLD, 1 << 20),
        (libc::M_TRIM_THRESHOLD, 1 << 20),
        (libc::M_ARENA_MAX, 4),
    ];
    for (parameter, value) in settings {
        // SAFETY: it takes only numbers, and these are within the documented ranges.
        unsafe { libc::mallopt(parameter, value) };
    }
}

/// Gives back the free pages that lie between blocks in use.
pub fn trim() {
    // SAFETY: it takes the allocator's own locks, and touches no block that is in use.
    unsafe { libc::malloc_trim(0) };
}
