//! The one teardown, of a pod and of a container. It serves removal, rollback and recovery. Each of
//! its steps looks at what is there, so it can be repeated after any failure.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;

use super::records::Phase;
use super::{Change, Node, Pod};
use crate::fault::report;
use crate::id::ContainerId;
use crate::sandbox::Task;
use crate::storage::Root;
use crate::trace::Tracer;
use crate::{layout, task};

impl Pod {
    pub async fn stop(self: &Arc<Self>) -> Result<()> {
        self.mark_not_ready();
        self.tear_down(true).await
    }

    /// Leaves nothing of a pod that is not listed.
    pub(super) async fn undo(self: &Arc<Self>) -> Result<()> {
        self.enter(Phase::NotReady);
        self.tear_down(false).await?;
        self.forget().await
    }

    /// Marks the pod not ready, and ends its processes, if its sandbox breaks.
    pub(super) async fn watch(self: Arc<Self>) {
        self.sandbox.broken().await;
        if self.mark_not_ready() {
            tracing::warn!(pod = &*self.id, "the pod's shim or reaper has died");
            report(&self.id, "end the pod's processes", self.end_processes().await);
        }
    }

    /// Returns whether the pod was ready. The record need not say so: a pod whose sandbox is gone
    /// is not ready whatever it says.
    fn mark_not_ready(&self) -> bool {
        let was_ready = self.enter(Phase::NotReady) == Phase::Ready;
        if was_ready {
            self.emit(Change::Stopped, None);
        }
        was_ready
    }

    /// Kills the containers, then the sandbox, which has by then flushed their logs. It takes no
    /// lock, so that it can end a start that hangs with the pod's lock shared.
    async fn end_processes(&self) -> Result<()> {
        let containers = self.containers();
        let killed = containers.iter().map(|container| container.signal_and_wait(Duration::ZERO));
        for result in join_all(killed).await {
            report(&self.id, "stop a container through its shim", result);
        }
        self.sandbox.end(&self.trace).await
    }

    /// Frees everything but the records and the writable layers.
    async fn tear_down(self: &Arc<Self>, forgive_network: bool) -> Result<()> {
        self.end_processes().await?;
        let _alone = self.lifecycle.write().await;
        let containers = self.containers();
        let released = join_all(containers.iter().map(|container| container.release())).await;
        released.into_iter().collect::<Result<()>>()?;
        if self.link.detach(forgive_network).await? {
            // A full disk must not keep a pod from stopping.
            let saved = self.save("record that the address is free").await;
            report(&self.id, "record that the pod's address is free", saved);
        }
        let pod = self.clone();
        task::blocking(move || {
            pod.sandbox.release(&pod.trace)?;
            pod.trace.step_here("remove the pod's namespaces and files", || {
                pod.link.remove_namespace()?;
                pod.files.remove()?;
                pod.sandbox.remove()
            })
        })
        .await
    }

    /// Deletes the record of a pod that has been torn down.
    pub(super) async fn forget(&self) -> Result<()> {
        let (_alone, path) = (self.lifecycle.write().await, self.record_path.clone());
        self.trace.blocking_step("forget the pod", move || layout::remove_file(&path)).await
    }
}

/// All that a container has on the node, whether or not it was ever listed.
pub struct Holdings {
    pub task: Task,
    pub root: Root,
    pub record_path: PathBuf,
}

impl Holdings {
    /// It makes nothing yet. `layers` are those that an earlier daemon leased for it.
    pub fn new(
        node: &'static Node,
        id: &ContainerId,
        pod: Option<&Pod>,
        created_at: i64,
        layers: &[String],
    ) -> Arc<Self> {
        Arc::new(Self {
            task: Task::new(&node.sandboxes, id, pod.map(|pod| pod.sandbox.clone())),
            root: Root::new(&node.storage, id, created_at, layers),
            record_path: node.layout.container_record(id),
        })
    }

    /// Kills what is left, and frees all that only a container that can still run needs.
    pub async fn release(self: &Arc<Self>, trace: &Tracer) -> Result<()> {
        self.task.delete_runtime_state(trace).await?;
        let own = self.clone();
        let free = move || own.task.release().and_then(|()| own.root.detach());
        trace.blocking_step("remove the container's cgroup and mounts", free).await
    }

    /// Deletes what [`Self::release`] left. The record goes first, so that a crash leaves only
    /// files, which recovery sweeps away.
    pub async fn remove(self: &Arc<Self>, trace: &Tracer) -> Result<()> {
        self.task.delete_runtime_state(trace).await?;
        let own = self.clone();
        let remove = move || {
            layout::remove_file(&own.record_path)?;
            own.task.remove().and_then(|()| own.root.remove())
        };
        trace.blocking_step("delete the container's files", remove).await
    }

    /// Leaves nothing of a container that is not listed. No trace shows this.
    pub async fn undo(self: &Arc<Self>) -> Result<()> {
        let trace = Tracer::new(crate::id::PodId::random()?, Default::default());
        self.release(&trace).await?;
        self.remove(&trace).await
    }
}
