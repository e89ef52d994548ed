//! Finding again what an earlier daemon left, however it ended.
//!
//! Everything that lists and statuses need is read before the socket opens. Whatever could be
//! slow, such as calling a sandbox or a CNI plugin, happens afterwards in the background.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use futures_util::future::join_all;

use super::announce::Told;
use super::records::{ContainerRecord, Phase, PodRecord};
use super::unfinished::{Hold, name_of};
use super::{Container, Node, Pod, State, run};
use crate::fault::{persevere, report};
use crate::id::{ContainerId, Id, PodId};
use crate::layout::{self, Layout};
use crate::memory::RECORDS;
use crate::request::PodRequest;
use crate::trace::Tracer;
use crate::{record, sandbox};

/// Every id that has left a trace, with its record if it has a sound one.
pub struct Stored {
    pods: Vec<(PodId, Option<PodRecord>)>,
    containers: Vec<(ContainerId, Option<ContainerRecord>)>,
}

/// What was found, and cannot be listed.
#[derive(Default)]
struct Unlisted {
    half_made: Vec<(Arc<Pod>, Option<Hold>)>,
    /// These have no record.
    pods: Vec<(Arc<Pod>, Option<Hold>)>,
    containers: Vec<Arc<Container>>,
}

/// It changes nothing, so that what a newer release left is refused untouched.
pub fn read(layout: &Layout) -> Result<Stored> {
    let pods = read_all::<_, PodRecord>(&layout.pod_places(), |id| layout.pod_record(id))?;
    for (id, record) in &pods {
        sandbox::check_version(id, record.as_ref().map_or(0, |record| record.sandbox_version))?;
    }
    let containers = read_all(&layout.container_places(), |id| layout.container_record(id))?;
    Ok(Stored { pods, containers })
}

fn read_all<const KIND: char, R: prost::Message + Default>(
    dirs: &[PathBuf],
    path: impl Fn(&Id<KIND>) -> PathBuf,
) -> Result<Vec<(Id<KIND>, Option<R>)>> {
    let ids = layout::ids(dirs)?.into_iter();
    ids.map(|id| record::read(&path(&id)).map(|record| (id, record))).collect()
}

pub fn recover(node: &'static Node, Stored { pods, containers }: Stored) -> Result<()> {
    // A kill between a record's write and its rename leaves a draft.
    let files = node.layout.pod_places().map(|dir| layout::entries(&dir)).into_iter().flatten();
    let mut drafts = files.filter(|path| path.extension().is_some_and(|kind| kind == "new"));
    drafts.try_for_each(|path| layout::remove_file(&path))?;

    let mut unlisted = Unlisted::default();
    for (id, record) in pods {
        let Some(record) = record else {
            record::set_aside(&node.layout.pod_record(&id));
            let pod = stand_in(node, id);
            let hold = pod.link.owner().and_then(|name| node.unfinished.hold(name));
            unlisted.pods.push((pod, hold));
            continue;
        };
        match Arc::new(Pod::restore(node, id, record)?) {
            pod if pod.phase() == Phase::Starting => {
                let hold = node.unfinished.hold(name_of(&pod.request.metadata));
                unlisted.half_made.push((pod, hold));
            }
            pod => list_pod(node, pod)?,
        }
    }
    for (id, record) in containers {
        let pod = record.as_ref().and_then(|record| node.pods.get(&record.pod_id).ok());
        match record.zip(pod) {
            Some((record, pod)) => list_container(node, id, record, pod)?,
            None => {
                let pod = stand_in(node, PodId::random()?);
                let (record, memory) = (ContainerRecord::default(), RECORDS.seize(0));
                unlisted.containers.push(Container::new(node, id, pod, record, memory));
            }
        }
    }
    // Only now, so that a pod whose sandbox has broken knows all its containers.
    node.pods.all().into_iter().for_each(|pod| drop(tokio::spawn(pod.watch())));
    tokio::spawn(clear_away(node, unlisted));
    let mut old = node.containers.all();
    old.retain(|container| container.record().boot_id != node.host.boot_id);
    tokio::spawn(discard_writes(old));
    Ok(())
}

/// A pod of which only the id is known. It may have anything that a pod can have.
fn stand_in(node: &'static Node, id: PodId) -> Arc<Pod> {
    let (mut request, trace) = (PodRequest::default(), Tracer::new(id.clone(), Default::default()));
    request.isolation.network = true;
    Arc::new(Pod::new(node, id, request, None, trace, RECORDS.seize(0)))
}

fn list_pod(node: &Node, pod: Arc<Pod>) -> Result<()> {
    if pod.boot_id != node.host.boot_id || !pod.sandbox.find()? {
        pod.enter(Phase::NotReady);
    }
    let is_over = !pod.is_ready() && pod.link.added().is_empty();
    pod.told.reach(if is_over { Told::Stopped } else { Told::Made });
    node.pod_names.restore(pod.request.name(), pod.id.clone());
    node.pods.insert(pod.id.clone(), pod);
    Ok(())
}

fn list_container(
    node: &'static Node,
    id: ContainerId,
    record: ContainerRecord,
    pod: Arc<Pod>,
) -> Result<()> {
    let same_boot = record.boot_id == node.host.boot_id;
    let memory = RECORDS.seize(Container::weight(&record));
    let container = Container::new(node, id, pod, record, memory);
    node.container_names.restore(container.name(), container.id.clone());
    container.note_true_image_id();
    node.list_container(&container);

    let recorded_start = container.state().running().is_some();
    let recorded_exit = container.state().exit().is_some();
    container.told.reach(if recorded_exit { Told::Stopped } else { Told::Made });
    if !same_boot {
        container.conclude("the node rebooted")?;
    } else {
        container.advance(container.task.recorded());
        if container.was_asked_to_start() {
            container.advance(State::Unknown);
        }
    }
    match container.state() {
        State::Created | State::Unknown => drop(tokio::spawn(container.find_out())),
        _ if recorded_exit => {}
        _ => drop(tokio::spawn(container.monitor(recorded_start))),
    }
    Ok(())
}

/// One at a time, which leaves the disk to the pods that are starting. What cannot be deleted now
/// goes with its container.
async fn discard_writes(of_an_earlier_boot: Vec<Arc<Container>>) {
    for container in of_an_earlier_boot {
        let _not_removed = container.lifecycle.lock().await;
        let deleted = container.blocking(|own| own.root.discard_writes()).await;
        report(&container.id, "delete the writable layer", deleted);
    }
}

async fn clear_away(node: &'static Node, unlisted: Unlisted) {
    let Unlisted { half_made, pods, containers } = unlisted;
    let unrecorded = async {
        for container in containers {
            container.discard("remove a container that has no record").await;
        }
        node.storage.images.collect_garbage();
        join_all(pods.into_iter().map(|(pod, hold)| undo_unrecorded(node, pod, hold))).await
    };
    // These had no containers yet, and the kubelet's retries wait for them.
    let rollbacks = half_made.into_iter().map(async |(pod, _hold)| {
        settle(node, &pod).await;
        run::roll_back(node, &pod).await;
    });
    tokio::join!(unrecorded, async {
        join_all(rollbacks).await;
        persevere("", "collect the network's garbage", || node.network.collect_garbage()).await;
    });
}

/// Waits for the programs that the earlier daemon left at work on a pod.
async fn settle(node: &Node, pod: &Pod) {
    report(&pod.id, "wait for the network's plugins", pod.link.settle().await);
    if pod.boot_id == node.host.boot_id {
        report(&pod.id, "find the pod's sandbox", pod.sandbox.settle().await);
    }
}

/// Nobody else knows of its address, and just after a boot the network's agent is often down. So
/// this goes on trying. Only the first try holds up a new pod of its name, as DEL may never succeed.
async fn undo_unrecorded(node: &Node, pod: Arc<Pod>, hold: Option<Hold>) {
    const WHAT: &str = "remove a pod that has no record";
    settle(node, &pod).await;
    if let failed @ Err(_) = pod.undo().await {
        drop(hold);
        report(&pod.id, WHAT, failed);
        persevere(&pod.id, WHAT, || pod.undo()).await;
    }
}
