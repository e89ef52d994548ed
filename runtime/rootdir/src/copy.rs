//! Copying one untrusted tree into an empty directory.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{
    self, AtFlags, Dir, FileType, Gid, Mode, OFlags, Stat, Timespec, Timestamps, Uid,
};

use crate::RootDir;

/// The deepest tree that is copied. Each level holds descriptors.
const MAX_DEPTH: u32 = 256;

/// Copies the content of `from` into `to` with owners, modes, times and file capabilities,
/// following no link. Nothing else may be writing to `to`.
pub fn copy_tree(from: &RootDir, to: &RootDir) -> io::Result<()> {
    copy_entries(from.as_fd(), to.as_fd(), MAX_DEPTH)
}

fn open(dir: BorrowedFd<'_>, name: &CStr, flags: OFlags) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let mode = if flags.contains(OFlags::CREATE) { Mode::from(0o600) } else { Mode::empty() };
    Ok(fs::openat(dir, name, flags, mode)?)
}

fn copy_entries(from: BorrowedFd<'_>, to: BorrowedFd<'_>, depth: u32) -> io::Result<()> {
    let too_deep = || io::Error::other(format!("directories nest deeper than {MAX_DEPTH}"));
    let depth = depth.checked_sub(1).ok_or_else(too_deep)?;
    for entry in Dir::new(open(from, c".", OFlags::DIRECTORY)?)? {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let stat = fs::statat(from, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let mut file = None;
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => {
                fs::mkdirat(to, name, Mode::from(0o700))?;
                let (from, to) =
                    (open(from, name, OFlags::DIRECTORY)?, open(to, name, OFlags::DIRECTORY)?);
                copy_entries(from.as_fd(), to.as_fd(), depth)?;
            }
            FileType::RegularFile => {
                let mut source = File::from(open(from, name, OFlags::RDONLY)?);
                let mut copy =
                    File::from(open(to, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
                io::copy(&mut source, &mut copy)?;
                file = Some((source, copy));
            }
            FileType::Symlink => fs::symlinkat(fs::readlinkat(from, name, Vec::new())?, to, name)?,
            kind => fs::mknodat(to, name, kind, Mode::from(0o600), stat.st_rdev)?,
        }
        copy_metadata(&stat, to, name)?;
        // After the chown, which would clear it.
        let mut capability = [0; 64];
        if let Some((source, copy)) = file
            && let Ok(length) = fs::fgetxattr(source, c"security.capability", &mut capability)
        {
            fs::fsetxattr(
                copy,
                c"security.capability",
                &capability[..length],
                fs::XattrFlags::empty(),
            )?;
        }
    }
    Ok(())
}

fn copy_metadata(stat: &Stat, dir: BorrowedFd<'_>, name: &CStr) -> io::Result<()> {
    let (uid, gid) = (stat.st_uid, stat.st_gid);
    fs::chownat(
        dir,
        name,
        Some(Uid::from_raw(uid)),
        Some(Gid::from_raw(gid)),
        AtFlags::SYMLINK_NOFOLLOW,
    )?;
    if FileType::from_raw_mode(stat.st_mode) != FileType::Symlink {
        fs::chmodat(dir, name, Mode::from_raw_mode(stat.st_mode), AtFlags::empty())?;
    }
    let time =
        Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec.try_into().unwrap_or(0) };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(fs::utimensat(dir, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

    use super::*;

    #[test]
    fn links_are_copied_as_links_and_modes_are_kept() {
        let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        std::fs::create_dir(from.path().join("dir")).unwrap();
        std::fs::write(from.path().join("dir/file"), "content").unwrap();
        std::fs::set_permissions(from.path().join("dir/file"), PermissionsExt::from_mode(0o4750))
            .unwrap();
        symlink("/etc", from.path().join("link")).unwrap();

        let open = |dir: &tempfile::TempDir| RootDir::open(dir.path()).unwrap();
        copy_tree(&open(&from), &open(&to)).unwrap();
        assert_eq!(std::fs::read(to.path().join("dir/file")).unwrap(), b"content");
        assert_eq!(to.path().join("dir/file").metadata().unwrap().mode() & 0o7777, 0o4750);
        assert_eq!(to.path().join("link").read_link().unwrap().to_str(), Some("/etc"));
    }
}
