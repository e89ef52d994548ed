//! Everything that one daemon holds. The lifecycles in `pod` and `container` are its methods.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use davit_cni::Cni;
use davit_image::Store;
use tokio::sync::OnceCell;

use crate::config::Config;
use crate::container::Container;
use crate::events::Events;
use crate::handlers::Handlers;
use crate::health::Health;
use crate::host::Host;
use crate::layout::Layout;
use crate::names::Names;
use crate::pod::Pod;
use crate::recovery::Stored;
use crate::table::Table;
use crate::task::lock;
use crate::trace::Traces;

/// Far above any kubelet's settings. Exited containers count until they are removed.
const MAX_PODS: usize = 10_000;
const MAX_CONTAINERS: usize = 100_000;

pub struct Node {
    config: Mutex<Arc<Config>>,
    pub layout: Layout,
    pub host: Host,
    pub handlers: Handlers,
    pub images: Store,
    pub streams: davit_stream::Server,
    pub pods: Table<Pod>,
    pub containers: Table<Container>,
    pub pod_names: Names,
    pub container_names: Names,
    pub events: Events,
    pub traces: Traces,
    pub health: Health,
    /// What containers that have been removed could not write to their logs, in bytes.
    pub dropped_by_removed: AtomicU64,
    /// Set once the default AppArmor profile is in the kernel.
    pub apparmor_loaded: OnceCell<()>,
    /// Shared by CNI's ADD and DEL, and held alone by its GC.
    pub network_calls: tokio::sync::RwLock<()>,
}

impl Node {
    /// Opens the directories and finds again what an earlier daemon left in them.
    pub async fn open(config: Config) -> Result<Arc<Self>> {
        let layout = Layout::open(&config.root, &config.state)?;
        let stored = Stored::read(&layout)?;
        let streams = davit_stream::Server::bind(config.stream_address).await;
        let node = Arc::new(Self {
            host: Host::prepare(&config, &layout.root)?,
            handlers: Handlers::find(&config, &layout)?,
            images: Store::open(&layout.images(), config.image_options()?)?,
            streams: streams
                .with_context(|| format!("listen for streams on {}", config.stream_address))?,
            pods: Table::new("pod sandbox"),
            containers: Table::new("container"),
            pod_names: Names::new("pod", MAX_PODS),
            container_names: Names::new("container", MAX_CONTAINERS),
            events: Events::default(),
            traces: Traces::default(),
            health: Health::default(),
            dropped_by_removed: AtomicU64::new(0),
            apparmor_loaded: OnceCell::new(),
            network_calls: Default::default(),
            layout,
            config: Mutex::new(config.into()),
        });
        // Containers outlive this process, so their leases on layers must never be dropped with it.
        std::mem::forget(node.clone());
        node.recover(stored)?;
        let own = node.clone();
        tokio::spawn(async move { own.problem().await });
        Ok(node)
    }

    /// The settings in force. A reload replaces them.
    pub fn config(&self) -> Arc<Config> {
        lock(&self.config).clone()
    }

    pub fn set_config(&self, config: Config) {
        *lock(&self.config) = config.into();
    }

    pub fn cni(&self) -> Cni {
        self.config().cni()
    }
}
