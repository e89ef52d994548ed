//! All of a store's lazy pulls, and how they are taken up again after a restart.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::arrival::Ground;
use super::helper::Claim;
use super::steward::Steward;
use super::{Arrival, LazyFigures, Site};
use crate::error::Result;
use crate::store::{Identity, lock};
use crate::{Digest, Login, Store};

#[derive(Default)]
pub(crate) struct Arrivals {
    /// Whether the kernel does what is needed, and when that was found out.
    pub(super) probe: tokio::sync::Mutex<Option<(Instant, Result<()>)>>,
    /// By the digest of the manifest. One is added or removed only in that manifest's turn.
    pub(super) stewards: Mutex<HashMap<Digest, Arc<Steward>>>,
    /// The latest manifests that have failed, and why. They are pulled in full from then on.
    pub(super) faulty: Mutex<VecDeque<(Digest, String)>>,
    pub(super) figures: Mutex<LazyFigures>,
    /// Those found at opening. They are held until leases have been restored.
    restored: Mutex<Vec<(Arc<Steward>, Arrival)>>,
}

/// An image that an earlier daemon left arriving.
pub(crate) struct Resumed(Arc<Ground>);

impl Resumed {
    /// `None` if the site is only to be cleared away. Blocks.
    pub fn read(site: &Site) -> Result<Option<Self>> {
        Ok(site.read_plan()?.map(|plan| Self(Ground::new(site, plan))))
    }

    pub fn arrival(&self) -> Arrival {
        self.0.arrival()
    }
}

impl Store {
    /// They go on once leases have been restored.
    pub(crate) fn adopt_arrivals(&self, found: Vec<Resumed>) {
        for Resumed(ground) in found {
            let (manifest, arrival) = (ground.plan.manifest.clone(), ground.arrival());
            let claim = Claim::new(ground.site.clone(), self).into();
            let steward = Steward::new(self, ground, claim, Login::default());
            lock(&self.arrivals().stewards).insert(manifest, steward.clone());
            lock(&self.arrivals().restored).push((steward, arrival));
        }
    }

    pub(crate) fn resume_arrivals(&self) {
        let restored = std::mem::take(&mut *lock(&self.arrivals().restored));
        restored.into_iter().for_each(|(steward, _)| drop(steward.take_office(())));
    }

    /// The images found arriving that have no slots but these. One that only shares a slot that has
    /// landed is another's.
    pub(crate) fn arrivals_within(&self, keys: &[String]) -> Vec<Arrival> {
        let is_within = |it: &&Arrival| it.keys().all(|key| keys.iter().any(|own| own == key));
        lock(&self.arrivals().restored)
            .iter()
            .map(|(_, it)| it)
            .filter(is_within)
            .cloned()
            .collect()
    }

    /// The space that arriving images have set aside.
    pub(crate) fn reserved_bytes(&self) -> u64 {
        lock(&self.arrivals().stewards).values().map(|steward| steward.plan().bytes).sum()
    }

    /// What lazy pulls have come to.
    pub fn lazy_figures(&self) -> LazyFigures {
        let arriving = lock(&self.arrivals().stewards).len() as u64;
        LazyFigures { arriving, ..*lock(&self.arrivals().figures) }
    }

    /// Whoever starts, joins or ends the arrival of a manifest must have this.
    pub(crate) async fn turn_of(&self, manifest: &Digest) -> impl Send + use<> {
        self.turns().take(("lazy pulls".into(), Identity::DiffId(manifest.clone()))).await
    }
}
