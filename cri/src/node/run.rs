//! RunPodSandbox.

use std::sync::Arc;

use anyhow::Result;

use super::records::Phase;
use super::standalone::{self, Reservation};
use super::{Change, Node, Pod, disk_limit};
use crate::config::DiskLimit;
use crate::fault::report;
use crate::id::PodId;
use crate::memory::{Need, RECORDS};
use crate::network::Plan;
use crate::request::PodRequest;
use crate::sandbox::Launch;
use crate::text::text;

pub async fn run_pod(node: &'static Node, request: PodRequest) -> Result<PodId> {
    node.pod_names.claim(request.name(), run(node, request)).await
}

async fn run(node: &'static Node, mut request: PodRequest) -> Result<PodId> {
    let (id, name) = (PodId::random()?, request.name());
    let is_standalone = request.is_standalone();
    if is_standalone {
        request.config.log_directory = text(&node.layout.log_dir(&id));
    }
    let _reserved = is_standalone.then(|| Reservation::take(node, &id, &request)).transpose()?;
    let memory = RECORDS.take(Need::Essential, Pod::weight(&request))?;
    node.unfinished.outwait(&request.metadata).await;
    let placement = node.sandboxes.place(&id, &request).await?;
    let domain = node.sandboxes.domain(&request)?;
    let _level = node.host.selinux.label_pod(&mut request, domain)?;
    let limit = disk_limit::of_pod(node, &request.config).await?;
    let trace = node.traces.begin(id.clone(), request.metadata.clone());
    let pod = Arc::new(Pod::new(node, id.clone(), request, Some(placement), trace, memory));
    let refused = |error: &_| pod.trace.refusal("check the request", pod.created_at, error);
    let launch = pod.sandbox.plan(&pod.request).inspect_err(refused)?;
    let network = pod.link.plan(&pod.request).await.inspect_err(refused)?;

    let start = async {
        build(&pod, launch, network, limit).await?;
        if is_standalone {
            standalone::introduce(&pod).await?;
        }
        list(node, &pod).await
    };
    if let Err(error) = start.await {
        tracing::warn!(pod = &*id, name, "pod did not start");
        roll_back(node, &pod).await;
        return Err(error);
    }
    tokio::spawn(pod.clone().watch());
    tracing::info!(pod = &*id, name, "pod is ready");
    pod.emit(Change::Created, None);
    pod.emit(Change::Started, None);
    Ok(id)
}

/// Steps that do not need each other run side by side. Each runs to its end even if its neighbour
/// fails, so that a rollback finds nothing still in flight.
async fn build(
    pod: &Arc<Pod>,
    launch: Launch,
    network: Option<Plan>,
    limit: Option<DiskLimit>,
) -> Result<()> {
    let (Pod { link, sandbox, trace, .. }, own) = (&**pod, pod.clone());
    pod.save("record the pod").await?;
    let (files, announced, started) = tokio::join!(
        trace.blocking_step("write the pod's files", move || own.files.create(&own.request, limit)),
        link.announce(network.as_ref()),
        async {
            link.create_namespace(&pod.request).await?;
            sandbox.start(&launch, trace).await
        },
    );
    if let Err(error) = started.and(files).and(announced) {
        // ADD never ran.
        return link.withdraw().await.and(Err(error));
    }
    let attach = async {
        link.attach(network).await?;
        sandbox.tune_network(launch, trace).await
    };
    let (attached, finished) = tokio::join!(attach, sandbox.finish_start(trace));
    attached.and(finished)?;
    let annotations = || pod.oci_annotations();
    Box::pin(sandbox.start_guest(&pod.request, &pod.files, annotations, trace)).await
}

/// The plugins' turn lasts until the pod is listed, so one that joins cannot miss it.
async fn list(node: &Node, pod: &Arc<Pod>) -> Result<()> {
    let turn = node.plugins.turn().await;
    pod.ask_to_run(&turn).await?;
    pod.enter(Phase::Ready);
    pod.save("record the pod as ready").await?;
    node.pods.insert(pod.id.clone(), pod.clone());
    Ok(())
}

/// Undoes a start. If that fails too, the pod is listed as not ready, so that the kubelet goes on
/// trying to stop it and its address is not forgotten.
pub async fn roll_back(node: &Node, pod: &Arc<Pod>) {
    let undone = pod.undo().await;
    if undone.is_err() {
        report(&pod.id, "record a half-made pod", pod.save("record the pod as not ready").await);
        node.pods.insert(pod.id.clone(), pod.clone());
    }
    report(&pod.id, "roll the pod back", undone);
}
