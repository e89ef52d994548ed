//! Checks an image's layers against the surveys taken when they were made.

use std::path::{Path, PathBuf};

use tokio::task::spawn_blocking;

use super::disk::Slot;
use super::{Lease, Store, lock, no_such_image};
use crate::error::Result;
use crate::layer::survey::Survey;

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
        self.verify_where(lease, |_| true).await
    }

    /// The part of [`Store::verify`] that is cheap enough for every pull: are the layers there?
    pub(crate) async fn notice_missing(&self, lease: Lease) -> Result<()> {
        self.verify_where(lease, |dir| !dir.is_dir()).await.map(drop)
    }

    async fn verify_where(&self, lease: Lease, suspect: fn(&Path) -> bool) -> Result<Vec<Damage>> {
        let store = self.clone();
        let verify = move || {
            let slots = lease.slots().iter().filter(|slot| suspect(&store.0.disk.tree(**slot)));
            slots.filter_map(|slot| store.verify_layer(*slot)).collect()
        };
        Ok(spawn_blocking(verify).await?)
    }

    fn verify_layer(&self, slot: Slot) -> Option<Damage> {
        let dir = self.0.disk.tree(slot);
        let mut record = self.catalog().record(slot)?.clone();
        let reason = match Survey::take(&dir, None) {
            Ok(now) => record.survey.damage(&now).map(str::to_owned),
            Err(error) => Some(format!("it cannot be read: {error}")),
        };
        if record.damaged != reason.is_some() {
            let _writing = lock(&self.0.writing);
            record.damaged = reason.is_some();
            if let Err(error) = self.0.disk.write_layer(slot, &record) {
                tracing::warn!(%error, "the verdict on a layer lasts only until the next start");
            }
            self.change(|catalog| catalog.set_layer(slot, record));
        }
        reason.map(|reason| Damage { dir, reason })
    }
}
