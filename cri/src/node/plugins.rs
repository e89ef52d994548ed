//! NRI plugins as they join the node, and the updates of containers that they ask for.

use std::sync::Arc;

use anyhow::{Context, Result};
use davit_proto::cri::LinuxContainerResources;
use davit_proto::nri::{ContainerUpdate, SynchronizeRequest};
use futures_util::StreamExt;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use super::announce::Told;
use super::{Container, Node};
use crate::nri::{Session, Turn, Update, Updates, resources};

/// A plugin may update every container at once, and each update runs the runtime.
static AT_WORK: Semaphore = Semaphore::const_new(8);

/// An update, and the container and the change that it comes to, unless it cannot be made.
pub type Vetted = (Update, Result<(Arc<Container>, LinuxContainerResources)>);

/// Serves a plugin that has connected, until it has gone.
pub async fn serve_plugin(node: &'static Node, socket: UnixStream) {
    if let Some(session) = node.plugins.greet(socket, &node.config()).await {
        admit(node, session, &node.plugins.turn_alone().await).await;
    }
}

/// In the background. Mutations wait until they have joined, and lists do not.
pub async fn start_installed_plugins(node: &'static Node) {
    let config = node.config();
    let Some(dir) = config.nri_plugin_dir().filter(|dir| dir.try_exists().unwrap_or(true)) else {
        return;
    };
    let turn = node.plugins.turn_alone().await;
    tokio::spawn(async move {
        for session in node.plugins.start_installed(dir, &config).await {
            admit(node, session, &turn).await;
        }
    });
}

async fn admit(node: &'static Node, session: Session, turn: &Turn<'_>) {
    let (mut pods, mut containers) = (node.pods.all(), node.containers.all());
    pods.retain(|pod| matches!(pod.told.get(), Told::Made | Told::Stopped));
    containers.retain(|container| container.state().exit().is_none());
    containers.sort_by_cached_key(|container| container.record().created_at);
    let pods = futures_util::stream::iter(pods).map(|pod| SynchronizeRequest {
        pods: Vec::from_iter(pod.subject().pod),
        ..Default::default()
    });
    let containers = futures_util::stream::iter(containers).then(async |one| SynchronizeRequest {
        containers: vec![one.described().await],
        ..Default::default()
    });
    let Some(updates) = session.join(turn, pods.chain(containers).boxed()).await else { return };
    apply(node, vet(node, updates).await).await;
    tokio::spawn(session.serve(async |updates| apply(node, vet(node, updates).await).await));
}

/// Those for a container that has gone are no reason to fail the event that they came with.
pub(super) async fn vet_or_refuse(node: &Node, updates: Updates) -> Result<Vec<Vetted>> {
    let mut all = vet(node, updates).await;
    let counts = |(Update { wire, .. }, change): &Vetted| {
        change.is_err() && !wire.ignore_failure && updatable(node, &wire.container_id).is_ok()
    };
    if let Some(place) = all.iter().position(counts) {
        let (Update { plugin, wire, .. }, refusal) = all.swap_remove(place);
        refusal.with_context(|| format!("NRI plugin {plugin}: update {}", wire.container_id))?;
    }
    Ok(all)
}

pub(super) async fn vet(node: &Node, updates: Updates) -> Vec<Vetted> {
    let mut all = Vec::new();
    for mut update in updates.all {
        let change = async {
            let container = updatable(node, &update.wire.container_id)?;
            let present = if update.names_what_is_fixed() {
                container.describe().await?
            } else {
                Default::default()
            };
            let change = update.change(&present)?;
            resources::settle(node.host, container.resources(), change.clone())?;
            Ok((container, change))
        };
        let change = change.await;
        all.push((update, change));
    }
    all
}

fn updatable(node: &Node, id: &str) -> Result<Arc<Container>> {
    let container = node.containers.get(id)?;
    container.require_no_exit().map(|()| container)
}

/// Returns those that have failed, but for any that may. One that is still at work after the
/// plugins' timeout goes on by itself, since every pod is waiting for the turn.
pub(super) async fn apply(node: &Node, updates: Vec<Vetted>) -> Vec<ContainerUpdate> {
    let deadline = Instant::now() + node.config().nri_request_timeout();
    let (mut failed, mut awaited) = (Vec::new(), Vec::new());
    for (update, change) in updates {
        let (wire, is_partial) = (update.wire.clone(), update.is_partial);
        match change.and_then(|(container, change)| container.queue_update(change, Some(&AT_WORK)))
        {
            Ok((is_prompt, applied)) => {
                let work = tokio::spawn(async move {
                    let outcome = applied.await;
                    (outcome.is_ok(), update.report(outcome)).0
                });
                failed.extend(is_partial.then(|| wire.clone()));
                awaited.extend(is_prompt.then_some((wire, work, is_partial)));
            }
            Err(error) => {
                update.report::<()>(Err(error));
                failed.push(wire);
            }
        }
    }
    for (wire, work, is_listed) in awaited {
        if matches!(timeout_at(deadline, work).await, Ok(Ok(false))) && !is_listed {
            failed.push(wire);
        }
    }
    failed.retain(|update| !update.ignore_failure);
    failed
}
