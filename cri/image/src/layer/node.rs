//! One name in an open directory. Every change to a layer goes through here, and none follows a
//! symlink: the directory comes from a [`RootDir`](davit_rootdir::RootDir), the name is a single
//! component, and no one else writes to a layer that is being made.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use davit_linux::selinux;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Stat, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use crate::error::{Error, Result, excerpt};
use crate::tarball::Attributes;

/// The kernel's bound on an attribute's value, and on a list of names.
const MAX_XATTR: usize = 64 << 10;

pub(super) const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY);

#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    pub dir: BorrowedFd<'a>,
    pub name: &'a OsStr,
}

impl<'a> Node<'a> {
    pub fn new(dir: &'a impl AsFd, name: &'a (impl AsRef<OsStr> + ?Sized)) -> Self {
        Self { dir: dir.as_fd(), name: name.as_ref() }
    }

    pub fn stat(self) -> Result<Option<Stat>> {
        match fs::statat(self.dir, self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            result => Ok(Some(result?)),
        }
    }

    pub fn open(self, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat(self.dir, self.name, flags, Mode::from(0o600))
    }

    pub fn create(self) -> rustix::io::Result<File> {
        self.open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL).map(File::from)
    }

    pub fn make_directory(self) -> rustix::io::Result<()> {
        fs::mkdirat(self.dir, self.name, Mode::from(0o700))
    }

    pub fn make_special(self, kind: FileType, device: fs::Dev) -> rustix::io::Result<()> {
        fs::mknodat(self.dir, self.name, kind, Mode::empty(), device)
    }

    pub fn link_to(self, target: Node<'_>) -> rustix::io::Result<()> {
        fs::linkat(target.dir, target.name, self.dir, self.name, AtFlags::empty())
    }

    pub fn read_link(self) -> Result<PathBuf> {
        let text = fs::readlinkat(self.dir, self.name, Vec::new())?;
        Ok(OsStr::from_bytes(text.as_bytes()).into())
    }

    pub fn remove(self) -> io::Result<()> {
        match fs::unlinkat(self.dir, self.name, AtFlags::empty()) {
            Err(Errno::ISDIR) => std::fs::remove_dir_all(self.by_descriptor()),
            result => Ok(result?),
        }
    }

    /// For the calls that have no `at` form.
    fn by_descriptor(self) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.dir.as_raw_fd())).join(self.name)
    }

    /// Sets owner, extended attributes, mode and time. The owner goes first, because a change of it
    /// clears file capabilities and the set-id bits. Returns an attribute that had to be left out.
    pub fn apply(self, kind: FileType, attributes: &Attributes) -> Result<Option<&[u8]>> {
        let (uid, gid) = (Uid::from_raw(attributes.uid), Gid::from_raw(attributes.gid));
        fs::chownat(self.dir, self.name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        let mut left_out = None;
        for (name, value) in &attributes.xattrs {
            if !self.set_xattr(name, value)? {
                left_out = Some(name.as_slice());
            }
        }
        if kind != FileType::Symlink {
            fs::chmodat(self.dir, self.name, Mode::from(attributes.mode), AtFlags::empty())?;
        }
        fs::utimensat(self.dir, self.name, &times(attributes.mtime), AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(left_out)
    }

    fn set_xattr(self, name: &[u8], value: &[u8]) -> Result<bool> {
        // These steer overlayfs, and our own marks are among them.
        if name.starts_with(b"trusted.") {
            return Ok(false);
        }
        // The node's policy labels its files. The builder's label could open one to every container.
        if name == selinux::ATTRIBUTE.as_bytes() {
            return Ok(true);
        }
        match fs::lsetxattr(self.by_descriptor(), name, value, fs::XattrFlags::empty()) {
            Ok(()) => Ok(true),
            Err(Errno::NOTSUP) => Ok(false),
            // Only regular files and directories can have them.
            Err(Errno::PERM) if name.starts_with(b"user.") => Ok(false),
            // ext4 says so of a value that does not fit into a block, which no room would mend.
            Err(Errno::NOSPC) if fs::fstatvfs(self.dir).is_ok_and(|disk| disk.f_bavail > 1024) => {
                Err(Error::corrupt(
                    "its extended attributes are too large for the node's file system",
                ))
            }
            Err(errno) => {
                let name = excerpt(name.escape_ascii());
                Err(Error::from(errno).during(format!("cannot set the attribute {name}")))
            }
        }
    }

    /// What [`Self::apply`] would need to make another file like this one.
    pub fn attributes(self, stat: &Stat) -> Result<Attributes> {
        let path = self.by_descriptor();
        let mut buffer = vec![0; MAX_XATTR];
        let length = fs::llistxattr(&path, &mut buffer[..])?;
        let names = buffer[..length].to_vec();
        let mut xattrs = Vec::new();
        let is_images = |name: &&[u8]| !name.is_empty() && *name != selinux::ATTRIBUTE.as_bytes();
        for name in names.split(|byte| *byte == 0).filter(is_images) {
            let length = fs::lgetxattr(&path, name, &mut buffer[..])?;
            xattrs.push((name.to_vec(), buffer[..length].to_vec()));
        }
        let (uid, gid, mode) = (stat.st_uid, stat.st_gid, stat.st_mode & 0o7777);
        Ok(Attributes { uid, gid, mode, mtime: mtime(stat), xattrs })
    }
}

pub(super) fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub(super) fn mtime(stat: &Stat) -> (i64, i64) {
    (stat.st_mtime, i64::try_from(stat.st_mtime_nsec).unwrap_or_default())
}

pub(super) fn times((tv_sec, tv_nsec): (i64, i64)) -> Timestamps {
    let time = Timespec { tv_sec, tv_nsec };
    Timestamps { last_access: time, last_modification: time }
}

/// Calls `visit` for each name in `dir`, holding only a buffer's worth of them at a time.
pub(super) fn for_each(
    dir: &OwnedFd,
    mut visit: impl FnMut(Node<'_>, &Stat) -> Result<()>,
) -> Result<()> {
    for entry in fs::Dir::read_from(dir)? {
        let entry = entry?;
        let node = Node::new(dir, OsStr::from_bytes(entry.file_name().to_bytes()));
        if node.name != "."
            && node.name != ".."
            && let Some(stat) = node.stat()?
        {
            visit(node, &stat)?;
        }
    }
    Ok(())
}
