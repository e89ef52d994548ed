//! The moment between a container's first process and its program, in which a plugin can act.

use davit_tests::nri::Call;

use super::*;
use crate::handlers::hooked;

/// A container that leaves the note `ran`.
fn marker(name: &str) -> cri::ContainerConfig {
    container(name, "echo yes >/notes/ran; exec sleep 1000000")
        .with(|config| config.mounts = vec![volume(scratch(), "/notes")])
}

async fn assert_failed_start(node: &Node, id: &str, pid: u32) {
    assert_eq!(node.exit_of(id).await.reason, "StartError");
    until("the first process's end", async || process::find(pid as i32).is_none()).await;
    assert_eq!(note("ran"), "");
}

#[test]
fn a_refused_start_never_runs_the_program() {
    story(async |node| {
        let plugin = join("10-a").await;
        plugin.reply("StartContainer", Reply::Error("not today"));
        for handler in ["", "runc"] {
            let pod =
                node.try_run_pod_with(host_pod(&format!("web{handler}")), handler).await.unwrap();
            let id = node.try_create(&pod, marker("a")).await.unwrap();
            plugin.take_events();
            let mut pid = 0;
            let look = async |call: Call| {
                pid = call.container().pid;
                assert!(shell(&format!("cat /proc/{pid}/cgroup")).contains(&id));
            };
            let start = plugin.hold("StartContainer").during(node.try_start(&id), look).await;
            assert_names(start, &["10-a", "not today"]);
            assert_failed_start(node, &id, pid).await;
            plugin.heard("StopContainer").await;
            node.try_remove(&id).await.unwrap();
            assert_eq!(plugin.take_names(), "StartContainer StopContainer RemoveContainer");
        }
        plugin.reply("StartContainer", Reply::Usual);
        node.launch(&node.run_pod(host_pod("next")).await, marker("a")).await;
        until("the program", async || note("ran") == "yes\n").await;
    });
}

#[test]
fn a_start_that_is_held_when_the_daemon_dies_ends_as_a_failed_one() {
    story(async |node| {
        for handler in ["", "runc"] {
            let plugin = join("10-a").await;
            let pod =
                node.try_run_pod_with(host_pod(&format!("web{handler}")), handler).await.unwrap();
            let id = node.try_create(&pod, marker("a")).await.unwrap();
            let hold = plugin.hold("StartContainer");
            let kill = async {
                let pid = hold.reached().await.container().pid;
                process::signal(node.daemon_pid(), Signal::KILL);
                pid
            };
            let (start, pid) = tokio::join!(node.try_start(&id), kill);
            start.unwrap_err();
            node.restart().await;
            assert_failed_start(node, &id, pid).await;
            assert_eq!(node.output(&pod, container("b", "echo ran")).await, "ran\n");
        }
    });
}

#[test]
fn a_start_is_one_unbroken_call_of_the_runtime_unless_a_plugin_wants_to_hear_of_it() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        // The runtime is the parent of its hooks.
        let script = format!(
            r"tr '\0' '\n' </proc/$PPID/cmdline | grep -oE '^(run$|create$|start$|--hold)' >>{}/calls",
            scratch().display()
        );
        let calls = async || {
            let id = node.launch(&pod, hooked(&["createRuntime", "poststart"], &script)).await;
            node.try_remove(&id).await.unwrap();
            shell("cat $SCRATCH/calls; rm $SCRATCH/calls")
        };
        assert_eq!(calls().await, "run\nrun\n");
        let wanted = [Event::CreateContainer, Event::PostStartContainer];
        let _other = Plugin::named("10-other").wanting(&wanted).join().await;
        assert_eq!(calls().await, "run\nrun\n");
        let _starter = Plugin::named("20-starter").wanting(&[Event::StartContainer]).join().await;
        assert_eq!(calls().await, "run\n--hold\nrun\n--hold\n");
    });
}

#[test]
fn a_plugin_that_joins_during_a_start_hears_of_it_late() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let script = format!("cd {}; echo yes >hooked; read word <gate", scratch().display());
        shell("mkfifo $SCRATCH/gate");
        let id = node.try_create(&pod, hooked(&["createRuntime"], &script)).await.unwrap();
        let late = async {
            until("the hook", async || note("hooked") == "yes\n").await;
            let plugin = join("10-late").await;
            shell("echo go >$SCRATCH/gate");
            plugin
        };
        let (start, plugin) = tokio::join!(node.try_start(&id), late);
        start.unwrap();
        assert_eq!(plugin.snapshot().await.containers[0].id, id);
        assert_eq!(
            plugin.heard("StartContainer").await.container().pid as i32,
            node.pid(&id).await
        );
        assert_eq!(plugin.take_names(), "StartContainer PostStartContainer");
    });
}
