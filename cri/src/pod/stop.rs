//! StopPodSandbox and RemovePodSandbox. One teardown serves them, rollback and recovery. Each of
//! its steps looks at what is there, so it can be repeated after any failure.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use davit_linux::mount;
use davit_proto::cri::ContainerEventType;
use futures_util::future::join_all;

use super::{Pod, name_of};
use crate::fault::report;
use crate::id::Id;
use crate::node::Node;
use crate::record::Phase;
use crate::{layout, task};

/// A network attachment that CNI's DEL did not undo.
pub struct Abandoned {
    /// Addresses that the network may still hold for the pod.
    pub ips: Vec<String>,
    /// Why DEL failed.
    pub cause: String,
}

impl Node {
    pub async fn stop_pod(self: &Arc<Self>, pod: &Arc<Pod>) -> Result<()> {
        self.mark_not_ready(pod);
        self.tear_down_pod(pod, true).await
    }

    pub async fn remove_pod(self: &Arc<Self>, pod: &Arc<Pod>) -> Result<()> {
        self.stop_pod(pod).await?;
        join_all(pod.containers().iter().map(|container| self.remove_container(container)))
            .await
            .into_iter()
            .collect::<Result<()>>()?;
        {
            let _alone = pod.lifecycle.write().await;
            let (node, id) = (self.clone(), pod.id.clone());
            pod.trace.blocking_step("forget the pod", move || node.delete_pod_files(&id)).await?;
        }
        let name = name_of(&pod.record().config);
        self.pod_names.release(&name, &pod.id).await;
        if self.pods.remove(&pod.id) {
            tracing::info!(pod = &*pod.id, "pod removed");
            self.events.publish(ContainerEventType::ContainerDeletedEvent, &pod.id, pod);
        }
        Ok(())
    }

    /// Removes a pod even if its network cannot be torn down, and returns what that leaves.
    pub async fn force_remove_pod(self: &Arc<Self>, pod: &Arc<Pod>) -> Result<Option<Abandoned>> {
        let record = self.layout.network_record(&pod.id);
        let mut abandoned = None;
        if let Err(error) = self.stop_pod(pod).await {
            if !error.chain().any(|cause| cause.is::<davit_cni::Error>()) {
                return Err(error);
            }
            let _alone = pod.lifecycle.write().await;
            let (cause, ips) = (davit_linux::error::describe(&error), pod.record().ips.clone());
            tracing::warn!(pod = &*pod.id, ?ips, error = cause, "giving up on the pod's network");
            layout::remove_file(&record)?;
            abandoned = Some(Abandoned { ips, cause });
        }
        self.remove_pod(pod).await?;
        Ok(abandoned)
    }

    /// Returns whether the pod was ready. The record need not say so: a pod whose shim is gone is
    /// not ready whatever it says.
    pub(super) fn mark_not_ready(&self, pod: &Pod) -> bool {
        let was_ready = std::mem::replace(&mut pod.record().phase, Phase::NotReady.into())
            == i32::from(Phase::Ready);
        if was_ready {
            self.events.publish(ContainerEventType::ContainerStoppedEvent, &pod.id, pod);
        }
        was_ready
    }

    /// Kills the containers, then the shim, which has by then flushed their logs. It takes no
    /// lock, so that it can end a start that hangs.
    pub(super) async fn end_processes(self: &Arc<Self>, pod: &Pod) -> Result<()> {
        let containers = pod.containers();
        let killed = join_all(
            containers.iter().map(|container| self.signal_and_wait(container, Duration::ZERO)),
        )
        .await;
        killed
            .into_iter()
            .for_each(|result| report(&pod.id, "stop a container through its shim", result));
        let Some(shim) = pod.shim.get() else { return Ok(()) };
        let end = async {
            shim.kill().await?;
            self.end_runtime_calls(pod).await
        };
        pod.trace.step("end the shim", end).await
    }

    /// Kills the runtimes that a dead shim had in flight, which would go on to start containers.
    pub async fn end_runtime_calls(&self, pod: &Pod) -> Result<()> {
        let leaf = self.host.cgroups.path(&pod.record().cgroups.child(&pod.id))?;
        task::blocking(move || davit_linux::cgroup::Cgroup::destroy(&leaf)).await
    }

    /// Frees everything but the records and the writable layers.
    pub(super) async fn tear_down_pod(
        self: &Arc<Self>,
        pod: &Arc<Pod>,
        forgive_network: bool,
    ) -> Result<()> {
        self.end_processes(pod).await?;
        let _alone = pod.lifecycle.write().await;
        let (attachment, cgroups, had_ips) = {
            let record = pod.record();
            (record.attachment.clone(), record.cgroups.clone(), !record.ips.is_empty())
        };
        let containers = pod.containers();
        let released =
            join_all(containers.iter().map(|container| self.release_container(container))).await;
        released.into_iter().collect::<Result<()>>()?;
        if pod.isolation.network.is_some() {
            let detach = self.detach_network(&pod.id, &attachment, forgive_network);
            pod.trace.step("tear down the network", detach).await?;
        }
        if had_ips {
            pod.record().ips.clear();
            // A full disk must not keep a pod from stopping.
            report(
                &pod.id,
                "record that the pod's address is free",
                pod.save("record that the address is free").await,
            );
        }
        let (node, id, trace) = (self.clone(), pod.id.clone(), pod.trace.clone());
        task::blocking(move || {
            trace.step_here("remove the pod's cgroups", || {
                cgroups.destroy(&node.host.cgroups, &id)
            })?;
            trace.step_here("remove the pod's namespaces and files", || node.delete_pod_state(&id))
        })
        .await
    }

    /// Unpins the namespaces and deletes the shared files.
    pub fn delete_pod_state(&self, id: &Id) -> Result<()> {
        let pin = self.layout.network_namespace(id);
        mount::detach(&pin)?;
        layout::remove_file(&pin)?;
        davit_rootdir::remove_tree(&self.layout.etc_dir(id))?;
        layout::remove(&self.layout.pod_dir(id))
    }

    pub fn delete_pod_files(&self, id: &Id) -> Result<()> {
        layout::remove_file(&self.layout.pod_record(id))
    }
}
