//! The directory of a layer that is being written to.
//!
//! Archives come mostly in order, so it seldom moves. When it does, it puts back the time of the
//! directory it leaves, which spares a list of all directories to be visited at the end.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use davit_rootdir::RootDir;
use rustix::fs::{self, FileType, OFlags};

use super::node::{self, DIRECTORY, Node};
use super::overlay::UNLISTED;
use crate::error::{Error, Result};
use crate::limits::{self, Budget};
use crate::tarball::Attributes;
use crate::work::Cancel;

pub(super) struct Cursor<'a> {
    pub root: RootDir,
    budget: &'a Budget,
    cancel: &'a Cancel,
    /// Holds no symlink.
    path: PathBuf,
    dir: OwnedFd,
    mtime: (i64, i64),
    /// How many directories it has had to make.
    pub made: u64,
}

impl<'a> Cursor<'a> {
    pub fn new(tree: &Path, budget: &'a Budget, cancel: &'a Cancel) -> Result<Self> {
        let root = RootDir::open(tree)?;
        let dir = root.open_with("", DIRECTORY)?;
        let mtime = node::mtime(&fs::fstat(&dir)?);
        Ok(Self { root, budget, cancel, path: PathBuf::new(), dir, mtime, made: 0 })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn dir(&self) -> &OwnedFd {
        &self.dir
    }

    /// Moves to a directory, making what is missing of it and marking that as unlisted.
    pub fn enter(&mut self, path: &Path) -> Result<()> {
        if path.as_os_str() == self.path.as_os_str() {
            return Ok(());
        }
        self.enter_real(&self.real_path(path)?)
    }

    fn enter_real(&mut self, path: &Path) -> Result<()> {
        let dir = match (self.root.open_with(path, DIRECTORY), path.parent(), path.file_name()) {
            (Err(error), Some(parent), Some(name)) if error.kind() == io::ErrorKind::NotFound => {
                self.enter_real(parent)?;
                self.budget.entries.spend(1)?;
                let node = Node::new(&self.dir, name);
                node.make_directory()?;
                node.apply(FileType::Directory, &Attributes { mode: 0o755, ..Default::default() })?;
                let dir = node.open(DIRECTORY)?;
                UNLISTED.set(&dir)?;
                self.made += 1;
                dir
            }
            (result, ..) => result?,
        };
        self.leave()?;
        self.mtime = node::mtime(&fs::fstat(&dir)?);
        (self.path, self.dir) = (path.to_owned(), dir);
        Ok(())
    }

    /// Puts back the time of the current directory.
    pub fn leave(&self) -> Result<()> {
        Ok(fs::futimens(&self.dir, &node::times(self.mtime))?)
    }

    /// Where the layer's own symlinks take a directory's path, which need not exist.
    ///
    /// `RootDir` alone keeps us inside. The real path is needed to bound the depth of the tree,
    /// which symlinks could otherwise grow without end, and to find its like in lower layers.
    pub fn real_path(&self, path: &Path) -> Result<PathBuf> {
        let mut pending: Vec<OsString> = path.iter().rev().map(OsString::from).collect();
        let mut real = PathBuf::new();
        let mut links = 0;
        while let Some(name) = pending.pop() {
            self.cancel.check()?;
            match name.as_encoded_bytes() {
                b"/" => real.clear(),
                b"." => {}
                b".." => drop(real.pop()),
                _ => {
                    real.push(name);
                    if let Some(target) = self.symlink_at(&real)? {
                        links += 1;
                        limits::SYMLINKS.check(links)?;
                        pending.extend(target.iter().rev().map(OsString::from));
                        real.pop();
                    }
                }
            }
        }
        Ok(real)
    }

    fn symlink_at(&self, path: &Path) -> Result<Option<PathBuf>> {
        if self.path.starts_with(path) {
            return Ok(None);
        }
        limits::PATH_LENGTH.check(path.as_os_str().len())?;
        limits::PATH_DEPTH.check(path.iter().count())?;
        let found = match self.root.open_with(path, OFlags::PATH | OFlags::NOFOLLOW) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result?,
        };
        match node::kind(&fs::fstat(&found)?) {
            FileType::Directory => Ok(None),
            FileType::Symlink => Node::new(&found, "").read_link().map(Some),
            _ => Err(Error::corrupt(format!("{} is not a directory", path.display()))),
        }
    }
}
