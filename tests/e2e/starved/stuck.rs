//! Starts, plugins and the daemon's own log, each stuck in its own way.

use std::io::Read;

use crate::prelude::*;
use crate::reliability::{live, look_around};

/// A container whose start waits in a hook, until the file `go` exists.
async fn stuck_in_a_hook(node: &Node, pod: &str) -> String {
    let wait = format!(
        "cd {:?}; echo $PPID >pid; mv pid hangs; until [ -e go ]; do sleep 0.01; done",
        scratch()
    );
    let hook = json!({"hookName": "createRuntime", "path": "/bin/sh", "args": ["sh", "-c", wait]});
    let file = json!({"kind": "vendor.test/slow", "devices": [{"name": "0", "containerEdits": {"hooks": [hook]}}]});
    std::fs::create_dir(scratch().join("cdi")).unwrap();
    std::fs::write(scratch().join("cdi/slow.json"), file.to_string()).unwrap();
    let device = cri::CdiDevice { name: "vendor.test/slow=0".into() };
    node.try_create(pod, sleeper("slow").with(|config| config.cdi_devices = vec![device]))
        .await
        .unwrap()
}

async fn written(name: &str) -> String {
    eventually(name, async || std::fs::read_to_string(scratch().join(name)).ok()).await
}

#[test]
fn a_start_that_outlives_its_daemon_is_unknown_from_the_first_answer_and_a_stop_kills_it() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let (id, idle) = (
            stuck_in_a_hook(node, &pod).await,
            node.try_create(&pod, sleeper("idle")).await.unwrap(),
        );
        tokio::select! {
            started = node.try_start(&id) => panic!("the start did not wait: {started:?}"),
            _ = written("hangs") => {}
        }
        node.restart().await;
        assert_eq!(node.status(&id).await.state(), ContainerState::ContainerUnknown);
        assert_eq!(node.status(&idle).await.state(), ContainerState::ContainerCreated);
        node.try_stop(&id, 0).await.unwrap();
        assert_eq!(node.status(&id).await.state(), ContainerState::ContainerExited);
    });
}

#[test]
fn a_stop_ends_a_start_whose_runtime_is_frozen() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let (id, sibling) =
            (stuck_in_a_hook(node, &pod).await, node.launch(&pod, sleeper("a")).await);
        let (started, runtime) = tokio::join!(node.try_start(&id), async {
            let runtime = written("hangs").await.trim().parse().unwrap();
            process::signal(runtime, Signal::STOP);
            node.try_stop(&id, 0).await.unwrap();
            runtime
        });
        assert_refused(started, Code::Unknown, "stopped");
        assert_eq!(node.status(&id).await.state(), ContainerState::ContainerExited);
        assert!(process::find(runtime).is_none());
        node.sh(&sibling, "true").await;
    });
}

#[test]
fn a_gc_that_hangs_gives_way_to_a_pod_and_is_tried_until_it_succeeds() {
    story(async |node| {
        let script = r#"[ $CNI_COMMAND != GC ] || case $(echo >>tries; wc -l <tries) in
            1) touch hangs; sleep 1000 ;; 2) exit 1 ;; *) touch collected ;; esac"#;
        let list = json!({"cniVersion": "1.1.0", "name": "test", "plugins": [node::script_plugin("gc", script)]});
        std::fs::write(scratch().join("net.d/10-test.conflist"), list.to_string()).unwrap();
        node.restart().await;
        written("hangs").await;
        node.run_pod(pod("web")).await;
        written("collected").await;
        assert!(node::daemon_log().contains("it had kept a pod waiting"));
    });
}

#[test]
fn a_half_started_pod_is_undone_before_its_retry_begins() {
    story(async |node| {
        let script = r#"echo "$CNI_COMMAND" >>calls
            [ -e hangs ] || { touch hangs; until [ -e go ]; do sleep 0.01; done; }"#;
        for loses_its_record in [false, true] {
            node::set_network(&json!([node::script_plugin("slow", script)]));
            tokio::select! {
                started = node.try_run_pod(pod("web")) => panic!("it did not wait: {started:?}"),
                _ = written("hangs") => {}
            }
            node.crash();
            if loses_its_record {
                shell(&format!("truncate -s 0 {}/pods/*", node.root.display()));
            }
            node.restart().await;
            let (id, ()) = tokio::join!(node.run_pod(pod("web")), async {
                live(node, pod("bystander")).await;
                std::fs::write(scratch().join("go"), "").unwrap();
            });
            // The first attempt, the bystander, and then the first attempt's end before the retry.
            assert_eq!(written("calls").await, "ADD\nADD\nDEL\nDEL\nADD\n");
            node.delete_pod(&id).await;
            shell(&format!("cd {}; rm calls hangs go", scratch().display()));
        }
    });
}

#[test]
fn calls_go_on_while_the_daemons_log_is_stalled_and_the_lost_lines_are_counted() {
    story(async |node| {
        let (log, id) = (
            scratch().join("davit.log"),
            node.launch(&node.run_pod(host_pod("a")).await, sleeper("a")).await,
        );
        node.crash();
        shell(&format!("rm {log:?}; mkfifo {log:?}"));
        let unread = std::fs::File::options().read(true).write(true).open(&log).unwrap();
        node.restart().await;
        std::fs::remove_file(log).unwrap();

        let (calls, name) = (1000, "!".repeat(2000));
        for _ in 0..calls {
            node.try_run_pod_with(host_pod("b"), &name).await.unwrap_err();
        }
        look_around(node).await;
        node.sh(&id, "true").await;

        let mut text = Vec::new();
        rustix::io::ioctl_fionbio(&unread, true).unwrap();
        let (before, gap) = eventually("the line about the gap", async || {
            (&unread).read_to_end(&mut text).unwrap_err();
            let (before, gap) =
                str::from_utf8(&text).ok()?.split_once("standard error had stalled")?;
            Some((before.to_owned(), gap.split_once('\n')?.0.to_owned()))
        })
        .await;
        let refusals = before.matches("RunPodSandbox").count();
        let dropped: usize = gap.rsplit('=').next().unwrap().parse().unwrap();
        assert!(dropped > 0 && refusals + dropped == calls, "{refusals} lines, and then {gap}");
    });
}
