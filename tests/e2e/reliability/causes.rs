//! What goes wrong beneath the daemon reaches the operator, in words.

use crate::handlers::{hooked, limit_depth, wrap};
use crate::prelude::*;

fn times_logged(words: &str) -> usize {
    node::daemon_log().lines().filter(|line| line.contains(words)).count()
}

fn assert_lacks_space<T: std::fmt::Debug>(result: Result<T, tonic::Status>) {
    let refusal = result.unwrap_err();
    assert!(refusal.message().contains("no space left on device"), "{refusal}");
}

#[test]
fn in_a_full_state_directory_probes_and_stops_work_and_all_else_names_the_cause() {
    story(async |node| {
        let mut pods = Vec::new();
        for handler in ["", "runc"] {
            let pod =
                node.try_run_pod_with(host_pod(&format!("web{handler}")), handler).await.unwrap();
            let running = node.launch(&pod, sleeper("running")).await;
            // With a terminal, a runtime has nowhere but its log to say why it fails.
            let waiting = sleeper("waiting").with(|config| config.tty = true);
            pods.push((running, node.try_create(&pod, waiting).await.unwrap()));
        }
        // It is filled again after each call that may have deleted something.
        let fill = || shell("mount -o remount,size=8m /run; cat /dev/zero >>/run/filler || true");
        fill();
        assert_eq!(node.sh(&pods[0].0, "echo alive").await, "alive\n");
        assert_lacks_space(node.try_exec(&pods[1].0, &["true"], 0).await);
        assert_lacks_space(node.try_run_pod(host_pod("new")).await);
        for (_, waiting) in &pods {
            fill();
            assert_lacks_space(node.try_start(waiting).await);
            node.try_remove(waiting).await.unwrap();
        }
        for (running, _) in &pods {
            fill();
            node.try_stop(running, 0).await.unwrap();
            assert_eq!(node.status(running).await.exit_code, 137);
            node.try_remove(running).await.unwrap();
        }
        // With a page or two left runc can log, but its words do not name the cause.
        let pod = node
            .pods(Default::default())
            .await
            .into_iter()
            .find(|pod| pod.runtime_handler == "runc");
        shell("truncate -s -1M /run/filler");
        let late = node.try_create(&pod.unwrap().id, sleeper("late")).await.unwrap();
        fill();
        shell("truncate -s -4K /run/filler");
        assert_lacks_space(node.try_start(&late).await);
        fill();
    });
}

#[test]
fn a_dead_shims_end_and_last_words_are_in_the_log_and_the_status() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let id = node.launch(&pod, sleeper("app")).await;
        let shim = process::find(node.pid(&id).await).unwrap().parent;
        shell(&format!("(seq 10000; echo farewell) >>/proc/{shim}/fd/2"));
        process::signal(shim, Signal::USR1);
        let message = node.exit_of(&id).await.message;
        assert!(message.contains("the shim was killed by signal 10"), "{message}");
        assert!(message.contains("farewell") && message.len() < 4096, "{message}");
        let tells = |line: &str| {
            ["has broken", "signal 10", "farewell"].iter().all(|one| line.contains(one))
        };
        until("the pod's warning", async || node::daemon_log().lines().any(tells)).await;
    });
}

#[test]
fn each_warning_of_a_handler_is_logged_once() {
    story(async |node| {
        let warn =
            r#"[ -z "$command" ] || echo "{\"level\":\"warning\",\"msg\":\"odd $command\"}" >>$4"#;
        wrap(node, "runc", warn).await;
        let pod = node.try_run_pod_with(host_pod("web"), "wrapper").await.unwrap();
        let id = node.launch(&pod, sleeper("app")).await;
        for _ in 0..3 {
            node.sh(&id, "true").await;
        }
        limit_depth(node, &id).await;
        node.try_remove(&id).await.unwrap();
        let commands = ["create", "start", "exec", "update", "delete"];
        assert_eq!(commands.map(|command| times_logged(&format!("odd {command}"))), [1; 5]);
    });
}

#[test]
fn a_failed_poststop_hook_is_logged() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let id = node.launch(&pod, hooked(&["poststop"], "echo device busy; exit 4")).await;
        node.try_remove(&id).await.unwrap();
        assert_eq!(times_logged("poststop hook #0: /bin/sh: exit status 4"), 1);
        assert_eq!(times_logged("device busy"), 1);
    });
}

#[test]
fn a_last_kill_of_the_cgroup_that_fails_is_logged() {
    story(async |node| {
        let id = node.launch(&node.run_pod(host_pod("web")).await, sleeper("app")).await;
        let cgroup = davit_linux::cgroup::name_of(node.pid(&id).await).unwrap();
        let switch = format!("/sys/fs/cgroup{}/cgroup.kill", cgroup.display());
        shell(&format!("mount --bind /dev/full {switch}"));
        // Its path goes with the cgroup.
        let mount = std::fs::File::open(switch).unwrap();
        node.try_stop(&id, 0).await.unwrap();
        assert_eq!(times_logged("cannot kill what is left of the container"), 1);
        super::hangs::unmount(&davit_linux::spawn::path_of(&mount));
    });
}
