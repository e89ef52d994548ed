//! What is particular to another project's shim.

use davit_tests::client::Client;
use davit_tests::sandboxed::Kind;

use super::{becomes_unready, runtime_of};
use crate::prelude::*;

#[test]
fn a_shim_of_version_2_is_started_for_each_container_and_names_the_same_server() {
    Kind::OldShim.run(|| {
        story(async |node| {
            let pod = node.run_pod(pod("web")).await;
            let (one, other) =
                (node.launch(&pod, sleeper("a")).await, node.launch(&pod, sleeper("b")).await);
            assert_eq!(runtime_of(node, &one).await, runtime_of(node, &other).await);
            node.try_stop(&one, 0).await.unwrap();
            node.try_remove(&one).await.unwrap();
            let ours = process::find(runtime_of(node, &other).await).unwrap().parent;
            let holds_files = || shell(&format!("ls -l /proc/{ours}/fd")).contains(&one);
            until("its files to be closed", async || !holds_files()).await;
            assert_eq!(node.sh(&other, "echo alive").await, "alive\n");
        });
    });
}

/// As gVisor's has, unless it is told to group them.
#[test]
fn a_shim_of_its_own_for_each_container_ends_with_that_or_takes_the_pod_along() {
    Kind::OldShim.run(|| {
        story(async |node| {
            let table = Kind::OldShim.table(", container_annotations = ['io.containerd.runc.*']");
            node.settings = format!("handlers.apart = {table}");
            node.restart().await;
            let pod = node.try_run_pod_with(pod("web"), "apart").await.unwrap();
            let mut all = Vec::new();
            for name in ["stopped", "killed", "sibling"] {
                let group = [("io.containerd.runc.v2.group".into(), name.into())];
                let id =
                    node.launch(&pod, sleeper(name).with(|it| it.annotations = group.into())).await;
                all.push((runtime_of(node, &id).await, id));
            }
            node.try_stop(&all[0].1, 0).await.unwrap();
            until("its shim to go", async || process::find(all[0].0).is_none()).await;
            node.sh(&all[1].1, "true").await;

            process::signal(all[1].0, Signal::KILL);
            becomes_unready(node, &pod).await;
            assert!(node.exit_of(&all[1].1).await.message.contains("shim has hung up"));
            node.exit_of(&all[2].1).await;
        });
    });
}

#[test]
fn a_shim_is_given_its_settings_file_under_the_name_that_it_checks() {
    Kind::Shim.run(|| {
        story(async |node| {
            // containerd's shim takes no such options, and names the type that it was sent.
            let path = scratch().join("containerd-shim-other-v1");
            std::fs::copy(Kind::Shim.program(), &path).unwrap();
            node.settings = format!(
                "handlers.other = {{ kind = 'shim-v2', path = {path:?}, config_path = '/etc/a.toml' }}"
            );
            node.restart().await;
            let refused = node.try_run_pod_with(pod("web"), "other").await;
            assert_refused(refused, Code::Unknown, "runtimeoptions.v1.Options");
        });
    });
}

/// The wait for the last of its output is longer than the limit, which is a probe's usual one.
#[test]
fn a_command_that_exits_in_time_succeeds_although_its_child_holds_the_output() {
    Kind::Shim.run(|| {
        story(async |node| {
            let id = node.launch(&node.run_pod(pod("web")).await, sleeper("a")).await;
            let command = ["sh", "-c", "sleep 999 & echo hi"];
            let reply = eventually("a start that takes under a second", async || {
                node.try_exec(&id, &command, 1).await.ok()
            });
            assert_eq!(reply.await.stdout, b"hi\n");
        });
    });
}

/// Gives the node the handler `slow`, whose shim and runc take a second at the step that
/// [`at_slow_step`] names, and then wait while the file `gate` is there.
async fn with_slow_handler(node: &mut Node, kind: Kind) {
    let [dir, slow, gate] = ["bin", "slow", "gate"].map(|name| scratch().join(name));
    let shim = dir.join("containerd-shim-runc-v2");
    std::fs::create_dir(&dir).unwrap();
    for (name, path, real) in [
        ("shim", &shim, kind.program()),
        ("runc", &dir.join("runc"), process::on_path("runc").unwrap()),
    ] {
        let script = format!(
            r#"#!/bin/sh
            linger() {{
                for word; do
                    grep -qsxFe "$1 {name} $word" {slow:?} || continue
                    rm {slow:?}; sleep 1
                    while [ -e {gate:?} ]; do sleep 0.01; done
                done
            }}
            linger before "$@"; {real:?} "$@" && linger after "$@""#
        );
        davit_linux::file::replace(path, script.as_bytes(), 0o755).unwrap();
    }
    let path = format!("{}:{}", dir.display(), std::env::var("PATH").unwrap());
    node.environment.push(("PATH", path.leak()));
    node.settings = format!("handlers.slow = {{ kind = 'shim-v2', path = {shim:?} }}");
    node.restart().await;
}

/// Makes a call, however that ends, and has something happen once it has come to `step`.
async fn at_slow_step(step: &str, call: impl Future, mishap: impl Future) {
    let slow = scratch().join("slow");
    std::fs::write(&slow, step).unwrap();
    tokio::join!(call, async {
        until(step, async || !slow.exists()).await;
        mishap.await;
    });
}

/// A pod of the handler `slow`, and a container in it that has yet to start.
async fn slow_container(node: &Node) -> (String, String) {
    let pod = node.try_run_pod_with(pod("web"), "slow").await.unwrap();
    let id = node.try_create(&pod, sleeper("a")).await.unwrap();
    (pod, id)
}

#[test]
fn a_start_that_is_given_up_while_the_shim_is_at_work_leaves_nothing() {
    story(async |node| {
        with_slow_handler(node, Kind::Shim).await;
        for step in ["after shim start", "after runc create", "after runc start"] {
            let client = Client::clone(node);
            at_slow_step(step, client.try_run_pod_with(pod("web"), "slow"), node.restart()).await;
            node.drain().await;
        }
        for step in ["after runc create", "after runc start"] {
            let (pod, id) = slow_container(node).await;
            at_slow_step(step, node.try_start(&id), node.delete_pod(&pod)).await;
            node.drain().await;
        }
    });
}

/// containerd's shim then says "not found" of a container that its runc still has.
#[test]
fn a_creation_that_fails_halfway_leaves_nothing() {
    story(async |node| {
        with_slow_handler(node, Kind::Shim).await;
        let (_, id) = slow_container(node).await;
        let start = async { assert_refused(node.try_start(&id).await, Code::Unknown, "first.out") };
        let gate = scratch().join("gate");
        std::fs::write(&gate, "").unwrap();
        let mishap =
            async { shell(&format!("rm {}/containers/{id}/first.out {gate:?}", node::STATE)) };
        at_slow_step("after runc create", start, mishap).await;
    });
}

/// The container's `start` finds no server any more, and leaves a new one at the same address.
#[test]
fn a_sandbox_that_dies_unwatched_while_a_shim_is_started_for_a_container_leaves_no_socket() {
    story(async |node| {
        with_slow_handler(node, Kind::OldShim).await;
        let ((pod, id), client) = (slow_container(node).await, Client::clone(node));
        let mishap = async {
            node.crash();
            shell(&format!("kill -9 $(cat {}/pods/{pod}/init.pid)", node::STATE));
        };
        at_slow_step("before shim start", client.try_start(&id), mishap).await;
        let status = Path::new(node::STATE).join("containers").join(id).join("status");
        until("the start to fail", async || status.exists()).await;
        node.restart().await;
    });
}
