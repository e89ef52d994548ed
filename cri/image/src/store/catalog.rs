//! What the store knows, in memory: its images, its layers, and who needs which.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::Usage;
use super::disk::{Disk, Identity, ImageRecord, LayerRecord, Slot};
use crate::digest::is_hex;
use crate::error::Result;
use crate::{Digest, Reference};

/// What a record is taken to occupy.
const RECORD_BYTES: u64 = 4096;

#[derive(Default)]
pub(super) struct Catalog {
    /// Every layer of these is in `layers`.
    pub images: BTreeMap<Digest, ImageRecord>,
    layers: BTreeMap<Slot, Layer>,
    next_slot: Slot,
    /// Layers that no image needed at opening. They are held until leases have been restored.
    orphans: Vec<Slot>,
}

#[derive(Default)]
struct Layer {
    /// Absent while it is being published, or if it was torn.
    record: Option<LayerRecord>,
    holds: usize,
}

impl Catalog {
    pub fn read(disk: &Disk) -> Result<Self> {
        let mut catalog = Self::default();
        for (slot, record) in disk.layers()? {
            catalog.layer(slot).record = record;
        }
        let mut images = disk.images()?;
        images.sort_by_key(|image| image.serial);
        for image in images {
            if image.layers.iter().all(|identity| catalog.best(identity).is_some()) {
                catalog.insert_image(image);
            } else {
                disk.set_image_aside(&image.id, "one of its layers is missing");
            }
        }
        catalog.orphans = catalog.unused();
        catalog.hold(&catalog.orphans.clone());
        Ok(catalog)
    }

    pub fn find(&self, name: &str) -> Option<&ImageRecord> {
        let by_name = name.parse::<Reference>().ok().and_then(|reference| {
            let name = reference.to_string();
            self.images.values().find(|image| image.names.contains(&name))
        });
        by_name.or_else(|| self.images.get(&name.parse().ok()?)).or_else(|| {
            let prefix = name.strip_prefix("sha256:").unwrap_or(name);
            let mut matches =
                self.images.values().filter(|image| image.id.hex().starts_with(prefix));
            matches
                .next()
                .filter(|_| !prefix.is_empty() && is_hex(prefix) && matches.next().is_none())
        })
    }

    /// As [`Self::find`], but passes over an image with a damaged layer.
    pub fn find_sound(&self, name: &str) -> Option<&ImageRecord> {
        self.find(name).filter(|image| image.layers.iter().all(|layer| self.sound(layer).is_some()))
    }

    /// Gives a record that is about to be written its size and serial number.
    pub fn stamp(&self, image: &mut ImageRecord) {
        let layers = self.slots(image).into_iter().filter_map(|slot| self.record(slot));
        image.size = RECORD_BYTES + layers.map(|layer| layer.survey.bytes).sum::<u64>();
        image.serial = self.images.values().map(|other| other.serial + 1).max().unwrap_or(0);
    }

    /// Adds or replaces an image, and returns the others that have lost a name to it.
    pub fn insert_image(&mut self, image: ImageRecord) -> Vec<ImageRecord> {
        let mut losers = Vec::new();
        for other in self.images.values_mut() {
            if other.id != image.id && !other.names.is_disjoint(&image.names) {
                other.names.retain(|name| !image.names.contains(name));
                losers.push(other.clone());
            }
        }
        self.images.insert(image.id.clone(), image);
        losers
    }

    /// An image's layers, top-most first. Of a layer that occurs twice, the upper copy hides all
    /// that the lower one would show, and overlayfs refuses to have both.
    pub fn slots(&self, image: &ImageRecord) -> Vec<Slot> {
        let mut seen = HashSet::new();
        let slots = image.layers.iter().rev().filter_map(|identity| self.best(identity));
        slots.filter(|slot| seen.insert(*slot)).collect()
    }

    pub fn record(&self, slot: Slot) -> Option<&LayerRecord> {
        self.layers.get(&slot)?.record.as_ref()
    }

    pub fn records(&self) -> impl Iterator<Item = (Slot, &LayerRecord)> {
        self.layers.iter().filter_map(|(slot, layer)| Some((*slot, layer.record.as_ref()?)))
    }

    /// The copy of a layer that images use: the oldest sound one, failing that the oldest.
    fn best(&self, identity: &Identity) -> Option<Slot> {
        let copies = self.records().filter(|(_, record)| record.identity == *identity);
        copies.min_by_key(|(_, record)| record.damaged).map(|(slot, _)| slot)
    }

    pub fn sound(&self, identity: &Identity) -> Option<Slot> {
        self.best(identity).filter(|slot| self.record(*slot).is_some_and(|layer| !layer.damaged))
    }

    pub fn next_slot(&self) -> Slot {
        self.next_slot
    }

    fn layer(&mut self, slot: Slot) -> &mut Layer {
        self.next_slot = self.next_slot.max(slot.next());
        self.layers.entry(slot).or_default()
    }

    pub fn set_layer(&mut self, slot: Slot, record: LayerRecord) {
        self.layer(slot).record = Some(record);
    }

    pub fn hold(&mut self, slots: &[Slot]) {
        slots.iter().for_each(|slot| self.layer(*slot).holds += 1);
    }

    /// Returns whether any of the layers is now held by no one.
    pub fn release(&mut self, slots: &[Slot]) -> bool {
        slots.iter().for_each(|slot| self.layer(*slot).holds -= 1);
        slots.iter().any(|slot| self.layer(*slot).holds == 0)
    }

    pub fn release_orphans(&mut self) {
        let orphans = std::mem::take(&mut self.orphans);
        self.release(&orphans);
    }

    fn unused(&self) -> Vec<Slot> {
        let mut best = HashMap::new();
        for (slot, record) in self.records() {
            let rank = (record.damaged, slot);
            best.entry(&record.identity).and_modify(|old| *old = rank.min(*old)).or_insert(rank);
        }
        let identities = self.images.values().flat_map(|image| &image.layers);
        let used: HashSet<_> = identities.filter_map(|id| Some(best.get(id)?.1)).collect();
        let unused =
            self.layers.iter().filter(|(slot, layer)| layer.holds == 0 && !used.contains(*slot));
        unused.map(|(slot, _)| *slot).collect()
    }

    /// Forgets the layers that nothing needs, and returns them for deletion.
    pub fn take_unused(&mut self) -> Vec<Slot> {
        let mut unused = self.unused();
        unused.retain(|slot| self.layers.remove(slot).is_some());
        unused
    }

    pub fn usage(&self) -> Usage {
        let records = (self.images.len() + self.records().count()) as u64;
        let surveys = || self.records().map(|(_, layer)| layer.survey);
        Usage {
            bytes: records * RECORD_BYTES + surveys().map(|survey| survey.bytes).sum::<u64>(),
            inodes: records + surveys().map(|survey| survey.inodes).sum::<u64>(),
        }
    }
}
