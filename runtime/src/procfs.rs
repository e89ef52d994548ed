//! Writes to the host's `/proc`.
//!
//! A write that landed in another file would silently skip a security label, or change a
//! parameter of the host. So the container's `/proc` is never used, the host's is checked to be
//! the real one, and no path may cross a mount.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::plan::namespaces::outside_id;
use crate::plan::sysctl::Sysctl;

pub struct Proc(OwnedFd);

impl Proc {
    pub fn open() -> Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let dir = rustix::fs::open("/proc", flags, Mode::empty()).context("open /proc")?;
        ensure!(is_procfs(&dir)?, "/proc is not the proc file system");
        Ok(Self(dir))
    }

    /// Opens `/proc/{path}`.
    pub fn file(&self, path: &str, access: OFlags) -> io::Result<File> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV | ResolveFlags::NO_MAGICLINKS;
        Ok(rustix::fs::openat2(&self.0, path, access | OFlags::CLOEXEC, Mode::empty(), resolve)?
            .into())
    }

    pub fn read(&self, path: &str) -> Result<String> {
        self.file(path, OFlags::RDONLY)
            .and_then(io::read_to_string)
            .with_context(|| format!("read /proc/{path}"))
    }

    pub fn write(&self, path: &str, value: &str) -> Result<()> {
        let write = |file| Ok(rustix::io::write(file, value.as_bytes()).map(drop)?);
        self.file(path, OFlags::WRONLY)
            .and_then(write)
            .with_context(|| format!("write {value:?} to /proc/{path}"))
    }

    /// What a user id in a process's user namespace is in ours.
    pub fn outside_uid(&self, pid: i32, uid: u32) -> Result<u32> {
        outside_id(&self.read(&format!("{pid}/uid_map"))?, uid)
            .with_context(|| format!("uid {uid} is not mapped in the user namespace"))
    }

    /// Sets parameters of the namespaces that this process is in.
    pub fn set_sysctls(&self, sysctls: &[Sysctl]) -> Result<()> {
        sysctls.iter().try_for_each(|Sysctl { path, value, .. }| match path.as_str() {
            // In a user namespace only the system call is allowed.
            "kernel/domainname" => {
                rustix::system::setdomainname(value.as_bytes()).context("set the domain name")
            }
            _ => self.write(&format!("sys/{path}"), value),
        })
    }
}

pub fn is_procfs(fd: &OwnedFd) -> io::Result<bool> {
    Ok(rustix::fs::fstatfs(fd)?.f_type == libc::PROC_SUPER_MAGIC)
}

impl AsFd for Proc {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
