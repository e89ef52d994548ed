//! Seeded runs of many calls, cut short in the ways that real nodes cut them.

use std::time::Duration;

use davit_tests::client::Client;
use davit_tests::counter::Counter;
use davit_tests::dice::{Dice, rounds};
use davit_tests::sandboxed::Kind;
use futures_util::future::join_all;

use crate::prelude::*;

/// Pods' whole lives, one after another, for ever. No call may fail.
async fn churn(client: &Client, dice: &Dice, prefix: String) {
    for index in 0.. {
        let name = format!("{prefix}-{index}");
        let pid = if dice.roll(3) == 0 { NamespaceMode::Pod } else { NamespaceMode::Container };
        let config = if dice.roll(3) == 0 { pod(&name) } else { host_pod(&name) };
        let pod = client.run_pod(config.with(|config| config.namespaces().set_pid(pid))).await;
        let id =
            client.launch(&pod, sleeper("a").with(|config| config.namespaces().set_pid(pid))).await;
        client.launch(&pod, container("b", "exit 3")).await;
        client.sh(&id, "true").await;
        if dice.roll(2) == 0 {
            client.try_stop(&id, 0).await.unwrap();
            client.try_remove(&id).await.unwrap();
        }
        client.delete_pod(&pod).await;
    }
}

/// About how many times longer a pod's life takes than a native one's.
fn slowness() -> u64 {
    if Kind::chosen().is_some() { 5 } else { 1 }
}

/// Drops every call in flight after a random time.
async fn churn_briefly(node: &Node, dice: &Dice, round: u64) {
    let clients = join_all((0..3).map(|client| churn(node, dice, format!("r{round}-c{client}"))));
    tokio::time::timeout(Duration::from_millis(dice.roll(300 * slowness())), clients)
        .await
        .unwrap_err();
}

#[test]
pub fn nothing_leaks_and_no_line_is_lost_whenever_the_daemon_is_killed() {
    story(async |node| {
        let dice = Dice::new(1);
        let pod = node.run_pod(pod("witness")).await;
        let witness = Counter::start(node, &pod).await;
        let before = node.status(&witness.id).await;
        for round in 0..rounds(30 / slowness(), 1_000) {
            churn_briefly(node, &dice, round).await;
            node.restart().await;
            assert_eq!(node.status(&witness.id).await, before);
            witness.wait_for_another_line(node).await;
            // Some are left, so that later daemons meet them too.
            for other in node
                .pods(Default::default())
                .await
                .iter()
                .filter(|other| other.id != pod && dice.roll(2) == 0)
            {
                node.delete_pod(&other.id).await;
            }
        }
        witness.stop_and_check(node).await;
        node.drain().await;
    });
}

#[test]
pub fn nothing_leaks_whenever_callers_give_up() {
    story(async |node| {
        let dice = Dice::new(2);
        let descriptors =
            || std::fs::read_dir(format!("/proc/{}/fd", node.daemon_pid())).unwrap().count();
        node.delete_pod(&node.run_pod(pod("warm-up")).await).await;
        let before = descriptors();
        for round in 0..rounds(30 / slowness(), 1_000) {
            churn_briefly(node, &dice, round).await;
            node.delete_all_pods().await;
        }
        node.drain().await;
        until("the descriptors to be closed", async || descriptors() <= before).await;
    });
}

#[test]
fn on_a_full_disk_the_daemon_starts_lists_stops_and_removes() {
    story(async |node| {
        node.crash();
        node.root = scratch().join("small");
        shell(&format!(
            "mkdir {0}; mount -t tmpfs -o size=16m,mode=700 small {0}",
            node.root.display()
        ));
        node.restart().await;
        node.pull(BUSYBOX).await;
        let pod = node.run_pod(pod("web")).await;
        let id = node.launch(&pod, sleeper("a")).await;
        node.sh(&id, "! cat /dev/zero >/filler 2>/dev/null").await;

        node.restart().await;
        assert!(node.runtime_ready().await.status, "an unready node's kubelet evicts nothing");
        assert_eq!(node.status(&id).await.state(), ContainerState::ContainerRunning);
        node.registry
            .push(
                "library/app:latest",
                &Image::default().layer(Layer::default().file("a", vec![1; 1 << 20])),
            )
            .await;
        assert!(
            node.try_pull("app").await.unwrap_err().message().to_lowercase().contains("no space")
        );
        assert_refused(
            node.try_run_pod(host_pod("other")).await,
            Code::ResourceExhausted,
            "no space left",
        );
        assert_refused(
            node.try_create(&pod, sleeper("b")).await,
            Code::ResourceExhausted,
            "no space left",
        );
        node.try_stop(&id, 0).await.unwrap();
        node.restart().await;
        assert_eq!(node.status(&id).await.exit_code, 137);
        node.delete_pod(&pod).await;
        node.pull("app").await;
        assert!(node.pod_files().is_empty());

        let small = std::mem::replace(&mut node.root, scratch().join("root"));
        node.restart().await;
        shell(&format!("umount {}", small.display()));
    });
}
