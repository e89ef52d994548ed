//! `davit pod`.

use anyhow::{Context, Result, bail};
use davit_proto::admin::{ForceRemovePodRequest, ForceRemovePodResponse};
use davit_proto::cri::{self, PodSandbox, PodSandboxState};
use indicatif::HumanDuration;

use super::args::PodCommand;
use super::daemon::{Daemon, unwrap_status};
use super::output::{say, short, table};

pub async fn run(command: PodCommand, daemon: Daemon) -> Result<()> {
    let pods = list(&daemon).await?;
    match command {
        PodCommand::Ls { quiet: true } => pods.iter().try_for_each(|pod| say(&pod.id)),
        PodCommand::Ls { quiet: false } => {
            table(&["POD", "ID", "STATE", "AGE"], &pods.iter().map(row).collect::<Vec<_>>())
        }
        PodCommand::Rm { force, pods: names } => {
            let chosen: Result<Vec<_>> = names.iter().map(|name| choose(&pods, name)).collect();
            for pod in chosen.context("nothing was removed")? {
                let left = if force {
                    force_remove(&daemon, &pod.id).await?
                } else {
                    remove(&daemon, &pod.id).await.map(|()| Vec::new())?
                };
                say(&pod.id)?;
                left.iter().try_for_each(|line| say(&format!("  {line}")))?;
            }
            Ok(())
        }
    }
}

/// Sorted by name, and then the oldest first.
pub async fn list(daemon: &Daemon) -> Result<Vec<PodSandbox>> {
    let listed = daemon.runtime().list_pod_sandbox(cri::ListPodSandboxRequest::default()).await?;
    let mut pods = listed.into_inner().items;
    pods.sort_by_cached_key(|pod| (full_name(pod), pod.created_at));
    Ok(pods)
}

/// Kills its containers first.
pub async fn remove(daemon: &Daemon, id: &str) -> Result<()> {
    let request = cri::RemovePodSandboxRequest { pod_sandbox_id: id.into() };
    let removed = daemon.runtime().remove_pod_sandbox(request).await;
    removed.map(drop).map_err(|status| unwrap_status(status.into())).with_context(|| {
        format!("the pod is still there (`davit pod rm --force {}` gets rid of it)", short(id))
    })
}

/// Returns what it had to leave, in words.
pub async fn force_remove(daemon: &Daemon, id: &str) -> Result<Vec<String>> {
    let reply = daemon.admin().force_remove_pod(ForceRemovePodRequest { id: id.into() }).await?;
    let ForceRemovePodResponse { cause, addresses } = reply.into_inner();
    if cause.is_empty() {
        return Ok(Vec::new());
    }
    let held = match &addresses[..] {
        [] => "any address that the network gave it".into(),
        _ => format!("its address, {}", addresses.join(" and ")),
    };
    Ok(vec![
        format!("Could not {cause}"),
        format!("Left: {held}, which may stay reserved, and any routes or firewall rules for it"),
    ])
}

fn full_name(pod: &PodSandbox) -> String {
    let cri::PodSandboxMetadata { name, namespace, .. } = pod.metadata.clone().unwrap_or_default();
    format!("{namespace}/{name}")
}

fn row(pod: &PodSandbox) -> Vec<String> {
    let state = if pod.state() == PodSandboxState::SandboxReady { "ready" } else { "not ready" };
    let age = u64::try_from(davit_linux::clock::now() - pod.created_at).unwrap_or(0);
    let age = HumanDuration(std::time::Duration::from_nanos(age));
    vec![full_name(pod), short(&pod.id).into(), state.into(), age.to_string()]
}

/// A name counts before an id, or a pod called `db` could be taken for another whose id starts so.
fn choose<'a>(pods: &'a [PodSandbox], wanted: &str) -> Result<&'a PodSandbox> {
    let is_named = |pod: &&PodSandbox| {
        full_name(pod) == wanted || pod.metadata.as_ref().is_some_and(|data| data.name == wanted)
    };
    let mut matches: Vec<_> = pods.iter().filter(is_named).collect();
    if matches.is_empty() && !wanted.is_empty() {
        matches.extend(pods.iter().filter(|pod| pod.id.starts_with(wanted)));
    }
    match matches[..] {
        [only] => Ok(only),
        [] => bail!("no pod {wanted:?}; see `davit pod ls`"),
        _ => {
            let ids: Vec<_> = matches.iter().take(10).map(|pod| short(&pod.id)).collect();
            bail!("{} pods match {wanted:?}; name one by its id: {}", matches.len(), ids.join(", "))
        }
    }
}
