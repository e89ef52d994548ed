//! Checks an image's layers against the surveys taken when they were made.

use std::path::PathBuf;

use tokio::task::spawn_blocking;

use super::disk::Slot;
use super::{Lease, Store, no_such_image};
use crate::error::Result;
use crate::layer::survey::Survey;
use crate::work::{CancelOnDrop, on_own_thread};

/// A layer that is no longer as it was unpacked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    /// The layer's directory.
    pub dir: PathBuf,
    /// What is wrong with it.
    pub reason: String,
}

impl Store {
    /// Reads all of an image's layers and returns the damaged ones. They stay in use until the next
    /// pull or load of an image that has them, which replaces them.
    pub async fn verify(&self, name: &str) -> Result<Vec<Damage>> {
        let (_, lease) = self.lease(name).ok_or_else(|| no_such_image(name))?;
        let mut damage = Vec::new();
        for &slot in lease.slots() {
            let reason = self.examine(slot).await?;
            self.mark(&lease, slot, reason.is_some()).await?;
            damage.extend(reason.map(|reason| Damage { dir: self.0.disk.tree(slot), reason }));
        }
        Ok(damage)
    }

    /// The part of [`Store::verify`] that is cheap enough for every pull: are the layers there?
    pub(crate) async fn notice_missing(&self, lease: Lease) -> Result<()> {
        let (disk, mut slots) = (self.0.disk.clone(), lease.slots().to_vec());
        let missing = spawn_blocking(move || {
            slots.retain(|slot| !disk.tree(*slot).is_dir());
            slots
        });
        for slot in missing.await? {
            self.mark(&lease, slot, true).await?;
        }
        Ok(())
    }

    /// What is wrong with a layer. A shortage on the node is an error, and no verdict.
    async fn examine(&self, slot: Slot) -> Result<Option<String>> {
        let Some(stored) = self.catalog().record(slot).map(|it| it.survey) else { return Ok(None) };
        let place = self.0.memory.admit_layer("the store").await;
        let loan = self.0.memory.lend(Survey::memory(stored.inodes)).await;
        let on_drop = CancelOnDrop::default();
        let (dir, cancel) = (self.0.disk.tree(slot), on_drop.0.clone());
        on_own_thread("image-verify", move || {
            let _memory = (place, loan);
            match Survey::take(&dir, None, &cancel) {
                Ok(now) => Ok(stored.damage(&now).map(str::to_owned)),
                Err(error) if error.is_shortage() => {
                    Err(error.during(format!("cannot read {dir:?}")))
                }
                Err(error) => Ok(Some(format!("it cannot be read: {error}"))),
            }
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
