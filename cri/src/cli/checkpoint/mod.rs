//! `davit pod checkpoint` and `davit pod restore`.

mod grants;
mod request;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use davit_proto::admin::Pod;
use davit_proto::admin::container::State;
use davit_proto::cri;
use tokio::time::{Instant, timeout_at};

use super::args::Restore;
use super::attach::Interrupts;
use super::daemon::{Daemon, unwrap_status};
use super::output::{complain, say};
use super::{image, pod, run};
use crate::request::Cancel;
use crate::storage::checkpoint::{Checkpoint, Manifest};
use crate::text::text;

/// Takes the containers that run.
pub async fn save(daemon: &Daemon, pod: Pod, dir: &Path, timeout: u32) -> Result<()> {
    let running =
        pod.containers.iter().filter(|one| one.state() == State::Running && one.debugs.is_empty());
    let container_ids: Vec<_> = running.map(|one| one.id.clone()).collect();
    ensure!(
        !container_ids.is_empty(),
        "{} has no container that runs",
        super::find::full_name(&pod)
    );
    let (dir, is_new) = (std::path::absolute(dir)?, !dir.exists());
    if is_new {
        davit_linux::file::create_private_dir(&dir).with_context(|| format!("create {dir:?}"))?;
    }
    let request = cri::CheckpointPodRequest {
        pod_sandbox_id: pod.id,
        output_path: text(&dir),
        container_ids,
        ..Default::default()
    };
    let saved = daemon.runtime().checkpoint_pod(within(timeout, request)).await;
    if saved.is_err() && is_new {
        let _ = std::fs::remove_dir(&dir);
    }
    saved.map_err(Into::into).and_then(|_| say(&text(&dir)))
}

pub async fn restore(daemon: &Daemon, options: Restore) -> Result<()> {
    let dir = std::path::absolute(&options.dir)?;
    let manifest = Checkpoint::open(&dir, Cancel::default())?.manifest;
    let request = cri::RestorePodRequest {
        checkpoint_path: text(&dir),
        ..request::build(&manifest, &options)?
    };
    require_images(daemon, &manifest).await?;
    let (config, mut runtime) = (request.config.clone().unwrap_or_default(), daemon.runtime());
    let restore = async {
        let (seconds, began) = (options.timeout, Instant::now());
        let made = runtime.restore_pod(within(seconds, request)).await?.into_inner();
        let deadline = began + Duration::from_secs(seconds.into());
        let resumed = timeout_at(deadline, resume(daemon, &made, &config)).await.ok();
        let resumed = resumed.with_context(|| format!("the pod had not resumed after {seconds} s"));
        let resumed = resumed.flatten();
        if resumed.is_err() {
            pod::remove(daemon, &made.pod_sandbox_id).await.unwrap_or_else(complain);
        }
        resumed.and_then(|()| say(&made.pod_sandbox_id))
    };
    Interrupts::catch()?
        .outlast(restore)
        .await
        .context("the pod may be left; see `davit pod ls`")?
}

/// Nothing is pulled, since the checkpoint would choose the name.
async fn require_images(daemon: &Daemon, manifest: &Manifest) -> Result<()> {
    for container in &manifest.containers {
        let (id, name) = (&container.image_id, &container.image_name);
        let found = image::find(daemon, id).await?;
        ensure!(
            found.is_some_and(|image| image.id == *id),
            "the node lacks the image {id:.80}, which the checkpoint calls {name:?}; pull or load it first"
        );
    }
    Ok(())
}

async fn resume(
    daemon: &Daemon,
    made: &cri::RestorePodResponse,
    pod: &cri::PodSandboxConfig,
) -> Result<()> {
    run::check_ports(daemon, &made.pod_sandbox_id, pod).await?;
    for cri::RestoredContainer { name, container_id } in &made.restored_containers {
        let start = cri::StartContainerRequest { container_id: container_id.clone() };
        let started = daemon.runtime().start_container(start).await;
        started
            .map_err(|status| unwrap_status(status.into()))
            .with_context(|| format!("resume {name:?}"))?;
    }
    Ok(())
}

fn within<T>(seconds: u32, message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.set_timeout(Duration::from_secs(seconds.into()));
    request
}
