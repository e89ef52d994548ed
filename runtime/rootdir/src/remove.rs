//! Deleting trees that a container made.

use std::ffi::CStr;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode};
use rustix::io::Errno;

use crate::walk::{Ascent, DIRECTORY, Walk};

/// Deletes a tree, if it is there. It stops with an error at a mount, and deletes nothing in it.
pub fn remove_tree(top: &Path) -> io::Result<()> {
    let dir = match fs::open(top, DIRECTORY, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(()),
        result => result?,
    };
    empty(Walk::new(dir)?, |dir, name| match fs::unlinkat(dir, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => Ok(true),
        result => result.map(|()| false),
    })?;
    Ok(fs::rmdir(top)?)
}

/// Removes every directory beneath `top` and touches no file, which is how cgroups are removed.
pub fn remove_directories(top: OwnedFd) -> io::Result<()> {
    let mut walk = Walk::new(top)?;
    walk.seek(0)?;
    empty(walk, |dir, name| {
        let stat = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(FileType::from_raw_mode(stat.st_mode).is_dir())
    })
}

/// Calls `visit` on each entry. Where it returns true, that directory is emptied and removed.
fn empty(
    mut walk: Walk,
    visit: impl Fn(BorrowedFd<'_>, &CStr) -> rustix::io::Result<bool>,
) -> io::Result<()> {
    loop {
        while let Some(entry) = walk.read()? {
            let name = entry.file_name();
            match visit(walk.here()?, name) {
                Ok(true) => match walk.open(name) {
                    Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
                    child => walk.descend(name, child?)?,
                },
                Ok(false) | Err(Errno::NOENT) => {}
                Err(error) => return Err(error.into()),
            }
        }
        match walk.ascend()? {
            Ascent::End => return Ok(()),
            Ascent::Parent(Some(name)) => fs::unlinkat(walk.here()?, &name, AtFlags::REMOVEDIR)?,
            // Some file systems number their entries anew when one is deleted.
            Ascent::Parent(None) => walk.seek(0)?,
            Ascent::Lost => return Err(io::Error::other("a directory was moved during the walk")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure_tree;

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
        // After each of these the top is opened again, and read on from where it was left.
        for branch in 0..20 {
            std::fs::create_dir_all(top.join(format!("{branch}/{}", "d/".repeat(11)))).unwrap();
        }

        assert_eq!(measure_tree(&top).unwrap().inodes, 5003 + 240);
        remove_tree(&top).unwrap();
        assert!(!top.exists() && kept.path().join("file").exists());
    }
}
