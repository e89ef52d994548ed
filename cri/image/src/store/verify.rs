//! Checks an image's layers against the surveys taken when they were made, and its content
//! against its digests.

use std::collections::BTreeSet;
use std::io::{self, BufReader};
use std::path::PathBuf;

use tokio::task::spawn_blocking;

use super::disk::Slot;
use super::record::LayerRecord;
use super::{Held, ImageRecord, Lease, Origin, SOURCE, Store, no_such_image};
use crate::Digest;
use crate::error::{Error, Result};
use crate::layer::recipe::{Parts, Replay};
use crate::layer::stream::CHUNK;
use crate::layer::survey::Survey;
use crate::work::{Cancel, CancelOnDrop, on_own_thread};

/// A layer or a blob that is no longer as it was stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    /// The layer's directory, or the blob's file.
    pub dir: PathBuf,
    /// What is wrong with it.
    pub reason: String,
}

impl Store {
    /// Reads all of an image's layers and blobs, and returns the damaged ones. The next pull or
    /// load of an image that has them replaces them. Until then such a layer stays in use.
    pub async fn verify(&self, name: &str) -> Result<Vec<Damage>> {
        let (image, lease) = self.lease(name).ok_or_else(|| no_such_image(name))?;
        let mut damage = Vec::new();
        for &slot in lease.slots() {
            let reason = self.examine(slot).await?;
            self.mark(&lease, slot, reason.is_some()).await?;
            damage.extend(reason.map(|reason| Damage { dir: self.0.disk.tree(slot), reason }));
        }
        let record = self.catalog().get(&image.id).cloned();
        let origins = record.iter().flat_map(|record| &record.origins);
        // Of what an earlier release stored, only signatures can have been kept since.
        let origins = origins.filter(|origin| !origin.blobs.is_empty());
        for digest in origins.flat_map(Origin::contents).collect::<BTreeSet<_>>() {
            let reason = self.examine_blob(digest).await?;
            damage.extend(reason.map(|reason| Damage { dir: self.0.disk.blob(digest), reason }));
        }
        Ok(damage)
    }

    /// The part of [`Store::verify`] that is cheap enough for every pull: is it all there?
    pub(crate) async fn notice_missing(&self, id: &Digest) -> Result<()> {
        let Some((_, lease)) = self.lease(&id.to_string()) else { return Ok(()) };
        let (store, id, mut slots) = (self.clone(), id.clone(), lease.slots().to_vec());
        let missing = spawn_blocking(move || {
            let (disk, record) = (&store.0.disk, store.catalog().get(&id).cloned());
            let blobs = record.iter().flat_map(ImageRecord::blobs);
            blobs.filter(|blob| !disk.blob(blob).exists()).for_each(|blob| store.note_lost(blob));
            slots.retain(|slot| {
                let has_recipe = store.catalog().record(*slot).is_some_and(|it| it.plain.is_some());
                let Parts { tree, recipe, .. } = disk.layer(*slot);
                !tree.is_dir() || (has_recipe && !recipe.exists())
            });
            slots
        });
        for slot in missing.await? {
            self.mark(&lease, slot, true).await?;
        }
        Ok(())
    }

    async fn examine_blob(&self, digest: &Digest) -> Result<Option<String>> {
        let Some(blob) = self.hold_blob(digest) else { return Ok(Some("it is missing".into())) };
        let (place, on_drop) = (self.0.memory.admit_layer(SOURCE).await, CancelOnDrop::default());
        let (store, digest, cancel) = (self.clone(), digest.clone(), on_drop.0.clone());
        on_own_thread("image-verify", move || {
            let (_place, blob) = (place, Held::Blob(blob));
            let read = |content| Ok(io::copy(&mut cancel.reader(content), &mut io::sink())?);
            let reason = verdict(store.open_content(&blob).and_then(read).map(|_| None), &cancel)?;
            reason.iter().for_each(|_| store.note_lost(&digest));
            Ok(reason)
        })
        .await
    }

    /// What is wrong with a layer.
    async fn examine(&self, slot: Slot) -> Result<Option<String>> {
        let Some(stored) = self.catalog().record(slot).cloned() else { return Ok(None) };
        let place = self.0.memory.admit_layer(SOURCE).await;
        let loan = self.0.memory.lend(Survey::memory(stored.survey.inodes)).await;
        let on_drop = CancelOnDrop::default();
        let (parts, cancel) = (self.0.disk.layer(slot), on_drop.0.clone());
        on_own_thread("image-verify", move || {
            let _memory = (place, loan);
            verdict(fault_in(&parts, &stored, &cancel), &cancel)
        })
        .await
    }

    async fn mark(&self, lease: &Lease, slot: Slot, damaged: bool) -> Result<()> {
        let record = self.catalog().record(slot).filter(|it| it.damaged != damaged).cloned();
        let Some(mut record) = record else { return Ok(()) };
        record.damaged = damaged;
        let lease = lease.clone();
        self.write(move |store| {
            let _lease = lease;
            if let Err(error) = store.0.disk.write_layer(slot, &record) {
                tracing::warn!(%error, "the verdict on a layer lasts only until the next start");
            }
            store.change(|catalog| catalog.set_layer(slot, record));
            Ok(())
        })
        .await
    }
}

fn fault_in(parts: &Parts, stored: &LayerRecord, cancel: &Cancel) -> Result<Option<String>> {
    if let Some(fault) = stored.survey.damage(&Survey::take(&parts.tree, None, cancel)?) {
        return Ok(Some(fault.into()));
    }
    if let Some(plain) = &stored.plain {
        let mut tar = cancel.reader(plain.digest.checked(Replay::open(parts)?));
        let written = io::copy(&mut BufReader::with_capacity(CHUNK, &mut tar), &mut io::sink());
        written.map_err(|error| Error::from(error).during("its tar"))?;
    }
    Ok(None)
}

/// A shortage on the node is an error, and no verdict.
fn verdict(examined: Result<Option<String>>, cancel: &Cancel) -> Result<Option<String>> {
    cancel.check()?;
    match examined {
        Err(error) if !error.is_shortage() => Ok(Some(format!("it cannot be read: {error}"))),
        other => other.map_err(|error| error.during("cannot read the store")),
    }
}
