//! The marks on a layer's files: overlayfs's for what is deleted, and ours for what is unfinished.

use std::os::fd::AsFd;

use rustix::fs::{self, FileType, Stat, XattrFlags};
use rustix::io::Errno;

use super::node::{Node, kind};
use crate::error::{Error, Result};

/// A flag on a directory, kept as an extended attribute that no archive can set.
#[derive(Clone, Copy)]
pub(crate) struct Mark(pub &'static str, pub &'static [u8]);

/// Hides the same directory of every lower layer.
pub(crate) const OPAQUE: Mark = Mark("trusted.overlay.opaque", b"y");
/// Makes overlayfs look for whiteouts in a directory that only one layer has. It would list them
/// otherwise, as names that cannot be opened.
pub(crate) const HAS_WHITEOUTS: Mark = Mark("trusted.overlay.origin", b"");
/// The archive has put files in this directory, but has not listed it so far.
pub(super) const UNLISTED: Mark = Mark("trusted.davit.unlisted", b"");

impl Mark {
    pub fn set(self, dir: impl AsFd) -> Result<()> {
        fs::fsetxattr(dir, self.0, self.1, XattrFlags::empty())
            .map_err(|errno| Error::from(errno).during(format!("cannot set {}", self.0)))
    }

    pub fn is_on(self, dir: impl AsFd) -> Result<bool> {
        present(fs::fgetxattr(dir, self.0, &mut [0; 8]).map(drop))
    }

    /// Removes the mark, and tells whether it was there.
    pub fn take(self, dir: impl AsFd) -> Result<bool> {
        present(fs::fremovexattr(dir, self.0))
    }
}

fn present(result: rustix::io::Result<()>) -> Result<bool> {
    match result {
        Ok(()) => Ok(true),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

pub(super) fn make_whiteout(node: Node<'_>) -> Result<()> {
    node.make_special(FileType::CharacterDevice, 0)?;
    HAS_WHITEOUTS.set(node.dir)
}

pub(super) fn is_whiteout(stat: &Stat) -> bool {
    kind(stat) == FileType::CharacterDevice && stat.st_rdev == 0
}
