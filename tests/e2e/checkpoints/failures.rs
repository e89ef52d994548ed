//! Dumps and restores that fail, are given up, or lose their daemon.

use std::collections::BTreeSet;

use davit_tests::operator::{assert_shows, operator};

use super::*;

/// Has each dump wait before CRIU starts, while the file `gate` is there.
const GATE: &str = "[ $1 = check ] || { touch waiting; while [ -e gate ]; do sleep 0.01; done; }";

async fn reaches_the_gate() {
    until("the dump", async || std::fs::remove_file(scratch().join("waiting")).is_ok()).await;
}

fn frozen() -> usize {
    shell("find /sys/fs/cgroup -name cgroup.freeze -exec cat {} + 2>/dev/null || true")
        .matches('1')
        .count()
}

/// Whether nothing is frozen, and nothing is left of a dump into `out`.
fn is_undone(node: &Node) -> bool {
    frozen() == 0
        && listing(&scratch().join("out")).is_empty()
        && listing(&node.root.join("checkpoints")).is_empty()
}

/// Returns their directory.
async fn with_failure_points(node: &mut Node) -> PathBuf {
    std::fs::create_dir(node::failure_points()).unwrap();
    node.build = davit_tests::debug_build();
    node.restart().await;
    node::failure_points()
}

async fn two_sleepers(node: &Node) -> (String, [String; 2]) {
    let pod = node.run_pod(pod("web")).await;
    let ids = [node.launch(&pod, sleeper("a")).await, node.launch(&pod, sleeper("b")).await];
    std::fs::create_dir(scratch().join("out")).unwrap();
    (pod, ids)
}

#[test]
fn a_missing_or_unfit_criu_is_named_by_the_calls_and_the_doctor() {
    story(async |node| {
        node.environment =
            vec![("PATH", format!("{}/bin:/usr/bin:/bin", scratch().display()).leak())];
        node.restart().await;
        let own = "$(ls /usr/sbin/criu /usr/bin/criu 2>/dev/null || true)";
        shell(&format!("for criu in {own}; do mount --bind /dev/null $criu; done"));
        let (_, [a, _]) = two_sleepers(node).await;
        let archive = scratch().join("out/a.tar");
        let doctor = || operator("davit doctor | grep -A1 ' criu  '");
        assert_refused(
            node.try_checkpoint(&a, &archive, 0).await,
            Code::FailedPrecondition,
            "there is no criu",
        );
        assert_shows(&doctor(), &["skip", "there is no criu"]);

        wrap_criu("echo 'Error: cannot parse the vDSO' >&2; exit 1");
        assert_refused(
            node.try_checkpoint(&a, &archive, 0).await,
            Code::FailedPrecondition,
            "is unfit",
        );
        assert_shows(&doctor(), &["warn", "is unfit", "vDSO", "fix: "]);
        assert!(is_undone(node));
        wrap_criu("");
        assert_shows(&doctor(), &["ok", "passes"]);
        shell(&format!("for criu in {own}; do umount $criu; done"));
    });
}

#[test]
fn a_dump_that_criu_refuses_or_that_fills_the_disk_is_undone() {
    with_criu(async |node| {
        let (pod, [a, b]) = two_sleepers(node).await;
        let out = scratch().join("out");
        node.sh(&b, "head -c 4000000 /dev/urandom >/tmp/large").await;
        for size in ["16k", "3m"] {
            shell(&format!("mount -t tmpfs -o size={size} small {out:?}"));
            let full = node.try_checkpoint_pod(&pod, &[&a, &b], &out).await;
            assert!(is_undone(node));
            shell(&format!("umount {out:?}"));
            assert_refused(full, Code::ResourceExhausted, "o space left");
        }

        // CRIU cannot save a process that holds a file which was deleted while it was this large.
        let script = "head -c 8000000 /dev/urandom >/tmp/x; exec 3</tmp/x; rm /tmp/x; echo ready; exec sleep 999";
        let c = node.launch(&pod, container("c", script)).await;
        node.wait_for_log(&c, "ready").await;
        assert_refused(
            node.try_checkpoint_pod(&pod, &[&a, &c], &out).await,
            Code::Unknown,
            "ghost file",
        );
        assert!(is_undone(node));
        assert_eq!(node.sh(&c, "echo thawed").await, "thawed\n");
    });
}

#[test]
fn a_dump_keeps_others_out_and_ends_with_its_time_its_caller_its_daemon_or_its_container() {
    with_criu(async |node| {
        let (pod, [a, b]) = two_sleepers(node).await;
        let (out, gate) = (scratch().join("out"), scratch().join("gate"));
        let (both, archive) = ([&*a, &*b], out.join("a.tar"));
        let (close, open) =
            (|| std::fs::write(&gate, "").unwrap(), || std::fs::remove_file(&gate).unwrap());
        let is_withdrawn = async || {
            shell("find $SCRATCH/out -path '*/0/checkpoint' 2>/dev/null || true").is_empty()
        };
        wrap_criu(GATE);

        close();
        let let_go = async {
            reaches_the_gate().await;
            until("the timeout", is_withdrawn).await;
            open();
            std::future::pending().await
        };
        // On a slow node the time is up before the gate is reached.
        let late = tokio::select! {
            late = node.try_checkpoint(&a, &archive, 1) => late,
            never = let_go => never,
        };
        assert_refused(late, Code::DeadlineExceeded, "limit of 1s");
        assert!(is_undone(node));

        close();
        tokio::select! {
            ended = node.try_checkpoint_pod(&pod, &both, &out) => panic!("{ended:?}"),
            () = async {
                reaches_the_gate().await;
                assert_eq!(frozen(), 2);
                let second = node.try_checkpoint(&b, &scratch().join("b.tar"), 0).await;
                assert_refused(second, Code::Aborted, "being checkpointed already");
                assert_refused(node.try_exec(&b, &["true"], 0).await, Code::Aborted, "being checkpointed");
            } => {}
        }
        until("the daemon to miss its caller", is_withdrawn).await;
        open();
        until("the dump to be undone", async || is_undone(node)).await;

        close();
        let client = davit_tests::client::Client::clone(node);
        let (lost, ()) = tokio::join!(client.try_checkpoint_pod(&pod, &both, &out), async {
            reaches_the_gate().await;
            node.restart().await;
        });
        lost.unwrap_err();
        open();
        until("the next daemon to undo the dump", async || is_undone(node)).await;
        assert_eq!(node.sh(&a, "echo thawed").await, "thawed\n");

        close();
        let (stopped, ()) = tokio::join!(node.try_checkpoint_pod(&pod, &both, &out), async {
            reaches_the_gate().await;
            node.try_stop(&b, 0).await.unwrap();
            open();
            node.try_remove(&b).await.unwrap();
        });
        assert_refused(stopped, Code::Aborted, "was stopped during the checkpoint");
        assert!(is_undone(node));
        assert_eq!(node.sh(&a, "echo thawed").await, "thawed\n");
    });
}

#[test]
fn a_dump_and_a_restore_can_fail_or_crash_after_each_step_of_their_own() {
    const OF_DUMP: [&str; 4] = [
        "freeze the container",
        "dump the processes",
        "save the container's files",
        "save the shared memory",
    ];
    const OF_RESTORE: [&str; 3] =
        ["restore the shared memory", "restore the container's files", "record the container"];
    with_criu(async |node| {
        let (points, out) = (with_failure_points(node).await, scratch().join("out"));
        let dir = saved(node, sleeper("a")).await;
        let (web, [a, b]) = two_sleepers(node).await;
        let files = BTreeSet::from_iter(node.pod_files());
        for step in OF_DUMP.into_iter().chain(OF_RESTORE) {
            for fault in ["fail", "crash"] {
                std::fs::write(points.join(format!("after '{step}'.{fault}")), "").unwrap();
                let failed = if OF_DUMP.contains(&step) {
                    node.try_checkpoint_pod(&web, &[&a, &b], &out).await
                } else {
                    node.try_restore_pod(&dir, pod("copy"), &[sleeper("a")]).await.map(drop)
                };
                assert!(failed.is_err(), "{step} {fault}");
                let is_clean =
                    |node: &Node| is_undone(node) && BTreeSet::from_iter(node.pod_files()) == files;
                if fault == "crash" {
                    node.restart().await;
                    until("the next daemon to undo it", async || is_clean(node)).await;
                }
                assert!(is_clean(node), "{step} {fault}");
            }
        }
        node.try_checkpoint_pod(&web, &[&a, &b], &out).await.unwrap();
    });
}

#[test]
fn a_restore_whose_caller_leaves_is_undone_and_keeps_a_second_one_out() {
    with_criu(async |node| {
        let point = with_failure_points(node).await.join("after 'record the container'");
        let (dir, configs) = (saved(node, sleeper("a")).await, [sleeper("a")]);
        let stalled = point.with_extension("stalled");
        std::fs::write(point.with_extension("stall"), "").unwrap();
        tokio::select! {
            ended = node.try_restore_pod(&dir, pod("copy"), &configs) => panic!("{ended:?}"),
            () = until("the stall", async || stalled.exists()) => {}
        }
        let second = node.try_restore_pod(&dir, pod("copy"), &configs).await;
        assert_refused(second, Code::Aborted, "being restored already");
        until("the daemon to miss its caller", async || {
            node::daemon_log().contains("the client gave up")
        })
        .await;
        std::fs::remove_file(stalled).unwrap();
        until("the pod to go", async || node.pod_files().is_empty() && is_undone(node)).await;
    });
}
