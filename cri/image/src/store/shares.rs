//! How the store's space divides among its images.

use std::collections::{HashMap, HashSet};

use super::disk::Slot;
use super::{Image, ImageRecord, Store};
use crate::Digest;

/// What removing each image would not free.
pub struct Shares {
    /// Every image, with the bytes of those of its layers and blobs that another image has too.
    pub images: Vec<(Image, u64)>,
    /// The bytes of layers that no image has: a container or a pull still holds them.
    pub held: u64,
}

impl Store {
    /// Divides the space, from the catalog alone.
    pub fn shares(&self) -> Shares {
        let catalog = self.catalog();
        let mut users: HashMap<Slot, usize> = HashMap::new();
        for slot in catalog.images().flat_map(|image| catalog.slots(image)) {
            *users.entry(slot).or_default() += 1;
        }
        let mut blob_users: HashMap<&Digest, usize> = HashMap::new();
        for blob in catalog.images().flat_map(blobs_of) {
            *blob_users.entry(blob).or_default() += 1;
        }
        let images = catalog.images().map(|image| {
            let shared = catalog.slots(image).into_iter().filter(|slot| users[slot] > 1);
            let layers = shared.filter_map(|slot| Some(catalog.record(slot)?.survey.bytes));
            let blobs = blobs_of(image).into_iter().filter(|blob| blob_users[blob] > 1);
            let bytes: u64 = layers.chain(blobs.map(|blob| catalog.blobs.bytes(blob))).sum();
            (self.describe(image), bytes.min(image.size))
        });
        let unnamed = catalog.records().filter(|(slot, _)| !users.contains_key(slot));
        Shares {
            images: images.collect(),
            held: unnamed.map(|(_, layer)| layer.survey.bytes).sum(),
        }
    }
}

fn blobs_of(image: &ImageRecord) -> HashSet<&Digest> {
    image.blobs().collect()
}
