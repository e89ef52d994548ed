//! Pods' networks: their namespaces, and joining and leaving what CNI provides.

mod cache;
mod link;
mod namespace;
mod orphans;

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, bail};
use davit_cni::Cni;

pub use self::link::{Abandoned, Link, Plan};
pub use self::namespace::dial;
use crate::id::PodId;
use crate::layout::{self, Layout};
use crate::record;
use crate::task::{self, lock};

/// How long CNI's GC may keep an ADD or a DEL waiting.
const GC_GRACE: Duration = Duration::from_secs(2);

/// How long a status may take. A plugin has less time than this, so only a disk can use it up.
const STATUS_PATIENCE: Duration = Duration::from_secs(10);

pub struct Network {
    layout: &'static Layout,
    cni: Mutex<Cni>,
    /// Shared by CNI's ADD and DEL, and held alone by its GC.
    calls: tokio::sync::RwLock<()>,
    /// Tells the GC that another call waits.
    wanted: tokio::sync::Notify,
    /// Held while the status is found out, so that a disk that hangs takes only one thread.
    asking: tokio::sync::Mutex<()>,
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
        let (calls, wanted, asking) = Default::default();
        let network = Self { layout, cni: Mutex::new(cni), calls, wanted, asking };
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
    pub async fn problem(&'static self) -> Option<String> {
        let status = async {
            let (turn, cni) = (self.asking.lock().await, self.cni());
            task::aside(async move { Ok((cni.status().await, turn).0?) }).await
        };
        match tokio::time::timeout(STATUS_PATIENCE, status).await {
            Ok(status) => status.err().map(|error| error.to_string()),
            Err(_) => Some(format!("CNI's status was not known after {STATUS_PATIENCE:?}")),
        }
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

    /// Runs ADD or DEL. Finding and starting a plugin can block.
    async fn call<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: impl FnOnce(Cni) -> F,
    ) -> Result<T> {
        let _no_gc = match self.calls.try_read() {
            Ok(guard) => guard,
            Err(_) => {
                self.wanted.notify_waiters();
                self.calls.read().await
            }
        };
        task::aside(work(self.cni())).await
    }

    /// Lets CNI 1.1 plugins free what belongs to no pod of ours. It gives way to ADD and DEL.
    pub async fn collect_garbage(&'static self) -> Result<()> {
        // Queueing for the lock behind one hung plugin would hold up every later call.
        let (wanted, _alone) = loop {
            match (self.wanted.notified(), self.calls.try_write()) {
                (wanted, Ok(guard)) => break (wanted, guard),
                _ => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        };
        let collect = async {
            let attached: Vec<_> = self.attached()?.iter().map(ToString::to_string).collect();
            match self.cni().gc(&attached).await {
                Err(davit_cni::Error::NoConfig { .. }) => Ok(()),
                result => Ok(result?),
            }
        };
        let in_the_way = async {
            wanted.await;
            tokio::time::sleep(GC_GRACE).await;
            bail!("the plugin was killed, as it had kept a pod waiting for {GC_GRACE:?}")
        };
        task::aside(async {
            tokio::select! {
                collected = collect => collected,
                cut = in_the_way => cut,
            }
        })
        .await
    }
}

pub fn is_to_blame(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| cause.is::<davit_cni::Error>())
}
