//! The kinds of sandbox. Under each, a shim of ours writes the logs and keeps the exits. What
//! differs is what that shim drives, and so what the host can see of a container and do to it.

mod native;
mod runsc;
mod shim_v2;

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use async_trait::async_trait;
use davit_proto::shim::sandbox_request;
use davit_stream::{Socket, promptly};

use super::handlers::Handler;
use super::reports::Report;
use super::{Run, Sandbox, Task};
use crate::config::{HandlerKind, HandlerSettings};
use crate::host::selinux::Domain;
use crate::network;
use crate::request::{ContainerRequest, PodRequest};
use crate::spec::{Resources, Spec};

pub use self::runsc::IGNORE_CGROUPS;

pub const ALL: [&dyn Kind; 3] = [&native::Native, &runsc::Runsc, &shim_v2::ShimV2];

const GUESTS_LACK: [&str; 3] =
    ["user namespaces", "checkpoints", "environment values that are not UTF-8"];

pub fn of(kind: HandlerKind) -> &'static dyn Kind {
    ALL[kind as usize]
}

#[async_trait]
pub trait Kind: Sync {
    /// What its pods cannot have, in words for the node's status.
    fn lacks(&self, _: &HandlerSettings) -> Vec<&'static str> {
        Vec::new()
    }

    /// The OCI's document of what the handler's runtime can do.
    async fn features(&self, handler: &Handler) -> Result<Vec<u8>> {
        handler.call(None, &["features"], b"").await
    }

    /// What it is to SELinux, unless it takes no label.
    fn domain(&self, _: &HandlerSettings) -> Option<Domain> {
        Some(Domain::Container)
    }

    /// Refuses a pod that asks for what the runtime would pass over.
    fn admit_pod(&self, _: &HandlerSettings, _: &PodRequest) -> Result<()> {
        Ok(())
    }

    /// As [`Self::admit_pod`], for a container.
    fn admit(&self, _handler: &str, _: &ContainerRequest) -> Result<()> {
        Ok(())
    }

    /// As [`Self::admit`], for what plugins and devices may have added.
    fn admit_spec(&self, _handler: &str, _: &HandlerSettings, _: &Spec) -> Result<()> {
        Ok(())
    }

    /// What the pod's shim is to drive, if this kind needs a sandbox container.
    async fn guest(&self, _: &Sandbox) -> Result<Option<sandbox_request::Kind>> {
        Ok(None)
    }

    /// Whether the runtime is told of a cgroup for each container.
    fn takes_cgroups(&self, _: &HandlerSettings) -> bool {
        true
    }

    /// The path of a PID namespace that nobody else has yet. `None` asks for a new one.
    fn own_pids(&self, _: &Task) -> Option<PathBuf> {
        None
    }

    /// The path by which a container joins the PID namespace of another, which runs. Blocks.
    fn pids_of(&self, task: &Task, target: &Task, run: Run) -> Result<PathBuf> {
        task.pin_pids_of(target, run)
    }

    /// Whether a running container's processes are the host's, in the container's cgroup. Blocks.
    fn is_on_host(&self, task: &Task) -> bool;

    /// Asks the runtime what a container uses that is not on the host.
    async fn report(&self, _: &Task) -> Result<Report> {
        Ok(Report::new())
    }

    /// Changes the limits of a running container.
    async fn update(&self, task: &Task, limits: &Resources) -> Result<()>;

    /// Kills a container's processes without the pod's shim.
    async fn kill_all(&self, task: &Task) -> Result<()> {
        task.kill_cgroup().await
    }

    /// Removes what the runtime still has of a container that has ended, or is to be killed.
    async fn clear_up(&self, task: &Task) -> Result<()>;

    /// Connects to a port in the pod, whose addresses are `ips`.
    async fn dial(&self, sandbox: &Sandbox, _ips: &[IpAddr], port: u16) -> Dialled {
        dial_loopback(sandbox, port).await
    }
}

pub type Dialled = io::Result<Socket>;

async fn dial_loopback(sandbox: &Sandbox, port: u16) -> Dialled {
    promptly(network::dial(sandbox.network.as_deref(), port).await?)
}
