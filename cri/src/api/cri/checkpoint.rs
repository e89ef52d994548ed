//! The calls that checkpoint and restore, and the documents that describe a container in its archive.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use davit_linux::clock::{now, rfc3339};
use davit_proto::cri;
use serde_json::{Value, json};
use tonic::Request;

use super::{Cri, container_status};
use crate::fault::{fault, require};
use crate::node::{self, Container, Restore};
use crate::request::Cancel;
use crate::storage::checkpoint::Documents;
use crate::task::detached;

/// For a CheckpointContainer that sets no timeout.
const USUAL_LIMIT: Duration = Duration::from_secs(600);

impl Cri {
    pub async fn write_archive(&self, request: cri::CheckpointContainerRequest) -> Result<()> {
        let cri::CheckpointContainerRequest { container_id, location, timeout } = request;
        let (container, location) =
            (self.container(&container_id)?, absolute("location", location)?);
        require!(timeout >= 0, InvalidArgument, "the timeout {timeout} is negative");
        let limit =
            if timeout == 0 { USUAL_LIMIT } else { Duration::from_secs(timeout.unsigned_abs()) };
        within(limit, |cancel| node::checkpoint_container(container, location, documents, cancel))
            .await
    }

    pub async fn write_checkpoint(
        &self,
        request: Request<cri::CheckpointPodRequest>,
    ) -> Result<()> {
        let (limit, request) = (deadline(&request)?, request.into_inner());
        refuse_options(&request.options)?;
        let (pod, dir) =
            (self.pod(&request.pod_sandbox_id)?, absolute("output_path", request.output_path)?);
        let containers = request.container_ids.iter().map(|id| self.node.containers.get(id));
        let containers = containers.collect::<Result<_>>()?;
        within(limit, |cancel| node::checkpoint_pod(pod, containers, dir, cancel)).await
    }

    pub async fn restore(
        &self,
        request: Request<cri::RestorePodRequest>,
    ) -> Result<cri::RestorePodResponse> {
        let (limit, request) = (deadline(&request)?, request.into_inner());
        refuse_options(&request.options)?;
        let restore = Restore {
            path: absolute("checkpoint_path", request.checkpoint_path)?,
            pod: self.pod_request(request.config, request.runtime_handler)?,
            containers: request.container_configs,
        };
        let (pod, made) =
            within(limit, |cancel| node::restore_pod(self.node, restore, cancel)).await?;
        let made = made
            .into_iter()
            .map(|(name, id)| cri::RestoredContainer { name, container_id: id.to_string() });
        Ok(cri::RestorePodResponse {
            pod_sandbox_id: pod.to_string(),
            restored_containers: made.collect(),
        })
    }
}

/// Runs work that undoes itself if it takes too long, or if its caller leaves.
async fn within<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    limit: Duration,
    work: impl FnOnce(Cancel) -> F,
) -> Result<T> {
    struct Caller(Cancel);
    impl Drop for Caller {
        fn drop(&mut self) {
            self.0.raise(fault!(Cancelled, "the client gave up"));
        }
    }
    let caller = Caller(Cancel::default());
    let mut work = pin!(detached(work(caller.0.clone())));
    if let Ok(outcome) = tokio::time::timeout(limit, &mut work).await {
        return outcome;
    }
    caller.0.raise(fault!(DeadlineExceeded, "it was given up after its limit of {limit:.0?}"));
    work.await
}

/// gRPC sends the time that is left, as up to eight digits and a unit.
fn deadline<T>(request: &Request<T>) -> Result<Duration> {
    let parse = || {
        let text = request.metadata().get("grpc-timeout")?.to_str().ok()?;
        let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
        let unit = match unit {
            "H" => Duration::from_secs(3600),
            "M" => Duration::from_secs(60),
            "S" => Duration::from_secs(1),
            "m" => Duration::from_millis(1),
            "u" => Duration::from_micros(1),
            "n" => Duration::from_nanos(1),
            _ => return None,
        };
        unit.checked_mul(count.parse().ok()?)
    };
    parse().ok_or_else(|| fault!(InvalidArgument, "this call needs a deadline"))
}

fn refuse_options(options: &BTreeMap<String, String>) -> Result<()> {
    let refusal =
        |key| Err(fault!(InvalidArgument, "unknown option {key:?}: this call takes none"));
    options.keys().next().map_or(Ok(()), refusal)
}

fn absolute(field: &str, path: String) -> Result<PathBuf> {
    require!(
        path.starts_with('/'),
        InvalidArgument,
        "the {field} {path:?} is not an absolute path"
    );
    Ok(path.into())
}

/// Under containerd's names, and with its keys. Blocks.
fn documents(container: &Container) -> Result<Documents> {
    let (status, pod) = (container_status(container), &container.pod.request);
    let cri::ContainerMetadata { name, attempt } = status.metadata.clone().unwrap_or_default();
    let cri::PodSandboxMetadata { name: pods_name, namespace, uid, .. } = &pod.metadata;
    let image = status.image.clone().unwrap_or_default().image;
    let config = json!({
        "id": status.id,
        "name": format!("{name}_{pods_name}_{namespace}_{uid}_{attempt}"),
        "rootfsImage": image,
        "rootfsImageRef": status.image_ref,
        "rootfsImageName": image,
        "runtime": if pod.handler.is_empty() { crate::config::OWN_HANDLER } else { &pod.handler },
        "createdTime": rfc3339(status.created_at),
        "checkpointedTime": rfc3339(now()),
        "restoredTime": "0001-01-01T00:00:00Z",
        "restored": false,
    });
    let brief = json!({
        "Version": "v1",
        "Pid": container.task.details(container.state().run()).pid,
        "CreatedAt": status.created_at,
        "StartedAt": status.started_at,
        "FinishedAt": status.finished_at,
        "ExitCode": status.exit_code,
        "Reason": status.reason,
        "Message": status.message,
        "Resources": {"linux": container.resources()},
        "Restore": false,
    });
    let spec: Box<serde_json::value::RawValue> = container.task.spec()?;
    let text = |value: Value| value.to_string().into_bytes();
    Ok(vec![
        ("config.dump", text(config)),
        ("spec.dump", spec.get().into()),
        ("status", text(brief)),
        ("status.dump", serde_json::to_vec(&status)?),
    ])
}
