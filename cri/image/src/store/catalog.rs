//! What the store knows, in memory: its images, its layers, and who needs which. A change costs
//! time in proportion to the image that changes, however many others there are.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::Usage;
use super::blobs::Ledger;
use super::disk::{Disk, Slot};
use super::record::{Identity, ImageRecord, LayerRecord, Origin};
use crate::error::Result;
use crate::{Arrival, Digest, Reference, limits};

/// What a record is taken to occupy.
const RECORD_BYTES: u64 = 4096;
/// The memory that a layer takes here.
const LAYER_WEIGHT: usize = 768;
/// The same for a blob, in an image and in the ledger.
const BLOB_WEIGHT: usize = 320;

#[derive(Default)]
pub(super) struct Catalog {
    /// Every layer of these is in `layers`.
    images: BTreeMap<Digest, ImageRecord>,
    names: HashMap<String, Digest>,
    layers: BTreeMap<Slot, Layer>,
    copies: HashMap<Identity, Copies>,
    pub blobs: Ledger,
    /// The memory that the images take.
    weight: usize,
    next_slot: Slot,
    next_serial: u64,
    /// Layers that may have lost their last use since [`Self::take_unused`] last looked.
    suspects: Vec<Slot>,
    /// Layers that no image needed at opening. They are held until leases have been restored.
    orphans: Vec<Slot>,
}

#[derive(Default)]
struct Layer {
    /// Absent while it is being published, or if it was torn.
    record: Option<LayerRecord>,
    holds: usize,
}

/// The trees of one layer, of which a repair makes a second.
#[derive(Default)]
struct Copies {
    slots: Vec<Slot>,
    /// How often images list the layer.
    uses: usize,
}

impl Catalog {
    /// `provisional` are the records of the images that are still arriving.
    pub fn read(disk: &Disk, provisional: Vec<ImageRecord>) -> Result<Self> {
        let mut catalog = Self::default();
        for (slot, record) in disk.layers()? {
            catalog.layer(slot);
            record.into_iter().for_each(|record| catalog.set_layer(slot, record));
        }
        let mut images = disk.images()?;
        images.extend(provisional);
        images.sort_by_key(|image| image.serial);
        for image in images {
            if image.layers.iter().all(|identity| catalog.best(identity).is_some()) {
                catalog.insert_image(image);
            } else {
                disk.set_image_aside(&image.id, "one of its layers is missing");
            }
        }
        for (digest, size) in disk.blobs()? {
            catalog.blobs.set_size(&digest, Some(size));
        }
        let slots = catalog.layers.keys().copied();
        catalog.orphans = slots.filter(|slot| catalog.is_unused(*slot)).collect();
        catalog.hold(&catalog.orphans.clone());
        Ok(catalog)
    }

    /// In the order of their ids.
    pub fn images(&self) -> impl Iterator<Item = &ImageRecord> {
        self.images.values()
    }

    pub fn get(&self, id: &Digest) -> Option<&ImageRecord> {
        self.images.get(id)
    }

    pub fn find(&self, name: &str) -> Option<&ImageRecord> {
        // An id also reads as a tag of `library/sha256`, which another image must not answer to.
        if let Ok(id) = name.parse() {
            return self.get(&id).or_else(|| self.with_manifest(&id));
        }
        let reference = name.parse::<Reference>().ok();
        let by_name = reference.and_then(|it| self.get(self.names.get(&it.to_string())?));
        by_name.or_else(|| {
            let prefix = name.strip_prefix("sha256:").unwrap_or(name);
            let mut matches = Digest::ranges(prefix).flat_map(|range| self.images.range(range));
            matches.next().filter(|_| matches.next().is_none()).map(|(_, image)| image)
        })
    }

    /// A lazy pull has given the manifest's digest as the image's id.
    fn with_manifest(&self, digest: &Digest) -> Option<&ImageRecord> {
        let is_it = |origin: &Origin| origin.path.last().is_some_and(|it| it.digest == *digest);
        self.images().filter(|_| self.blobs.is_held(digest)).find(|it| it.origins.iter().any(is_it))
    }

    /// Gives a record that is about to be written its size and serial number, unless it would take
    /// the catalog over a limit. One that does not grow is never refused.
    pub fn stamp(&self, image: &mut ImageRecord) -> Result<()> {
        let growth = weight(image).saturating_sub(self.get(&image.id).map_or(0, weight));
        if growth > 0 {
            limits::NAMES.check(image.names.len())?;
            limits::CATALOG.check(self.weight + self.layers.len() * LAYER_WEIGHT + growth)?;
        }
        let layers = self.slots(image).into_iter().filter_map(|slot| self.record(slot));
        let arriving = image.arrival.as_ref().map_or(0, Arrival::bytes);
        image.size = RECORD_BYTES + arriving + layers.map(|layer| layer.survey.bytes).sum::<u64>();
        let blobs: HashSet<_> = image.blobs().collect();
        image.size += blobs.into_iter().map(|blob| self.blobs.bytes(blob)).sum::<u64>();
        image.serial = self.next_serial;
        Ok(())
    }

    /// Adds or replaces an image, and returns the others that have lost a name to it.
    pub fn insert_image(&mut self, image: ImageRecord) -> BTreeSet<Digest> {
        image.blobs().for_each(|blob| self.blobs.hold(blob));
        self.remove_image(&image.id);
        let mut losers = BTreeSet::new();
        for name in &image.names {
            let earlier = self.names.insert(name.clone(), image.id.clone());
            if let Some(loser) = earlier.and_then(|id| self.images.get_mut(&id)) {
                loser.names.remove(name);
                loser.targets.remove(name);
                loser.pins.remove(name);
                self.weight -= weight_of_name(name);
                losers.insert(loser.id.clone());
            }
        }
        for identity in &image.layers {
            self.copies.entry(identity.clone()).or_default().uses += 1;
        }
        self.weight += weight(&image);
        self.next_serial = self.next_serial.max(image.serial + 1);
        self.images.insert(image.id.clone(), image);
        losers
    }

    pub fn remove_image(&mut self, id: &Digest) {
        let Some(image) = self.images.remove(id) else { return };
        self.weight -= weight(&image);
        image.blobs().for_each(|blob| self.blobs.release(blob));
        for name in &image.names {
            self.names.remove(name);
        }
        for identity in &image.layers {
            if let Some(copies) = self.copies.get_mut(identity) {
                copies.uses -= 1;
                self.suspects.extend(&copies.slots);
            }
        }
    }

    /// An image's layers, top-most first. Of a layer that occurs twice, the upper copy hides all
    /// that the lower one would show, and overlayfs refuses to have both.
    pub fn slots(&self, image: &ImageRecord) -> Vec<Slot> {
        let mut seen = HashSet::new();
        let slots = image.layers.iter().rev().filter_map(|identity| self.best(identity));
        let planned = image.arrival.iter().flat_map(Arrival::keys).filter_map(Slot::parse);
        slots.chain(planned).filter(|slot| seen.insert(*slot)).collect()
    }

    pub fn record(&self, slot: Slot) -> Option<&LayerRecord> {
        self.layers.get(&slot)?.record.as_ref()
    }

    pub fn records(&self) -> impl Iterator<Item = (Slot, &LayerRecord)> {
        self.layers.iter().filter_map(|(slot, layer)| Some((*slot, layer.record.as_ref()?)))
    }

    /// The copy of a layer that images use: the oldest that is whole, or else sound, or else any.
    pub fn best(&self, identity: &Identity) -> Option<Slot> {
        let faults =
            |slot| self.record(slot).map_or((true, true), |it| (it.damaged, !it.is_whole()));
        self.copies.get(identity)?.slots.iter().copied().min_by_key(|slot| (faults(*slot), *slot))
    }

    pub fn whole(&self, identity: &Identity) -> Option<Slot> {
        self.best(identity).filter(|slot| self.record(*slot).is_some_and(LayerRecord::is_whole))
    }

    /// A whole layer whose recipe writes the content with this digest.
    pub fn with_plain(&self, digest: &Digest) -> Option<Slot> {
        let writes_it = |layer: &LayerRecord| {
            !layer.damaged && layer.plain.as_ref().is_some_and(|plain| plain.digest == *digest)
        };
        let usual = self.whole(&Identity::DiffId(digest.clone()));
        let usual = usual.filter(|slot| self.record(*slot).is_some_and(writes_it));
        usual.or_else(|| Some(self.records().find(|(_, layer)| writes_it(layer))?.0))
    }

    pub fn next_slot(&self) -> Slot {
        self.next_slot
    }

    fn layer(&mut self, slot: Slot) -> &mut Layer {
        self.next_slot = self.next_slot.max(slot.next());
        self.layers.entry(slot).or_default()
    }

    /// A slot's record may be replaced, but keeps its identity.
    pub fn set_layer(&mut self, slot: Slot, record: LayerRecord) {
        let slots = &mut self.copies.entry(record.identity.clone()).or_default().slots;
        slots.extend((!slots.contains(&slot)).then_some(slot));
        self.suspects.extend(&*slots);
        self.layer(slot).record = Some(record);
    }

    pub fn hold(&mut self, slots: &[Slot]) {
        slots.iter().for_each(|slot| self.layer(*slot).holds += 1);
    }

    pub fn release(&mut self, slots: &[Slot]) {
        slots.iter().for_each(|slot| self.layer(*slot).holds -= 1);
        self.suspects.extend(slots);
    }

    pub fn release_orphans(&mut self) {
        let orphans = std::mem::take(&mut self.orphans);
        self.release(&orphans);
    }

    fn is_unused(&self, slot: Slot) -> bool {
        let is_in_image = |LayerRecord { identity, .. }: &LayerRecord| {
            let is_listed = self.copies.get(identity).is_some_and(|copies| copies.uses > 0);
            is_listed && self.best(identity) == Some(slot)
        };
        let layer = self.layers.get(&slot);
        layer.is_some_and(|it| it.holds == 0 && !it.record.as_ref().is_some_and(is_in_image))
    }

    /// Forgets the layers that nothing needs, and returns them for deletion.
    pub fn take_unused(&mut self) -> Vec<Slot> {
        let mut unused = std::mem::take(&mut self.suspects);
        unused.retain(|slot| self.is_unused(*slot) && self.forget(*slot));
        unused
    }

    fn forget(&mut self, slot: Slot) -> bool {
        let Some(layer) = self.layers.remove(&slot) else { return false };
        if let Some(LayerRecord { identity, .. }) = layer.record
            && let Some(copies) = self.copies.get_mut(&identity)
        {
            copies.slots.retain(|other| *other != slot);
            if copies.slots.is_empty() && copies.uses == 0 {
                self.copies.remove(&identity);
            }
        }
        true
    }

    pub fn usage(&self) -> Usage {
        let records = (self.images.len() + self.records().count()) as u64;
        let surveys = || self.records().map(|(_, layer)| layer.survey);
        let blobs = || self.blobs.stored().map(|blob| self.blobs.bytes(blob));
        let bytes = surveys().map(|survey| survey.bytes).chain(blobs()).sum::<u64>();
        let inodes = surveys().map(|survey| survey.inodes).sum::<u64>() + blobs().count() as u64;
        Usage { bytes: records * RECORD_BYTES + bytes, inodes: records + inodes }
    }
}

/// The memory that an image takes. What a list shows of it counts at least twice, so that the
/// list of a full catalog fits into 16 MiB.
fn weight(image: &ImageRecord) -> usize {
    let names: usize = image.names.iter().map(|name| weight_of_name(name)).sum();
    let parts = image.layers.len() * 160 + image.blobs().count() * BLOB_WEIGHT;
    512 + names + parts + image.config.weight() + image.config.user.len()
}

fn weight_of_name(name: &str) -> usize {
    384 + name.len() * 4
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ErrorKind, RunConfig};

    /// Adds an image of one layer of its own.
    fn add(catalog: &mut Catalog, number: u32, config: RunConfig) -> Result<Digest> {
        let id = Digest::of(&number.to_le_bytes());
        let (identity, survey) = (Identity::DiffId(id.clone()), Default::default());
        let mut image = ImageRecord::new(id.clone(), vec![identity.clone()], config);
        image.name([format!("a.test/app:{number}")], None);
        catalog.stamp(&mut image)?;
        catalog.set_layer(
            catalog.next_slot(),
            LayerRecord { identity, survey, damaged: false, plain: None },
        );
        catalog.insert_image(image);
        assert_eq!(catalog.take_unused(), []);
        Ok(id)
    }

    #[test]
    fn ten_thousand_images_fit_and_a_removal_looks_at_its_own_layers_only() {
        let mut catalog = Catalog::default();
        let add = |number| add(&mut catalog, number, RunConfig::default()).unwrap();
        for id in (0..10_000).map(add).collect::<Vec<_>>() {
            assert_eq!(catalog.find(&id.hex()[..12]).unwrap().id, id);
            catalog.remove_image(&id);
            assert_eq!((catalog.suspects.len(), catalog.take_unused().len()), (1, 1));
        }
        assert_eq!((catalog.weight, catalog.names.len(), catalog.copies.len()), (0, 0, 0));
    }

    #[test]
    fn a_full_catalog_refuses_only_what_would_make_it_grow() {
        let mut catalog = Catalog::default();
        let large = || RunConfig { env: vec!["x".repeat(1_000_000)], ..RunConfig::default() };
        let ids: Vec<_> = (0..33).map(|n| add(&mut catalog, n, large()).unwrap()).collect();
        assert_eq!(add(&mut catalog, 33, large()).unwrap_err().kind(), ErrorKind::LimitExceeded);
        let mut known = catalog.get(&ids[0]).unwrap().clone();
        catalog.stamp(&mut known).unwrap();
        known.names.extend((0..1024).map(|number| number.to_string()));
        assert!(catalog.stamp(&mut known).unwrap_err().to_string().contains("1024 names"));
        catalog.remove_image(&ids[0]);
        catalog.take_unused();
        add(&mut catalog, 33, large()).unwrap();
    }
}
