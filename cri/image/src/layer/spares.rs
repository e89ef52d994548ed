//! The files of a layer that a later entry of its own tar has replaced. Its recipe needs them.

use std::fs::File;
use std::path::PathBuf;

use davit_rootdir::RootDir;
use rustix::fs::{self, FileType, OFlags, Stat};

use super::content;
use super::node::{self, DIRECTORY, Node};
use crate::error::Result;
use crate::store::Scratch;
use crate::work::Cancel;

const SPARES: &str = "spares";

pub(super) fn path(scratch: &Scratch) -> PathBuf {
    scratch.path().join(SPARES)
}

/// Keeps the content of a file, or of all that are in a directory, which is about to be removed.
///
/// A file that has other names is copied, since containers can see how many it has. With its last
/// name the file itself takes the copy's place, so that no later one can get its inode number.
pub(super) fn keep(scratch: &Scratch, node: Node<'_>, stat: &Stat, cancel: &Cancel) -> Result<()> {
    cancel.check()?;
    match node::kind(stat) {
        FileType::Directory => node::for_each(&node.open(DIRECTORY)?, |inner, stat| {
            keep(scratch, inner, stat, cancel)?;
            // At once, so that the last of a file's names is known for that.
            Ok(davit_linux::error::found(inner.remove()).map(drop)?)
        }),
        FileType::RegularFile if stat.st_size > 0 => {
            let (dir, name) =
                (RootDir::open(scratch.path())?.ensure_dir(SPARES)?, stat.st_ino.to_string());
            let spare = Node::new(&dir, &name);
            if stat.st_nlink == 1 {
                fs::renameat(node.dir, node.name, spare.dir, spare.name)?;
            } else if spare.stat()?.is_none() {
                content::copy(&File::from(node.open(OFlags::RDONLY)?), &spare.create()?, cancel)?;
            }
            Ok(())
        }
        _ => Ok(()),
    }
}
