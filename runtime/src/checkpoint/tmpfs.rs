//! Filling a new tmpfs from the archive that CRIU has made of the old one.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use davit_rootdir::RootDir;
use flate2::bufread::MultiGzDecoder;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Timespec, Timestamps};
use tar::EntryType;

use super::{Checkpoint, as_path};

/// How much of an archive may lie between two files' contents: headers, long names, a map of holes.
const MAX_HEADERS: u64 = 16 << 20;

/// How large a file with holes may be in a tmpfs that is smaller.
const MAX_SPARSE: u64 = 16 << 30;

impl Checkpoint {
    /// Returns whether the checkpoint had a tmpfs of its own at `point`. The new one's size is the
    /// limit of what it takes.
    pub fn fill_tmpfs(&self, point: &Path, tmpfs: &RootDir) -> Result<bool> {
        let mounts = self.mounts.iter().filter(|mount| as_path(&mount.point) == point);
        let mut names = mounts.map(|mount| format!("tmpfs-dev-{}.tar.gz.img", mount.device));
        let Some(name) = names.rfind(|name| self.images.names.contains(name)) else {
            return Ok(false);
        };
        let archive = MultiGzDecoder::new(BufReader::new(self.images.file(&name)?));
        unpack(self, archive, tmpfs).with_context(|| format!("unpack {name}")).map(|()| true)
    }
}

/// A reader that fails once an allowance is spent, which its user can renew meanwhile.
struct Rationed<'a, R>(R, &'a std::cell::Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        let error = || std::io::Error::other(format!("a header is over {MAX_HEADERS} bytes"));
        self.1.set(left.ok_or_else(error)?);
        Ok(length)
    }
}

fn unpack(from: &Checkpoint, archive: impl Read, top: &RootDir) -> Result<()> {
    let allowance = std::cell::Cell::new(MAX_HEADERS);
    for entry in tar::Archive::new(Rationed(archive, &allowance)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        allowance.set(u64::MAX);
        make(from, &mut entry, &path, top).with_context(|| format!("make {path:?}"))?;
        allowance.set(MAX_HEADERS);
    }
    Ok(())
}

fn make(
    from: &Checkpoint,
    entry: &mut tar::Entry<'_, impl Read>,
    path: &Path,
    top: &RootDir,
) -> Result<()> {
    let header = entry.header().clone();
    let (uid, gid) = (header.uid()?.try_into()?, header.gid()?.try_into()?);
    let Some((parent, name)) = path.parent().zip(path.file_name()) else {
        let top = top.open_with("", OFlags::DIRECTORY)?.into();
        return from.set_owner_and_mode(&top, uid, gid, header.mode()?);
    };
    let dir = top.resolve(parent)?;
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    let made = match header.entry_type() {
        EntryType::Regular | EntryType::GNUSparse => {
            let file = create(&dir, name, FileType::RegularFile)?;
            copy_with_holes(entry, &file)?;
            file
        }
        EntryType::Directory => create(&dir, name, FileType::Directory)?,
        EntryType::Fifo => create(&dir, name, FileType::Fifo)?,
        EntryType::Symlink => {
            fs::symlinkat(target, &dir, name)?;
            let owner =
                (Some(fs::Uid::from_raw_unchecked(uid)), Some(fs::Gid::from_raw_unchecked(gid)));
            return Ok(fs::chownat(&dir, name, owner.0, owner.1, AtFlags::SYMLINK_NOFOLLOW)?);
        }
        EntryType::Link => {
            let first = top.open_with(target, OFlags::PATH | OFlags::NOFOLLOW)?;
            return Ok(fs::linkat(first, c"", &dir, name, AtFlags::EMPTY_PATH)?);
        }
        // A container has the devices that config.json gives it.
        EntryType::Char | EntryType::Block => return Ok(()),
        other => bail!("its type {other:?} is unknown"),
    };
    from.set_owner_and_mode(&made, uid, gid, header.mode()?)?;
    let time = Timespec { tv_sec: header.mtime()?.try_into()?, tv_nsec: 0 };
    Ok(fs::futimens(made, &Timestamps { last_access: time, last_modification: time })?)
}

/// Makes a file that must not exist yet, and opens it.
pub(super) fn create(dir: &OwnedFd, name: &OsStr, kind: FileType) -> Result<File> {
    let flags = match kind {
        FileType::RegularFile => OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL,
        FileType::Directory => fs::mkdirat(dir, name, Mode::RUSR).map(|()| OFlags::DIRECTORY)?,
        FileType::Fifo => fs::mknodat(dir, name, kind, Mode::RUSR, 0).map(|()| OFlags::NONBLOCK)?,
        other => bail!("a {other:?} cannot be restored"),
    };
    let file = fs::openat(dir, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::RUSR)?;
    ensure!(FileType::from_raw_mode(fs::fstat(&file)?.st_mode) == kind, "it was replaced");
    Ok(file.into())
}

/// A page of zeros takes no memory if it is left out.
fn copy_with_holes(entry: &mut tar::Entry<'_, impl Read>, mut file: &File) -> Result<()> {
    const PAGE: u64 = 4096;
    let (size, room) = (entry.size(), fs::fstatvfs(file)?);
    // Holes cost no room, but they do take time to read.
    let limit = room.f_blocks.saturating_mul(room.f_frsize).max(MAX_SPARSE);
    ensure!(size <= limit, "it is larger than the limit of {limit} bytes");
    file.set_len(size)?;
    let mut page = Vec::new();
    while entry.by_ref().take(PAGE).read_to_end(&mut page)? > 0 {
        if page == [0; 4096] {
            file.seek(SeekFrom::Current(PAGE.cast_signed()))?;
        } else {
            file.write_all(&page)?;
        }
        page.clear();
    }
    ensure!(file.stream_position()? == size, "it is cut short");
    Ok(())
}
