//! The images of a node and their layers: a catalog in memory, backed by a record for each.

mod catalog;
mod disk;
mod downloads;
mod janitor;
mod lease;
mod shares;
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
pub use self::verify::Damage;
use crate::error::{Error, ErrorKind, Result, excerpt};
use crate::json::Size;
use crate::layer::Draft;
use crate::memory::Memory;
use crate::turns::Turns;
use crate::{Configuration, Digest, Options, Reference, RunConfig, limits};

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
    /// Lets pulls that need the same layer from one source find what the first of them made.
    turns: Turns<(String, Identity)>,
    memory: Memory,
    downloads: Downloads,
    /// Never held across a disk operation.
    catalog: Mutex<Catalog>,
    /// Held while image records change, so that disk and catalog see changes in one order.
    writing: Arc<tokio::sync::Mutex<()>>,
    /// What unfinished work had left in the scratch directory when the store was opened.
    leftovers: Mutex<Vec<PathBuf>>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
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
            turns: Turns::new(1),
            memory: Memory::default(),
            downloads: Downloads::default(),
            writing: Arc::default(),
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
        Configuration::parse(self.0.disk.document::<String>(id).ok()??.as_bytes()).ok()
    }

    /// Hands [`Store::configuration`] to `show`, away from the async threads and once there is
    /// memory for it and for a copy.
    pub async fn show_configuration<T: Send + 'static>(
        &self,
        id: &Digest,
        show: impl FnOnce(Option<Configuration>) -> T + Send + 'static,
    ) -> Result<T> {
        /// What a byte of JSON can come to.
        const GROWTH: u64 = 400;
        let (disk, id) = (self.0.disk.clone(), id.clone());
        let (bytes, disk, id) = spawn_blocking(move || (disk.image_bytes(&id), disk, id)).await?;
        let loan = self.0.memory.lend_for_parsing(bytes.saturating_mul(GROWTH)).await;
        spawn_blocking(move || {
            let _loan = loan;
            let Some(text) = disk.document::<String>(&id)? else { return Ok(show(None)) };
            Size::of(text.as_bytes()).check(limits::SHOWN_VALUES)?;
            Ok(show(Configuration::parse(text.as_bytes()).ok()))
        })
        .await?
    }

    /// Every image, in the order of their ids.
    pub fn list(&self) -> Vec<Image> {
        self.catalog().images().map(|record| self.describe(record)).collect()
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
            store.change(|catalog| catalog.remove_image(&id));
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

    pub(crate) fn turns(&self) -> &Turns<(String, Identity)> {
        &self.0.turns
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.0.memory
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
            let known = store.catalog().get(&record.id).cloned();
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
            match record {
                Some(record) if store.0.disk.has_document(&record.id)? => {
                    store.put(record, BTreeSet::from([name])).map(Some)
                }
                _ => Ok(None),
            }
        })
        .await
    }

    /// Once a change of records has begun, it runs to its end even if the caller goes away. Those
    /// that wait for it take no thread, so a disk that stalls takes only one.
    async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (store, writing) = (self.clone(), self.0.writing.clone().lock_owned().await);
        spawn_blocking(move || {
            let _writing = writing;
            change(&store)
        })
        .await?
    }

    /// Stores `record` with `names` added, and takes those from other images.
    fn put(&self, mut record: ImageRecord, names: BTreeSet<String>) -> Result<Image> {
        let is_known = self.catalog().get(&record.id).is_some();
        let gains_document = record.document.is_some() && !self.0.disk.has_document(&record.id)?;
        if is_known && record.names.is_superset(&names) && !gains_document {
            return Ok(self.describe(&record));
        }
        record.names.extend(names);
        self.catalog().stamp(&mut record)?;
        self.0.disk.write_image(&mut record)?;
        let image = self.describe(&record);
        for loser in self.change(|catalog| catalog.insert_image(record)) {
            let Some(mut loser) = self.catalog().get(&loser).cloned() else { continue };
            // Not fatal: when two records claim a name, the later one gets it.
            if let Err(error) = self.0.disk.write_image(&mut loser) {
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
        catalog.take_unused().into_iter().for_each(|slot| self.0.janitor.delete_layer(slot));
        outcome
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
