//! Doing one thing to every file of a tree, and to nothing outside it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::walk::{self, Ascent, MAX_DEPTH, Walk};

/// Calls `visit` with `top`, and if that is a directory with all that it holds. A symlink is passed as
/// itself. Mounts are left out, and so is what vanishes meanwhile. `O_PATH` is enough for `top`.
pub fn visit_tree(
    top: impl AsFd,
    mut visit: impl FnMut(BorrowedFd<'_>) -> io::Result<()>,
) -> io::Result<()> {
    let is_dir = |file: BorrowedFd<'_>| {
        fs::fstat(file).map(|stat| FileType::from_raw_mode(stat.st_mode).is_dir())
    };
    visit(top.as_fd())?;
    if !is_dir(top.as_fd())? {
        return Ok(());
    }
    let mut walk = Walk::new(walk::open(top, c".")?)?;
    loop {
        while let Some(entry) = walk.read()? {
            let (name, flags) =
                (entry.file_name(), OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC);
            let file = match fs::openat2(
                walk.here()?,
                name,
                flags,
                Mode::empty(),
                ResolveFlags::NO_XDEV,
            ) {
                Err(Errno::NOENT | Errno::XDEV) => continue,
                file => file?,
            };
            let named =
                |error: io::Error| io::Error::new(error.kind(), format!("{name:?}: {error}"));
            visit(file.as_fd()).map_err(named)?;
            if is_dir(file.as_fd())? {
                if walk.depth() == MAX_DEPTH {
                    return Err(io::Error::other(format!(
                        "it is over {MAX_DEPTH} directories deep"
                    )));
                }
                walk.descend(name, walk::open(file, c".")?)?;
            }
        }
        match walk.ascend()? {
            Ascent::Parent(_) => {}
            Ascent::End => return Ok(()),
            Ascent::Lost => return Err(io::Error::other("a directory in it was moved meanwhile")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    #[test]
    fn every_file_is_visited_once_and_no_link_is_followed() {
        let (tree, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        std::fs::write(outside.path().join("secret"), "").unwrap();
        let mut paths = vec![tree.path().to_owned()];
        let mut dir = paths[0].clone();
        for _ in 0..20 {
            let [file, link, below] = ["file", "link", "below"].map(|name| dir.join(name));
            std::fs::write(&file, "").and(std::fs::create_dir(&below)).unwrap();
            symlink(outside.path(), &link).unwrap();
            paths.extend([file, link, below.clone()]);
            dir = below;
        }
        let mut expected =
            Vec::from_iter(paths.iter().map(|it| it.symlink_metadata().unwrap().ino()));
        let mut seen = Vec::new();
        let note = |file: BorrowedFd<'_>| Ok(fs::fstat(file).map(|stat| seen.push(stat.st_ino))?);
        visit_tree(std::fs::File::open(tree.path()).unwrap(), note).unwrap();
        seen.sort_unstable();
        expected.sort_unstable();
        assert_eq!(seen, expected);
    }
}
