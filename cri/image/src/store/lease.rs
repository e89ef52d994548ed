//! Holds on layers, which keep them on disk whatever happens to their images.

use std::fmt;
use std::path::PathBuf;

use super::catalog::Catalog;
use super::disk::Slot;
use super::{Held, Identity, Image, Store};
use crate::Digest;
use crate::layer::Plain;

/// Keeps an image's layers on disk. Dropping it deletes those that nothing else needs, so a process
/// whose containers outlive it must exit without dropping their leases.
pub struct Lease {
    store: Store,
    /// Top-most first.
    slots: Vec<Slot>,
}

impl Store {
    /// Finds an image as [`Store::find`] does, and holds its layers in the same step.
    pub fn lease(&self, name: &str) -> Option<(Image, Lease)> {
        let mut catalog = self.catalog();
        let record = catalog.find(name)?;
        let (image, slots) = (self.describe(record), catalog.slots(record));
        Some((image, Lease::new(self, &mut catalog, slots)))
    }

    /// Takes again the lease that had these [`Lease::keys`] before the store was last opened.
    pub fn restore_lease(&self, keys: &[String]) -> Lease {
        let slots: Vec<_> = keys.iter().filter_map(|key| Slot::parse(key)).collect();
        if slots.len() != keys.len() {
            tracing::warn!(?keys, "a restored lease has keys that name no layer");
        }
        Lease::new(self, &mut self.catalog(), slots)
    }

    /// Holds one layer, if the store has it undamaged and with its recipe.
    pub(crate) fn lease_layer(&self, identity: &Identity) -> Option<Lease> {
        let mut catalog = self.catalog();
        let slot = catalog.whole(identity)?;
        Some(Lease::new(self, &mut catalog, vec![slot]))
    }

    /// Holds a layer by the digest of what its recipe writes.
    pub(super) fn hold_plain(&self, digest: &Digest) -> Option<Held> {
        let mut catalog = self.catalog();
        let slot = catalog.with_plain(digest)?;
        let Plain { digest, size } = catalog.record(slot)?.plain.clone()?;
        Some(Held::Layer { lease: Lease::new(self, &mut catalog, vec![slot]), digest, size })
    }
}

impl Lease {
    fn new(store: &Store, catalog: &mut Catalog, slots: Vec<Slot>) -> Self {
        catalog.hold(&slots);
        Self { store: store.clone(), slots }
    }

    pub(super) fn of_new_slot(store: &Store) -> (Slot, Self) {
        let mut catalog = store.catalog();
        let slot = catalog.next_slot();
        (slot, Self::new(store, &mut catalog, vec![slot]))
    }

    pub(super) fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// What the recipe of its top layer writes.
    pub(crate) fn plain(&self) -> Option<Plain> {
        self.store.catalog().record(*self.slots.first()?)?.plain.clone()
    }

    /// The lower directories of an overlay: top-most first, none twice, at least one. Relative to
    /// the store's directory each is a few bytes long, so that 500 fit into a mount's options.
    pub fn dirs(&self) -> Vec<PathBuf> {
        let disk = &self.store.0.disk;
        if self.slots.is_empty() {
            return vec![disk.empty_layer()];
        }
        self.slots.iter().map(|slot| disk.tree(*slot)).collect()
    }

    /// What [`Store::restore_lease`] needs.
    pub fn keys(&self) -> Vec<String> {
        self.slots.iter().map(Slot::to_string).collect()
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        Self::new(&self.store, &mut self.store.catalog(), self.slots.clone())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.store.change(|catalog| catalog.release(&self.slots));
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(&self.keys()).finish()
    }
}
