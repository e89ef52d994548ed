//! How much a pod's containers may write: the node's limit, which the pod can lower.

use anyhow::{Context, Result};
use davit_proto::cri::PodSandboxConfig;

use super::Node;
use crate::config::DiskLimit;
use crate::fault::{Code, WithCode, require};
use crate::task::blocking;

const ANNOTATION: &str = "davit/container-disk-limit";

/// Refuses a new pod whose limit would not be the one that it asks for.
pub async fn of_pod(node: &'static Node, pod: &PodSandboxConfig) -> Result<Option<DiskLimit>> {
    if let Some((asked, most)) = asked_by(pod)?.zip(node.config().container_disk_limit) {
        require!(
            asked <= most,
            InvalidArgument,
            "the annotation {ANNOTATION} asks for {asked}, and may only lower the node's limit of {most}"
        );
    }
    of_container(node, [pod; 2]).await
}

/// The lowest, since the node's limit and the annotation can both change while a pod runs. `pod` is
/// as it began and as it is now.
pub async fn of_container(
    node: &'static Node,
    pod: [&PodSandboxConfig; 2],
) -> Result<Option<DiskLimit>> {
    let asked = [asked_by(pod[0])?, asked_by(pod[1])?].into_iter().flatten().min();
    let limit = asked.into_iter().chain(node.config().container_disk_limit).min();
    if limit.is_some() {
        let name = if limit == asked { ANNOTATION } else { "container_disk_limit" };
        blocking(move || node.storage.require_quotas(limit, name)).await?;
    }
    Ok(limit)
}

fn asked_by(pod: &PodSandboxConfig) -> Result<Option<DiskLimit>> {
    let asked = pod.annotations.get(ANNOTATION).cloned().map(DiskLimit::try_from).transpose();
    asked.with_context(|| format!("the annotation {ANNOTATION}")).code(Code::InvalidArgument)
}
