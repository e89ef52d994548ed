//! Measuring and deleting trees that a container made, and that may be of any depth.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// What a tree takes on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Allocated bytes.
    pub bytes: u64,
    /// Files and directories. Hard links count once.
    pub inodes: u64,
}

/// Measures a tree, passing over what vanishes meanwhile.
pub fn measure_tree(top: &Path) -> io::Result<Usage> {
    let (mut usage, mut linked) = (Usage::default(), HashSet::new());
    let mut visit = |dir: &OwnedFd, name: &CStr| {
        let stat = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let is_dir = FileType::from_raw_mode(stat.st_mode).is_dir();
        if is_dir || stat.st_nlink < 2 || linked.insert(stat.st_ino) {
            usage.bytes += stat.st_blocks.unsigned_abs() * 512;
            usage.inodes += 1;
        }
        Ok(is_dir)
    };
    let top = fs::open(top, DIRECTORY, Mode::empty())?;
    visit(&top, c".")?;
    walk(top, visit, |_, _| Ok(()))?;
    Ok(usage)
}

/// Deletes a tree, if it is there. It stops with an error at a mount, and deletes nothing in it.
pub fn remove_tree(top: &Path) -> io::Result<()> {
    let dir = match fs::open(top, DIRECTORY, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(()),
        result => result?,
    };
    let visit = |dir: &OwnedFd, name: &CStr| match fs::unlinkat(dir, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => Ok(true),
        result => result.map(|()| false),
    };
    walk(dir, visit, |dir, name| fs::unlinkat(dir, name, AtFlags::REMOVEDIR))?;
    Ok(fs::rmdir(top)?)
}

/// Removes every directory beneath `top` and touches no file, which is how cgroups are removed.
pub fn remove_directories(top: OwnedFd) -> io::Result<()> {
    let visit = |dir: &OwnedFd, name: &CStr| {
        let stat = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(FileType::from_raw_mode(stat.st_mode).is_dir())
    };
    walk(top, visit, |dir, name| fs::unlinkat(dir, name, AtFlags::REMOVEDIR))
}

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Calls `visit` on each entry, descends where it returns true, and calls `leave` on the way up.
/// It holds one directory open and does not recurse.
fn walk(
    mut dir: OwnedFd,
    mut visit: impl FnMut(&OwnedFd, &CStr) -> rustix::io::Result<bool>,
    leave: impl Fn(&OwnedFd, &CStr) -> rustix::io::Result<()>,
) -> io::Result<()> {
    let open = |dir: &OwnedFd, name: &CStr| {
        fs::openat2(dir, name, DIRECTORY, Mode::empty(), ResolveFlags::NO_XDEV)
    };
    let mut scan = |dir: &OwnedFd| {
        let mut subdirectories = Vec::new();
        for entry in Dir::read_from(dir.as_fd())? {
            let entry = entry?;
            let name = entry.file_name();
            match if name == c"." || name == c".." { Ok(false) } else { visit(dir, name) } {
                Ok(true) => subdirectories.push(name.to_owned()),
                Ok(false) | Err(Errno::NOENT) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(subdirectories)
    };
    // For each directory above: its inode, the child that we are in, and its children still to do.
    let mut above: Vec<(u64, CString, Vec<CString>)> = Vec::new();
    let mut pending = scan(&dir)?;
    loop {
        if let Some(name) = pending.pop() {
            let child = match open(&dir, &name) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => continue,
                result => result?,
            };
            above.push((
                fs::fstat(&dir)?.st_ino,
                name,
                std::mem::replace(&mut pending, scan(&child)?),
            ));
            dir = child;
        } else if let Some((inode, name, rest)) = above.pop() {
            dir = open(&dir, c"..")?;
            if fs::fstat(&dir)?.st_ino != inode {
                return Err(io::Error::other("a directory was moved during the walk"));
            }
            leave(&dir, &name)?;
            pending = rest;
        } else {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_deeper_than_any_path_is_measured_and_deleted() {
        let (outer, kept) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let top = outer.path().join("top");
        std::fs::create_dir(&top).unwrap();
        std::fs::write(kept.path().join("file"), "kept").unwrap();
        std::os::unix::fs::symlink(kept.path(), top.join("link")).unwrap();
        std::fs::write(top.join("file"), "content").unwrap();
        std::fs::hard_link(top.join("file"), top.join("twin")).unwrap();
        let mut dir = fs::open(&top, DIRECTORY, Mode::empty()).unwrap();
        for _ in 0..5000 {
            fs::mkdirat(&dir, "d", Mode::from(0o700)).unwrap();
            dir = fs::openat(&dir, "d", DIRECTORY, Mode::empty()).unwrap();
        }
        drop(dir);

        assert_eq!(measure_tree(&top).unwrap().inodes, 5003);
        remove_tree(&top).unwrap();
        assert!(!top.exists() && kept.path().join("file").exists());
    }
}
