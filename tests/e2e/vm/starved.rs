//! A node without pids, and a daemon under a real memory cap.

use davit_tests::isolation::Host;
use davit_tests::node::story_on;

use crate::prelude::*;
use crate::reliability::{live, look_around};
use crate::starved::shortages::{Shortage, sweep};
use crate::starved::{images, memory};

/// Moves the daemon to a cgroup of its own, apart from the test and its registry.
fn confine_the_daemon(node: &Node, cgroup: &str) {
    let enable = "echo +pids +memory >cgroup.subtree_control";
    let pid = node.daemon_pid();
    shell(&format!(
        "cd /sys/fs/cgroup; {enable}; mkdir -p {cgroup}; echo {pid} >{cgroup}/cgroup.procs"
    ));
}

fn release_the_daemon(node: &Node, cgroups: &str) {
    let pid = node.daemon_pid();
    shell(&format!("cd /sys/fs/cgroup; echo {pid} >harness/cgroup.procs; rmdir {cgroups}"));
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn every_call_can_find_no_pids_left() {
    story_on(Host::Private, async |node| {
        confine_the_daemon(node, "daemon");
        sweep(node, Shortage::Pids, 0..3).await;
        release_the_daemon(node, "daemon");
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn a_container_that_has_taken_every_pid_can_be_found_and_stopped() {
    story_on(Host::Private, async |node| {
        confine_the_daemon(node, "node/daemon");
        shell("echo 100 >/sys/fs/cgroup/node/pids.max");
        let inside = |config: &mut cri::PodSandboxConfig| {
            config.linux.get_or_insert_default().cgroup_parent = "/node/pod".into()
        };
        let pod = node.run_pod(pod("bomb").with(inside)).await;
        let script = "exec probe hoard";
        let name = node.provide("probe", &Image::busybox().layer(Layer::default().probe())).await;
        let bomb = node
            .launch(&pod, container("bomb", script).with(|it| it.image = Some(image(&name))))
            .await;
        node.wait_for_log(&bomb, "no more").await;

        futures_util::future::join_all((0..20).map(|_| look_around(node))).await;
        let request = cri::PodSandboxStatsRequest { pod_sandbox_id: pod.clone() };
        let stats = node.runtime().pod_sandbox_stats(request).await.unwrap().into_inner().stats;
        assert!(stats.unwrap().linux.unwrap().process.unwrap().process_count.unwrap().value > 50);
        node.try_stop(&bomb, 0).await.unwrap();
        node.delete_pod(&pod).await;
        live(node, host_pod("next")).await;
        release_the_daemon(node, "node/daemon node/pod node");
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn images_pods_and_clients_together_fit_under_a_cap_of_400_mib() {
    story_on(Host::Private, async |node| {
        confine_the_daemon(node, "daemon");
        shell("cd /sys/fs/cgroup/daemon; echo 400M >memory.max; echo 0 >memory.swap.max");
        let before = memory::mebibytes(node, "RssAnon");
        let hostile = [
            images::with_huge_windows("a", 2),
            images::with_huge_windows("b", 1),
            images::with_dense_configuration("c"),
            images::with_dense_configuration("d"),
        ];
        tokio::join!(images::pull_at_once(node, &hostile), memory::flood(node));

        let events = shell("cat /sys/fs/cgroup/daemon/memory.events");
        assert_eq!(davit_linux::cgroup::field(&events, "oom"), Some(0), "{events}");
        let peak = memory::mebibytes(node, "VmHWM");
        assert!((128..400).contains(&peak), "the daemon's peak was {peak} MiB");
        memory::assert_returns_to(node, before).await;
        release_the_daemon(node, "daemon");
    });
}
