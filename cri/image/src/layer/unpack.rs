//! Writes the entries of a tar stream into an empty tree, with whiteouts in overlayfs's form.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, FileType};
use rustix::io::Errno;

use super::cursor::Cursor;
use super::node::{self, DIRECTORY, Node};
use super::overlay::{self, OPAQUE, UNLISTED};
use super::{lean, survey};
use crate::error::{Error, Result, excerpt};
use crate::limits::{self, Budget};
use crate::store::Scratch;
use crate::tarball::{Entry, Extent, Kind, Reader};
use crate::work::Cancel;

/// What unpacking has learnt about a layer.
pub(super) struct Unpacked {
    /// How many directories hold files but have no entry of their own.
    pub unlisted_directories: u64,
    /// Whether a hard link names a file that the layer does not have.
    pub links_down: bool,
    pub hard_links: u64,
    /// The sum of the files' checksums, if each was written whole and is still there.
    pub contents: Option<u64>,
}

struct Unpacker<'a> {
    cursor: Cursor<'a>,
    scratch: &'a Scratch,
    budget: &'a Budget,
    listed_late: u64,
    links_down: bool,
    hard_links: u64,
    contents: Cell<Option<u64>>,
    has_warned: bool,
}

pub(super) fn unpack(
    tar: impl BufRead,
    scratch: &Scratch,
    budget: &Budget,
    cancel: &Cancel,
) -> Result<Unpacked> {
    let mut tar = Reader::new(tar);
    let mut unpacker = Unpacker {
        cursor: Cursor::new(&super::tree(scratch), budget, cancel)?,
        scratch,
        budget,
        listed_late: 0,
        links_down: false,
        hard_links: 0,
        contents: Some(0).into(),
        has_warned: false,
    };
    while let Some(entry) = tar.next_entry()? {
        cancel.check()?;
        budget.entries.spend(1)?;
        unpacker.add(&entry, &mut tar).map_err(|e| e.during(excerpt(entry.path.display())))?;
    }
    unpacker.cursor.leave()?;
    Ok(Unpacked {
        unlisted_directories: unpacker.cursor.made - unpacker.listed_late,
        links_down: unpacker.links_down,
        hard_links: unpacker.hard_links,
        contents: unpacker.contents.get().filter(|_| !unpacker.links_down),
    })
}

impl Unpacker<'_> {
    fn add(&mut self, entry: &Entry, content: &mut impl BufRead) -> Result<()> {
        let (Some(parent), Some(name)) = (entry.path.parent(), entry.path.file_name()) else {
            return Ok(());
        };
        self.cursor.enter(parent)?;
        if let Some(hidden) = name.as_bytes().strip_prefix(b".wh.") {
            return self.whiteout(hidden);
        }
        let kind = match &entry.kind {
            Kind::File(size) => self.file(name, *size, content)?,
            Kind::Sparse(size, extents) => self.sparse_file(name, *size, extents, content)?,
            Kind::Directory => self.directory(name)?,
            Kind::HardLink(target) => self.hard_link(name, target)?,
            Kind::Symlink(text) if text.as_os_str().is_empty() => {
                return Err(Error::corrupt("the symlink has no target"));
            }
            Kind::Symlink(text) => {
                self.replace(name, |node| fs::symlinkat(text, node.dir, node.name))?;
                FileType::Symlink
            }
            Kind::Character(major, minor) => {
                self.special(name, FileType::CharacterDevice, fs::makedev(*major, *minor))?
            }
            Kind::Block(major, minor) => {
                self.special(name, FileType::BlockDevice, fs::makedev(*major, *minor))?
            }
            Kind::Fifo => self.special(name, FileType::Fifo, 0)?,
        };
        let left_out = Node::new(self.cursor.dir(), name).apply(kind, &entry.attributes)?;
        if let Some(attribute) = left_out.filter(|_| !self.has_warned) {
            let (path, attribute) = (&entry.path, excerpt(attribute.escape_ascii()));
            tracing::warn!(?path, attribute, "leaving out extended attributes that cannot be set");
            self.has_warned = true;
        }
        Ok(())
    }

    /// Makes a file in the current directory. A later entry replaces an earlier one.
    fn replace<T>(
        &self,
        name: &OsStr,
        make: impl Fn(Node<'_>) -> rustix::io::Result<T>,
    ) -> Result<T> {
        let node = Node::new(self.cursor.dir(), name);
        match make(node) {
            Err(Errno::EXIST) => {
                self.contents.set(None);
                node.remove()?;
                Ok(make(node)?)
            }
            result => Ok(result?),
        }
    }

    fn file(&self, name: &OsStr, size: u64, content: &mut impl BufRead) -> Result<FileType> {
        self.budget.bytes.foresee(size)?;
        let mut file = self.replace(name, |node| node.create())?;
        let checksum = survey::copy(content, &mut file)?;
        self.contents.update(|sum| sum.map(|sum| sum.wrapping_add(checksum)));
        Ok(FileType::RegularFile)
    }

    fn sparse_file(
        &self,
        name: &OsStr,
        size: u64,
        extents: &[Extent],
        content: &mut impl BufRead,
    ) -> Result<FileType> {
        self.budget.bytes.spend(size - extents.iter().map(|extent| extent.length).sum::<u64>())?;
        self.contents.set(None);
        let mut file = self.replace(name, |node| node.create())?;
        for extent in extents {
            file.seek(SeekFrom::Start(extent.offset))?;
            survey::copy(&mut content.take(extent.length), &mut file)?;
        }
        file.set_len(size)?;
        Ok(FileType::RegularFile)
    }

    fn directory(&mut self, name: &OsStr) -> Result<FileType> {
        match Node::new(self.cursor.dir(), name).open(DIRECTORY) {
            Ok(existing) => self.listed_late += u64::from(UNLISTED.take(existing)?),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {
                self.replace(name, |node| node.make_directory())?;
            }
            Err(errno) => return Err(errno.into()),
        }
        Ok(FileType::Directory)
    }

    fn special(&self, name: &OsStr, kind: FileType, device: fs::Dev) -> Result<FileType> {
        self.replace(name, |node| node.make_special(kind, device))?;
        Ok(kind)
    }

    fn hard_link(&mut self, name: &OsStr, target: &Path) -> Result<FileType> {
        self.hard_links += 1;
        limits::HARD_LINKS.check(self.hard_links)?;
        let not_a_file = || lean::not_a_file(target);
        let (parent, base) = target.parent().zip(target.file_name()).ok_or_else(not_a_file)?;
        let parent = self.cursor.real_path(parent)?;
        if parent.starts_with(self.cursor.path().join(name)) {
            return Err(Error::corrupt(
                "a hard link would replace the directory of its own target",
            ));
        }
        let dir = match self.cursor.root.resolve(&parent) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            result => Some(result?),
        };
        let source = dir.as_ref().map(|dir| Node::new(dir, base));
        let Some((source, stat)) = source.zip(source.map_or(Ok(None), Node::stat)?) else {
            let (dir, stand_in) = lean::stand_in(self.scratch, &parent.join(base))?;
            self.links_down = true;
            self.replace(name, |node| node.link_to(Node::new(&dir, &stand_in)))?;
            return Ok(FileType::RegularFile);
        };
        if node::kind(&stat) == FileType::Directory || overlay::is_whiteout(&stat) {
            return Err(not_a_file());
        }
        // GNU tar writes a file that it is given twice as a link to itself.
        let existing = Node::new(self.cursor.dir(), name).stat()?;
        if existing.is_none_or(|existing| existing.st_ino != stat.st_ino) {
            self.replace(name, |node| node.link_to(source))?;
        }
        Ok(node::kind(&stat))
    }

    /// A whiteout hides only what lower layers have, never a file of its own layer.
    fn whiteout(&self, hidden: &[u8]) -> Result<()> {
        let node = match hidden {
            b".wh..opq" => return OPAQUE.set(self.cursor.dir()),
            b"" | b"." | b".." => return Err(Error::corrupt("the whiteout names no file")),
            name => Node::new(self.cursor.dir(), OsStr::from_bytes(name)),
        };
        match node.stat()?.map(|stat| node::kind(&stat)) {
            None => overlay::make_whiteout(node),
            Some(FileType::Directory) => OPAQUE.set(node.open(DIRECTORY)?),
            Some(_) => Ok(()),
        }
    }
}
