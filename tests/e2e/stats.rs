use std::sync::mpsc::TryRecvError;

use crate::prelude::*;

pub async fn stats_of(node: &Node, id: &str) -> cri::ContainerStats {
    node.runtime()
        .container_stats(cri::ContainerStatsRequest { container_id: id.into() })
        .await
        .unwrap()
        .into_inner()
        .stats
        .unwrap()
}

#[test]
fn cpu_time_and_the_writable_layer_grow() {
    story(async |node| {
        let id = node.launch(&node.run_pod(host_pod("web")).await, sleeper("app")).await;
        let first = stats_of(node, &id).await;
        let before = first.cpu.unwrap();
        assert_eq!(before.usage_nano_cores, None, "one sample gives no rate");
        assert!(first.writable_layer.unwrap().inodes_used.unwrap().value > 0);
        node.sh(&id, "head -c 3000000 /dev/urandom >/file").await;
        let after = stats_of(node, &id).await;
        assert!(after.memory.unwrap().working_set_bytes.unwrap().value > 0);
        let cpu = after.cpu.unwrap();
        assert!(
            cpu.timestamp > before.timestamp
                && cpu.usage_core_nano_seconds.unwrap().value
                    > before.usage_core_nano_seconds.unwrap().value
        );
        assert!(cpu.usage_nano_cores.unwrap().value > 0);
        assert_eq!(after.attributes.unwrap().metadata.unwrap().name, "app");
        let written =
            async || stats_of(node, &id).await.writable_layer.unwrap().used_bytes.unwrap().value;
        until("the walk", async || (3_000_000..3_500_000).contains(&written().await)).await;
    });
}

/// When the writable layer was measured, and its bytes.
async fn written(node: &Node, id: &str) -> (i64, u64) {
    let layer = node.listed_stats(id).await.unwrap().writable_layer.unwrap();
    (layer.timestamp, layer.used_bytes.unwrap().value)
}

/// The bytes by the next walk to end.
pub async fn next_figure(node: &Node, id: &str) -> u64 {
    let now = davit_linux::clock::now();
    eventually("a walk", async || Some(written(node, id).await).filter(|it| it.0 > now)).await.1
}

#[test]
fn a_container_that_keeps_moving_its_directories_is_counted() {
    story(async |node| {
        let id = node.launch(&node.run_pod(host_pod("web")).await, sleeper("app")).await;
        let script = "head -c 3000000 /dev/urandom >/file; mkdir /m; cd /m; seq 0 7 | xargs mkdir
            for n in $(seq 0 7); do mkdir 0/d$n; (cd 0/d$n; seq 1500 | xargs touch); done";
        node.sh(&id, script).await;
        // From here, as the container's shell would start a program for each move.
        let top = format!("/proc/{}/root/m", node.pid(&id).await);
        let (keeps_moving, is_wanted) = std::sync::mpsc::channel::<()>();
        let mover = std::thread::spawn(move || {
            let goes_on = |_: &u64| is_wanted.try_recv() == Err(TryRecvError::Empty);
            for step in (0..).take_while(goes_on) {
                let place = |round: u64| format!("{top}/{}/d{}", round % 8, step % 8);
                std::fs::rename(place(step / 8), place(step / 8 + 1)).unwrap();
            }
        });
        assert!(next_figure(node, &id).await >= 3_000_000);
        let log = node::daemon_log();
        assert!(!log.contains("cannot measure"), "{log}");
        drop(keeps_moving);
        mover.join().unwrap();
    });
}

#[test]
fn the_pods_files_in_etc_count_once_towards_a_container_that_runs() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let first = node.launch(&pod, sleeper("first")).await;
        let second = node.launch(&pod, sleeper("second")).await;
        node.sh(&second, "head -c 3000000 /dev/urandom >/etc/hostname").await;
        let megabytes = async |id| next_figure(node, id).await / 1_000_000;
        assert_eq!([megabytes(&first).await, megabytes(&second).await], [3, 0]);
        node.try_stop(&first, 0).await.unwrap();
        until("the second to bear them", async || written(node, &second).await.1 > 3_000_000).await;
        assert!(written(node, &first).await.1 < 1_000_000);
    });
}

#[test]
fn a_pod_with_an_exited_container_has_whole_stats_and_metrics() {
    story(async |node| {
        let pod = node.run_pod(pod("web")).await;
        let init = node.launch(&pod, container("init", "ping -c1 -s5000 10.88.0.1")).await;
        node.exit_of(&init).await;
        assert!(stats_of(node, &init).await.writable_layer.is_some());
        node.launch(&pod, sleeper("app")).await;
        let mut runtime = node.runtime();
        let stats = runtime
            .list_pod_sandbox_stats(cri::ListPodSandboxStatsRequest::default())
            .await
            .unwrap()
            .into_inner()
            .stats
            .remove(0);
        let linux = stats.linux.unwrap();
        let eth0 = linux.network.unwrap().default_interface.unwrap();
        assert!(
            eth0.name == "eth0"
                && eth0.tx_bytes.unwrap().value > 5000
                && eth0.rx_bytes.unwrap().value > 5000
        );
        assert_eq!(
            (linux.containers.len(), linux.process.unwrap().process_count.unwrap().value),
            (2, 1)
        );
        assert!(linux.cpu.unwrap().usage_core_nano_seconds.unwrap().value > 0);
        let request = cri::PodSandboxStatsRequest { pod_sandbox_id: pod.clone() };
        let second = runtime.pod_sandbox_stats(request).await.unwrap().into_inner().stats.unwrap();
        assert!(second.linux.unwrap().cpu.unwrap().usage_nano_cores.is_some());

        let descriptors = runtime
            .list_metric_descriptors(cri::ListMetricDescriptorsRequest {})
            .await
            .unwrap()
            .into_inner()
            .descriptors;
        let all = runtime
            .list_pod_sandbox_metrics(cri::ListPodSandboxMetricsRequest {})
            .await
            .unwrap()
            .into_inner()
            .pod_metrics
            .remove(0);
        let metrics: Vec<_> = all
            .metrics
            .iter()
            .chain(all.container_metrics.iter().flat_map(|container| &container.metrics))
            .collect();
        for metric in &metrics {
            let descriptor =
                descriptors.iter().find(|descriptor| descriptor.name == metric.name).unwrap();
            assert!(
                descriptor.label_keys.len() == metric.label_values.len() && metric.value.is_some(),
                "{metric:?}"
            );
        }
        let has = |name, label: &str| {
            metrics
                .iter()
                .any(|metric| metric.name == name && metric.label_values.contains(&label.into()))
        };
        assert!(
            has("container_network_transmit_bytes_total", "eth0")
                && has("container_cpu_usage_seconds_total", "app")
                && has("container_fs_usage_bytes", "init")
        );
        let kind = |name| metrics.iter().find(|metric| metric.name == name).unwrap().metric_type();
        assert_eq!(kind("container_cpu_usage_seconds_total"), cri::MetricType::Counter);
        assert_eq!(kind("container_fs_inodes_total"), cri::MetricType::Gauge);
    });
}

#[test]
fn stats_are_listed_while_containers_come_and_go() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let churn = async {
            for _ in 0..10 {
                node.try_remove(&node.launch(&pod, sleeper("app")).await).await.unwrap();
            }
        };
        let list = async {
            loop {
                node.runtime()
                    .list_container_stats(cri::ListContainerStatsRequest::default())
                    .await
                    .unwrap();
            }
        };
        tokio::select! { () = churn => {}, () = list => {} }
    });
}
