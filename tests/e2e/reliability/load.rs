//! Many pods at once, and many in a row.

use davit_tests::dice::rounds;
use futures_util::{StreamExt, stream};

use super::{live, look_around};
use crate::prelude::*;

/// What the daemon holds.
#[derive(Debug)]
struct Footprint {
    descriptors: usize,
    /// But for those that stand by, whose number has a limit of its own.
    threads: usize,
    heap_kib: u64,
}

impl Footprint {
    fn of(node: &Node) -> Self {
        let dir = format!("/proc/{}", node.daemon_pid());
        let status = std::fs::read_to_string(format!("{dir}/status")).unwrap();
        let field = |name| {
            let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            line.split_whitespace().next().unwrap().parse().unwrap()
        };
        let descriptors = std::fs::read_dir(format!("{dir}/fd")).unwrap().count();
        let names = shell(&format!("cat {dir}/task/*/comm || true"));
        let threads = names.lines().filter(|name| *name != "standing").count();
        Self { descriptors, threads, heap_kib: field("RssAnon:") }
    }

    /// Once the threads that were started for one piece of work have ended.
    async fn at_rest(node: &Node) -> Self {
        // The main one, two that serve, the log's and the image store's.
        until("the daemon to rest", async || Self::of(node).threads <= 5).await;
        Self::of(node)
    }
}

#[test]
fn a_node_holds_many_pods_across_a_restart_and_lets_go_of_them_all() {
    story(async |node| {
        let (count, descriptors) = (rounds(110, 1_100), Footprint::of(node).descriptors);
        let client = &*node;
        let start = async |index| {
            let pod = client.run_pod(host_pod(&format!("pod-{index}"))).await;
            (client.launch(&pod, sleeper("a")).await, pod)
        };
        let all: Vec<_> = stream::iter(0..count).map(start).buffer_unordered(10).collect().await;
        eprintln!("with {count} pods: {:?}", Footprint::of(node));

        node.restart().await;
        look_around(node).await;
        let state =
            Some(cri::ContainerStateValue { state: ContainerState::ContainerRunning.into() });
        let running = node.containers(cri::ContainerFilter { state, ..Default::default() }).await;
        assert_eq!(running.len(), all.len());
        let client = &*node;
        let end = async |(container, pod): &(String, String)| {
            assert_eq!(client.sh(container, "echo alive").await, "alive\n");
            client.delete_pod(pod).await;
        };
        stream::iter(&all).for_each_concurrent(10, end).await;
        until("the descriptors to be closed", async || {
            Footprint::of(node).descriptors <= descriptors
        })
        .await;
    });
}

#[test]
fn descriptors_threads_and_memory_stay_flat_over_many_pod_lives() {
    story(async |node| {
        // malloc's per-thread caches take thousands of lives to fill, and would pass for a leak.
        node.environment.push(("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"));
        node.restart().await;
        let lives = async |range: std::ops::Range<u64>| {
            for index in range {
                let name = format!("pod-{index}");
                live(node, if index % 10 == 0 { pod(&name) } else { host_pod(&name) }).await;
            }
        };
        // By then the traces of ended pods have reached their limit.
        let (warm, count) = (100, rounds(200, 10_000));
        lives(0..warm).await;
        let before = Footprint::at_rest(node).await;
        lives(warm..warm + count).await;
        let after = Footprint::at_rest(node).await;
        eprintln!("before {count} lives: {before:?}; after: {after:?}");
        assert!(
            after.descriptors <= before.descriptors && after.heap_kib <= before.heap_kib + 512,
            "from {before:?} to {after:?}"
        );
    });
}
