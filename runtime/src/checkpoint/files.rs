//! The files that a checkpoint's processes have open or mapped.
//!
//! Their records name mounts, which CRIU is not to know of. And CRIU would look for the names that
//! it gives to deleted files in its own root, to remove them. So the records are written anew
//! without the mounts, and deleted files are the runtime's to make and to remove.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use davit_linux::error::found;
use davit_rootdir::RootDir;
use prost::Message;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::file_records::{self as records, Chunk, File, Ghost, Remap, Stream};
use super::image::{self, Images, Kind};
use super::{Checkpoint, as_path, tmpfs};

/// An engine writes these anew for each container, so CRIU is not to insist on their sizes.
const REPLACED: [&[u8]; 3] = [b"/etc/hosts", b"/etc/hostname", b"/etc/resolv.conf"];

#[derive(Default)]
pub struct Files {
    /// Each record as CRIU will read it.
    pub(super) encoded: Vec<Vec<u8>>,
    /// Files in `/proc` of processes that have gone, which are left to CRIU.
    pub(super) of_dead_processes: Vec<Remap>,
    /// Where each deleted file lies until it has been opened, by the number of its image.
    pub(super) ghosts: BTreeMap<u32, PathBuf>,
    /// The names that `--link-remap` has added.
    pub(super) links: Vec<PathBuf>,
}

impl Files {
    pub(super) fn read(images: &Images) -> Result<Self> {
        let encoded = images.records("files.img", Kind::Files)?;
        let mut files = Self::default();
        let remaps = images.all("remap-fpath.img", Kind::Remaps)?;
        let rewritten = files.rename(&encoded, remaps).and_then(|renamed| {
            encoded.into_iter().map(|record| rewrite(record, &renamed)).collect()
        });
        files.encoded = rewritten.context("files.img is damaged")?;
        Ok(files)
    }

    /// Chooses the names by which the files that have lost theirs are opened.
    fn rename(
        &mut self,
        encoded: &[Vec<u8>],
        remaps: Vec<Remap>,
    ) -> Result<BTreeMap<u32, PathBuf>> {
        let mut names = BTreeMap::new();
        for record in encoded.iter().filter(|_| !remaps.is_empty()) {
            if let Some(path) = File::decode(&record[..])?.path {
                let path = records::Path::decode(&path[..])?;
                names.insert(path.id, as_path(&path.name).to_owned());
            }
        }
        let name = |id| names.get(&id).with_context(|| format!("it lacks file {id}"));
        let mut renamed = BTreeMap::new();
        for remap in remaps {
            match remap.kind {
                records::GHOST => {
                    // The directory may be shared with another restore.
                    let unique = format!(".ghost-{}-{}", std::process::id(), remap.content);
                    let beside = name(remap.file)?.with_file_name(unique);
                    let path = self.ghosts.entry(remap.content).or_insert(beside);
                    renamed.insert(remap.file, path.clone());
                }
                records::LINKED => {
                    self.links.push(name(remap.content)?.clone());
                    renamed.insert(remap.file, name(remap.content)?.clone());
                }
                records::DEAD_PROCESS => self.of_dead_processes.push(remap),
                kind => bail!("a file was lost in the unknown way {kind}"),
            }
        }
        Ok(renamed)
    }
}

/// Of a field that comes twice the last value counts, so appending one changes it.
fn rewrite(record: Vec<u8>, renamed: &BTreeMap<u32, PathBuf>) -> Result<Vec<u8>> {
    const NO_MOUNT: i32 = -1;
    let mut file = File::decode(&record[..])?;
    match (file.kind, &mut file.path, &mut file.unix) {
        (records::PATH, Some(path), _) if Stream::decode(&path[..])?.external => {
            let stream = Stream::decode(&path[..])?;
            let flags = stream.flags | OFlags::APPEND.bits();
            *path = Stream { flags, position: 0, ..stream }.encode_to_vec();
        }
        (records::PATH, Some(path), _) => {
            let bare = Stream::decode(&path[..])?;
            if REPLACED.contains(&&bare.name[..]) {
                *path = bare.encode_to_vec();
            }
            let name = renamed.get(&records::Path::decode(&path[..])?.id);
            let name = name.map(|name| name.as_os_str().as_bytes().into()).unwrap_or_default();
            records::Path { name, mount: NO_MOUNT, ..Default::default() }.encode(path)?;
        }
        (records::UNIX_SOCKET, _, Some(socket)) => {
            records::UnixSocket { mount: NO_MOUNT, ..Default::default() }.encode(socket)?;
        }
        _ => return Ok(record),
    }
    Ok(file.encode_to_vec())
}

impl Checkpoint {
    /// Brings the deleted files back, for CRIU to open.
    pub fn make_ghosts(&self, root: &RootDir) -> Result<()> {
        self.files.ghosts.iter().try_for_each(|(number, path)| {
            let image = self.images.file(&format!("ghost-file-{number:x}.img"))?;
            make_ghost(self, root, path, image)
                .with_context(|| format!("make the deleted file {path:?}"))
        })
    }

    /// Takes from each deleted file the name that it had for the restore.
    pub fn remove_ghosts(&self, root: &RootDir) -> Result<()> {
        for path in self.files.ghosts.values().chain(&self.files.links) {
            let remove = || {
                let (dir, name) = path.parent().zip(path.file_name()).context("it has no name")?;
                let opened = root.resolve(dir)?;
                match fs::unlinkat(&opened, name, AtFlags::empty()) {
                    Err(Errno::ISDIR) => fs::unlinkat(&opened, name, AtFlags::REMOVEDIR)?,
                    Err(Errno::NOENT) => {}
                    result => result?,
                }
                remove_scaffold(root, dir);
                anyhow::Ok(())
            };
            remove().with_context(|| format!("remove {path:?}"))?;
        }
        Ok(())
    }
}

fn make_ghost(from: &Checkpoint, root: &RootDir, path: &Path, mut image: impl Read) -> Result<()> {
    Kind::Ghost.skip_heading(&mut image)?;
    let ghost = Ghost::decode(&image::next_record(&mut image)?.context("its image is empty")?[..])?;
    let (dir, name) = path.parent().zip(path.file_name()).context("it has no name")?;
    let dir = scaffold(root, dir)?;
    let kind = FileType::from_raw_mode(ghost.mode);
    let file = tmpfs::create(&dir, name, kind)?;
    if kind.is_file() {
        fill(&file, &ghost, image)?;
    }
    from.set_owner_and_mode(&file, ghost.uid, ghost.gid, ghost.mode)
}

/// Opens a deleted file's directory. If that was deleted too, it is made without any permissions, by
/// which [`remove_scaffold`] knows it.
fn scaffold(root: &RootDir, dir: &Path) -> Result<OwnedFd> {
    let mut opened = root.resolve("/")?;
    for path in Vec::from_iter(dir.ancestors()).into_iter().rev() {
        if let (None, Some(name)) = (found(root.resolve(path))?, path.file_name()) {
            fs::mkdirat(&opened, name, Mode::empty())?;
        }
        opened = root.resolve(path)?;
    }
    Ok(opened)
}

/// It ends at the first directory that is the container's own, or still holds something.
fn remove_scaffold(root: &RootDir, dir: &Path) -> Option<()> {
    dir.ancestors().try_for_each(|path| {
        let (parent, name) = (root.resolve(path.parent()?).ok()?, path.file_name()?);
        let stat = fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        let is_ours = (stat.st_uid, stat.st_mode & 0o777) == (0, 0);
        is_ours.then(|| fs::unlinkat(&parent, name, AtFlags::REMOVEDIR).ok())?
    })
}

fn fill(mut file: &std::fs::File, ghost: &Ghost, mut image: impl Read) -> Result<()> {
    if !ghost.chunked {
        return Ok(std::io::copy(&mut image, &mut file).map(drop)?);
    }
    while let Some(record) = image::next_record(&mut image)? {
        let Chunk { length, offset } = Chunk::decode(&record[..])?;
        file.seek(SeekFrom::Start(offset))?;
        let copied = std::io::copy(&mut image.by_ref().take(length), &mut file)?;
        ensure!(copied == length, "its image is cut short");
    }
    Ok(file.set_len(ghost.size)?)
}
