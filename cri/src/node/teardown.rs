//! The one teardown, of a pod and of a container. It serves removal, rollback and recovery. Each of
//! its steps looks at what is there, so it can be repeated after any failure.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;

use super::announce::Told;
use super::container::Remains;
use super::records::Phase;
use super::{Change, Container, Node, Pod};
use crate::counts::COUNTS;
use crate::fault::{persevere, report};
use crate::network::{self, Abandoned};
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
            tracing::warn!(pod = &*self.id, "the pod's shim, reaper or sandbox has died");
            persevere(&self.id, "end the pod's processes", || self.end_processes()).await;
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

    /// Frees everything but the records and the writable layers. A pod that is not ready gains
    /// nothing, so one success is enough, however often the kubelet asks.
    async fn tear_down(self: &Arc<Self>, forgive_network: bool) -> Result<()> {
        if self.is_torn_down.load(Ordering::Acquire) {
            return Ok(());
        }
        self.end_processes().await?;
        let _alone = self.lifecycle.write().await;
        let containers = self.containers();
        let released = join_all(containers.iter().map(|container| container.release())).await;
        released.into_iter().collect::<Result<()>>()?;
        self.announce(Told::Stopped).await;
        // Before DEL, which may fail for long: without a record, no later daemon could find them.
        self.sandbox.release(&self.trace).await?;
        if self.link.detach(forgive_network).await? {
            // A full disk must not keep a pod from stopping.
            let saved = self.save("record that the address is free").await;
            report(&self.id, "record that the pod's address is free", saved);
        }
        let pod = self.clone();
        let remove = move || {
            pod.link.remove_namespace()?;
            pod.files.remove()?;
            pod.sandbox.remove()
        };
        self.trace.blocking_step("remove the pod's namespaces and files", remove).await?;
        self.is_torn_down.store(true, Ordering::Release);
        Ok(())
    }

    /// Deletes the record of a pod that has been torn down, and any logs that we keep for it.
    async fn forget(&self) -> Result<()> {
        let (_alone, path) = (self.lifecycle.write().await, self.record_path.clone());
        self.announce(Told::Removed).await;
        let logs = self.node.layout.log_dir(&self.id);
        let forget = move || {
            davit_rootdir::remove_tree(&logs).context("remove the pod's logs")?;
            layout::remove_file(&path)
        };
        self.trace.blocking_step("forget the pod", forget).await
    }
}

impl Container {
    /// Kills what is left, frees all but its files, and records the exit.
    pub(super) async fn release(self: &Arc<Self>) -> Result<()> {
        self.free_and_record().await?;
        // Without the lock, for which an update may be waiting within a turn.
        self.announce(Told::Stopped).await;
        self.forget_view();
        Ok(())
    }

    async fn free_and_record(self: &Arc<Self>) -> Result<()> {
        let mut remains = self.lifecycle.lock().await;
        if *remains != Remains::All {
            return Ok(());
        }
        self.free().await?;
        let why = "the pod was stopped, and no exit was reported";
        self.blocking(|own| own.conclude(why)).await?;
        // A full disk must not keep it from stopping. Until a reboot the sandbox's copy serves.
        report(&self.id, "record the exit", self.blocking(|own| own.save("record the exit")).await);
        *remains = Remains::Files;
        Ok(())
    }

    /// For a container of which nothing runs any more. `why` explains an exit that nobody saw.
    pub(super) fn conclude(&self, why: &str) -> Result<()> {
        let state = self.state();
        if state.exit().is_none() {
            self.advance(self.task.last_known(state.running(), why)?);
        }
        Ok(())
    }

    /// Leaves nothing of a container that is not listed. If that fails, it goes on in the background.
    pub(super) async fn discard(self: Arc<Self>, what: &'static str) {
        if let failed @ Err(_) = self.undo().await {
            report(&self.id, what, failed);
            tokio::spawn(async move { persevere(&self.id, what, || self.undo()).await });
        }
    }

    async fn undo(self: &Arc<Self>) -> Result<()> {
        self.free().await?;
        self.erase().await
    }

    async fn free(self: &Arc<Self>) -> Result<()> {
        let (own, state) = (self.clone(), self.state());
        self.task.delete_runtime_state(&state).await?;
        let free = move || own.task.release(&state).and_then(|()| own.root.detach());
        self.trace.blocking_step("remove the container's cgroup and mounts", free).await
    }

    /// The record goes first, so that a crash leaves only files, which recovery sweeps away.
    async fn erase(self: &Arc<Self>) -> Result<()> {
        self.announce(Told::Removed).await;
        self.task.delete_runtime_state(&self.state()).await?;
        let own = self.clone();
        let erase = move || {
            layout::remove_file(&own.record_path)?;
            own.task.remove().and_then(|()| own.root.remove())
        };
        self.trace.blocking_step("delete the container's files", erase).await
    }
}

impl Node {
    pub async fn remove_pod(&self, pod: &Arc<Pod>) -> Result<()> {
        pod.stop().await?;
        let containers = pod.containers();
        let removed = join_all(containers.iter().map(|one| self.remove_container(one))).await;
        removed.into_iter().collect::<Result<()>>()?;
        pod.forget().await?;
        self.pod_names.release(&pod.request.name(), &pod.id).await;
        if self.pods.remove(&pod.id) {
            tracing::info!(pod = &*pod.id, "pod removed");
            pod.emit(Change::Deleted, None);
        }
        Ok(())
    }

    /// Removes a pod even if its network cannot be torn down, and returns what that leaves.
    pub async fn force_remove_pod(&self, pod: &Arc<Pod>) -> Result<Abandoned> {
        let mut abandoned = Abandoned::default();
        match pod.stop().await {
            Err(error) if network::is_to_blame(&error) => {
                let _alone = pod.lifecycle.write().await;
                abandoned = pod.link.abandon(&error).await?;
            }
            stopped => stopped?,
        }
        self.remove_pod(pod).await.map(|()| abandoned)
    }

    pub async fn remove_container(&self, container: &Arc<Container>) -> Result<()> {
        report(&container.id, "stop the container", container.stop(Duration::ZERO).await);
        container.release().await?;
        let mut remains = container.lifecycle.lock().await;
        if *remains == Remains::Nothing {
            return Ok(());
        }
        container.erase().await?;
        *remains = Remains::Nothing;
        let dropped = container.dropped_log_bytes().await;
        task::lock(&COUNTS).dropped_by_removed += dropped;
        self.container_names.release(&container.name(), &container.id).await;
        self.containers.remove(&container.id);
        container.pod.disown(container);
        container.pod.emit(Change::Deleted, Some(container));
        Ok(())
    }
}
