//! A container's checkpoint as one tar archive, with the members that containerd's has.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_image::snapshot;
use davit_linux::error::found;
use tar::{Builder, EntryType, Header};

use super::{BUFFER, IMAGES, LAYER, draft};
use crate::request::Cancel;

/// What CRIU leaves beside its images.
const REPORTS: [&str; 2] = ["dump.log", "stats-dump"];

/// Members that describe the container, with their names.
pub type Documents = Vec<(&'static str, Vec<u8>)>;

type Archive = Builder<BufWriter<File>>;

/// Takes the container's files out of `dir`, and returns the path of the archive there. That also
/// gets these `documents`, and the container's `log` if it has one.
pub fn write_archive(
    dir: &Path,
    documents: &Documents,
    log: &Path,
    cancel: &Cancel,
) -> Result<PathBuf> {
    let path = dir.join("archive");
    let mut archive = Builder::new(BufWriter::with_capacity(BUFFER, draft::create(&path)?));
    archive.append_data(&mut header(EntryType::Directory), format!("{IMAGES}/"), io::empty())?;
    let images =
        dir.join(IMAGES).read_dir()?.map(|image| Ok(Path::new(IMAGES).join(image?.file_name())));
    let mut names = images.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    names.extend(REPORTS.map(PathBuf::from).into_iter().filter(|name| dir.join(name).exists()));
    for name in names {
        add(&mut archive, &name, cancel.guard(File::open(dir.join(&name))?))?;
        // The disk then never holds all of them twice.
        std::fs::remove_file(dir.join(name))?;
    }
    for (name, content) in documents {
        add(&mut archive, name.as_ref(), &content[..])?;
    }
    if let Some(log) = open_log(log).context("read the container's log")? {
        add(&mut archive, "container.log".as_ref(), cancel.guard(log))?;
    }
    let mut head = header(EntryType::Regular);
    let mut layer = archive.append_writer(&mut head, LAYER)?;
    snapshot::compress(cancel.guard(File::open(dir.join(LAYER))?), &mut layer)?;
    layer.finish()?;
    archive.into_inner()?.flush()?;
    Ok(path)
}

/// As much as it holds now, if it is a regular file.
fn open_log(path: &Path) -> Result<Option<io::Take<File>>> {
    if !found(path.symlink_metadata())?.is_some_and(|log| log.is_file()) {
        return Ok(None);
    }
    let log =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    let Some(log) = found(log)? else { return Ok(None) };
    let length = log.metadata()?.len();
    Ok(Some(log.take(length)))
}

fn add(archive: &mut Archive, name: &Path, mut content: impl Read) -> io::Result<()> {
    let mut head = header(EntryType::Regular);
    let mut member = archive.append_writer(&mut head, name)?;
    io::copy(&mut content, &mut member)?;
    member.finish()
}

fn header(kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(if kind.is_dir() { 0o700 } else { 0o600 });
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    header.set_mtime((davit_linux::clock::now() / 1_000_000_000).unsigned_abs());
    header
}
