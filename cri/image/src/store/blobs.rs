//! Content that is kept byte for byte: indexes, manifests, configurations, signatures, and on
//! request layers. A blob stays for as long as an image lists it or a [`Blob`] holds it.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::path::PathBuf;

use bytes::Bytes;
use tokio::task::spawn_blocking;

use super::{Scratch, Store, lock};
use crate::Digest;
use crate::error::{Error, Result};
use crate::limits::{self, Limit};
use crate::memory::Room;

/// A hold on a blob that the store has, or on one that is ready to be moved into it.
pub(crate) struct Blob {
    store: Store,
    pub digest: Digest,
    pub size: u64,
    staged: Option<Scratch>,
}

impl Store {
    /// The directory that holds `blobs/sha256/HEX`.
    pub fn blob_root(&self) -> PathBuf {
        self.0.disk.root().to_owned()
    }

    /// Holds a blob, if the store has it.
    pub(crate) fn hold_blob(&self, digest: &Digest) -> Option<Blob> {
        let mut catalog = self.catalog();
        let size = catalog.blobs.size(digest)?;
        catalog.blobs.hold(digest);
        Some(Blob { store: self.clone(), digest: digest.clone(), size, staged: None })
    }

    /// Takes a file whose content has been checked. Nothing shows until it is published.
    pub(crate) fn stage_file(&self, digest: Digest, size: u64, file: Scratch) -> Blob {
        self.catalog().blobs.hold(&digest);
        Blob { store: self.clone(), digest, size, staged: Some(file) }
    }

    /// The same for a document, which is not written if the store has it.
    pub(crate) async fn stage(&self, digest: &Digest, content: Bytes) -> Result<Blob> {
        let (store, digest) = (self.clone(), digest.clone());
        spawn_blocking(move || {
            if let Some(known) =
                store.hold_blob(&digest).filter(|_| store.0.disk.blob(&digest).exists())
            {
                return Ok(known);
            }
            let (scratch, mut file) = store.janitor().scratch_file()?;
            file.write_all(&content)
                .map_err(|error| Error::storage("write", scratch.path(), error))?;
            Ok(store.stage_file(digest, content.len() as u64, scratch))
        })
        .await?
    }

    /// A document that the store has, unless it is damaged.
    pub(crate) async fn document(&self, digest: &Digest, room: &Room) -> Result<Option<Vec<u8>>> {
        let Some(blob) = self.hold_blob(digest) else { return Ok(None) };
        limits::CONFIG.check(blob.size)?;
        room.make_for(blob.size).await;
        match spawn_blocking(move || blob.read(limits::CONFIG)).await? {
            Err(error) if !error.is_shortage() => {
                tracing::warn!(%error, "a stored document is damaged");
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    /// A blob's file is named by its content, so a pull may be putting it back at this very moment.
    pub(super) fn delete_blob(&self, digest: &Digest) -> Result<()> {
        // Its blocks are freed when this is closed, and not under the lock.
        let _file = self.0.disk.open_blob(digest);
        let _alone = lock(&self.0.blob_files);
        let is_wanted = self.catalog().blobs.is_held(digest);
        if is_wanted { Ok(()) } else { self.0.disk.remove_blob(digest) }
    }

    /// Has the next pull fetch a blob again.
    pub(super) fn note_lost(&self, digest: &Digest) {
        let _alone = lock(&self.0.blob_files);
        self.catalog().blobs.set_size(digest, None);
        if let Err(error) = self.0.disk.remove_blob(digest) {
            tracing::warn!(%error, "the verdict on a blob lasts only until the next start");
        }
    }
}

impl Blob {
    /// Syncs it and moves it into place. Its directory is synced with the image's record. Blocks.
    pub fn publish(&mut self) -> Result<()> {
        let Some(staged) = self.staged.take() else { return Ok(()) };
        let store = &self.store;
        let sync = std::fs::File::open(staged.path()).and_then(|file| file.sync_all());
        sync.map_err(|error| Error::storage("write", staged.path(), error))?;
        let _alone = lock(&store.0.blob_files);
        store.0.disk.add_blob(staged.path(), &self.digest)?;
        store.catalog().blobs.set_size(&self.digest, Some(self.size));
        Ok(())
    }

    /// All of a published blob. One that is damaged is dropped from the store. Blocks.
    pub fn read(&self, limit: Limit) -> Result<Vec<u8>> {
        limit.check(self.size)?;
        let read = || {
            let mut bytes = vec![0; self.size.try_into().unwrap_or(0)];
            self.store.0.disk.open_blob(&self.digest)?.read_exact(&mut bytes)?;
            self.digest.verify(&bytes).map(|()| bytes)
        };
        read().map_err(|error: Error| {
            if !error.is_shortage() {
                self.store.note_lost(&self.digest);
            }
            error.during(format!("cannot read the stored {}", self.digest))
        })
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        self.store.change(|catalog| catalog.blobs.release(&self.digest));
    }
}

/// Which blobs are needed, and which of those are on disk.
#[derive(Default)]
pub(super) struct Ledger {
    entries: HashMap<Digest, Entry>,
    unused: Vec<Digest>,
}

#[derive(Default)]
struct Entry {
    holds: usize,
    /// Absent until it is published, and once it is lost.
    size: Option<u64>,
}

impl Ledger {
    pub fn size(&self, digest: &Digest) -> Option<u64> {
        self.entries.get(digest)?.size
    }

    /// The space that a blob takes.
    pub fn bytes(&self, digest: &Digest) -> u64 {
        self.size(digest).map_or(0, |size| size.next_multiple_of(4096))
    }

    pub fn stored(&self) -> impl Iterator<Item = &Digest> {
        self.entries.iter().filter_map(|(digest, entry)| entry.size.map(|_| digest))
    }

    pub fn is_held(&self, digest: &Digest) -> bool {
        self.entries.contains_key(digest)
    }

    /// Takes note of a file. One that nothing holds is to be deleted.
    pub fn set_size(&mut self, digest: &Digest, size: Option<u64>) {
        match self.entries.get_mut(digest) {
            Some(entry) => entry.size = size,
            None => self.unused.push(digest.clone()),
        }
    }

    pub fn hold(&mut self, digest: &Digest) {
        self.entries.entry(digest.clone()).or_default().holds += 1;
    }

    pub fn release(&mut self, digest: &Digest) {
        let Some(entry) = self.entries.get_mut(digest) else { return };
        entry.holds -= 1;
        if entry.holds == 0 {
            self.entries.remove(digest);
            self.unused.push(digest.clone());
        }
    }

    pub fn take_unused(&mut self) -> Vec<Digest> {
        std::mem::take(&mut self.unused)
    }
}
