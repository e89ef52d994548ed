//! Measuring a tree while a container changes it.
//!
//! One pass can miss what is renamed or moved meanwhile. So a name that has gone is searched for by
//! its inode, and a tree that changed during a pass gets further ones. Each inode counts once.

use std::collections::HashMap;
use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, Dir, DirEntry, FileType, Mode, Stat};
use rustix::io::{Errno, Result};

use crate::walk::{self, Ascent, DIRECTORY, MAX_DEPTH, Walk};

/// The passes over a tree that keeps changing, and the most over a small one.
const PASSES: (u32, u32) = (3, 64);
/// Reading so many entries costs next to nothing.
const FEW_ENTRIES: u64 = 20_000;
/// How often one pass starts again from the top, and how often it searches for one name.
const TRIES: u32 = 16;
/// How many runs of 64 inode numbers are remembered.
const MAX_RUNS: usize = 50_000;
/// The kernel's file times lag behind the clock by up to a tick.
const TICK: Duration = Duration::from_millis(20);

/// What a tree takes on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Allocated bytes.
    pub bytes: u64,
    /// Files and directories. Hard links count once.
    pub inodes: u64,
}

/// What could be seen of a tree.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    /// The least that it takes.
    pub usage: Usage,
    /// False if every pass lost track of a directory.
    pub is_whole: bool,
}

/// Measures a tree in one pass, passing over what vanishes meanwhile and over mounts.
pub fn measure_tree(top: &Path) -> io::Result<Usage> {
    let mut census = Census::default();
    census.pass(top)?;
    Ok(census.usage)
}

/// As [`measure_tree`], for a tree whose owner may be moving things about in it.
pub fn measure_busy_tree(top: &Path) -> io::Result<Measurement> {
    let (mut census, mut is_whole) = (Census::default(), false);
    for passes in 1..=PASSES.1 {
        let began = (SystemTime::now() - TICK).duration_since(UNIX_EPOCH).unwrap_or_default();
        census.pass(top)?;
        is_whole |= !census.has_lost_track;
        let is_settled = census.last_change < began && !census.has_lost_track;
        let has_had_enough = passes >= PASSES.0 && census.visited > FEW_ENTRIES;
        if is_settled || has_had_enough || census.counted.0.len() >= MAX_RUNS {
            break;
        }
    }
    Ok(Measurement { usage: census.usage, is_whole })
}

/// Inode numbers, a bit for each.
#[derive(Default)]
struct Inodes(HashMap<u64, u64>);

impl Inodes {
    fn has(&self, inode: u64) -> bool {
        self.0.get(&(inode / 64)).is_some_and(|bits| bits >> (inode % 64) & 1 == 1)
    }

    fn remember(&mut self, inode: u64, max_runs: usize) {
        if self.0.len() < max_runs {
            *self.0.entry(inode / 64).or_default() |= 1 << (inode % 64);
        }
    }
}

#[derive(Default)]
struct Census {
    usage: Usage,
    counted: Inodes,
    /// The entries read by passes, and by searches.
    visited: u64,
    searched: u64,
    /// The directories that this pass has read to their end.
    finished: Inodes,
    /// The latest change to any of them, since 1970.
    last_change: Duration,
    has_lost_track: bool,
}

impl Census {
    fn pass(&mut self, top: &Path) -> Result<()> {
        (self.finished, self.last_change, self.has_lost_track) = Default::default();
        for _ in 0..TRIES {
            let top = fs::open(top, DIRECTORY, Mode::empty())?;
            self.count(&fs::fstat(&top)?);
            if self.follow(Walk::new(top)?)? {
                return Ok(());
            }
        }
        self.has_lost_track = true;
        Ok(())
    }

    /// Tells whether the walk came to its end.
    fn follow(&mut self, mut walk: Walk) -> Result<bool> {
        loop {
            while let Some(entry) = walk.read()? {
                self.visited += 1;
                self.visit(&mut walk, &entry)?;
            }
            let stat = fs::fstat(walk.here()?)?;
            self.finished.remember(stat.st_ino, MAX_RUNS);
            self.last_change = self.last_change.max(changed(&stat));
            match walk.ascend()? {
                Ascent::Parent(_) => {}
                Ascent::End => return Ok(true),
                Ascent::Lost => return Ok(false),
            }
        }
    }

    fn visit(&mut self, walk: &mut Walk, entry: &DirEntry) -> Result<()> {
        let (name, is_dir) = (entry.file_name(), entry.file_type().is_dir());
        let mut found = self.examine(walk, name, is_dir);
        for _ in 0..TRIES {
            if !matches!(found, Err(Errno::NOENT)) {
                break;
            }
            let Some(renamed) = self.search(walk, entry.ino())? else { break };
            found = self.examine(walk, renamed.file_name(), is_dir);
        }
        match found {
            Ok(Some(child)) if walk.depth() < MAX_DEPTH => walk.descend(name, child)?,
            Ok(Some(_)) => self.has_lost_track = true,
            Ok(None) => {}
            Err(Errno::NOENT) => self.has_lost_track |= is_dir,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Counts what has this name, and returns it if it is a directory that is yet to be read.
    fn examine(&mut self, walk: &mut Walk, name: &CStr, is_dir: bool) -> Result<Option<OwnedFd>> {
        if !is_dir {
            let stat = fs::statat(walk.here()?, name, AtFlags::SYMLINK_NOFOLLOW)?;
            if !FileType::from_raw_mode(stat.st_mode).is_dir() {
                self.count(&stat);
                return Ok(None);
            }
        }
        let child = match walk.open(name) {
            Err(Errno::XDEV) => return Ok(None),
            Err(Errno::NOTDIR | Errno::LOOP) => return Err(Errno::NOENT),
            result => result?,
        };
        let stat = fs::fstat(&child)?;
        self.count(&stat);
        Ok((!self.finished.has(stat.st_ino)).then_some(child))
    }

    /// The present name of an inode in the current directory. Searches get a share of the work
    /// only, as one for a file that was deleted reads the whole directory.
    fn search(&mut self, walk: &Walk, inode: u64) -> Result<Option<DirEntry>> {
        let dir = match walk::open(walk.here()?, c".") {
            Err(Errno::NOENT) => return Ok(None),
            result => result?,
        };
        for entry in Dir::new(dir)? {
            if self.searched > self.visited * 2 + FEW_ENTRIES {
                break;
            }
            self.searched += 1;
            if let Some(entry) = Some(entry?).filter(|entry| entry.ino() == inode) {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    fn count(&mut self, stat: &Stat) {
        if !self.counted.has(stat.st_ino) {
            // Room is kept for the files that even a single pass would meet again.
            let is_linked = stat.st_nlink > 1 && !FileType::from_raw_mode(stat.st_mode).is_dir();
            self.counted.remember(stat.st_ino, if is_linked { MAX_RUNS * 2 } else { MAX_RUNS });
            self.usage.bytes += stat.st_blocks.unsigned_abs() * 512;
            self.usage.inodes += 1;
        }
    }
}

fn changed(stat: &Stat) -> Duration {
    let nanoseconds = stat.st_ctime_nsec.try_into().unwrap_or(0);
    Duration::new(stat.st_ctime.try_into().unwrap_or(0), nanoseconds)
}

#[cfg(test)]
mod tests {
    use std::fs::{create_dir_all, rename, write};

    use super::*;

    const SIZE: usize = 1 << 20;

    /// Reads entries and steps down until the walk is at this depth.
    fn walk_to(census: &mut Census, top: &Path, depth: usize) -> Walk {
        let mut walk = Walk::new(fs::open(top, DIRECTORY, Mode::empty()).unwrap()).unwrap();
        while walk.depth() < depth {
            let entry = walk.read().unwrap().unwrap();
            census.visit(&mut walk, &entry).unwrap();
        }
        walk
    }

    #[test]
    fn what_is_renamed_after_it_was_listed_is_found_by_its_inode() {
        for file in ["old", "old/file"] {
            let (top, mut census) = (tempfile::tempdir().unwrap(), Census::default());
            create_dir_all(top.path().join(file).parent().unwrap()).unwrap();
            write(top.path().join(file), vec![1; SIZE]).unwrap();
            let mut walk = walk_to(&mut census, top.path(), 0);
            let entry = walk.read().unwrap().unwrap();
            rename(top.path().join("old"), top.path().join("new")).unwrap();
            census.visit(&mut walk, &entry).unwrap();
            assert!(census.follow(walk).unwrap());
            assert_eq!(census.usage.bytes / SIZE as u64, 1, "{file}");
        }
    }

    #[test]
    fn a_walk_that_was_carried_off_starts_again_and_counts_nothing_twice() {
        let (top, mut census) = (tempfile::tempdir().unwrap(), Census::default());
        let bottom = top.path().join("d/".repeat(20));
        create_dir_all(&bottom).unwrap();
        write(bottom.join("file"), vec![1; SIZE]).unwrap();
        let walk = walk_to(&mut census, top.path(), 20);
        rename(top.path().join("d/d/d"), top.path().join("moved")).unwrap();
        assert!(!census.follow(walk).unwrap());
        census.pass(top.path()).unwrap();
        assert_eq!(census.usage, measure_tree(top.path()).unwrap());
    }

    #[test]
    fn a_directory_that_got_away_is_not_taken_for_an_empty_one() {
        let (top, away) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        create_dir_all(top.path().join("dir")).unwrap();
        let mut census = Census::default();
        let mut walk = walk_to(&mut census, top.path(), 0);
        let entry = walk.read().unwrap().unwrap();
        rename(top.path().join("dir"), away.path().join("dir")).unwrap();
        census.visit(&mut walk, &entry).unwrap();
        assert!(census.has_lost_track);
    }
}
