//! The images of a node and their layers: a catalog in memory, backed by a record for each.

mod catalog;
mod disk;
mod downloads;
mod janitor;
mod lease;
mod shares;
mod turns;
mod verify;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::task::spawn_blocking;

use self::catalog::Catalog;
use self::disk::{Disk, LayerRecord};
pub(crate) use self::disk::{Identity, ImageRecord};
use self::downloads::Downloads;
pub(crate) use self::janitor::{Janitor, Scratch};
pub use self::lease::Lease;
pub use self::shares::Shares;
use self::turns::Turns;
pub use self::verify::Damage;
use crate::error::{Error, ErrorKind, Result, excerpt};
use crate::layer::Draft;
use crate::{Configuration, Digest, Options, Reference, RunConfig};

/// An image, with the names it had when it was looked up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    /// The digest of its configuration.
    pub id: Digest,
    /// Its names of the form `registry/repository:tag`, sorted.
    pub tags: Vec<String>,
    /// Its names of the form `registry/repository@digest`, sorted. The digest is the index's, if
    /// the image was reached through one.
    pub digests: Vec<String>,
    /// The disk space it takes, shared layers included. Never 0.
    pub size: u64,
    /// Whether [`Options::pinned`] has one of its names.
    pub pinned: bool,
    /// How to run it.
    pub config: Arc<RunConfig>,
}

/// What the store takes of its file system.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Allocated bytes.
    pub bytes: u64,
    /// Inodes.
    pub inodes: u64,
}

/// A directory of images. Clones share one store; a directory must have only one.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    disk: Disk,
    options: Mutex<Arc<Options>>,
    janitor: Janitor,
    turns: Turns,
    downloads: Downloads,
    /// Never held across a disk operation.
    catalog: Mutex<Catalog>,
    /// Held while image records change, so that disk and catalog see changes in one order.
    writing: Mutex<()>,
    /// What unfinished work had left in the scratch directory when the store was opened.
    leftovers: Mutex<Vec<PathBuf>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn no_such_image(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("no image named {:?}", excerpt(name)))
}

impl Store {
    /// Reads the records in `dir`, making it if need be. Works on a full disk, and deletes no
    /// layer.
    pub fn open(dir: &Path, options: Options) -> Result<Self> {
        let disk = Disk::open(dir)?;
        Ok(Self(Arc::new(Shared {
            catalog: Mutex::new(Catalog::read(&disk)?),
            leftovers: Mutex::new(disk.leftovers()?),
            janitor: Janitor::start(disk.clone())?,
            turns: Turns::default(),
            downloads: Downloads::default(),
            writing: Mutex::default(),
            disk,
            options: Mutex::new(options.into()),
        })))
    }

    /// Looks an image up by tag, repo digest, id or unique prefix of an id.
    pub fn find(&self, name: &str) -> Option<Image> {
        self.catalog().find(name).map(|record| self.describe(record))
    }

    /// The whole configuration of an image, which is read from disk. A record from an earlier
    /// release may have none. Blocks.
    pub fn configuration(&self, id: &Digest) -> Option<Configuration> {
        Configuration::parse(self.0.disk.document(id)?.as_bytes()).ok()
    }

    /// Every image, in the order of their ids.
    pub fn list(&self) -> Vec<Image> {
        self.catalog().images.values().map(|record| self.describe(record)).collect()
    }

    /// The space taken by images, and by layers that only a [`Lease`] still holds.
    pub fn usage(&self) -> Usage {
        self.catalog().usage()
    }

    /// The damaged records that have been set aside. Blocks.
    pub fn torn_records(&self) -> Result<Vec<PathBuf>> {
        self.0.disk.torn_records()
    }

    /// Gives an image another tag, taking it from any image that has it.
    pub async fn tag(&self, name: &str, tag: &Reference) -> Result<Image> {
        if tag.digest().is_some() {
            let message = format!("{tag} is not a tag: a digest cannot be assigned");
            return Err(Error::new(ErrorKind::InvalidReference, message));
        }
        let (name, tag) = (name.to_owned(), tag.to_string());
        self.write(move |store| {
            let record = store.catalog().find(&name).cloned();
            store.put(record.ok_or_else(|| no_such_image(&name))?, BTreeSet::from([tag]))
        })
        .await
    }

    /// Removes an image, if there is one, with all its names. On return, the layers that nothing
    /// else needs have been deleted.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let name = name.to_owned();
        self.write(move |store| {
            let Some(id) = store.catalog().find(&name).map(|record| record.id.clone()) else {
                return Ok(());
            };
            store.0.disk.remove_image(&id)?;
            store.change(|catalog| catalog.images.remove(&id));
            Ok(())
        })
        .await?;
        self.0.janitor.catch_up().await;
        Ok(())
    }

    /// Deletes, in the background, the half-made layers found at opening and those that no image
    /// or lease needs. Call it once the leases are restored.
    pub fn collect_garbage(&self) {
        lock(&self.0.leftovers).drain(..).for_each(|path| self.0.janitor.discard(path));
        self.change(Catalog::release_orphans);
    }

    /// Waits until no layer is being unpacked or deleted, as after a pull that was dropped.
    pub async fn settle(&self) {
        self.0.janitor.settle().await;
    }

    /// Changes the options. Pulls in flight keep their endpoints.
    pub fn set_options(&self, options: Options) {
        *lock(&self.0.options) = options.into();
    }

    pub(crate) fn options(&self) -> Arc<Options> {
        lock(&self.0.options).clone()
    }

    /// Waits until one more blob may be downloaded, which holds until the result is dropped.
    pub(crate) async fn admit_download(&self) -> impl Send + use<> {
        self.0.downloads.enter(self.options().max_downloads).await
    }

    pub(crate) fn janitor(&self) -> &Janitor {
        &self.0.janitor
    }

    pub(crate) fn turns(&self) -> &Turns {
        &self.0.turns
    }

    /// Moves a draft into place, finished against `lowers`. Blocks.
    pub(crate) fn publish(
        &self,
        draft: &Draft,
        identity: Identity,
        lowers: &[PathBuf],
    ) -> Result<Lease> {
        let record = LayerRecord { identity, survey: draft.finish(lowers)?, damaged: false };
        let (slot, lease) = Lease::of_new_slot(self);
        self.0.disk.add_layer(slot, &draft.tree(), &record)?;
        self.change(|catalog| catalog.set_layer(slot, record));
        Ok(lease)
    }

    /// Records an image whose layers `layers` holds, or adds names to it if it is there.
    pub(crate) async fn commit(
        &self,
        mut record: ImageRecord,
        layers: Vec<Lease>,
    ) -> Result<Image> {
        self.write(move |store| {
            let _layers = layers;
            let names = std::mem::take(&mut record.names);
            let known = store.catalog().images.get(&record.id).cloned();
            let document = record.document.take();
            store.put(ImageRecord { document, ..known.unwrap_or(record) }, names)
        })
        .await
    }

    /// Adds `reference` to the names of the image called `known_as`, if it is there, undamaged, and
    /// has its whole configuration.
    pub(crate) async fn confirm(
        &self,
        known_as: &Reference,
        reference: &Reference,
    ) -> Result<Option<Image>> {
        let (known_as, name) = (known_as.to_string(), reference.to_string());
        self.write(move |store| {
            let record = store.catalog().find_sound(&known_as).cloned();
            let record = record.filter(|record| store.0.disk.document(&record.id).is_some());
            record.map(|record| store.put(record, BTreeSet::from([name]))).transpose()
        })
        .await
    }

    /// Runs a change of image records to its end, even if the caller goes away.
    async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.clone();
        spawn_blocking(move || {
            let _writing = lock(&store.0.writing);
            change(&store)
        })
        .await?
    }

    /// Stores `record` with `names` added, and takes those from other images.
    fn put(&self, mut record: ImageRecord, names: BTreeSet<String>) -> Result<Image> {
        let is_known = self.catalog().images.contains_key(&record.id);
        let gains_document =
            record.document.is_some() && self.0.disk.document(&record.id).is_none();
        if is_known && record.names.is_superset(&names) && !gains_document {
            return Ok(self.describe(&record));
        }
        record.names.extend(names);
        self.catalog().stamp(&mut record);
        self.0.disk.write_image(&record)?;
        record.document = None;
        let image = self.describe(&record);
        for loser in self.change(|catalog| catalog.insert_image(record)) {
            // Not fatal: when two records claim a name, the later one gets it.
            if let Err(error) = self.0.disk.write_image(&loser) {
                tracing::warn!(%error, "an image's record still has a name that it lost");
            }
        }
        Ok(image)
    }

    fn catalog(&self) -> MutexGuard<'_, Catalog> {
        lock(&self.0.catalog)
    }

    /// Changes the catalog, then has the layers deleted that this has left without a use.
    fn change<T>(&self, change: impl FnOnce(&mut Catalog) -> T) -> T {
        let mut catalog = self.catalog();
        let outcome = change(&mut catalog);
        self.sweep(&mut catalog);
        outcome
    }

    fn sweep(&self, catalog: &mut Catalog) {
        catalog.take_unused().into_iter().for_each(|slot| self.0.janitor.delete_layer(slot));
    }

    fn describe(&self, record: &ImageRecord) -> Image {
        let (digests, tags) = record.names.iter().cloned().partition(|name| name.contains('@'));
        let options = self.options();
        let mut pinned = options.pinned.iter();
        Image {
            id: record.id.clone(),
            tags,
            digests,
            size: record.size,
            pinned: pinned.any(|name| record.names.contains(&name.to_string())),
            config: record.config.clone(),
        }
    }
}
