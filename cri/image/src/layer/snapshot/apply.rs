//! Writes an archive's entries over a tree that nobody else is using yet.
//!
//! A container's root is written through its overlay. The kernel thus makes the whiteouts, and the
//! archive has no say in how the layers are stacked.

use std::ffi::OsStr;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use davit_linux::error::found;
use rustix::fs::{self, FileType};

use super::rules::{Rules, no_devices};
use super::{EMPTIES, WHITEOUT};
use crate::error::{Error, Result, excerpt};
use crate::layer::cursor::Cursor;
use crate::layer::node::{self, DIRECTORY, Node};
use crate::limits::Budget;
use crate::tarball::{Entry, Extent, Kind, Reader};
use crate::work::Cancel;

/// Devices are refused, and so are attributes that only the host could have set. Blocks.
pub fn apply(archive: impl BufRead, tree: &Path, rules: Rules) -> Result<(), Error> {
    let (budget, cancel) = (Budget::of_snapshot(), Cancel::default());
    let (mut cursor, mut archive) = (Cursor::new(tree, &budget, &cancel)?, Reader::new(archive));
    while let Some(entry) = archive.next_entry()? {
        budget.entries.spend(1)?;
        if let Kind::File(size) | Kind::Sparse(size, _) = entry.kind {
            budget.bytes.spend(size)?;
        }
        let admitted = rules.admit(entry.kind == Kind::Directory, &entry.attributes);
        let added = admitted.and_then(|()| add(&mut cursor, &entry, &mut archive, rules));
        added.map_err(|error| error.during(excerpt(entry.path.display())))?;
    }
    cursor.leave()
}

fn add(cursor: &mut Cursor<'_>, entry: &Entry, content: impl Read, rules: Rules) -> Result<()> {
    cursor.enter(entry.path.parent().unwrap_or("".as_ref()))?;
    if cursor.made > 0 {
        return Err(Error::corrupt("its directory is not in the archive"));
    }
    let name = match entry.path.file_name() {
        None if entry.kind == Kind::Directory => ".".as_ref(),
        name => name.ok_or_else(|| Error::corrupt("the top of the tree is no directory"))?,
    };
    match name.as_bytes().strip_prefix(WHITEOUT.as_bytes()).filter(|_| rules.is_layer) {
        Some(_) if name == EMPTIES => node::for_each(cursor.dir(), |child, _| clear(child)),
        Some(b"" | b"." | b"..") => Err(Error::corrupt("the whiteout names no file")),
        Some(hidden) => clear(Node::new(cursor.dir(), OsStr::from_bytes(hidden))),
        None => make(cursor, Node::new(cursor.dir(), name), entry, content),
    }
}

fn clear(node: Node<'_>) -> Result<()> {
    Ok(found(node.remove()).map(drop)?)
}

fn make(cursor: &Cursor<'_>, node: Node<'_>, entry: &Entry, content: impl Read) -> Result<()> {
    let is_directory = node.stat()?.is_some_and(|stat| node::kind(&stat) == FileType::Directory);
    if !(is_directory && entry.kind == Kind::Directory) {
        clear(node)?;
    }
    let kind = match &entry.kind {
        Kind::Directory if is_directory => FileType::Directory,
        Kind::Directory => node.make_directory().map(|()| FileType::Directory)?,
        Kind::File(size) => fill(node, *size, &[Extent { offset: 0, length: *size }], content)?,
        Kind::Sparse(size, extents) => fill(node, *size, extents, content)?,
        Kind::Symlink(text) => {
            fs::symlinkat(text, node.dir, node.name).map(|()| FileType::Symlink)?
        }
        Kind::Fifo => node.make_special(FileType::Fifo, 0).map(|()| FileType::Fifo)?,
        Kind::HardLink(target) => return link(cursor, node, target),
        Kind::Character(..) | Kind::Block(..) => return Err(no_devices()),
    };
    let Some(left_out) = node.apply(kind, &entry.attributes)? else { return Ok(()) };
    let name = excerpt(left_out.escape_ascii());
    Err(Error::corrupt(format!("this node's file system cannot hold the attribute {name}")))
}

fn fill(node: Node<'_>, size: u64, extents: &[Extent], mut content: impl Read) -> Result<FileType> {
    let mut file = node.create()?;
    for extent in extents {
        file.seek(SeekFrom::Start(extent.offset))?;
        io::copy(&mut content.by_ref().take(extent.length), &mut file)?;
    }
    file.set_len(size)?;
    Ok(FileType::RegularFile)
}

/// The file keeps its attributes.
fn link(cursor: &Cursor<'_>, node: Node<'_>, target: &Path) -> Result<()> {
    let parts = target.parent().zip(target.file_name());
    let (parent, name) = parts.ok_or_else(|| Error::corrupt("the hard link names no file"))?;
    Ok(node.link_to(Node::new(&cursor.root.open_with(parent, DIRECTORY)?, name))?)
}
