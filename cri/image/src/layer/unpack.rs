//! Writes the entries of a tar stream into an empty tree, with whiteouts in overlayfs's form.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use davit_linux::error::found;
use rustix::fs::{self, FileType};
use rustix::io::Errno;

use super::cursor::Cursor;
use super::node::{self, DIRECTORY, Node};
use super::overlay::{self, OPAQUE, UNLISTED};
use super::recipe::Recorder;
use super::{lean, spares, survey};
use crate::error::{Error, Result, excerpt};
use crate::limits::{self, Budget};
use crate::store::Scratch;
use crate::tarball::{Attributes, Entry, Extent, Kind, Reader};
use crate::work::Cancel;

/// What unpacking has learnt about a layer.
#[derive(Default)]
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
    cancel: &'a Cancel,
    listed_late: u64,
    links_down: bool,
    hard_links: u64,
    contents: Cell<Option<u64>>,
    has_warned: bool,
}

pub(super) fn unpack<R: BufRead>(
    tar: &mut Recorder<R>,
    scratch: &Scratch,
    budget: &Budget,
    cancel: &Cancel,
) -> Result<Unpacked> {
    let (mut tar, mut unpacker) = (Reader::new(tar), Unpacker::new(scratch, budget, cancel)?);
    while let Some(entry) = tar.next_entry()? {
        cancel.check()?;
        budget.entries.spend(1)?;
        unpacker.add(&entry, &mut tar).map_err(|e| e.during(excerpt(entry.path.display())))?;
    }
    unpacker.finish()
}

/// Makes a tree of one file that anyone may read. Its name is never taken for a whiteout.
pub(super) fn single_file<R: BufRead>(
    content: &mut Recorder<R>,
    (path, size): (&Path, u64),
    scratch: &Scratch,
    budget: &Budget,
    cancel: &Cancel,
) -> Result<Unpacked> {
    let (mut content, mut unpacker) =
        (Reader::of_one_file(content, size), Unpacker::new(scratch, budget, cancel)?);
    let mut made = PathBuf::new();
    for name in path {
        budget.entries.spend(1)?;
        unpacker.cursor.enter(&made)?;
        made.push(name);
        let (kind, mode) =
            if made == path { (Kind::File(size), 0o644) } else { (Kind::Directory, 0o755) };
        let attributes = Attributes { mode, ..Attributes::default() };
        unpacker.make(name, &Entry { path: made.clone(), kind, attributes }, &mut content)?;
    }
    unpacker.finish()
}

/// The content of the current entry, and the recipe that is told where it goes.
type Content<'a, R> = Reader<&'a mut Recorder<R>>;

impl<'a> Unpacker<'a> {
    fn new(scratch: &'a Scratch, budget: &'a Budget, cancel: &'a Cancel) -> Result<Self> {
        Ok(Self {
            cursor: Cursor::new(&super::tree(scratch), budget, cancel)?,
            scratch,
            budget,
            cancel,
            listed_late: 0,
            links_down: false,
            hard_links: 0,
            contents: Some(0).into(),
            has_warned: false,
        })
    }

    fn finish(self) -> Result<Unpacked> {
        self.cursor.leave()?;
        Ok(Unpacked {
            unlisted_directories: self.cursor.made - self.listed_late,
            links_down: self.links_down,
            hard_links: self.hard_links,
            contents: self.contents.get().filter(|_| !self.links_down),
        })
    }

    fn add(&mut self, entry: &Entry, content: &mut Content<impl BufRead>) -> Result<()> {
        let (Some(parent), Some(name)) = (entry.path.parent(), entry.path.file_name()) else {
            return Ok(());
        };
        self.cursor.enter(parent)?;
        match name.as_bytes().strip_prefix(b".wh.") {
            Some(hidden) => self.whiteout(hidden),
            None => self.make(name, entry, content),
        }
    }

    fn make(
        &mut self,
        name: &OsStr,
        entry: &Entry,
        content: &mut Content<impl BufRead>,
    ) -> Result<()> {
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
                if let Some(stat) = node.stat()? {
                    spares::keep(self.scratch, node, &stat, self.cancel)?;
                }
                found(node.remove())?;
                Ok(make(node)?)
            }
            result => Ok(result?),
        }
    }

    fn file(
        &self,
        name: &OsStr,
        size: u64,
        content: &mut Content<impl BufRead>,
    ) -> Result<FileType> {
        self.budget.bytes.foresee(size)?;
        let mut file = self.replace(name, |node| node.create())?;
        let checksum = self.fill(name, &mut file, Extent { offset: 0, length: size }, content)?;
        self.contents.update(|sum| sum.map(|sum| sum.wrapping_add(checksum)));
        Ok(FileType::RegularFile)
    }

    fn sparse_file(
        &self,
        name: &OsStr,
        size: u64,
        extents: &[Extent],
        content: &mut Content<impl BufRead>,
    ) -> Result<FileType> {
        self.budget.bytes.spend(size - extents.iter().map(|extent| extent.length).sum::<u64>())?;
        self.contents.set(None);
        let mut file = self.replace(name, |node| node.create())?;
        for extent in extents {
            file.seek(SeekFrom::Start(extent.offset))?;
            self.fill(name, &mut file, *extent, content)?;
        }
        file.set_len(size)?;
        Ok(FileType::RegularFile)
    }

    /// Writes an extent at the file's position, and returns its checksum.
    fn fill(
        &self,
        name: &OsStr,
        file: &mut File,
        extent: Extent,
        content: &mut Content<impl BufRead>,
    ) -> Result<u64> {
        let (path, inode) = (self.cursor.path().join(name), fs::fstat(&file)?.st_ino);
        content.source().note_file(&path, inode, extent)?;
        Ok(survey::copy(&mut content.take(extent.length), file)?)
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
