//! Pods: namespaces, a network, a few shared files and a shim. None has a pause container.

pub mod files;
mod forward;
pub mod isolation;
mod network;
pub mod orphans;
mod run;
mod stop;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use anyhow::Result;
use davit_proto::cri::{self, PodSandboxState};

use crate::container::Container;
use crate::fault::fault;
use crate::id::Id;
use crate::node::Node;
use crate::record::{self, Phase, PodRecord};
use crate::shim::Shim;
use crate::task::lock;
use crate::trace::Tracer;
use isolation::Isolation;

pub struct Pod {
    pub id: Id,
    /// Its directory under the state.
    pub dir: PathBuf,
    pub isolation: Isolation,
    pub trace: Tracer,
    record_path: PathBuf,
    record: Mutex<PodRecord>,
    /// Set once it has started, or has been found again.
    pub shim: OnceLock<Shim>,
    containers: Mutex<Vec<Weak<Container>>>,
    /// Shared while a container is made or started, and held alone while the pod is torn down.
    pub lifecycle: tokio::sync::RwLock<()>,
    saving: tokio::sync::Mutex<()>,
}

impl Pod {
    pub fn new(node: &Node, id: Id, record: PodRecord) -> Result<Arc<Self>> {
        let (layout, metadata) = (&node.layout, record.config.metadata.clone().unwrap_or_default());
        Ok(Arc::new(Self {
            dir: layout.pod_dir(&id),
            isolation: Isolation::new(&record.config, layout, &id)?,
            trace: node.traces.begin(id.clone(), metadata),
            record_path: layout.pod_record(&id),
            record: Mutex::new(record),
            shim: OnceLock::new(),
            containers: Mutex::default(),
            lifecycle: Default::default(),
            saving: Default::default(),
            id,
        }))
    }

    pub fn record(&self) -> MutexGuard<'_, PodRecord> {
        lock(&self.record)
    }

    /// Writes the record as it now stands.
    pub async fn save(&self, step: &'static str) -> Result<()> {
        let _turn = self.saving.lock().await;
        let (path, record) = (self.record_path.clone(), self.record().clone());
        self.trace.blocking_step(step, move || record::save(&path, &record)).await
    }

    pub fn state(&self) -> PodSandboxState {
        if self.record().phase() == Phase::Ready {
            PodSandboxState::SandboxReady
        } else {
            PodSandboxState::SandboxNotready
        }
    }

    /// The shim, if the pod is ready.
    pub fn ready_shim(&self) -> Result<&Shim> {
        let shim = self.shim.get().filter(|_| self.state() == PodSandboxState::SandboxReady);
        shim.ok_or_else(|| fault!(FailedPrecondition, "pod sandbox {} is not ready", self.id))
    }

    pub fn containers(&self) -> Vec<Arc<Container>> {
        lock(&self.containers).iter().filter_map(Weak::upgrade).collect()
    }

    pub fn adopt(&self, container: &Arc<Container>) {
        lock(&self.containers).push(Arc::downgrade(container));
    }

    pub fn disown(&self, container: &Container) {
        lock(&self.containers).retain(|known| !std::ptr::eq(known.as_ptr(), container));
    }

    pub fn summary(&self) -> cri::PodSandbox {
        let state = self.state().into();
        let record = self.record();
        cri::PodSandbox {
            id: self.id.to_string(),
            metadata: record.config.metadata.clone(),
            state,
            created_at: record.created_at,
            labels: record.config.labels.clone(),
            annotations: record.config.annotations.clone(),
            runtime_handler: record.handler.clone(),
        }
    }

    pub fn status(&self) -> cri::PodSandboxStatus {
        let cri::PodSandbox {
            id,
            metadata,
            state,
            created_at,
            labels,
            annotations,
            runtime_handler,
        } = self.summary();
        let record = self.record();
        let mut ips = record.ips.iter().cloned();
        let network = cri::PodSandboxNetworkStatus {
            ip: ips.next().unwrap_or_default(),
            additional_ips: ips.map(|ip| cri::PodIp { ip }).collect(),
        };
        // The kubelet recreates a pod whose status does not echo its namespace options.
        let options = isolation::security_context(&record.config)
            .and_then(|context| context.namespace_options.clone());
        let linux = cri::LinuxPodSandboxStatus { namespaces: Some(cri::Namespace { options }) };
        cri::PodSandboxStatus {
            id,
            metadata,
            state,
            created_at,
            network: Some(network),
            linux: Some(linux),
            labels,
            annotations,
            runtime_handler,
        }
    }
}

/// The name that only one pod on a node may have.
pub fn name_of(config: &cri::PodSandboxConfig) -> String {
    let cri::PodSandboxMetadata { name, uid, namespace, attempt } =
        config.metadata.clone().unwrap_or_default();
    format!("{name:?} (namespace {namespace:?}, uid {uid:?}, attempt {attempt})")
}
