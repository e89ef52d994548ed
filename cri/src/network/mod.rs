//! Pods' networks: their namespaces, and joining and leaving what CNI provides.

mod cache;
mod link;
mod namespace;
mod orphans;

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use davit_cni::Cni;

pub use self::link::{Abandoned, Link, Plan};
pub use self::namespace::dial;
use crate::id::PodId;
use crate::layout::{self, Layout};
use crate::record;
use crate::task::lock;

pub struct Network {
    layout: &'static Layout,
    cni: Mutex<Cni>,
    /// Shared by CNI's ADD and DEL, and held alone by its GC.
    calls: tokio::sync::RwLock<()>,
}

/// What precedes CNI's ADD. It is synced, so that no power cut can leak an address.
#[derive(Clone, PartialEq, prost::Message)]
struct NetworkRecord {
    /// The CNI attachment, as JSON.
    #[prost(bytes, tag = 1)]
    attachment: Vec<u8>,
}

impl Network {
    /// It changes nothing, and refuses the records of a newer release.
    pub fn open(cni: Cni, layout: &'static Layout) -> Result<Self> {
        let network = Self { layout, cni: Mutex::new(cni), calls: Default::default() };
        for id in network.attached()? {
            record::read::<NetworkRecord>(&layout.network_record(&id))?;
        }
        Ok(network)
    }

    pub fn reconfigure(&self, cni: Cni) {
        *lock(&self.cni) = cni;
    }

    fn cni(&self) -> Cni {
        lock(&self.cni).clone()
    }

    /// Why no pod could join now.
    pub async fn problem(&self) -> Option<String> {
        self.cni().status().await.err().map(|error| error.to_string())
    }

    /// The pods that are owed a DEL.
    pub fn attached(&self) -> Result<std::collections::BTreeSet<PodId>> {
        layout::ids(&[self.layout.network_records()])
    }

    /// The host-local plugin's file for each address that is taken, with the id that has it.
    pub fn leases(&self) -> Vec<(PathBuf, String)> {
        let dir = self.cni().network().ok().and_then(|network| network.lease_dir());
        let lease = |path| {
            let holder = std::fs::read_to_string(&path).ok()?.lines().next()?.to_owned();
            Some((path, holder))
        };
        dir.iter().flat_map(|dir| layout::entries(dir)).filter_map(lease).collect()
    }

    /// Lets CNI 1.1 plugins free what belongs to no pod of ours.
    pub async fn collect_garbage(&self) -> Result<()> {
        // Queueing for the lock behind one hung plugin would hold up every later call.
        let _alone = loop {
            match self.calls.try_write() {
                Ok(guard) => break guard,
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        };
        let attached: Vec<_> = self.attached()?.iter().map(ToString::to_string).collect();
        match self.cni().gc(&attached).await {
            Err(davit_cni::Error::NoConfig { .. }) => Ok(()),
            result => Ok(result?),
        }
    }
}

pub fn is_to_blame(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| cause.is::<davit_cni::Error>())
}
