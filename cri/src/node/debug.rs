//! Debuggers: containers that the operator starts beside another, with that one's files in view.
//!
//! A debugger joins its target's pod. If that has stopped, it gets a pod of its own. The CRI's lists
//! and events leave both out, since a kubelet kills what it does not know. Neither outlives the
//! daemon, whose end cuts the operator's connection.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use davit_proto::cri::{self, NamespaceMode};

use super::files::Files;
use super::{Container, Node, Pod, create_container, run_pod};
use crate::fault::{persevere, require};
use crate::host::selinux;
use crate::id::ContainerId;
use crate::request::{ContainerRequest, PodRequest, Target};
use crate::storage::Hold;
use crate::{id, task};

/// What the uid of a debugger's own pod starts with. No kubelet makes one like it.
const OWN_POD: &str = "davit/debug/";

/// Whatever has been made for it so far. It must be closed.
pub struct Debugger {
    node: &'static Node,
    pod: Option<Arc<Pod>>,
    hold: Option<Arc<Hold>>,
    container: Option<Arc<Container>>,
}

/// A debugger that runs, and what it has of its target.
pub struct Started {
    pub id: ContainerId,
    pub shares_processes: bool,
    pub shares_network: bool,
    /// The places of the volumes that are not in view.
    pub missing: Vec<PathBuf>,
}

impl Pod {
    pub fn is_for_debugging(&self) -> bool {
        self.request.metadata.uid.starts_with(OWN_POD)
    }

    /// Its containers, but for debuggers.
    pub fn workloads(&self) -> Vec<Arc<Container>> {
        let mut all = self.containers();
        all.retain(|container| !container.is_debugger);
        all
    }
}

impl Debugger {
    pub fn new(node: &'static Node) -> Self {
        Self { node, pod: None, hold: None, container: None }
    }

    pub async fn start(
        &mut self,
        target: &Arc<Container>,
        mut config: cri::ContainerConfig,
    ) -> Result<Started> {
        require!(!target.is_debugger, InvalidArgument, "that is a debugger; use `davit exec`");
        let (node, mark) = (self.node, id::random_hex()?);
        let name = format!("debug-{}", &mark[..8]);
        // After a reboot it has no spec, and opening its files says so.
        let labels = target.blocking(Container::labels).await.ok().flatten();
        let options = labels.map(|labels| selinux::options_like(&labels).into());
        let pod = match &target.pod {
            pod if pod.is_ready() => pod.clone(),
            stopped => node
                .pods
                .get(&run_pod(node, own_pod(stopped, &name, &mark, options.clone())?).await?)?,
        };
        self.pod = Some(pod.clone());
        let Files { tree, is_running, missing, hold, .. } =
            target.files(pod.sandbox.user_namespace()).await?;
        self.hold = Some(hold);

        config.metadata = Some(cri::ContainerMetadata { name, attempt: 0 });
        let security =
            config.linux.get_or_insert_default().security_context.get_or_insert_default();
        let pid = if is_running { NamespaceMode::Target } else { NamespaceMode::Pod };
        security.selinux_options = options;
        security.namespace_options = Some(cri::NamespaceOption {
            pid: pid.into(),
            target_id: target.id.to_string(),
            ..Default::default()
        });
        let mut sandbox = pod.request.config.clone();
        let pods = sandbox.linux.get_or_insert_default().security_context.get_or_insert_default();
        pods.privileged |= security.privileged;
        let request = ContainerRequest {
            debugs: Some(Target { id: target.id.to_string(), files: tree }),
            ..ContainerRequest::parse(config, Some(sandbox), &pod.request)?
        };
        let container = node.containers.get(&create_container(node, pod, request).await?)?;
        tracing::info!(container = &*target.id, debugger = &*container.id, "starting a debugger");
        self.container.insert(container.clone()).start().await?;
        let (id, shares_network) = (container.id.clone(), !container.pod.is_for_debugging());
        Ok(Started { id, shares_processes: is_running, shares_network, missing })
    }

    /// It goes on until all has gone.
    pub async fn close(self) {
        let Self { node, pod, hold, container } = self;
        if let Some(container) = container {
            remove_container(node, container).await;
        }
        if let Some(pod) = pod.filter(|pod| pod.is_for_debugging()) {
            remove_pod(node, pod).await;
        }
        task::drop_aside(hold).await;
    }
}

/// It needs no CNI, which may well need the API server: its container gets an empty network instead.
/// In the same ranges of ids, the target's files have the owners that they had.
fn own_pod(
    stopped: &Pod,
    suffix: &str,
    mark: &str,
    selinux_options: Option<cri::SeLinuxOption>,
) -> Result<PodRequest> {
    let PodRequest { config, metadata, .. } = &stopped.request;
    let options = config.linux.clone().and_then(|linux| linux.security_context?.namespace_options);
    let namespace_options = Some(cri::NamespaceOption {
        network: NamespaceMode::Node.into(),
        pid: NamespaceMode::Container.into(),
        userns_options: options.and_then(|options| options.userns_options),
        ..Default::default()
    });
    let config = cri::PodSandboxConfig {
        metadata: Some(cri::PodSandboxMetadata {
            name: format!("{:.200}-{suffix}", metadata.name),
            namespace: metadata.namespace.clone(),
            uid: format!("{OWN_POD}{mark}"),
            attempt: 0,
        }),
        linux: Some(cri::LinuxPodSandboxConfig {
            security_context: Some(cri::LinuxSandboxSecurityContext {
                namespace_options,
                selinux_options,
                ..Default::default()
            }),
            ..Default::default()
        }),
        ..Default::default()
    };
    PodRequest::parse(config, String::new(), "").context("make a pod for the debugger")
}

/// Removes, in the background, those of an earlier daemon.
pub(super) fn clear_away(node: &'static Node) {
    for container in node.containers.all() {
        if container.is_debugger && !container.pod.is_for_debugging() {
            tokio::spawn(remove_container(node, container));
        }
    }
    for pod in node.pods.all().into_iter().filter(|pod| pod.is_for_debugging()) {
        tokio::spawn(remove_pod(node, pod));
    }
}

async fn remove_container(node: &Node, container: Arc<Container>) {
    persevere(&container.id, "remove a debugger", || node.remove_container(&container)).await;
}

async fn remove_pod(node: &Node, pod: Arc<Pod>) {
    persevere(&pod.id, "remove a debugger's pod", || node.remove_pod(&pod)).await;
}
