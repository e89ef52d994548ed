//! Whole stacks, asked for pods as a kubelet asks: a PID namespace per container, the default
//! seccomp profile, and one busybox container whose image is already there.

use std::time::{Duration, Instant};

use davit_proto::cri::PodSandboxConfig;
use davit_tests::client::Client;
use davit_tests::image::Image;
use davit_tests::process::{self, shell};
use davit_tests::registry::Registry;
use davit_tests::request::{self, BUSYBOX, Config};
use davit_tests::{isolation, node};
use futures_util::StreamExt;
use serde_json::json;

use crate::report::{CONTENDERS, Report};
use crate::stack::{PAUSE, Stack};

/// The kubelet's default limit.
const FULL_NODE: usize = 110;

pub async fn measure(report: &mut Report) {
    // containerd keeps CNI results there, whatever its configuration says.
    shell("mount -t tmpfs lib /var/lib");
    node::set_network(&json!([node::bridge()]));
    Registry::mirror_everything(&isolation::scratch().join("certs.d"));
    let registry = Registry::start().await;
    registry.push("library/busybox:latest", &Image::busybox()).await;
    registry
        .push(
            "library/pause:latest",
            &Image::busybox().with("Cmd", json!(["/bin/sleep", "2000000"])),
        )
        .await;

    for name in CONTENDERS {
        let Some(stack) = Stack::start(name).await else { continue };
        stack.client.pull(BUSYBOX).await;
        stack.client.pull(PAUSE).await;
        one_at_a_time(&stack, report).await;
        full_node(stack, report).await;
    }
}

async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let began = Instant::now();
    (work.await, began.elapsed())
}

/// Returns the pod and its container.
async fn start(client: &Client, config: PodSandboxConfig) -> (String, String) {
    let config = config
        .with(|config| config.linux.get_or_insert_default().cgroup_parent = "/kubepods".into());
    let container = request::container("app", "").with(|container| {
        container.command = ["sleep", "1000000"].map(Into::into).into();
        container.namespaces().network = config.clone().namespaces().network;
    });
    let pod = client.run_pod(config.clone()).await;
    let id = client.try_create_in(&pod, container, Some(config)).await.unwrap();
    client.try_start(&id).await.unwrap();
    (pod, id)
}

async fn one_at_a_time(Stack { name, client, .. }: &Stack, report: &mut Report) {
    client.delete_pod(&start(client, request::pod("warm-up")).await.0).await;
    for _ in 0..100 {
        let ((pod, container), time) = timed(start(client, request::host_pod("host"))).await;
        report.add_time("Pod start, host network", name, time);
        let (reply, time) = timed(client.try_exec(&container, &["echo", "hi"], 10)).await;
        assert_eq!(reply.unwrap().stdout, b"hi\n");
        report.add_time("ExecSync of `echo`", name, time);
        report.add_time(
            "Pod stop and remove, host network",
            name,
            timed(client.delete_pod(&pod)).await.1,
        );
    }
    for _ in 0..20 {
        let ((pod, _), time) = timed(start(client, request::pod("bridge"))).await;
        report.add_time("Pod start, bridge network", name, time);
        client.delete_pod(&pod).await;
    }
}

async fn full_node(stack: Stack, report: &mut Report) {
    // A fresh daemon, so that its idle memory does not depend on the rows before.
    let name = stack.name;
    drop(stack);
    let stack = Stack::start(name).await.unwrap();
    let client = &stack.client;
    let idle = memory_kib(&stack);
    report.add("Idle daemon's memory", "MiB", name, idle / 1024.0);

    let starts = futures_util::stream::iter(0..FULL_NODE)
        .map(|index| start(client, request::pod(&format!("pod-{index}"))));
    let (pods, time) = timed(starts.buffer_unordered(10).collect::<Vec<_>>()).await;
    report.add_time("110 bridge pods, 10 clients", name, time);
    report.add(
        "Memory per pod, at 110 pods",
        "KiB",
        name,
        (memory_kib(&stack) - idle) / FULL_NODE as f64,
    );
    futures_util::stream::iter(&pods)
        .for_each_concurrent(10, |(pod, _)| client.delete_pod(pod))
        .await;
}

/// The proportional set size of the daemon, its shims and its pause processes.
fn memory_kib(stack: &Stack) -> f64 {
    let read =
        |pid, file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let counts = |process: &process::Process| {
        process.pid == stack.daemon.pid()
            || process.name.contains("-shim")
            || read(process.pid, "cmdline").contains("2000000")
    };
    let size = |process: process::Process| {
        read(process.pid, "smaps_rollup").lines().find_map(|line| {
            line.strip_prefix("Pss:")?.split_whitespace().next()?.parse::<f64>().ok()
        })
    };
    process::all().into_iter().filter(counts).filter_map(size).sum()
}
