//! A checkpoint while it is written: a hidden directory beside its place, which it takes by rename.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File, Permissions};
use std::io::{self, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::BUFFER;
use super::manifest::{self, Manifest, Summed};
use crate::fault::{Code, WithCode, require};
use crate::request::Cancel;
use crate::text::text;

/// Where a checkpoint is to be.
#[derive(Clone)]
pub struct Place {
    path: PathBuf,
    /// The path of its draft.
    pub draft: PathBuf,
}

pub struct Draft {
    place: Place,
    dir: File,
}

impl Place {
    /// That of a container's archive, which replaces any file of its name. `mark` is unique.
    pub fn of_archive(path: &Path, mark: &str) -> Result<Self> {
        let is_free = !path.symlink_metadata().is_ok_and(|present| !present.is_file());
        require!(is_free, InvalidArgument, "{path:?} exists, and is not a regular file");
        let dir = path.parent().filter(|dir| dir.is_dir() && !text(path).ends_with('/'));
        require!(dir.is_some(), InvalidArgument, "the directory for {path:?} does not exist");
        Ok(Self { path: path.into(), draft: path.with_file_name(format!(".davit-draft-{mark}")) })
    }

    /// That of a pod's checkpoint, in an empty directory.
    pub fn of_pod(dir: &Path, mark: &str) -> Result<Self> {
        let listed = dir.read_dir().with_context(|| format!("open the directory {dir:?}"));
        let is_empty = listed.code(Code::InvalidArgument)?.next().is_none();
        require!(is_empty, InvalidArgument, "the directory {dir:?} is not empty");
        Self::of_archive(&dir.join(manifest::TOP), mark)
    }
}

impl Draft {
    pub fn create(place: Place) -> Result<Self> {
        let path = &place.draft;
        let open = |()| {
            File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)
        };
        let dir = create_dir(path).and_then(open).with_context(|| format!("create {path:?}"))?;
        let found = dir.metadata()?;
        require!(
            found.uid() == 0 && found.mode() & 0o077 == 0,
            FailedPrecondition,
            "{path:?} is not root's alone, as a checkpoint must be"
        );
        Ok(Self { place, dir })
    }

    /// It leads here for the runtime too, whatever the owner of the directories above does to them.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.dir.as_raw_fd()).into()
    }

    /// Makes the directory for a container's files.
    pub fn add_container(&self, number: usize) -> Result<PathBuf> {
        let dir = self.path().join(number.to_string());
        create_dir(&dir).and_then(|()| create_dir(&dir.join(super::IMAGES)))?;
        Ok(dir)
    }

    /// Puts one of its files in the checkpoint's place.
    pub fn publish_file(&self, file: &Path, cancel: &Cancel) -> Result<()> {
        File::open(file)?.sync_all()?;
        self.publish(file, cancel)
    }

    /// Adds the manifest of a pod, and takes the checkpoint's place.
    pub fn publish_pod(&self, mut manifest: Manifest, cancel: &Cancel) -> Result<()> {
        seal(&self.path(), "", &mut manifest.checksums, cancel)?;
        manifest.write(create(&self.path().join(manifest::NAME))?)?;
        self.dir.sync_all()?;
        self.publish(&self.place.draft, cancel)
    }

    fn publish(&self, from: &Path, cancel: &Cancel) -> Result<()> {
        let to = &self.place.path;
        cancel.check()?;
        std::fs::rename(from, to).with_context(|| format!("create {to:?}"))?;
        // It is whole whether or not its name can be synced.
        let _ = to.parent().map(|dir| File::open(dir)?.sync_all());
        Ok(())
    }
}

/// Closes each file to others, syncs it, and notes its checksum under its path after `prefix`.
fn seal(dir: &Path, prefix: &str, sums: &mut BTreeMap<String, u32>, cancel: &Cancel) -> Result<()> {
    for entry in dir.read_dir()? {
        let entry = entry?;
        let (path, name) = (entry.path(), format!("{prefix}{}", entry.file_name().display()));
        let (file, is_dir) = (File::open(&path)?, entry.file_type()?.is_dir());
        if is_dir {
            seal(&path, &format!("{name}/"), sums, cancel)?;
        } else {
            let mut content = BufReader::with_capacity(BUFFER, Summed::new(cancel.guard(&file)));
            io::copy(&mut content, &mut io::sink())?;
            sums.insert(name, content.into_inner().sum());
        }
        file.set_permissions(Permissions::from_mode(if is_dir { 0o700 } else { 0o600 }))?;
        file.sync_all()?;
    }
    Ok(())
}

pub(super) fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

pub(super) fn create_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}
