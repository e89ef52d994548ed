//! What a runtime says of the whole node, and which figures it has of a running pod.

use davit_proto::cri;
use davit_tests::client::Client;
use davit_tests::eventually;
use davit_tests::request::{self, Config};
use serde_json::{Value, json};

use crate::fixtures;
use crate::notes::Notes;

pub async fn figures(client: &Client) -> Notes {
    let mut notes = Notes::default();
    let parent = fixtures::cgroup_parent().into();
    let pod = client
        .run_pod(request::pod("web").with(|pod| pod.linux.as_mut().unwrap().cgroup_parent = parent))
        .await;
    let image = Some(request::image(&fixtures::image(fixtures::IMAGES[0])));
    let id = client
        .launch(
            &pod,
            request::container("app", "while :; do sleep 0.1; done")
                .with(|config| config.image = image),
        )
        .await;
    note_stats(client, &pod, &id, &mut notes).await;
    note_metrics(client, &mut notes).await;
    client.delete_pod(&pod).await;
    notes
}

pub async fn status(client: &Client) -> Notes {
    let mut notes = Notes::default();
    let status =
        client.runtime().status(cri::StatusRequest { verbose: true }).await.unwrap().into_inner();
    for condition in status.status.unwrap().conditions {
        notes.add(&format!("node.condition {}", condition.r#type), format!("{}", condition.status));
    }
    for handler in status.runtime_handlers {
        notes.add_message(&format!("node.handler {:?}", handler.name), &handler.features.unwrap());
    }
    notes.add_message("node.features", &status.features.unwrap());
    status.info.keys().for_each(|key| notes.add(&format!("node info.{key}"), true));
    let config: Value = status.info["config"].parse().unwrap();
    for pointer in [
        "/cni/binDirs",
        "/cni/confDir",
        "/cdiSpecDirs",
        "/maxContainerLogLineSize",
        "/device_ownership_from_security_context",
        "/containerd/runtimes/special/options/SystemdCgroup",
    ] {
        notes.add(&format!("node info.config{pointer}"), config.pointer(pointer).cloned());
    }
    let driver = client.runtime().runtime_config(cri::RuntimeConfigRequest {}).await;
    notes.add_message("node.config", &driver.unwrap().into_inner());
    notes
}

async fn note_stats(client: &Client, pod: &str, id: &str, notes: &mut Notes) {
    let settled = async || {
        let stats = client.listed_stats(id).await?;
        let has_rate = stats.cpu?.usage_nano_cores.is_some();
        (has_rate && stats.writable_layer.as_ref()?.timestamp > 0).then_some(stats)
    };
    notes.add_presence("stats", &eventually("a rate and a layer's size", settled).await);
    let request = cri::PodSandboxStatsRequest { pod_sandbox_id: pod.into() };
    let stats = async || {
        client
            .runtime()
            .pod_sandbox_stats(request.clone())
            .await
            .unwrap()
            .into_inner()
            .stats
            .unwrap()
            .linux
            .unwrap()
    };
    // A rate takes two samples.
    stats().await;
    let own = cri::LinuxPodSandboxStats { containers: Vec::new(), ..stats().await };
    notes.add_presence("pod stats", &own);
}

async fn note_metrics(client: &Client, notes: &mut Notes) {
    let described =
        client.runtime().list_metric_descriptors(cri::ListMetricDescriptorsRequest {}).await;
    if described.as_ref().is_err_and(|error| error.code() == tonic::Code::Unimplemented) {
        return;
    }
    for descriptor in described.unwrap().into_inner().descriptors {
        for label in descriptor.label_keys {
            notes.add(&format!("metric labels.{}.{label}", descriptor.name), true);
        }
    }
    let pods =
        client.runtime().list_pod_sandbox_metrics(cri::ListPodSandboxMetricsRequest {}).await;
    for pod in pods.unwrap().into_inner().pod_metrics {
        let containers =
            pod.container_metrics.into_iter().map(|container| ("container", container.metrics));
        for (owner, metrics) in containers.chain([("pod", pod.metrics)]) {
            for metric in metrics {
                notes.add(
                    &format!("metric of a {owner}.{}", metric.name),
                    json!(format!("{:?}", metric.metric_type())),
                );
            }
        }
    }
}
