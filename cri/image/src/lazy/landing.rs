//! From downloaded blobs to an ordinary image. A layer is unpacked as in any pull, and gets its
//! place only if it is exactly what containers have been shown.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use super::metadata::{ESTARGZ_INDEX, Source};
use super::site::Missing;
use super::steward::Steward;
use crate::Progress;
use crate::error::{Error, Result};
use crate::layer::{Job, Shape, likeness};
use crate::limits::Budget;
use crate::store::{Blob, Identity, SOURCE};
use crate::work::{CancelOnDrop, on_own_thread};

/// The containers' own work goes first.
const NICENESS: i32 = 10;

/// Lands the layers that have not landed yet, from the bottom up.
pub(super) async fn land(steward: &Arc<Steward>) -> Result<()> {
    let (store, cancel) = (&steward.store, CancelOnDrop::default());
    let budget = Arc::new(Budget::new(steward.plan().limits));
    for (number, missing) in steward.plan().missing() {
        if store.identity_in(&steward.plan().layers[number].slot).is_some() {
            continue;
        }
        let job = Job {
            blob: missing.blob.clone(),
            shape: Shape::Layer(missing.diff_id.clone()),
            keeps_blob: false,
            janitor: store.janitor().clone(),
            budget: budget.clone(),
            lender: store.memory().lender(&cancel.0),
            progress: Progress::default().of_layer(&missing.blob.digest, missing.blob.size),
            _place: store.memory().admit_layer(SOURCE).await.into(),
        };
        let (steward, own) = (steward.clone(), missing.clone());
        let landed = on_own_thread("image-land", move || land_layer(&steward, number, own, job));
        landed.await.map_err(|error| error.during(format!("layer {}", missing.blob.digest)))?;
    }
    Ok(())
}

fn land_layer(steward: &Steward, number: usize, layer: Missing, job: Job) -> Result<()> {
    let (store, site, layers) = (&steward.store, &steward.ground.site, &steward.plan().layers);
    // It holds for this thread and for those that it starts.
    rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS).ok();
    davit_linux::error::found(fs::remove_file(site.reserve()))?;
    let (_place, cancel) = (job._place.clone(), job.lender.cancel.clone());
    let draft = job.run(Box::new(File::open(site.blob(number))?))?;

    let lowers = store.lease_slots(layers[..number].iter().rev().map(|layer| &*layer.slot));
    let survey = draft.finish(&lowers.dirs())?;
    let shown = site.meta().join(site.name(number));
    let promised = |path: &Path| Ok(Source::of(&shown.join(path))?.digest);
    let unshown = layer.is_estargz.then_some(ESTARGZ_INDEX);
    likeness::compare(&draft.parts().tree, &shown, &promised, unshown, &cancel)?;
    let identity = match draft.leans() {
        true => Identity::ChainId(layer.chain_id),
        false => Identity::DiffId(layer.diff_id),
    };
    store.fill_slot(&layers[number].slot, &draft, identity, survey)
}

/// Records the image under its true id, with the names that it has by now, if it is still listed.
pub(super) async fn commit(steward: &Arc<Steward>) -> Result<()> {
    let (store, plan, own) = (&steward.store, steward.plan(), steward.clone());
    let blobs = on_own_thread("image-publish", move || kept_blobs(&own)).await?;
    let layers: Option<_> =
        plan.layers.iter().map(|layer| store.identity_in(&layer.slot)).collect();
    let layers = layers.ok_or_else(|| Error::corrupt("one of its layers has gone"))?;
    store.confirm(plan.manifest.clone(), plan.config.clone(), layers, blobs).await
}

fn kept_blobs(steward: &Steward) -> Result<Vec<Blob>> {
    let (store, mut blobs) = (&steward.store, Vec::new());
    let keeps = store.options().keep_layer_blobs;
    for (number, layer) in steward.plan().layers.iter().enumerate().filter(|_| keeps) {
        match (store.hold_blob(&layer.blob), &layer.missing) {
            (None, Some(missing)) => {
                let (scratch, _) = store.janitor().scratch_file()?;
                fs::remove_file(scratch.path())?;
                fs::hard_link(steward.ground.site.blob(number), scratch.path())?;
                let mut blob = store.stage_file(layer.blob.clone(), missing.blob.size, scratch);
                blob.publish()?;
                blobs.push(blob);
            }
            (held, _) => blobs.extend(held),
        }
    }
    Ok(blobs)
}
