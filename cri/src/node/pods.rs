//! RunPodSandbox and RemovePodSandbox: how a pod comes to be listed, and ceases to be.

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::join_all;

use super::records::{Phase, PodRecord};
use super::{Change, Node, Pod};
use crate::fault::report;
use crate::id::PodId;
use crate::network::{Abandoned, Plan};
use crate::record;
use crate::request::PodRequest;
use crate::sandbox::Launch;

impl Node {
    pub async fn run_pod(&'static self, request: PodRequest) -> Result<PodId> {
        self.pod_names.claim(request.name(), self.add_pod(request)).await
    }

    async fn add_pod(&'static self, request: PodRequest) -> Result<PodId> {
        let (id, name) = (PodId::random()?, request.name());
        let placement = self.sandboxes.place(&id, &request)?;
        let trace = self.traces.begin(id.clone(), request.metadata.clone());
        let pod = Arc::new(Pod::new(self, id.clone(), request, Some(placement), trace));
        let refused = |error: &_| pod.trace.refusal("check the request", error);
        let launch = pod.sandbox.plan(&pod.request).inspect_err(refused)?;
        let network = pod.link.plan(&pod.request).inspect_err(refused)?;

        if let Err(error) = build(&pod, launch, network).await {
            tracing::warn!(pod = &*id, name, "pod did not start");
            self.roll_back_pod(&pod).await;
            return Err(error);
        }
        self.pods.insert(id.clone(), pod.clone());
        tokio::spawn(pod.clone().watch());
        tracing::info!(pod = &*id, name, "pod is ready");
        pod.emit(Change::Created, None);
        pod.emit(Change::Started, None);
        Ok(id)
    }

    /// Undoes a start. If that fails too, the pod is listed as not ready, so that the kubelet
    /// goes on trying to stop it and its address is not forgotten.
    pub(super) async fn roll_back_pod(&self, pod: &Arc<Pod>) {
        let undone = pod.undo().await;
        if undone.is_err() {
            report(
                &pod.id,
                "record a half-made pod",
                pod.save("record the pod as not ready").await,
            );
            self.pods.insert(pod.id.clone(), pod.clone());
        }
        report(&pod.id, "roll the pod back", undone);
    }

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
        if let Err(error) = pod.stop().await {
            let _alone = pod.lifecycle.write().await;
            abandoned = pod.link.abandon(error)?;
        }
        self.remove_pod(pod).await.map(|()| abandoned)
    }

    /// It covers a pod that is not listed yet: the record is written before anything else is made.
    pub fn recorded_pod(&self, id: &PodId) -> Result<Option<PodRecord>> {
        record::load(&self.layout.pod_record(id))
    }
}

/// Steps that do not need each other run side by side. Each runs to its end even if its neighbour
/// fails, so that a rollback finds nothing still in flight.
async fn build(pod: &Arc<Pod>, launch: Launch, network: Option<Plan>) -> Result<()> {
    let (Pod { link, sandbox, trace, .. }, own) = (&**pod, pod.clone());
    pod.save("record the pod").await?;
    let (files, announced, started) = tokio::join!(
        trace.blocking_step("write the pod's files", move || own.files.create(&own.request)),
        link.announce(network.as_ref()),
        async {
            link.create_namespace(&pod.request).await?;
            sandbox.start(launch, trace).await
        },
    );
    if let Err(error) = started.and(files).and(announced) {
        // ADD never ran.
        return link.withdraw().and(Err(error));
    }
    let (attached, finished) = tokio::join!(link.attach(network), sandbox.finish_start(trace));
    attached.and(finished)?;
    pod.enter(Phase::Ready);
    pod.save("record the pod as ready").await
}
