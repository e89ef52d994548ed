//! Starting programs with chosen descriptors. `posix_spawn` does the work, so no Rust code runs
//! between fork and exec, and it is safe in a process with threads.

use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn};
use nix::sys::signal::SigSet;
use rustix::io::{FdFlags, fcntl_dupfd_cloexec};

/// A program to start.
#[derive(Clone, Copy)]
pub struct Spawn<'a> {
    /// The file to run. A [`path_of`] must name a descriptor above those in `fds`' range.
    pub program: &'a Path,
    /// Its arguments, the zeroth included.
    pub args: &'a [OsString],
    /// Its whole environment, as `KEY=value`.
    pub env: &'a [OsString],
    /// Its descriptors 0, 1, 2 and so on.
    pub fds: &'a [BorrowedFd<'a>],
}

impl Spawn<'_> {
    /// Starts it in a process group of its own, with default signal handling, and returns its
    /// pid. The caller must reap it.
    pub fn start(self) -> io::Result<i32> {
        // Copies above the target range, so that no `dup2` overwrites a later one's source.
        let floor = RawFd::try_from(self.fds.len()).map_err(io::Error::other)?;
        let copies = self.fds.iter().map(|fd| fcntl_dupfd_cloexec(fd, floor));
        let copies: Vec<OwnedFd> = copies.collect::<Result<_, _>>()?;
        let mut actions = PosixSpawnFileActions::init()?;
        for (target, source) in (0..).zip(&copies) {
            actions.add_dup2(source.as_raw_fd(), target)?;
        }

        let mut attributes = PosixSpawnAttr::init()?;
        attributes.set_sigmask(&SigSet::empty())?;
        attributes.set_sigdefault(&SigSet::all())?;
        attributes.set_flags(
            PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK
                | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF
                | PosixSpawnFlags::POSIX_SPAWN_SETPGROUP,
        )?;
        let (args, env) = (c_strings(self.args)?, c_strings(self.env)?);
        Ok(posix_spawn(self.program, &actions, &attributes, &args, &env)?.as_raw())
    }
}

/// This process's environment, as [`Spawn::env`] takes it.
pub fn own_environment() -> Vec<OsString> {
    std::env::vars_os().map(|(key, value)| [key, value].join("=".as_ref())).collect()
}

/// Finds a program on PATH, or in the system directories that a service's PATH may lack.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs =
        std::env::split_paths(&path).chain(["/usr/sbin", "/usr/bin", "/sbin"].map(Into::into));
    dirs.filter(|dir| dir.is_absolute()).map(|dir| dir.join(name)).find(|program| program.is_file())
}

/// Strings as `execve` takes them. Fails on a NUL byte.
pub fn c_strings(strings: &[impl AsRef<OsStr>]) -> io::Result<Vec<CString>> {
    strings.iter().map(|string| Ok(CString::new(string.as_ref().as_bytes())?)).collect()
}

/// A path that leads to what the descriptor refers to.
pub fn path_of(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Takes ownership of a descriptor that this program was started with.
#[allow(unsafe_code)]
pub fn inherit(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: `F_GETFD` touches no memory, and fails harmlessly on a closed descriptor.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFD) };
    if fd < 3 || flags != 0 {
        return Err(io::Error::other(format!("descriptor {fd} was not inherited")));
    }
    // SAFETY: it is open, and lacks close-on-exec, which everything that this process opens has
    // and which is set here before returning. So nothing else owns it.
    let owned = unsafe { OwnedFd::from_raw_fd(fd) };
    rustix::io::fcntl_setfd(&owned, FdFlags::CLOEXEC)?;
    Ok(owned)
}
