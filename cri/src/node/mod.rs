//! The lives of pods and containers: their states, records, events and recovery.
//!
//! [`Node`] wires the parts together. `run` makes a pod and `create` a container, `lifecycle` takes
//! a container from its start to its exit, and `teardown` frees what either held. `announce` tells
//! NRI plugins of each step.
//!
//! Locks are taken in this order: a pod's `lifecycle`, a container's `lifecycle`, a turn with the NRI
//! plugins, and then a pod's `saving` or the network's lock on CNI's. But for the health check's,
//! every other lock is held for an instant. Lists and statuses take only those, and so wait for no mutation.

mod announce;
mod arrival;
mod checkpoint;
mod container;
mod create;
mod debug;
mod disk_limit;
mod events;
mod files;
mod health;
mod leftovers;
mod lifecycle;
mod names;
mod plugins;
mod pod;
mod pull;
mod records;
mod recovery;
mod run;
mod standalone;
mod table;
mod teardown;
mod transition;
mod unfinished;
mod update;
mod usage;

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};

pub use self::checkpoint::{Restore, checkpoint_container, checkpoint_pod, restore_pod};
pub use self::container::Container;
pub use self::create::create_container;
pub use self::debug::{Debugger, Started};
use self::events::Events;
pub use self::events::{Change, Event};
pub use self::files::Files;
use self::health::Health;
pub use self::leftovers::Leftovers;
use self::names::Names;
pub use self::plugins::{serve_plugin, start_installed_plugins};
pub use self::pod::Pod;
pub use self::pull::{Purpose, pull};
pub use self::run::run_pod;
use self::table::Table;
use self::unfinished::Unfinished;
use crate::config::Config;
use crate::host::Host;
use crate::id::{ContainerId, PodId};
use crate::layout::Layout;
use crate::memory::CLIENTS;
use crate::network::Network;
use crate::nri::Plugins;
use crate::sandbox::Sandboxes;
pub use crate::sandbox::State;
use crate::storage::Storage;
use crate::task::lock;
use crate::trace::Traces;

/// Far above any kubelet's settings. Exited containers count until they are removed.
const MAX_PODS: usize = 10_000;
const MAX_CONTAINERS: usize = 100_000;

pub struct Node {
    pub host: &'static Host,
    pub sandboxes: Sandboxes,
    pub storage: Storage,
    pub network: Network,
    pub streams: davit_stream::Server,
    pub pods: Table<'p', Pod>,
    pub containers: Table<'c', Container>,
    pub plugins: Plugins,
    pub events: Events,
    pub traces: Traces,
    config: Mutex<Arc<Config>>,
    layout: &'static Layout,
    pod_names: Names<PodId>,
    container_names: Names<ContainerId>,
    unfinished: Unfinished,
    health: Health,
}

impl Node {
    /// Opens the directories and finds again what an earlier daemon left in them. A node is never
    /// dropped: containers outlive this process, and so must their leases on layers.
    pub async fn open(config: Config) -> Result<&'static Self> {
        let layout = &*Box::leak(Box::new(Layout::open(&config.root, &config.state)?));
        // These two refuse what a newer release left, before anything is changed.
        let (stored, network) = (recovery::read(layout)?, Network::open(config.cni(), layout)?);
        let streams = davit_stream::Server::bind_within(config.stream_address, &CLIENTS).await;
        let host = &*Box::leak(Box::new(Host::prepare(&config, &layout.root)?));
        let node = &*Box::leak(Box::new(Self {
            host,
            sandboxes: Sandboxes::open(&config, layout, host)?,
            storage: Storage::open(&config, layout)?,
            network,
            streams: streams
                .with_context(|| format!("listen for streams on {}", config.stream_address))?,
            pods: Table::new("pod sandbox"),
            containers: Table::new("container"),
            plugins: Plugins::default(),
            events: Events::default(),
            traces: Traces::default(),
            config: Mutex::new(config.into()),
            layout,
            pod_names: Names::new("pod", MAX_PODS),
            container_names: Names::new("container", MAX_CONTAINERS),
            unfinished: Unfinished::default(),
            health: Health::default(),
        }));
        recovery::recover(node, stored)?;
        checkpoint::recover(node)?;
        debug::clear_away(node);
        tokio::spawn(node.problem());
        Ok(node)
    }

    /// The settings in force.
    pub fn config(&self) -> Arc<Config> {
        lock(&self.config).clone()
    }

    pub fn reconfigure(&self, config: Config, images: davit_image::Options) {
        self.storage.images.set_options(images);
        self.network.reconfigure(config.cni());
        *lock(&self.config) = config.into();
    }

    fn list_container(&self, container: &Arc<Container>) {
        container.pod.adopt(container);
        self.containers.insert(container.id.clone(), container.clone());
        container.await_images();
    }

    /// It covers a pod that is not listed yet: the record is written before anything else is made.
    pub fn recorded_pod(&self, id: &PodId) -> Result<Option<records::PodRecord>> {
        crate::record::read(&self.layout.pod_record(id))
    }

    /// Why no container can run, if none can.
    pub async fn problem(&'static self) -> Option<health::Problem> {
        self.health.problem(&self.sandboxes, &self.storage).await
    }
}
