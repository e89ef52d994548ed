//! A pod: a sandbox, a place on the network and a few shared files. It has no pause container.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use anyhow::Result;
use davit_proto::bounded::weight;
use davit_proto::cri::{LinuxContainerResources, UpdatePodSandboxResourcesRequest as Size};
use davit_proto::nri;
use tokio::sync::watch;

use super::announce::Progress;
use super::records::{Phase, PodRecord};
use super::{Change, Container, Event, Node};
use crate::config::HandlerKind;
use crate::fault::require;
use crate::host::selinux::Level;
use crate::id::{ContainerId, PodId};
use crate::log::Named;
use crate::memory::{Need, RECORDS, Share};
use crate::network::Link;
use crate::record;
use crate::request::PodRequest;
use crate::sandbox::{CpuMeter, Placement, Sandbox};
use crate::spec::cri_annotations;
use crate::storage::PodFiles;
use crate::task::lock;
use crate::trace::Tracer;

pub struct Pod {
    pub id: PodId,
    pub request: PodRequest,
    pub created_at: i64,
    pub sandbox: Arc<Sandbox>,
    pub link: Link,
    pub trace: Tracer,
    pub cpu: CpuMeter,
    /// Whether an earlier daemon made it, so that its trace lacks the beginning.
    pub is_restored: bool,
    pub(super) named: Named,
    pub(super) files: PodFiles,
    pub(super) record_path: PathBuf,
    /// Shared while a container is made or started, and held alone while the pod is torn down.
    pub(super) lifecycle: tokio::sync::RwLock<()>,
    pub(super) is_torn_down: AtomicBool,
    pub(super) boot_id: String,
    sandbox_version: u32,
    phase: watch::Sender<Phase>,
    resized: Mutex<Option<Box<Size>>>,
    /// Oldest first.
    pub(super) containers: Mutex<BTreeMap<(i64, ContainerId), Weak<Container>>>,
    pub(super) node: &'static Node,
    pub(super) told: Progress,
    /// Those that it had when it stopped. Network plugins need them again at its removal.
    pub(super) last_ips: OnceLock<Vec<String>>,
    /// Held while the record is written, so that an older one cannot replace a newer.
    saving: tokio::sync::Mutex<()>,
    memory: Mutex<Share>,
    _level: Option<Arc<Level>>,
}

impl Pod {
    /// It makes nothing yet.
    pub(super) fn new(
        node: &'static Node,
        id: PodId,
        request: PodRequest,
        placement: Option<Placement>,
        trace: Tracer,
        memory: Share,
    ) -> Self {
        let link = Link::new(&node.network, &id, request.isolation.network, trace.clone());
        Self {
            sandbox_version: Sandbox::version(placement.as_ref()),
            sandbox: Sandbox::new(&node.sandboxes, &id, &request, placement, link.namespace())
                .into(),
            created_at: davit_linux::clock::now(),
            cpu: CpuMeter::default(),
            is_restored: false,
            named: Named::pod(&id, &request.metadata.namespace, &request.metadata.name),
            files: PodFiles::new(&node.storage, &id),
            record_path: node.layout.pod_record(&id),
            lifecycle: Default::default(),
            is_torn_down: false.into(),
            boot_id: node.host.boot_id.clone(),
            phase: watch::Sender::new(Phase::Starting),
            resized: Mutex::default(),
            containers: Mutex::default(),
            node,
            told: Progress::default(),
            last_ips: OnceLock::new(),
            saving: Default::default(),
            memory: Mutex::new(memory),
            _level: node.host.selinux.reserve(&request),
            id,
            request,
            link,
            trace,
        }
    }

    pub(super) fn restore(node: &'static Node, id: PodId, record: PodRecord) -> Result<Self> {
        let phase = watch::Sender::new(record.phase());
        let size = record.resized.as_ref().map_or(0, weight);
        let resized = Mutex::new(record.resized.map(Box::new));
        let PodRecord { created_at, boot_id, sandbox_version, attachment, ips, .. } = record;
        let request = PodRequest::stored(record.config, record.handler, record.by_default)?;
        let request = PodRequest { labels: record.labels, ..request };
        let trace = node.traces.begin(id.clone(), request.metadata.clone());
        let memory = RECORDS.seize(Self::weight(&request) + size);
        let new = Self::new(node, id, request, Some(record.placement), trace, memory);
        let link = new.link.restored(attachment, ips);
        Ok(Self {
            created_at,
            boot_id,
            sandbox_version,
            phase,
            resized,
            link,
            is_restored: true,
            ..new
        })
    }

    /// About how much memory such a pod takes, with its trace and what CNI was told.
    pub(super) fn weight(request: &PodRequest) -> usize {
        2 * weight(&request.config) + (24 << 10)
    }

    /// Writes the record as it now stands.
    pub(super) async fn save(&self, step: &'static str) -> Result<()> {
        let _turn = self.saving.lock().await;
        let record = PodRecord {
            config: self.request.config.clone(),
            handler: self.request.handler.clone(),
            by_default: self.request.by_default,
            created_at: self.created_at,
            boot_id: self.boot_id.clone(),
            phase: self.phase().into(),
            placement: self.sandbox.placement(),
            ips: self.link.ips(),
            attachment: self.link.added(),
            sandbox_version: self.sandbox_version,
            resized: self.resized(),
            labels: self.request.labels.clone(),
        };
        // An older davit would leave a labelled pod's new containers unconfined.
        let labelled = self.request.labels.as_ref().map(|_| record::Version::Third);
        let version = labelled.unwrap_or(self.sandbox.record_version());
        let path = self.record_path.clone();
        self.trace.blocking_step(step, move || record::save(version, &path, &record)).await
    }

    /// The kubelet has already resized the pod's cgroup, which is its own, so mostly this only takes
    /// note. A pod that has stopped has no size, and its record may be gone.
    pub async fn resize(&self, size: Size) -> Result<()> {
        let _stays = self.lifecycle.read().await;
        if !self.is_ready() {
            return Ok(());
        }
        lock(&self.memory).grow_to(Need::Essential, Self::weight(&self.request) + weight(&size))?;
        let turn = self.node.plugins.turn().await;
        self.ask_to_resize(&size, &turn).await?;
        self.sandbox.resize(size.resources.clone(), size.overhead.clone(), &self.trace).await?;
        *lock(&self.resized) = Some(size.into());
        self.save("record the pod's size").await?;
        self.tell(nri::Event::PostUpdatePodSandbox, &turn).await;
        Ok(())
    }

    /// Those that a pause container's configuration would have.
    pub fn oci_annotations(&self) -> BTreeMap<String, String> {
        let config = &self.request.config;
        let size = config.linux.as_ref().and_then(|linux| linux.resources.as_ref());
        let named = |(key, value)| (format!("sandbox-{key}"), value);
        let sizes = Vec::from_iter(size.into_iter().flat_map(in_words).map(named));
        let mut own =
            vec![("container-type", "sandbox"), ("sandbox-log-directory", &config.log_directory)];
        own.extend(sizes.iter().map(|(key, value)| (key.as_str(), value.as_str())));
        let handler = self.node.sandboxes.settings(&self.request).cloned().unwrap_or_default();
        let mut annotations = handler.passed_on(&config.annotations, &BTreeMap::new());
        annotations.extend(cri_annotations(&self.id, &self.request, &own));
        let overhead = config.linux.as_ref().and_then(|linux| linux.overhead.as_ref());
        let overhead = overhead.filter(|_| handler.kind != HandlerKind::Runc).into_iter();
        let named = |(key, value)| (format!("davit.sandbox-overhead-{key}"), value);
        annotations.extend(overhead.flat_map(in_words).map(named));
        annotations
    }

    pub fn resized(&self) -> Option<Size> {
        lock(&self.resized).as_deref().cloned()
    }

    pub(super) fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    /// Moves it on, never back, and returns the phase that it was in. It tells nobody, as the pod
    /// may not be listed.
    pub(super) fn enter(&self, phase: Phase) -> Phase {
        let mut was = phase;
        self.phase.send_modify(|present| was = std::mem::replace(present, phase.max(*present)));
        was
    }

    /// Resolves once its stop has begun.
    pub async fn stops(&self) {
        let _ = self.phase.subscribe().wait_for(|phase| *phase == Phase::NotReady).await;
    }

    pub fn is_ready(&self) -> bool {
        self.phase() == Phase::Ready
    }

    pub fn require_ready(&self) -> Result<()> {
        require!(self.is_ready(), FailedPrecondition, "pod sandbox {} is not ready", self.id);
        Ok(())
    }

    pub(super) fn emit(&self, change: Change, container: Option<&Container>) {
        self.node.events.emit(&Event { change, pod: self, container });
    }

    pub fn containers(&self) -> Vec<Arc<Container>> {
        lock(&self.containers).values().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn adopt(&self, container: &Arc<Container>) {
        let key = (container.record().created_at, container.id.clone());
        lock(&self.containers).insert(key, Arc::downgrade(container));
    }

    pub(super) fn disown(&self, container: &Container) {
        let key = (container.record().created_at, container.id.clone());
        lock(&self.containers).remove(&key);
    }
}

/// A size, as annotations spell it.
fn in_words(size: &LinuxContainerResources) -> [(&'static str, String); 4] {
    [
        ("cpu-period", size.cpu_period.to_string()),
        ("cpu-quota", size.cpu_quota.to_string()),
        ("cpu-shares", size.cpu_shares.to_string()),
        ("memory", size.memory_limit_in_bytes.to_string()),
    ]
}
