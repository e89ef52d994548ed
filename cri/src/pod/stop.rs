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
            task::blocking(move || node.delete_pod_files(&id)).await?;
        }
        let name = name_of(&pod.record().config);
        self.pod_names.release(&name, &pod.id).await;
        if self.pods.remove(&pod.id) {
            tracing::info!(pod = &*pod.id, "pod removed");
            self.events.publish(ContainerEventType::ContainerDeletedEvent, &pod.id, pod);
        }
        Ok(())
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
        shim.kill().await?;
        self.end_runtime_calls(pod).await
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
        self.detach_network(&pod.id, &attachment, forgive_network).await?;
        if had_ips {
            pod.record().ips.clear();
            // A full disk must not keep a pod from stopping.
            report(&pod.id, "record that the pod's address is free", pod.save().await);
        }
        let (node, id) = (self.clone(), pod.id.clone());
        task::blocking(move || {
            cgroups.destroy(&node.host.cgroups, &id)?;
            node.delete_pod_state(&id)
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
