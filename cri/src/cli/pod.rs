//! `davit pod`.

use anyhow::{Context, Result, bail};
use davit_linux::clock;
use davit_proto::admin::find_request::Scope;
use davit_proto::admin::pod::State;
use davit_proto::admin::{FindRequest, ForceRemovePodRequest, ForceRemovePodResponse, Pod};
use davit_proto::cri::{self, PodSandbox};
use serde_json::{Value, json};

use super::args::{Form, PodCommand};
use super::checkpoint;
use super::daemon::{Daemon, unwrap_status};
use super::find::{self, full_name};
use super::output::{self, age, say, short, table};

pub async fn run(command: PodCommand, daemon: Daemon) -> Result<()> {
    match command {
        PodCommand::Ls { form } => print(&find::pods(&daemon, FindRequest::default()).await?, form),
        PodCommand::Checkpoint { pod, dir, timeout } => {
            checkpoint::save(&daemon, choose(&daemon, pod).await?, &dir, timeout).await
        }
        PodCommand::Restore(options) => checkpoint::restore(&daemon, options).await,
        PodCommand::Rm { force, pods: names } => {
            let mut chosen = Vec::new();
            for name in names {
                let pod = choose(&daemon, name).await.map_err(unwrap_status);
                chosen.push(pod.context("nothing was removed")?);
            }
            for pod in chosen {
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

/// As a kubelet sees them.
pub async fn list(daemon: &Daemon) -> Result<Vec<PodSandbox>> {
    let listed = daemon.runtime().list_pod_sandbox(cri::ListPodSandboxRequest::default()).await?;
    Ok(listed.into_inner().items)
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

pub fn print(pods: &[Pod], form: Form) -> Result<()> {
    match form {
        Form { quiet: true, .. } => pods.iter().try_for_each(|pod| say(&pod.id)),
        Form { json: true, .. } => output::json(&pods.iter().map(to_json).collect()),
        _ => table(&["POD", "ID", "STATE", "AGE", "IP"], &pods.iter().map(row).collect::<Vec<_>>()),
    }
}

fn state(pod: &Pod) -> String {
    pod.state().as_str_name().to_lowercase().replace('_', " ")
}

fn row(pod: &Pod) -> Vec<String> {
    let state =
        if pod.step.is_empty() { state(pod) } else { format!("{}: {}", state(pod), pod.step) };
    vec![full_name(pod), short(&pod.id).into(), state, age(pod.created_at), pod.ips.join(", ")]
}

pub fn to_json(pod: &Pod) -> Value {
    json!({
        "id": pod.id,
        "namespace": pod.namespace,
        "name": pod.name,
        "uid": pod.uid,
        "state": state(pod),
        "step": Some(&pod.step).filter(|step| !step.is_empty()),
        "created": clock::rfc3339(pod.created_at),
        "ips": pod.ips,
    })
}

async fn choose(daemon: &Daemon, name: String) -> Result<Pod> {
    let request =
        FindRequest { name: Some(name.clone()), scope: Scope::Pods.into(), ..Default::default() };
    match &find::pods(daemon, request).await?[..] {
        [pod] if pod.state() == State::Starting => bail!(
            "{name:?} is still starting, which must end first; see `davit trace {}`",
            short(&pod.id)
        ),
        [only] => Ok(only.clone()),
        several => {
            let ids: Vec<_> = several.iter().take(10).map(|pod| short(&pod.id)).collect();
            bail!("{} pods match {name:?}; name one by its id: {}", several.len(), ids.join(", "))
        }
    }
}
