//! From a manifest to an image that containers can use, or to the reason why it has to wait for an
//! ordinary pull.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;

use super::helper::Claim;
use super::metadata::{self, Indexed, Layer, Locator};
use super::site::{Missing, Plan, Planned, allocate};
use super::steward::Steward;
use super::{Arrival, Site};
use crate::error::{Error, Result};
use crate::import::{Contents, Import};
use crate::manifest::Descriptor;
use crate::registry::Registry;
use crate::store::{Identity, lock};
use crate::work::{CancelOnDrop, on_own_thread};
use crate::{Digest, Lease, Limits, Login, Reference, Store, limits};

/// So many indexes are fetched at a time.
const SIDE_BY_SIDE: usize = 8;

/// One pull's try at being lazy.
pub(crate) struct Attempt<'a> {
    pub store: &'a Store,
    pub registry: &'a Registry,
    pub manifest: &'a Digest,
    pub contents: &'a Contents,
}

enum Part {
    Stored(Lease),
    Missing(Box<(Missing, Locator)>),
}

/// A site that has its metadata, and room for all the rest.
struct Prepared {
    claim: Arc<Claim>,
    parts: Vec<Part>,
    bytes: u64,
    limits: Limits,
}

impl Store {
    /// What a lazy pull would do with an image, or why it would be an ordinary one. Nothing is kept.
    pub async fn judge_lazy(&self, reference: &Reference, login: &Login) -> Result<String> {
        let registry = Registry::new(self, reference, login).await?;
        let mut import = Import::new(self, &registry, false);
        let manifest = import.resolve(registry.resolve().await?).await?;
        let contents = import.configure(manifest).await?;
        let manifest = &import.manifest()?;
        let attempt = Attempt { store: self, registry: &registry, manifest, contents: &contents };
        if let Some(steward) = attempt.steward()? {
            let trouble = steward.ground.news.borrow().trouble.clone();
            let trouble = trouble.map(|trouble| format!(", but is held up: {trouble}"));
            return Ok(format!("it is arriving now{}", trouble.unwrap_or_default()));
        }
        Ok(match attempt.prepare().await? {
            None => "the node has all of its layers".into(),
            Some(Prepared { parts, .. }) => {
                let missing = parts.iter().filter(|part| matches!(part, Part::Missing(_))).count();
                format!(
                    "containers would start while {missing} of its {} layers arrive",
                    parts.len()
                )
            }
        })
    }
}

impl Attempt<'_> {
    /// `None` if the pull is to be an ordinary one. Otherwise the caller must keep the second value
    /// until it has recorded the image, so that the arrival cannot end meanwhile.
    pub async fn run(self, login: &Login) -> Option<(Arrival, impl Send + use<>)> {
        let begin = async {
            // Pulls from one repository prepare once, but the manifest's turn waits for no registry.
            let key = (self.by_digest(), Identity::DiffId(self.manifest.clone()));
            let (_first, mut prepared) = (self.store.turns().take(key).await, None);
            loop {
                let turn = self.store.turn_of(self.manifest).await;
                if let Some(steward) = self.steward()? {
                    return Ok(Some((steward.join(login), turn)));
                } else if let Some((prepared, download)) = prepared {
                    let steward = self.launch(prepared, login).await?;
                    return Ok(Some((steward.take_office(download), turn)));
                }
                drop(turn);
                let Some(site) = self.prepare().await? else { return Ok(None) };
                prepared = Some((site, self.store.admit_download().await));
            }
        };
        begin.await.unwrap_or_else(|why: Error| {
            lock(&self.store.arrivals().figures).declined += 1;
            tracing::info!(image = %self.reference(), %why, "pulling in full");
            None
        })
    }

    fn reference(&self) -> &Reference {
        &self.registry.repository.reference
    }

    fn by_digest(&self) -> String {
        self.reference().at(self.manifest.clone()).to_string()
    }

    /// One that fetches from elsewhere is not joined, or a slow registry could hold up others' images.
    fn steward(&self) -> Result<Option<Arc<Steward>>> {
        let arrivals = self.store.arrivals();
        if let Some((_, why)) = lock(&arrivals.faulty).iter().find(|(it, _)| it == self.manifest) {
            return Err(Error::corrupt(format!("a lazy pull of it has failed: {why}")));
        }
        match lock(&arrivals.stewards).get(self.manifest) {
            Some(other) if other.plan().reference != self.by_digest() => {
                Err(Error::unavailable("it is arriving from another repository"))
            }
            found => Ok(found.cloned()),
        }
    }

    /// `None` if no layer is missing.
    async fn prepare(&self) -> Result<Option<Prepared>> {
        let mut parts = self.parts()?;
        if parts.iter().all(|part| matches!(part, Part::Stored(_))) {
            return Ok(None);
        }
        limits::LAZY_LAYERS.check(parts.len())?;
        limits::ARRIVALS.check(lock(&self.store.arrivals().stewards).len() + 1)?;
        let blobs =
            self.contents.layers.iter().fold(0, |sum: u64, blob| sum.saturating_add(blob.size));
        limits::Budget::new(self.store.options().limits).bytes.foresee(blobs)?;
        self.store.probe_lazy_pulls().await?;

        let store = self.store.clone();
        let claim = Arc::new(spawn_blocking(move || Claim::create(&store)).await??);
        // One place holds the buffers of all these connections.
        let place = self.store.memory().admit_layer(self.reference().registry()).await;
        let layers =
            parts.iter().enumerate().map(|(number, part)| self.layer(&claim, number, part));
        let layers: Vec<_> =
            stream::iter(Vec::from_iter(layers)).buffered(SIDE_BY_SIDE).try_collect().await?;
        drop(place);

        let (cancel, limits, own) =
            (CancelOnDrop::default(), self.store.options().limits, claim.clone());
        let lender = self.store.memory().lender(&cancel.0);
        let summary = on_own_thread("image-index", move || {
            let summary =
                metadata::write(&layers, limits, &lender, File::create_new(own.site.image())?)?;
            allocate(&own.site.reserve(), summary.bytes).map(|_| summary)
        });
        let (summary, mut bytes) = (summary.await?, 0);
        for (part, landmark) in parts.iter_mut().zip(summary.landmarks) {
            if let Part::Missing(missing) = part {
                (missing.0.landmark, bytes) = (landmark, bytes + missing.0.blob.size);
            }
        }
        Ok(Some(Prepared { claim, parts, bytes: bytes + summary.bytes, limits: summary.limits }))
    }

    /// Bottom first.
    fn parts(&self) -> Result<Vec<Part>> {
        if self.contents.run.is_none() {
            return Err(Error::corrupt("it is an artifact"));
        }
        let part = |(number, (diff_id, chain_id)): (usize, _)| {
            let blob = &self.contents.layers[number].digest;
            self.part(number, diff_id, chain_id).map_err(|it| it.during(format!("layer {blob}")))
        };
        self.contents.ids().enumerate().map(part).collect()
    }

    fn part(&self, number: usize, diff_id: Digest, chain_id: Digest) -> Result<Part> {
        let (store, blob) = (self.store, self.contents.layers[number].bare());
        let identities = [Identity::ChainId(chain_id.clone()), Identity::DiffId(diff_id.clone())];
        if let Some(lease) = identities.iter().find_map(|id| store.lease_tar(id, &diff_id)) {
            if store.options().keep_layer_blobs && store.hold_blob(&blob.digest).is_none() {
                return Err(Error::corrupt("the node has its tree, but not the blob to keep"));
            }
            return Ok(Part::Stored(lease));
        }
        let locator = self.contents.indexes[number].clone()?;
        let (landmark, is_estargz) = (0, locator.is_estargz());
        Ok(Part::Missing(
            (Missing { blob, diff_id, chain_id, landmark, is_estargz }, locator).into(),
        ))
    }

    /// Makes room for a missing layer's blob, and fetches the index to its place there.
    async fn layer(&self, claim: &Arc<Claim>, number: usize, part: &Part) -> Result<Layer> {
        let (blob, mut locator) = match part {
            Part::Stored(lease) => return Ok(Layer::Stored(lease.dirs().swap_remove(0))),
            Part::Missing(missing) => (&self.contents.layers[number], missing.1.clone()),
        };
        let fetch = async {
            let (own, size) = (claim.clone(), blob.size);
            let file =
                Arc::new(spawn_blocking(move || allocate(&own.site.part(number), size)).await??);
            self.fetch(blob, &locator, &file).await?;
            if locator.is_estargz() {
                let own = file.clone();
                locator =
                    spawn_blocking(move || locator.follow_footer(&own).map(|()| locator)).await??;
                self.fetch(blob, &locator, &file).await?;
            }
            let (name, blob) = (claim.site.name(number), blob.digest.clone());
            Ok(Layer::Indexed(Indexed { name, blob, locator, file }.into()))
        };
        fetch.await.map_err(|error: Error| error.during(format!("the index of {}", blob.digest)))
    }

    async fn fetch(&self, blob: &Descriptor, index: &Locator, file: &Arc<File>) -> Result<()> {
        let write = |offset, bytes: bytes::Bytes| {
            let file = file.clone();
            async move { Ok(spawn_blocking(move || file.write_all_at(&bytes, offset)).await??) }
        };
        self.registry.repository.read_range(blob, index.range.clone(), write).await
    }

    async fn launch(&self, prepared: Prepared, login: &Login) -> Result<Arc<Steward>> {
        let Prepared { claim, parts, bytes, limits } = prepared;
        let (store, login) = (self.store.clone(), login.clone());
        let (manifest, config) = (self.manifest.clone(), self.contents.config.clone());
        let reference = self.by_digest();
        let blobs: Vec<_> = self.contents.layers.iter().map(|blob| blob.digest.clone()).collect();
        on_own_thread("image-launch", move || {
            let (mut layers, mut leases) = (Vec::new(), Vec::new());
            for (number, (part, blob)) in parts.into_iter().zip(blobs).enumerate() {
                let (lease, missing) = match part {
                    Part::Stored(lease) => (lease, None),
                    Part::Missing(missing) => {
                        (reserve_slot(&store, &claim.site, number)?, Some(missing.0))
                    }
                };
                layers.push(Planned { slot: lease.keys().swap_remove(0), blob, missing });
                leases.push(lease);
            }
            let plan = Plan { reference, manifest, config, layers, bytes, limits };
            claim.site.write_plan(&plan)?;
            claim.site.mount_metadata()?;
            Steward::launch(&store, claim, plan, login)
        })
        .await
    }
}

fn reserve_slot(store: &Store, site: &Site, number: usize) -> Result<Lease> {
    store.reserve_slot(&format!("../trees/{}/{}", site.key, site.name(number)))
}
