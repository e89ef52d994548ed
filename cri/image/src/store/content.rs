//! Reading by digest what images are made of: a blob, or a layer's tar written again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, Read, Seek, SeekFrom};

use tokio::task::spawn_blocking;

use super::disk::Slot;
use super::{Blob, ImageRecord, Lease, Store, lock};
use crate::Digest;
use crate::error::{Error, ErrorKind, Result};
use crate::layer::recipe::Replay;

/// containerd's client reads a blob in calls of 32 KiB. So many tars are kept open where the last
/// call ended, or each call would have to go through the recipe from its start.
const PARKED: usize = 4;

pub(super) type Parked = VecDeque<(Slot, u64, Replay)>;

/// Something that can be read by its digest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Content {
    /// Its address.
    pub digest: Digest,
    /// Its length in bytes.
    pub size: u64,
    /// As [`Name::stored_at`](crate::Name::stored_at), of the first image that has it.
    pub stored_at: i64,
    /// Each `registry/repository` in which an image that has it is named, sorted.
    pub repositories: Vec<String>,
}

/// Keeps content on disk.
pub(crate) enum Held {
    Blob(Blob),
    Layer { lease: Lease, digest: Digest, size: u64 },
}

impl Held {
    pub fn digest(&self) -> &Digest {
        match self {
            Self::Blob(Blob { digest, .. }) | Self::Layer { digest, .. } => digest,
        }
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Blob(Blob { size, .. }) | Self::Layer { size, .. } => *size,
        }
    }
}

impl Store {
    /// The blobs of all images, in the order of their digests.
    pub fn contents(&self) -> Vec<Content> {
        let catalog = self.catalog();
        let mut users: BTreeMap<&Digest, Vec<&ImageRecord>> = BTreeMap::new();
        for image in catalog.images() {
            for digest in image.origins.iter().flat_map(|origin| origin.contents()) {
                users.entry(digest).or_default().push(image);
            }
        }
        let listed = |(digest, images): (&Digest, Vec<_>)| {
            Some(describe(digest, catalog.blobs.size(digest)?, &images))
        };
        users.into_iter().filter_map(listed).collect()
    }

    /// One of [`Store::contents`], or a layer's tar by its diff id.
    pub fn content(&self, digest: &Digest) -> Option<Content> {
        let catalog = self.catalog();
        let layer = || catalog.record(catalog.with_plain(digest)?);
        let size = catalog.blobs.size(digest).or_else(|| Some(layer()?.plain.as_ref()?.size))?;
        let identity = layer().map(|layer| &layer.identity);
        let has_it = |image: &&ImageRecord| {
            image.origins.iter().any(|origin| origin.contents().any(|own| own == digest))
                || identity.is_some_and(|identity| image.layers.contains(identity))
        };
        let images: Vec<_> = catalog.images().filter(has_it).collect();
        (!images.is_empty()).then(|| describe(digest, size, &images))
    }

    /// Up to `length` bytes of [`Store::content`], and fewer only at its end.
    pub async fn read_content(
        &self,
        digest: &Digest,
        offset: u64,
        length: usize,
    ) -> Result<Vec<u8>> {
        let (store, held) = (self.clone(), self.require(digest)?);
        let left = usize::try_from(held.size().saturating_sub(offset));
        let mut bytes = vec![0; left.map_or(length, |left| left.min(length))];
        let read = spawn_blocking(move || store.read_at(&held, offset, &mut bytes).map(|()| bytes));
        read.await?.map_err(|error| Error::from(error).during(format!("cannot read {digest}")))
    }

    fn read_at(&self, held: &Held, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let (slot, size) = match held {
            _ if buffer.is_empty() => return Ok(()),
            Held::Layer { lease, size, .. } => (lease.slots()[0], *size),
            Held::Blob(blob) => {
                let mut file = self.0.disk.open_blob(&blob.digest)?;
                file.seek(SeekFrom::Start(offset))?;
                return file.read_exact(buffer);
            }
        };
        let parked = {
            let mut parked = lock(&self.0.parked);
            let found = parked.iter().position(|(of, at, _)| (*of, *at) == (slot, offset));
            found.and_then(|index| parked.remove(index))
        };
        let mut tar = match parked {
            Some((.., tar)) => tar,
            None => {
                let mut tar = Replay::open(&self.0.disk.layer(slot))?;
                tar.skip(offset).map(|_| tar)?
            }
        };
        tar.read_exact(buffer)?;
        let end = offset + buffer.len() as u64;
        if end < size {
            tar.close_file();
            let mut parked = lock(&self.0.parked);
            parked.push_front((slot, end, tar));
            parked.truncate(PARKED);
        }
        Ok(())
    }

    pub(crate) fn hold(&self, digest: &Digest) -> Option<Held> {
        self.hold_blob(digest).map(Held::Blob).or_else(|| self.hold_plain(digest))
    }

    pub(crate) fn require(&self, digest: &Digest) -> Result<Held> {
        self.hold(digest).ok_or_else(|| {
            let advice = "compressed layers are kept only by pulls with keep_layer_blobs = true";
            Error::new(ErrorKind::NotFound, format!("content {digest} not found; {advice}"))
        })
    }

    /// All of it, which fails at its end unless it has its digest. Blocks.
    pub(crate) fn open_content(&self, held: &Held) -> Result<Box<dyn Read + Send>> {
        let disk = &self.0.disk;
        Ok(match held {
            Held::Blob(blob) => Box::new(blob.digest.checked(disk.open_blob(&blob.digest)?)),
            Held::Layer { lease, digest, .. } => {
                Box::new(digest.checked(Replay::open(&disk.layer(lease.slots()[0]))?))
            }
        })
    }
}

fn describe(digest: &Digest, size: u64, images: &[&ImageRecord]) -> Content {
    let names = images.iter().flat_map(|image| &image.names);
    let names = names.filter_map(|name| name.split_once('@').or_else(|| name.rsplit_once(':')));
    let repositories: BTreeSet<_> = names.map(|(repository, _)| repository).collect();
    Content {
        digest: digest.clone(),
        size,
        stored_at: images.iter().map(|image| image.stored_at).min().unwrap_or(0),
        repositories: repositories.into_iter().map(Into::into).collect(),
    }
}
