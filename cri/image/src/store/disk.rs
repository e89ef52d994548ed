//! The store's files.
//!
//! ```text
//! images/ID.json   an image: its names, how it came, and the identities of its layers
//! l/SLOT/          a layer's tree
//! l/SLOT.json      its identity and survey; a tree without one is not a layer
//! l/SLOT.recipe    how to write its tar again
//! l/SLOT.spares/   the files that only its recipe needs, if there are any
//! blobs/ALG/HEX    content that is kept byte for byte
//! empty/           the only layer of an image that has none
//! tmp/             whatever is being made
//! lazy/KEY/        an image that is still arriving
//! trees/KEY/       the trees of its layers, to which their slots are symlinks for good
//! ```

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use davit_linux::failure;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::record::{ImageRecord, LayerRecord, VERSION};
use crate::error::{Error, Result};
use crate::layer::recipe::Parts;
use crate::lazy::Site;
use crate::{Arrival, Digest};

const BLOBS: &str = "blobs";
const IMAGES: &str = "images";
const LAYERS: &str = "l";
const EMPTY: &str = "empty";
const SCRATCH: &str = "tmp";

/// The name of a layer's directory: a counter in base 36, so that 500 of them fit into the 4 KiB
/// of a mount's options. A repaired layer gets a new slot while containers still use the old.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Slot(u64);

impl Slot {
    pub fn parse(name: &str) -> Option<Self> {
        let slot = u32::from_str_radix(name, 36).ok().map(|number| Self(number.into()));
        slot.filter(|slot| slot.to_string() == name)
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 >= 36 {
            Self(self.0 / 36).fmt(f)?;
        }
        char::from_digit((self.0 % 36) as u32, 36).ok_or(fmt::Error)?.fmt(f)
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    record: T,
}

#[derive(Clone)]
pub(super) struct Disk(Arc<Path>);

impl Disk {
    pub fn open(dir: &Path) -> Result<Self> {
        let absolute =
            std::path::absolute(dir).map_err(|error| Error::storage("open", dir, error))?;
        let disk = Self(absolute.into());
        disk.refuse_newer_records()?;
        match disk.make_directories() {
            Err(error) if error.kind() != io::ErrorKind::StorageFull => {
                Err(Error::storage("create", dir, error))
            }
            _ => Ok(disk),
        }
    }

    pub fn torn_records(&self) -> Result<Vec<PathBuf>> {
        let mut paths = [self.list(IMAGES)?, self.list(LAYERS)?].concat();
        paths.retain(|path| *path == torn(path));
        Ok(paths)
    }

    /// Before anything is changed: an image whose layer we could not read would be set aside.
    fn refuse_newer_records(&self) -> Result<()> {
        #[derive(Deserialize)]
        struct Envelope {
            version: u32,
        }
        let paths = [self.list(IMAGES)?, self.list(LAYERS)?].concat();
        for path in paths.iter().filter(|path| path.extension().is_some_and(|kind| kind == "json"))
        {
            let envelope =
                fs::read(path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
            if let Some(Envelope { version }) =
                envelope.filter(|found: &Envelope| found.version > VERSION)
            {
                let why = format!(
                    "it has version {version}, from a newer davit; this one reads up to {VERSION}"
                );
                return Err(Error::storage("read", path, io::Error::other(why)));
            }
        }
        Ok(())
    }

    /// They are closed to other users, since layers hold set-id programs and devices.
    fn make_directories(&self) -> io::Result<()> {
        let names = [IMAGES, LAYERS, SCRATCH, EMPTY];
        if names.iter().all(|name| self.0.join(name).is_dir()) {
            return Ok(());
        }
        for name in names {
            DirBuilder::new().recursive(true).mode(0o700).create(self.0.join(name))?;
        }
        fs::set_permissions(self.empty_layer(), Permissions::from_mode(0o755))?;
        sync(&self.0)
    }

    pub fn tree(&self, slot: Slot) -> PathBuf {
        self.0.join(format!("{LAYERS}/{slot}"))
    }

    pub fn layer(&self, slot: Slot) -> Parts {
        let tree = self.tree(slot);
        Parts { recipe: tree.with_extension("recipe"), spares: tree.with_extension("spares"), tree }
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn blob(&self, digest: &Digest) -> PathBuf {
        self.0.join(digest.place())
    }

    pub fn empty_layer(&self) -> PathBuf {
        self.0.join(EMPTY)
    }

    fn layer_record(&self, slot: Slot) -> PathBuf {
        self.tree(slot).with_extension("json")
    }

    fn image_record(&self, id: &Digest) -> PathBuf {
        self.0.join(format!("{IMAGES}/{}.json", id.hex()))
    }

    fn place_of(&self, record: &ImageRecord) -> PathBuf {
        let site = record.arrival.as_ref().and_then(Arrival::site);
        site.map_or_else(|| self.image_record(&record.id), Site::record)
    }

    pub fn make_scratch(&self) -> Result<PathBuf> {
        let parent = self.0.join(SCRATCH);
        let made = self.make_directories().and_then(|()| tempfile::tempdir_in(&parent));
        Ok(made.map_err(|error| Error::storage("write to", &parent, error))?.keep())
    }

    pub fn make_scratch_file(&self) -> Result<(File, PathBuf)> {
        let parent = self.0.join(SCRATCH);
        let made =
            self.make_directories().and_then(|()| Ok(NamedTempFile::new_in(&parent)?.keep()?));
        made.map_err(|error| Error::storage("write to", &parent, error))
    }

    pub fn leftovers(&self) -> Result<Vec<PathBuf>> {
        self.list(SCRATCH)
    }

    /// Every slot in use, with its record if both that and the tree are there.
    pub fn layers(&self) -> Result<Vec<(Slot, Option<LayerRecord>)>> {
        let slot_of = |path: &PathBuf| Slot::parse(path.file_prefix()?.to_str()?);
        let slots: BTreeSet<_> = self.list(LAYERS)?.iter().filter_map(slot_of).collect();
        let read = |slot| {
            let record = read_record(&self.layer_record(slot))?;
            Ok((slot, record.filter(|_| self.tree(slot).is_dir())))
        };
        slots.into_iter().map(read).collect()
    }

    pub fn images(&self) -> Result<Vec<ImageRecord>> {
        let mut paths = self.list(IMAGES)?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
        paths.iter().filter_map(|path| read_record(path).transpose()).collect()
    }

    /// Every blob, with its size.
    pub fn blobs(&self) -> Result<Vec<(Digest, u64)>> {
        let mut blobs = Vec::new();
        for dir in self.list(BLOBS)? {
            let found = |path: PathBuf| {
                let digest =
                    format!("{}:{}", dir.file_name()?.display(), path.file_name()?.display());
                Some((digest.parse().ok()?, path.metadata().ok()?.len()))
            };
            blobs.extend(self.list(&dir)?.into_iter().filter_map(found));
        }
        Ok(blobs)
    }

    pub fn open_blob(&self, digest: &Digest) -> io::Result<File> {
        File::open(self.blob(digest))
    }

    /// `file` must be on stable storage already.
    pub fn add_blob(&self, file: &Path, digest: &Digest) -> Result<()> {
        let place = self.blob(digest);
        let add = || {
            if let Some(dir) = place.parent().filter(|dir| !dir.is_dir()) {
                DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
                sync(&self.0.join(BLOBS)).and_then(|()| sync(&self.0))?;
            }
            fs::rename(file, &place)
        };
        step("move the blob into place", add)
            .map_err(|error| Error::storage("create", &place, error))
    }

    pub fn remove_blob(&self, digest: &Digest) -> Result<()> {
        remove_all(&self.blob(digest))
    }

    fn list(&self, name: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let dir = self.0.join(name);
        let paths = fs::read_dir(&dir).and_then(|all| all.map(|one| Ok(one?.path())).collect());
        Ok(if_present(paths)
            .map_err(|error| Error::storage("list", &dir, error))?
            .unwrap_or_default())
    }

    /// `parts` must be on stable storage already.
    pub fn add_layer(&self, slot: Slot, parts: &Parts, record: &LayerRecord) -> Result<()> {
        let place = self.layer(slot);
        step("move the layer into place", || move_layer(parts, &place))
            .map_err(|error| Error::storage("create", &place.tree, error))?;
        self.write_layer(slot, record)
    }

    pub fn reserve_layer(&self, slot: Slot, target: &str) -> Result<()> {
        let place = self.tree(slot);
        symlink(target, &place).map_err(|error| Error::storage("create", &place, error))
    }

    /// Whether a slot is reserved, and its tree has not come.
    pub fn is_unfilled(&self, slot: Slot) -> bool {
        self.tree(slot).is_symlink() && self.tree(slot).try_exists().is_ok_and(|exists| !exists)
    }

    /// As [`Self::add_layer`], for a reserved slot. A tree that an earlier try has put there stays,
    /// as containers may be using it.
    pub fn fill_layer(&self, slot: Slot, parts: &Parts, record: &LayerRecord) -> Result<()> {
        let place = self.layer(slot);
        let fill = || {
            let tree = self.0.join(LAYERS).join(fs::read_link(&place.tree)?);
            if !tree.try_exists()? {
                move_layer(parts, &Parts { tree: tree.clone(), ..self.layer(slot) })?;
            }
            tree.ancestors().skip(1).take(3).try_for_each(sync)
        };
        step("move the arrived layer into place", fill)
            .map_err(|error| Error::storage("create", &place.tree, error))?;
        self.write_layer(slot, record)
    }

    pub fn write_layer(&self, slot: Slot, record: &LayerRecord) -> Result<()> {
        self.write_record("record the layer", &self.layer_record(slot), record.version(), record)
    }

    /// The record goes first and for good, so that no crash leaves it beside half a tree.
    pub fn remove_layer(&self, slot: Slot) -> Result<()> {
        let (record, Parts { tree, recipe, spares }) = (self.layer_record(slot), self.layer(slot));
        remove_record("forget the layer", &record)?;
        if let Some(target) = fs::read_link(&tree).ok().filter(|it| it.starts_with("../trees")) {
            let target = self.0.join(LAYERS).join(target);
            remove_all(&target)?;
            // It goes with the last tree in it.
            target.parent().map(fs::remove_dir);
        }
        [torn(&record), recipe, spares, tree].iter().try_for_each(|path| remove_all(path))
    }

    /// The names of its blobs reach stable storage first.
    pub fn write_image(&self, record: &ImageRecord) -> Result<()> {
        let dirs = record.blobs().filter_map(|blob| Some(self.blob(blob).parent()?.to_owned()));
        for dir in dirs.collect::<BTreeSet<_>>() {
            if_present(sync(&dir)).map_err(|error| Error::storage("write", &dir, error))?;
        }
        let path = self.place_of(record);
        self.write_record("record the image", &path, record.version(), record)
    }

    pub fn remove_image(&self, record: &ImageRecord) -> Result<()> {
        remove_record("forget the image", &self.place_of(record))
    }

    pub fn set_image_aside(&self, id: &Digest, why: &str) {
        set_aside(&self.image_record(id), why);
    }

    fn write_record(
        &self,
        name: &str,
        path: &Path,
        version: u32,
        record: &impl Serialize,
    ) -> Result<()> {
        let write = || {
            self.make_directories()?;
            let file = NamedTempFile::new_in(self.0.join(SCRATCH))?;
            let mut writer = BufWriter::new(file.as_file());
            serde_json::to_writer(&mut writer, &Versioned { version, record })?;
            writer.flush()?;
            drop(writer);
            file.as_file().sync_all()?;
            let dir = path.parent().map(File::open).transpose()?;
            file.persist(path)?;
            dir.map_or(Ok(()), |dir| dir.sync_all())
        };
        step(name, write).map_err(|error| Error::storage("write", path, error))
    }
}

fn move_layer(from: &Parts, to: &Parts) -> io::Result<()> {
    fs::rename(&from.recipe, &to.recipe)?;
    if_present(fs::rename(&from.spares, &to.spares))?;
    fs::rename(&from.tree, &to.tree)
}

pub(super) fn read_record<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = if_present(fs::read(path)).map_err(|error| Error::storage("read", path, error))?;
    let Some(bytes) = bytes else { return Ok(None) };
    match serde_json::from_slice(&bytes) {
        Ok(Versioned { version: 1..=VERSION, record }) => return Ok(Some(record)),
        Ok(Versioned { version, .. }) => set_aside(path, &format!("unknown version {version}")),
        Err(error) => set_aside(path, &error.to_string()),
    }
    Ok(None)
}

fn torn(record: &Path) -> PathBuf {
    record.with_extension("torn")
}

/// If even the rename fails, the record is passed over again at the next start.
fn set_aside(record: &Path, why: &str) {
    let renamed = fs::rename(record, torn(record)).is_ok();
    tracing::warn!(?record, why, renamed, "setting a record aside");
}

fn remove_record(name: &str, path: &Path) -> Result<()> {
    // Opened first, so that a lack of descriptors cannot fail a removal that has happened.
    let remove = || {
        let dir = path.parent().map(File::open).transpose()?;
        fs::remove_file(path).and_then(|()| dir.map_or(Ok(()), |dir| dir.sync_all()))
    };
    if_present(step(name, remove)).map(drop).map_err(|error| Error::storage("remove", path, error))
}

/// Removes a file or a tree, following no symlink.
pub(super) fn remove_all(path: &Path) -> Result<()> {
    let removed = match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => {
            davit_rootdir::remove_tree(path)
        }
        result => result,
    };
    if_present(removed).map(drop).map_err(|error| Error::storage("remove", path, error))
}

/// A change to the store, which a test can cut short on either side.
fn step(name: &str, change: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    failure::point(format_args!("before '{name}'"))?;
    change()?;
    failure::point(format_args!("after '{name}'"))
}

fn sync(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
