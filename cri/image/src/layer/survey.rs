//! Measures a finished tree: the space it takes, and checksums that later tell if it was damaged.
//!
//! The checksums are sums of CRCs, so the order of a directory does not matter. They catch
//! accidents. Whoever could forge them is root on the node.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crc32fast::Hasher;
use davit_rootdir::RootDir;
use rustix::fs::{self, FileType, OFlags, Stat};
use serde::{Deserialize, Serialize};

use super::content;
use super::node::{self, DIRECTORY, Node};
use super::overlay::OPAQUE;
use crate::error::Result;
use crate::limits;
use crate::work::Cancel;

/// Up to so many inodes are synced one by one. For more, one `syncfs` is quicker, though it also
/// waits for everyone else's writes.
const FEW_INODES: u64 = 128;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Survey {
    pub bytes: u64,
    pub inodes: u64,
    /// Over every path, with its type, owner, mode and size or target.
    names: u64,
    /// Over the content of every regular file.
    contents: u64,
}

struct Surveyor<'a> {
    cancel: &'a Cancel,
    survey: Survey,
    reads_contents: bool,
    /// The inodes met so far that have several names.
    linked: HashSet<u64>,
}

impl Survey {
    /// What it takes to remember so many files with several names.
    pub fn memory(linked: u64) -> u64 {
        linked.min(limits::HARD_LINKS.max) * 32
    }

    /// Walks a tree. Its files are read only if the sum of their checksums is not known.
    pub fn take(tree: &Path, contents: Option<u64>, cancel: &Cancel) -> Result<Self> {
        let root = RootDir::open(tree)?.open_with("", DIRECTORY)?;
        let mut surveyor = Surveyor {
            cancel,
            survey: Self { contents: contents.unwrap_or(0), ..Self::default() },
            reads_contents: contents.is_none(),
            linked: HashSet::new(),
        };
        surveyor.count(&fs::fstat(&root)?);
        surveyor.directory(&root, &Hasher::new())?;
        Ok(surveyor.survey)
    }

    /// How a later survey of the same tree shows it to be damaged, if it does.
    pub fn damage(&self, now: &Self) -> Option<&'static str> {
        if self.names != now.names {
            return Some("files are missing or added, or have another size, owner or mode");
        }
        (self.contents != now.contents).then_some("the content of a file has changed")
    }

    /// Counts the space of what belongs to the tree, but lies beside it.
    pub fn add(&mut self, bytes: u64, inodes: u64) {
        (self.bytes, self.inodes) = (self.bytes + bytes, self.inodes + inodes);
    }

    /// Returns once `paths`, which hold all that was surveyed, are on stable storage.
    pub fn sync(&self, paths: &[PathBuf], cancel: &Cancel) -> Result<()> {
        for path in paths {
            let root = File::open(path)?;
            cancel.check()?;
            if self.inodes > FEW_INODES {
                return Ok(fs::syncfs(&root)?);
            } else if root.metadata()?.is_dir() {
                sync_each(&root.into(), &mut HashSet::new())?;
            } else {
                root.sync_all()?;
            }
        }
        Ok(())
    }
}

impl Surveyor<'_> {
    fn directory(&mut self, dir: &OwnedFd, path: &Hasher) -> Result<()> {
        node::for_each(dir, |node, stat| {
            self.cancel.check()?;
            let mut path = path.clone();
            path.update(b"/");
            path.update(node.name.as_bytes());
            self.entry(node, stat, path)
        })
    }

    fn entry(&mut self, node: Node<'_>, stat: &Stat, mut crc: Hasher) -> Result<()> {
        let is_new = self.count(stat);
        match node::kind(stat) {
            FileType::Directory => {
                let dir = node.open(DIRECTORY)?;
                self.directory(&dir, &crc)?;
                crc.update(&[OPAQUE.is_on(&dir)?.into()]);
            }
            FileType::RegularFile => {
                if is_new && self.reads_contents {
                    let file = File::from(node.open(OFlags::RDONLY | OFlags::NOATIME)?);
                    let checksum = content::checksum(&file, self.cancel)?;
                    self.survey.contents = self.survey.contents.wrapping_add(checksum);
                }
                crc.update(&stat.st_size.to_le_bytes());
            }
            FileType::Symlink => crc.update(node.read_link()?.as_os_str().as_bytes()),
            _ => crc.update(&stat.st_rdev.to_le_bytes()),
        }
        for number in [stat.st_mode, stat.st_uid, stat.st_gid] {
            crc.update(&number.to_le_bytes());
        }
        self.survey.names = self.survey.names.wrapping_add(crc.finalize().into());
        Ok(())
    }

    /// Counts an inode unless it has been met before, and tells whether it was new.
    fn count(&mut self, stat: &Stat) -> bool {
        let has_one_name = stat.st_nlink == 1 || node::kind(stat) == FileType::Directory;
        let is_new = has_one_name || self.linked.insert(stat.st_ino);
        if is_new {
            self.survey.bytes += u64::try_from(stat.st_blocks).unwrap_or(0) * 512;
            self.survey.inodes += 1;
        }
        is_new
    }
}

/// Copies a file's content, and returns its checksum.
pub(super) fn copy(from: &mut impl BufRead, to: &mut impl Write) -> io::Result<u64> {
    let mut crc = Hasher::new();
    loop {
        let chunk = from.fill_buf()?;
        let length @ 1.. = chunk.len() else { return Ok(crc.finalize().into()) };
        crc.update(chunk);
        to.write_all(chunk)?;
        from.consume(length);
    }
}

/// Symlinks and devices cannot be opened for this. They go to disk with their directory.
fn sync_each(dir: &OwnedFd, done: &mut HashSet<u64>) -> Result<()> {
    node::for_each(dir, |node, stat| match node::kind(stat) {
        FileType::Directory => sync_each(&node.open(DIRECTORY)?, done),
        FileType::RegularFile if done.insert(stat.st_ino) => {
            Ok(fs::fsync(node.open(OFlags::RDONLY)?)?)
        }
        _ => Ok(()),
    })?;
    Ok(fs::fsync(dir)?)
}
