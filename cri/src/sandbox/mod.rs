//! Where a pod's processes run. A [`Sandbox`] is a pod's, and each container is a [`Task`] in it.
//!
//! Cgroups, pids and the shim stay behind these types. Every pod has pinned namespaces, a cgroup
//! and a shim of ours. What the shim drives, and what follows from that, is the pod's kind.

mod bundle;
mod call;
mod cgroups;
mod checkpoint;
mod exec_sync;
mod guest;
mod handlers;
mod interfaces;
mod keeper;
mod kind;
mod pod;
mod processes;
mod reports;
mod sample;
mod series;
mod session;
mod shim;
mod start;
mod state;
mod sysctls;
mod task;
mod trial;
mod upgrade;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use davit_linux::cgroup::Tree;
use davit_proto::shim::VERSION;

pub use self::cgroups::Placement;
pub use self::exec_sync::Finished;
use self::handlers::Handlers;
pub use self::interfaces::Interface;
pub use self::pod::{Launch, Sandbox};
pub use self::sample::{CpuMeter, Pressure, Resource, Sample};
pub use self::series::{Disk, Reading, descriptors};
use self::shim::Shim;
pub use self::state::{Cause, Exit, Run, State, StoredState};
pub use self::task::Task;
pub use self::trial::Programs;
use crate::config::{CgroupDriver, Config, HandlerSettings};
use crate::fault::require;
use crate::host::Host;
use crate::host::selinux::Domain;
use crate::id::PodId;
use crate::layout::Layout;
use crate::request::PodRequest;

/// What all sandboxes of a node share.
pub struct Sandboxes {
    layout: &'static Layout,
    host: &'static Host,
    handlers: Handlers,
    driver: CgroupDriver,
    tree: Tree,
    max_log_line: u32,
    /// The daemon's, which other runtimes' shims take for containerd's.
    socket: PathBuf,
}

/// How the host knows a pod or a container. It is for showing to people and to monitoring.
pub struct Details {
    /// A container's first process, or a pod's shim.
    pub pid: Option<i32>,
    pub cgroup: String,
    pub directory: PathBuf,
}

/// What a RuntimeClass may name, and what its pods can have.
pub struct Offer<'a> {
    pub name: &'a str,
    pub recursive_read_only: bool,
    pub user_namespaces: bool,
    /// What else they cannot have, in words.
    pub lacks: Vec<&'static str>,
}

impl Sandboxes {
    pub fn open(config: &Config, layout: &'static Layout, host: &'static Host) -> Result<Self> {
        let (handlers, driver) = (Handlers::find(config, layout, host), config.cgroup_driver);
        Ok(Self {
            layout,
            host,
            handlers,
            driver,
            tree: Tree::find()?,
            max_log_line: config.max_log_line()?,
            socket: std::path::absolute(&config.listen)?,
        })
    }

    /// Sorted by name. The default comes first, without one.
    pub async fn offers(&self, default: &str) -> Result<Vec<Offer<'_>>> {
        let (mut offers, default) = (Vec::new(), self.handlers.get(default)?);
        for (name, handler) in [("", default)].into_iter().chain(self.handlers.all()) {
            let handlers::Features { recursive_read_only, user_namespaces, .. } =
                handler.recent_features().await;
            let user_namespaces = user_namespaces && self.host.user_namespaces;
            let lacks = handler.kind().lacks(&handler.settings);
            offers.push(Offer { name, recursive_read_only, user_namespaces, lacks });
        }
        Ok(offers)
    }

    /// What the operator has set for a pod's handler.
    pub fn settings(&self, pod: &PodRequest) -> Result<&HandlerSettings> {
        Ok(&self.handlers.get(&pod.handler)?.settings)
    }

    /// What a pod's runtime is to SELinux, unless it takes no label.
    pub fn domain(&self, pod: &PodRequest) -> Result<Option<Domain>> {
        let handler = self.handlers.get(&pod.handler)?;
        Ok(handler.kind().domain(&handler.settings))
    }

    /// Checks that a pod can run here, and says where. It changes nothing.
    pub async fn place(&self, id: &PodId, pod: &PodRequest) -> Result<Placement> {
        let (handler, plain) = (self.handlers.get(&pod.handler)?, pod.isolation.user.is_none());
        if !handler.own {
            handler.program().await?;
        }
        require!(
            plain || handler.features().await.user_namespaces,
            InvalidArgument,
            "the runtime handler {:?} has no user namespaces with id-mapped mounts",
            pod.handler
        );
        require!(
            plain || self.host.user_namespaces,
            FailedPrecondition,
            "this host has no user namespaces, or {} has no id-mapped mounts",
            self.layout.root.display()
        );
        handler.kind().admit_pod(&handler.settings, pod)?;
        let placement = Placement::plan(self.driver, &self.tree, pod.cgroup_parent(), id)?;
        Ok(placement.of_kind(handler.settings.kind))
    }

    /// A process that stays in the pod's network namespace for as long as the pod lasts. It is
    /// found even before the pod is listed.
    pub async fn witness(&self, id: &PodId) -> Result<Option<i32>> {
        let dir = self.layout.pod_dir(id);
        let shim = Shim::find_settled(&dir).await?;
        Ok(shim.and_then(|shim| shim.pid()))
    }
}

/// Refuses a pod whose record names a protocol that we do not speak.
pub fn check_version(id: &PodId, version: u32) -> Result<()> {
    ensure!(
        version <= VERSION,
        "the shim of pod {id} speaks version {version}, from a newer davit; this one speaks up to {VERSION}"
    );
    Ok(())
}
