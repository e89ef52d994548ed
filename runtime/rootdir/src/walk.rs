//! A way through trees that a container made, which may be of any depth and width.
//!
//! It does not recurse, lists no directory into memory, and can do with two descriptors.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, Dir, DirEntry, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

pub const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Each level takes memory. The directories down to here count for gigabytes themselves.
pub const MAX_DEPTH: usize = 250_000;

/// So many of the nearest directories above stay open. The others are found again by `..`.
const KEPT_OPEN: usize = 8;

pub struct Walk {
    here: Dir,
    /// Where the entry that was read last starts, and where it ends.
    span: (i64, i64),
    above: Vec<Level>,
}

struct Level {
    inode: u64,
    /// Where the entry for the directory beneath it starts.
    place: i64,
    open: Option<Box<Open>>,
}

struct Open {
    dir: Dir,
    span: (i64, i64),
    child: CString,
}

/// Where a step up has led.
pub enum Ascent {
    /// Nowhere: the walk is at its top.
    End,
    /// To the parent, with the name of the directory that was left, if that was still in its place.
    Parent(Option<CString>),
    /// To some other directory, because one was moved. The walk cannot go on.
    Lost,
}

/// Follows no link and enters no mount.
pub fn open(dir: impl AsFd, name: &CStr) -> Result<OwnedFd> {
    fs::openat2(dir, name, DIRECTORY, Mode::empty(), ResolveFlags::NO_XDEV)
}

impl Walk {
    pub fn new(top: OwnedFd) -> Result<Self> {
        Ok(Self { here: Dir::new(top)?, span: (0, 0), above: Vec::new() })
    }

    pub fn here(&self) -> Result<BorrowedFd<'_>> {
        self.here.fd()
    }

    pub fn depth(&self) -> usize {
        self.above.len()
    }

    /// The next entry of the current directory.
    pub fn read(&mut self) -> Result<Option<DirEntry>> {
        while let Some(entry) = self.here.read().transpose()? {
            self.span = (self.span.1, entry.offset());
            if ![c".", c".."].contains(&entry.file_name()) {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    /// Reads the current directory on from this place. Its start is 0.
    pub fn seek(&mut self, place: i64) -> Result<()> {
        self.span = (place, place);
        self.here.seek(place)
    }

    /// Opens a directory in the current one, giving up other descriptors if they are short.
    pub fn open(&mut self, name: &CStr) -> Result<OwnedFd> {
        match open(self.here()?, name) {
            Err(Errno::MFILE | Errno::NFILE) => {
                self.above.iter_mut().rev().take(KEPT_OPEN).for_each(|level| level.open = None);
                open(self.here()?, name)
            }
            result => result,
        }
    }

    /// Steps down into the directory that the entry read last has led to.
    pub fn descend(&mut self, name: &CStr, child: OwnedFd) -> Result<()> {
        let inode = self.here.stat()?.st_ino;
        let dir = std::mem::replace(&mut self.here, Dir::new(child)?);
        let span = std::mem::take(&mut self.span);
        let open = Some(Box::new(Open { dir, span, child: name.into() }));
        self.above.push(Level { inode, place: span.0, open });
        if let Some(level) = self.above.iter_mut().nth_back(KEPT_OPEN) {
            level.open = None;
        }
        Ok(())
    }

    pub fn ascend(&mut self) -> Result<Ascent> {
        let Some(level) = self.above.pop() else { return Ok(Ascent::End) };
        if let Some(open) = level.open {
            (self.here, self.span) = (open.dir, open.span);
            return Ok(Ascent::Parent(Some(open.child)));
        }
        let child = self.here.stat()?.st_ino;
        self.here = match open(self.here()?, c"..") {
            Err(Errno::NOENT | Errno::XDEV) => return Ok(Ascent::Lost),
            parent => Dir::new(parent?)?,
        };
        if self.here.stat()?.st_ino != level.inode {
            return Ok(Ascent::Lost);
        }
        self.seek(level.place)?;
        let entry = self.read()?.filter(|entry| entry.ino() == child);
        if entry.is_none() {
            self.seek(level.place)?;
        }
        Ok(Ascent::Parent(entry.map(|entry| entry.file_name().into())))
    }
}
