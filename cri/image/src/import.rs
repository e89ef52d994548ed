//! Brings one image from a registry or an archive into the store, its layers side by side.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use tokio::sync::{Semaphore, SetOnce};

use crate::config::ImageConfig;
use crate::error::{Error, Result};
use crate::layer::{Draft, Job};
use crate::limits::{self, Budget};
use crate::manifest::{Descriptor, Document, Manifest};
use crate::memory::{Place, Room};
use crate::progress::{LayerProgress, Phase};
use crate::store::{Identity, ImageRecord};
use crate::work::{CancelOnDrop, on_own_thread};
use crate::{Digest, Image, Lease, Progress, Store};

/// Where an image's content comes from. What it returns has been checked against its digest.
pub(crate) trait Source: Sync {
    /// Sources of one name share the work on a layer.
    fn name(&self) -> &str;
    fn room(&self) -> &Room;
    fn manifest(&self, descriptor: &Descriptor) -> impl Future<Output = Result<Vec<u8>>> + Send;
    fn config(&self, descriptor: &Descriptor) -> impl Future<Output = Result<Vec<u8>>> + Send;
    fn layer(
        &self,
        descriptor: &Descriptor,
        job: Job,
    ) -> impl Future<Output = Result<Draft>> + Send;
}

/// Follows indexes down to the manifest for this machine.
pub(crate) async fn descend(source: &impl Source, mut document: Document) -> Result<Manifest> {
    let mut depth = 0;
    loop {
        let entry = match document {
            Document::Manifest(manifest) => return Ok(*manifest),
            Document::Index(entry) => entry,
        };
        depth += 1;
        limits::INDEX_DEPTH.check(depth)?;
        let entry = entry?;
        limits::MANIFEST.check(entry.size)?;
        document = source.room().parse(source.manifest(&entry).await?, Document::parse).await?;
    }
}

/// Stores the image that `manifest` describes, under `names`.
pub(crate) async fn import(
    store: &Store,
    source: &impl Source,
    manifest: Manifest,
    names: BTreeSet<String>,
    progress: &Progress,
) -> Result<Image> {
    limits::CONFIG.check(manifest.config.size)?;
    let config = source.config(&manifest.config).await.map_err(|e| e.during("configuration"))?;
    let config = Bytes::from(config);
    let ImageConfig { run, diff_ids } =
        source.room().parse(config.clone(), ImageConfig::parse).await?;
    let import = Import {
        store,
        source,
        layers: plan(manifest.layers, diff_ids, progress)?,
        slots: Semaphore::new(store.options().parallel_layers.clamp(1, 64)),
        budget: Arc::new(Budget::new(store.options().limits)),
        cancel: CancelOnDrop::default(),
    };
    try_join_all((0..import.layers.len()).map(|index| import.provide(index))).await?;

    let stored = import.layers.into_iter().filter_map(|layer| layer.stored.into_inner());
    let (layers, leases) = stored.unzip();
    // The record holds the configuration as a string, with escapes.
    let _room = source.room().lend(3 * config.len()).await;
    let document = String::from_utf8(config.into());
    let document =
        Some(document.unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into()));
    let (id, config) = (manifest.config.digest, Arc::new(run));
    let record = ImageRecord { id, names, serial: 0, size: 0, layers, config, document };
    store.commit(record, leases).await
}

struct Import<'a, S> {
    store: &'a Store,
    source: &'a S,
    /// Bottom first.
    layers: Vec<Layer>,
    slots: Semaphore,
    budget: Arc<Budget>,
    cancel: CancelOnDrop,
}

struct Layer {
    blob: Descriptor,
    diff_id: Digest,
    chain_id: Digest,
    progress: LayerProgress,
    stored: SetOnce<(Identity, Lease)>,
}

fn plan(blobs: Vec<Descriptor>, diff_ids: Vec<Digest>, progress: &Progress) -> Result<Vec<Layer>> {
    if blobs.len() != diff_ids.len() {
        let (blobs, diff_ids) = (blobs.len(), diff_ids.len());
        let message = format!("the manifest has {blobs} layers, the configuration {diff_ids}");
        return Err(Error::corrupt(message));
    }
    let mut layers: Vec<Layer> = Vec::new();
    for (blob, diff_id) in blobs.into_iter().zip(diff_ids) {
        let chain_id = match layers.last() {
            Some(below) => below.chain_id.chained(&diff_id),
            None => diff_id.clone(),
        };
        let progress = progress.of_layer(&blob.digest, blob.size);
        progress.report(Phase::Waiting);
        layers.push(Layer { blob, diff_id, chain_id, progress, stored: SetOnce::new() });
    }
    Ok(layers)
}

impl<S: Source> Import<'_, S> {
    async fn provide(&self, index: usize) -> Result<()> {
        let layer = &self.layers[index];
        let (stored, phase) = (self.find_or_make(layer, &self.layers[..index]).await)
            .map_err(|error| error.during(format!("layer {}", layer.blob.digest)))?;
        layer.stored.set(stored).ok();
        layer.progress.report(phase);
        Ok(())
    }

    /// Turns cannot deadlock. The holder of a diff id's turn waits for no other turn, and the
    /// holder of a chain id's waits only for that and for shorter chains. The source is part of a
    /// turn's key, or a slow registry could hold up pulls from all others.
    async fn find_or_make(
        &self,
        layer: &Layer,
        below: &[Layer],
    ) -> Result<((Identity, Lease), Phase)> {
        let alone = Identity::DiffId(layer.diff_id.clone());
        let leaning = Identity::ChainId(layer.chain_id.clone());
        let find = |id: &Identity| Some(((id.clone(), self.store.lease_layer(id)?), Phase::Reused));
        let turn = |id: &Identity| self.store.turns().take((self.source.name().into(), id.clone()));

        let _chain_turn = turn(&leaning).await;
        if let Some(found) = find(&leaning) {
            return Ok(found);
        }
        let diff_turn = turn(&alone).await;
        if let Some(found) = find(&alone) {
            return Ok(found);
        }
        let (draft, place) = self.unpack(layer).await?;
        if !draft.leans() {
            return Ok((self.publish(draft, place, alone, Vec::new()).await?, Phase::Done));
        }
        // The layers beneath may be waiting for either.
        drop((diff_turn, place));
        for lower in below {
            lower.stored.wait().await;
        }
        let place = self.place().await;
        let lowers = below.iter().rev().filter_map(|lower| Some(lower.stored.get()?.1.clone()));
        let lowers = lowers.collect();
        Ok((self.publish(draft, place, leaning, lowers).await?, Phase::Done))
    }

    async fn place(&self) -> Arc<Place> {
        self.store.memory().admit_layer(self.source.name()).await.into()
    }

    async fn unpack(&self, layer: &Layer) -> Result<(Draft, Arc<Place>)> {
        let _slot = self.slots.acquire().await;
        let place = self.place().await;
        let job = Job {
            diff_id: layer.diff_id.clone(),
            janitor: self.store.janitor().clone(),
            budget: self.budget.clone(),
            lender: self.store.memory().lender(&self.cancel.0),
            progress: layer.progress.clone(),
            _place: place.clone(),
        };
        // Boxed, so that the layers which still wait take little memory.
        Ok((Box::pin(self.source.layer(&layer.blob, job)).await?, place))
    }

    async fn publish(
        &self,
        draft: Draft,
        place: Arc<Place>,
        id: Identity,
        lowers: Vec<Lease>,
    ) -> Result<(Identity, Lease)> {
        let store = self.store.clone();
        let publish = move || {
            let (_place, lowers) = (place, lowers);
            let dirs: Vec<PathBuf> = lowers.iter().flat_map(Lease::dirs).collect();
            let lease = store.publish(&draft, id.clone(), &dirs)?;
            Ok(((id, lease), draft))
        };
        // The draft goes last, even if no one is waiting, so that `Store::settle` covers the lease.
        on_own_thread("image-publish", publish).await.map(|(stored, _draft)| stored)
    }
}
