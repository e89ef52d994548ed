//! Copies of a program that a container cannot write to.
//!
//! A container can get hold of the runtime's binary through `/proc/self/exe` (CVE-2019-5736).
//! So the runtime enters a container only when it runs from a sealed copy in memory, or through
//! a read-only mount that belongs to no namespace and that nobody can therefore remount.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{MemfdFlags, SealFlags, StatVfsMountFlags};
use rustix::io::Errno;

use crate::mount::{self, Attributes};

const SELF: &str = "/proc/self/exe";
const SEALS: SealFlags =
    SealFlags::SEAL.union(SealFlags::SHRINK).union(SealFlags::GROW).union(SealFlags::WRITE);

/// A way to run a program through which it cannot be changed. The view is preferred: seals guard
/// a copy's content but not its mode, and a copy that many share could be made unrunnable.
pub fn protected(program: &Path) -> io::Result<OwnedFd> {
    read_only_view(program).or_else(|_| sealed_copy(program))
}

fn sealed_copy(program: &Path) -> io::Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    // Linux 6.3 may default to no-exec; earlier kernels reject the flag that overrides it.
    let memory = match rustix::fs::memfd_create("davit-runtime", flags | MemfdFlags::EXEC) {
        Err(Errno::INVAL) => rustix::fs::memfd_create("davit-runtime", flags),
        result => result,
    };
    let mut copy = File::from(memory?);
    io::copy(&mut File::open(program)?, &mut copy)?;
    rustix::fs::fcntl_add_seals(&copy, SEALS)?;
    Ok(copy.into())
}

/// It needs `CAP_SYS_ADMIN`.
fn read_only_view(program: &Path) -> io::Result<OwnedFd> {
    let tree = mount::clone_tree(File::open(program)?.as_fd(), false)?;
    Attributes::READ_ONLY.apply(&tree, false)?;
    // Closing `tree` dissolves its namespace, after which the mount's flags are beyond reach.
    Ok(File::open(crate::spawn::path_of(&tree))?.into())
}

/// A protected way to run this very program again, or `None` if it runs protected already.
pub fn protect_self() -> io::Result<Option<OwnedFd>> {
    let own = File::open(SELF)?;
    let sealed = rustix::fs::fcntl_get_seals(&own).is_ok_and(|seals| seals.contains(SEALS));
    // A file that is the root of a mount attached nowhere has the path "/".
    let detached = || std::fs::read_link(SELF).is_ok_and(|path| path == Path::new("/"));
    let read_only =
        || Ok::<_, Errno>(rustix::fs::fstatvfs(&own)?.f_flag.contains(StatVfsMountFlags::RDONLY));
    if sealed || (detached() && read_only()?) {
        return Ok(None);
    }
    protected(SELF.as_ref()).map(Some)
}
