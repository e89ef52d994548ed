//! Containers: a root, a bundle and, once started, a process that the pod's shim holds.

mod create;
mod lifecycle;
pub mod rootfs;
pub mod session;
mod update;
mod volumes;

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use davit_image::Lease;
use davit_linux::signal::Signal;
use davit_proto::cri::{self, ContainerState};
use tokio::sync::watch;

use crate::fault::require;
use crate::id::Id;
use crate::layout::text;
use crate::node::Node;
use crate::pod::Pod;
use crate::record::{self, ContainerRecord};
use crate::shim::Shim;
use crate::stats::disk::DiskUsage;
use crate::trace::Tracer;

/// An annotation that keeps a container's output for the first client to attach, which the CRI
/// lets in only after the start. It does nothing if there is a log, as under a kubelet.
pub const AWAIT_CLIENT: &str = "davit/await-client";

pub struct Container {
    pub id: Id,
    pub pod: Arc<Pod>,
    pub bundle: PathBuf,
    /// Its cgroup's directory, which exists from its start until it is released.
    pub cgroup: PathBuf,
    pub disk: DiskUsage,
    trace: Tracer,
    record: watch::Sender<ContainerRecord>,
    record_path: PathBuf,
    /// Keeps its images' layers on disk.
    leases: Mutex<Vec<Lease>>,
    /// Held while it is started, updated, released or removed.
    lifecycle: tokio::sync::Mutex<Remains>,
    /// The stop signal goes once, however often the kubelet repeats StopContainer.
    stop_signal_sent: AtomicBool,
}

/// How much of a container is left.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Remains {
    All,
    /// No cgroup, runtime state or mount.
    Files,
    Nothing,
}

impl Container {
    pub fn new(
        node: &Node,
        id: Id,
        pod: Arc<Pod>,
        record: ContainerRecord,
        leases: Vec<Lease>,
    ) -> Result<Arc<Self>> {
        let cgroup = node.host.cgroups.path(&pod.record().cgroups.child(&id))?;
        Ok(Arc::new(Self {
            bundle: node.layout.bundle(&id),
            cgroup,
            disk: DiskUsage::new(node.layout.container_dir(&id), record.created_at),
            trace: tracer(&pod, &record.config),
            record: watch::Sender::new(record),
            record_path: node.layout.container_record(&id),
            leases: Mutex::new(leases),
            lifecycle: tokio::sync::Mutex::new(Remains::All),
            stop_signal_sent: AtomicBool::new(false),
            id,
            pod,
        }))
    }

    pub fn record(&self) -> watch::Ref<'_, ContainerRecord> {
        self.record.borrow()
    }

    /// Writes the record as it now stands. The caller holds the lifecycle lock.
    async fn save(&self, step: &'static str) -> Result<()> {
        let (path, record) = (self.record_path.clone(), self.record().clone());
        self.trace.blocking_step(step, move || record::save(&path, &record)).await
    }

    /// Its first process, while it runs.
    pub fn pid(&self) -> Option<i32> {
        self.record()
            .status
            .as_ref()
            .filter(|status| status.exit.is_none())
            .map(|status| status.pid)
    }

    /// Resolves once a start has ended, well or badly.
    pub async fn started(&self) {
        let _ = self.record.subscribe().wait_for(|record| record.status.is_some()).await;
    }

    pub fn state(&self) -> ContainerState {
        state_of(&self.record())
    }

    /// The name that only one container may have.
    pub fn name(&self) -> String {
        name_of(&self.pod.id, &self.record().config)
    }

    /// The shim, if the container is running.
    pub fn running_shim(&self) -> Result<&Shim> {
        let state = self.state();
        require!(
            state == ContainerState::ContainerRunning,
            FailedPrecondition,
            "container {} is not running: it is in {}",
            self.id,
            state.as_str_name()
        );
        self.pod.shim.get().context("the pod has no shim")
    }

    /// Output that could not be logged. While the container runs, only its shim knows.
    pub async fn dropped_log_bytes(&self) -> u64 {
        let ask = async { self.running_shim().ok()?.state(text(&self.bundle)).await.ok()? };
        let live =
            tokio::time::timeout(std::time::Duration::from_millis(500), ask).await.ok().flatten();
        live.or_else(|| self.record().status.clone()).map_or(0, |status| status.dropped_log_bytes)
    }

    pub async fn reopen_log(&self) -> Result<()> {
        self.trace.step("reopen the log", self.running_shim()?.reopen_log(text(&self.bundle))).await
    }

    /// Its OCI configuration, which is kept in the bundle and not in memory.
    pub fn spec<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        let path = self.bundle.join("config.json");
        Ok(serde_json::from_slice(
            &std::fs::read(&path).with_context(|| format!("read {}", path.display()))?,
        )?)
    }

    pub fn summary(&self) -> cri::Container {
        let record = self.record();
        cri::Container {
            id: self.id.to_string(),
            pod_sandbox_id: record.pod_id.clone(),
            metadata: record.config.metadata.clone(),
            image: record.config.image.clone(),
            image_ref: record.image_id.clone(),
            state: state_of(&record).into(),
            created_at: record.created_at,
            labels: record.config.labels.clone(),
            annotations: record.config.annotations.clone(),
            image_id: record.image_id.clone(),
        }
    }

    pub fn status(&self) -> cri::ContainerStatus {
        let record = self.record();
        let config = &record.config;
        let status = record.status.clone().unwrap_or_default();
        let (reason, message) = match &status.exit {
            None => ("", ""),
            Some(_) if !record.lost.is_empty() => ("Unknown", &*record.lost),
            Some(exit) if !exit.start_error.is_empty() => ("StartError", &*exit.start_error),
            Some(exit) if exit.oom_killed => ("OOMKilled", ""),
            Some(exit) if exit.code == 0 => ("Completed", ""),
            Some(_) => ("Error", ""),
        };
        let resources = config.linux.as_ref().and_then(|linux| linux.resources.clone());
        cri::ContainerStatus {
            id: self.id.to_string(),
            metadata: config.metadata.clone(),
            state: state_of(&record).into(),
            created_at: record.created_at,
            started_at: status.started_at,
            finished_at: status.exit.as_ref().map_or(0, |exit| exit.finished_at),
            exit_code: status.exit.as_ref().map_or(0, |exit| exit.code),
            image: Some(cri::ImageSpec {
                image: record.image_name.clone(),
                ..config.image.clone().unwrap_or_default()
            }),
            image_ref: record.image_ref.clone(),
            image_id: record.image_id.clone(),
            reason: reason.into(),
            message: message.into(),
            labels: config.labels.clone(),
            annotations: config.annotations.clone(),
            mounts: config.mounts.clone(),
            log_path: record.log_path.clone(),
            resources: Some(cri::ContainerResources { linux: resources, windows: None }),
            user: Some(cri::ContainerUser { linux: Some(record.user.clone()) }),
            stop_signal: cri_signal(record.stop_signal, config.stop_signal()).into(),
        }
    }
}

fn state_of(record: &ContainerRecord) -> ContainerState {
    match &record.status {
        None => ContainerState::ContainerCreated,
        Some(status) if status.exit.is_none() => ContainerState::ContainerRunning,
        Some(_) => ContainerState::ContainerExited,
    }
}

fn tracer(pod: &Pod, config: &cri::ContainerConfig) -> Tracer {
    pod.trace.of_container(config.metadata.as_ref().map_or("", |metadata| &metadata.name))
}

fn name_of(pod: &Id, config: &cri::ContainerConfig) -> String {
    let cri::ContainerMetadata { name, attempt } = config.metadata.clone().unwrap_or_default();
    format!("{name:?} (attempt {attempt} in pod {pod})")
}

/// The protocol numbers signals in its own way, so they go by name.
fn host_signal(signal: cri::Signal) -> Option<Signal> {
    signal.as_str_name().replace("PLUS", "+").replace("MINUS", "-").parse().ok()
}

/// The signal that was asked for, or else the protocol's name for the one in force.
fn cri_signal(number: i32, requested: cri::Signal) -> cri::Signal {
    let all = (1..).map_while(|value| cri::Signal::try_from(value).ok());
    let mut candidates = [requested, cri::Signal::Sigterm].into_iter().chain(all);
    candidates
        .find(|signal| host_signal(*signal) == Signal::from_number(number))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_signal_of_the_protocol_has_a_number() {
        for signal in (1..).map_while(|value| cri::Signal::try_from(value).ok()) {
            let number = host_signal(signal).unwrap_or_else(|| panic!("{signal:?}")).number();
            assert_eq!(cri_signal(number, signal), signal);
        }
        assert_eq!(cri_signal(37, cri::Signal::RuntimeDefault), cri::Signal::Sigrtminplus3);
    }
}
