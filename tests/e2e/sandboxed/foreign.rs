//! What is particular to another project's shim.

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

#[test]
fn a_shim_whose_start_is_given_up_before_it_names_its_socket_leaves_none() {
    Kind::Shim.run(|| {
        story(async |node| {
            let (real, dir) = (Kind::Shim.program(), scratch());
            let script = format!(
                "#!/bin/sh\nreply=$({real:?} \"$@\")
                case $* in *start) touch {dir:?}/listens; sleep 0.5; esac; printf %s \"$reply\""
            );
            let path = dir.join("containerd-shim-runc-v2");
            davit_linux::file::replace(&path, script.as_bytes(), 0o755).unwrap();
            node.settings = format!("handlers.slow = {{ kind = 'shim-v2', path = {path:?} }}");
            node.restart().await;
            let client = davit_tests::client::Client::clone(node);
            let _ = tokio::join!(client.try_run_pod_with(pod("web"), "slow"), async {
                until("the shim to listen", async || dir.join("listens").exists()).await;
                node.restart().await;
            });
            until("its files to go", async || {
                node.delete_all_pods().await;
                node.pod_files().is_empty()
            })
            .await;
        });
    });
}
