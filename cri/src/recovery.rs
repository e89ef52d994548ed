//! Finding again what an earlier daemon left, however it ended.
//!
//! Everything that lists and statuses need is read before the socket opens. Whatever could be
//! slow, such as calling a shim or a CNI plugin, happens afterwards in the background.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use davit_linux::cgroup::{self, Cgroup};
use davit_proto::cri::ContainerState;
use davit_proto::shim::{self, Status};
use futures_util::future::join_all;

use crate::container::Container;
use crate::fault::report;
use crate::id::Id;
use crate::layout::{self, Layout};
use crate::node::Node;
use crate::pod::{self, Pod};
use crate::record::{self, ContainerRecord, NetworkRecord, Phase, PodRecord};
use crate::shim::Shim;
use crate::task;

/// Every id that has left a trace, with its record if it has a sound one.
pub struct Stored {
    pods: Vec<(Id, Option<PodRecord>)>,
    containers: Vec<(Id, Option<ContainerRecord>)>,
}

impl Stored {
    /// It changes nothing, so that what a newer release left is refused untouched.
    pub fn read(layout: &Layout) -> Result<Self> {
        let (root, state) = (&layout.root, &layout.state);
        let pods: Vec<(Id, Option<PodRecord>)> = read_all(
            &[root.join("pods"), root.join("networks"), root.join("etc"), state.join("pods")],
            |id| layout.pod_record(id),
        )?;
        for (id, record) in &pods {
            let version = record.as_ref().map_or(0, |record| record.shim_version);
            ensure!(
                version <= shim::VERSION,
                "the shim of pod {id} speaks version {version}, from a newer davit; this one speaks up to {}",
                shim::VERSION
            );
        }
        read_all::<NetworkRecord>(&[root.join("networks")], |id| layout.network_record(id))?;
        let containers = read_all(&[root.join("containers"), state.join("containers")], |id| {
            layout.container_record(id)
        })?;
        Ok(Self { pods, containers })
    }
}

impl Node {
    pub fn recover(self: &Arc<Self>, Stored { pods, containers }: Stored) -> Result<()> {
        let root = &self.layout.root;
        ["pods", "networks"].iter().try_for_each(|name| remove_drafts(&root.join(name)))?;

        let (mut unfinished, mut stray_pods, mut stray_containers) =
            (Vec::new(), Vec::new(), Vec::new());
        for (id, record) in pods {
            match record {
                Some(record) => unfinished.extend(self.restore_pod(id, record)?),
                None => {
                    record::set_aside(&self.layout.pod_record(&id));
                    stray_pods.push(id);
                }
            }
        }
        for (id, record) in containers {
            let pod = record.as_ref().and_then(|record| self.pods.get(&record.pod_id).ok());
            match record.zip(pod) {
                Some((record, pod)) => self.restore_container(id, record, pod)?,
                None => stray_containers.push(id),
            }
        }
        self.pods.all().iter().for_each(|pod| self.watch_pod(pod));

        let node = self.clone();
        tokio::spawn(async move {
            for id in stray_containers {
                report(
                    &id,
                    "remove a container that has no record",
                    node.sweep_container(&id).await,
                );
            }
            node.images.collect_garbage();
            let rollbacks = unfinished.iter().map(|pod| node.finish_rollback(pod));
            let sweeps = stray_pods.iter().map(async |id| {
                report(id, "remove a pod that has no record", node.sweep_pod(id).await)
            });
            tokio::join!(join_all(sweeps), async {
                join_all(rollbacks).await;
                report("", "collect the network's garbage", node.collect_network_garbage().await);
            });
        });
        Ok(())
    }

    /// Lists the pod, or returns it if it never finished starting.
    fn restore_pod(&self, id: Id, record: PodRecord) -> Result<Option<Arc<Pod>>> {
        let (phase, same_boot, name) =
            (record.phase(), record.boot_id == self.host.boot_id, pod::name_of(&record.config));
        let pod = Pod::new(self, id, record)?;
        if phase == Phase::Starting {
            return Ok(Some(pod));
        }
        match Shim::find(&pod.dir)?.filter(|_| same_boot) {
            Some(shim) => drop(pod.shim.set(shim)),
            None => pod.record().set_phase(Phase::NotReady),
        }
        self.pod_names.restore(name, pod.id.clone());
        self.pods.insert(pod.id.clone(), pod);
        Ok(None)
    }

    fn restore_container(
        self: &Arc<Self>,
        id: Id,
        record: ContainerRecord,
        pod: Arc<Pod>,
    ) -> Result<()> {
        let same_boot = record.boot_id == self.host.boot_id;
        let lease = self.images.restore_lease(&record.layers);
        let container = Container::new(self, id, pod, record, vec![lease])?;
        self.container_names.restore(container.name(), container.id.clone());
        self.list_container(&container);

        let recorded_exit = container.state() == ContainerState::ContainerExited;
        if !same_boot {
            self.publish_last_known(&container, "the node rebooted");
            // A volatile overlay's files cannot be trusted after a crash, and no one can use them.
            let upper = self.layout.container_dir(&container.id).join("upper");
            tokio::task::spawn_blocking(move || davit_rootdir::remove_tree(&upper));
        } else if let Some(status) = Status::load(&container.bundle) {
            self.publish(&container, status, "");
        }
        match container.state() {
            ContainerState::ContainerCreated => self.ask_after(&container),
            _ if recorded_exit => {}
            _ => self.monitor(&container),
        }
        Ok(())
    }

    async fn finish_rollback(self: &Arc<Self>, pod: &Arc<Pod>) {
        let (own, same_boot) = (pod.clone(), pod.record().boot_id == self.host.boot_id);
        let settle = move || {
            pod::orphans::outwait(&own.id);
            Shim::find_settled(&own.dir)
        };
        if let Some(shim) = task::blocking(settle).await.ok().flatten().filter(|_| same_boot) {
            pod.shim.get_or_init(|| shim);
        }
        self.roll_back_pod(pod).await;
    }

    async fn sweep_container(self: &Arc<Self>, id: &Id) -> Result<()> {
        for (_, handler) in self.handlers.all() {
            handler.delete(id).await?;
        }
        let (node, id) = (self.clone(), id.clone());
        task::blocking(move || node.delete_container_files(&id)).await
    }

    async fn sweep_pod(self: &Arc<Self>, id: &Id) -> Result<()> {
        if let Some(shim) = Shim::find(&self.layout.pod_dir(id))? {
            // Without a record, only the shim knows where the pod's cgroup is.
            let leaf = shim
                .pids()
                .first()
                .and_then(|pid| self.host.cgroups.path(&cgroup::name_of(pid).ok()?).ok());
            shim.kill().await?;
            if let Some(leaf) = leaf.filter(|leaf| layout::text(leaf).contains(&**id)) {
                Cgroup::destroy(&leaf)?;
                let own_parent =
                    leaf.parent().filter(|parent| layout::text(parent).contains(&id[..32]));
                own_parent.map(Cgroup::destroy).transpose()?;
            }
        }
        // Nobody else knows of this address, and just after a boot the network's agent is often down.
        let mut pause = Duration::from_secs(1);
        while let failed @ Err(_) = self.detach_network(id, &[], false).await {
            report(id, "free the address of a pod that has no record", failed);
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(600));
        }
        self.delete_pod_state(id)
    }
}

/// Every id that has an entry in one of the directories.
fn read_all<R: prost::Message + Default>(
    dirs: &[PathBuf],
    path: impl Fn(&Id) -> PathBuf,
) -> Result<Vec<(Id, Option<R>)>> {
    let mut ids = BTreeSet::new();
    for dir in dirs {
        ids.extend(Layout::ids(dir)?);
    }
    ids.into_iter().map(|id| record::read(&path(&id)).map(|record| (id, record))).collect()
}

/// Removes what a kill between a record's write and its rename left.
fn remove_drafts(dir: &std::path::Path) -> Result<()> {
    let paths = std::fs::read_dir(dir)?.flatten().map(|entry| entry.path());
    paths
        .filter(|path| path.extension().is_some_and(|kind| kind == "new"))
        .try_for_each(|path| layout::remove_file(&path))
}
