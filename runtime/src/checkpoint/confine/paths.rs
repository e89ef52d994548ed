//! Whether this process, which has the container's root and rights, could open a path.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use davit_linux::error::found;
use davit_rootdir::RootDir;
use rustix::fs::{self, Access, AtFlags, FileType, Mode, OFlags, ResolveFlags};

use crate::checkpoint::file_records::UnixSocket;
use crate::checkpoint::{Checkpoint, as_path};
use crate::procfs::is_procfs;

/// The links in `/proc/PID`, and its directories of links. While it is restored, a process holds
/// descriptors of the host.
const LINKS: [&str; 3] = ["root", "cwd", "exe"];
const DIRS_OF_LINKS: [&str; 3] = ["fd", "map_files", "ns"];

pub struct Paths<'a> {
    root: RootDir,
    /// Those that CRIU will put in the container's `/proc`, or fail. Any other may be a stranger's.
    pids: BTreeSet<u32>,
    ghosts: BTreeSet<&'a Path>,
}

impl<'a> Paths<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        let (root, files) = (RootDir::open("/")?, &checkpoint.files);
        let mut pids: BTreeSet<_> = checkpoint.processes.iter().map(|it| it.pid).collect();
        pids.extend(files.of_dead_processes.iter().map(|remap| remap.content));
        let proc = root.open_with("/proc", OFlags::PATH | OFlags::NOFOLLOW);
        if !proc.and_then(|proc| is_procfs(&proc)).unwrap_or(false) {
            pids.clear();
        }
        Ok(Self { root, pids, ghosts: files.ghosts.values().map(AsRef::as_ref).collect() })
    }

    pub fn check_file(&self, path: &Path, flags: u32) -> Result<()> {
        let flags = OFlags::from_bits_retain(flags);
        let check = || {
            ensure!(is_plain(path), "it is not a plain path");
            ensure!(!flags.intersects(OFlags::CREATE | OFlags::TRUNC), "its flags would change it");
            if self.is_own_in_proc(path) {
                return Ok(());
            }
            let dir = path.parent().unwrap_or(path);
            if self.ghosts.contains(path) {
                // Its directory may have been deleted too.
                let is_there = |dir: &&Path| !matches!(found(self.root.resolve(dir)), Ok(None));
                let dir = dir.ancestors().find(is_there).unwrap_or(dir);
                return may_write_in(&self.open(dir, OFlags::PATH)?);
            }
            // A terminal appears only when its master is opened.
            if fs::fstatfs(self.open(dir, OFlags::PATH)?)?.f_type == libc::DEVPTS_SUPER_MAGIC {
                return Ok(());
            }
            self.try_out(path, flags)
        };
        check().with_context(|| format!("the container may not open {path:?}"))
    }

    /// Such a file does not exist yet.
    fn is_own_in_proc(&self, path: &Path) -> bool {
        let rest = path.to_str().and_then(|path| path.strip_prefix("/proc/"));
        let parts: Vec<_> = rest.unwrap_or_default().split('/').collect();
        parts[0].parse().is_ok_and(|pid| self.pids.contains(&pid))
            && !parts.iter().any(|part| LINKS.contains(part))
            && !parts.iter().rev().skip(1).any(|part| DIRS_OF_LINKS.contains(part))
    }

    fn try_out(&self, path: &Path, flags: OFlags) -> Result<()> {
        let file = self.open(path, OFlags::PATH)?;
        let stat = fs::fstat(&file)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        // A directory may be a process's working one, which it need not be able to list.
        let access = match flags & OFlags::ACCMODE {
            _ if flags.contains(OFlags::PATH) || kind.is_dir() => return Ok(()),
            OFlags::RDONLY => Access::READ_OK,
            OFlags::WRONLY => Access::WRITE_OK,
            _ => Access::READ_OK | Access::WRITE_OK,
        };
        let is_kernels =
            [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC].contains(&fs::fstatfs(&file)?.f_type);
        if is_kernels {
            // Many of these ask for a capability when they are opened.
            return self.open(path, flags & OFlags::ACCMODE | OFlags::NONBLOCK).map(drop);
        }
        // An owner may have changed the mode since, and could change it back.
        if stat.st_uid == rustix::process::geteuid().as_raw() {
            return Ok(());
        }
        Ok(fs::accessat(&self.root, path, access, AtFlags::EACCESS)?)
    }

    /// CRIU removes any socket of this name, binds it and sets its owner.
    pub fn check_socket(&self, socket: &UnixSocket) -> Result<()> {
        ensure!(socket.roles == 0, "it holds a Unix socket whose peer is outside the container");
        let name = as_path(socket.name.split(|byte| *byte == 0).next().unwrap_or_default());
        if name.as_os_str().is_empty() {
            return Ok(());
        }
        let path = as_path(&socket.dir).join(name);
        let check = || {
            ensure!(path.is_absolute(), "it has no directory");
            self.root.resolve(as_path(&socket.dir))?;
            let dir = self.root.resolve(path.parent().context("it has no name")?)?;
            ensure!(!is_procfs(&dir)?, "it is in /proc");
            let there = found(self.root.open_with(&path, OFlags::PATH | OFlags::NOFOLLOW))?;
            let kind =
                there.map(fs::fstat).transpose()?.map(|stat| FileType::from_raw_mode(stat.st_mode));
            ensure!(kind.is_none_or(FileType::is_socket), "another file has that name");
            ensure!(kind.is_none() || is_abandoned(&dir, &path)?, "a server is using it");
            may_write_in(&dir)
        };
        check().with_context(|| format!("the container may not bind the socket {path:?}"))
    }

    /// The kernel told CRIU each path, and so it has no symlink in it.
    fn open(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let (flags, resolve) = (flags | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
        Ok(fs::openat2(&self.root, path, flags, Mode::empty(), resolve)?)
    }
}

/// Whether it is absolute, and spelt as the kernel would spell it.
fn is_plain(path: &Path) -> bool {
    let spelt: std::path::PathBuf =
        path.components().filter(|part| *part != Component::ParentDir).collect();
    path.is_absolute()
        && spelt.as_os_str() == path
        && !path.as_os_str().as_encoded_bytes().contains(&0)
}

/// A datagram socket finds that out without troubling a server of any type. It changes the working
/// directory, since the whole path may be too long for an address.
fn is_abandoned(dir: &OwnedFd, socket: &Path) -> Result<bool> {
    rustix::process::fchdir(dir)?;
    let reached = UnixDatagram::unbound()?.connect(socket.file_name().unwrap_or_default());
    Ok(reached.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused))
}

fn may_write_in(dir: &OwnedFd) -> Result<()> {
    Ok(fs::accessat(dir, c".", Access::WRITE_OK, AtFlags::EACCESS)?)
}
