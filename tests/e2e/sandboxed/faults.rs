//! A sandboxed runtime that dies or hangs costs one pod, and so does the shim that drives it.

use std::time::{Duration, Instant};

use davit_tests::sandboxed::Kind;

use super::{becomes_unready, on_each_kind, runtime_of};
use crate::prelude::*;
use crate::reliability::{live, look_around};
use crate::stats::stats_of;

on_each_kind! {
    output_and_an_exit_are_kept_while_the_daemon_is_down = without_daemon,
    a_killed_runtime_or_shim_takes_its_own_pod_and_no_other = killed,
    a_frozen_runtime_holds_up_no_list_and_its_pod_can_be_removed = frozen,
    a_runtime_that_cannot_start_says_why_and_leaves_nothing = broken,
}

fn without_daemon() {
    story(async |node| {
        let script = "until [ -e /notes/go ]; do sleep 0.01; done; seq 100000; exit 6";
        let config =
            container("a", script).with(|it| it.mounts = vec![volume(scratch(), "/notes")]);
        let id = node.launch(&node.run_pod(pod("web")).await, config).await;
        node.crash();
        std::fs::write(scratch().join("go"), "").unwrap();
        let log = scratch().join("logs/web/a.log");
        let is_whole = || davit_tests::client::read_log(&log).ends_with(b"\n100000\n");
        until("the output", async || is_whole()).await;

        node.restart().await;
        assert_eq!(node.exit_of(&id).await.exit_code, 6);
        assert_eq!(node.log(&id).await.lines().count(), 100_000);
    });
}

fn killed() {
    story(async |node| {
        let bystander = node.launch(&node.run_pod(pod("other")).await, sleeper("a")).await;
        for (is_ours, daemon_watches) in
            [(false, true), (false, false), (true, true), (true, false)]
        {
            let pod = node.run_pod(pod(&format!("web-{is_ours}-{daemon_watches}"))).await;
            let id = node.launch(&pod, sleeper("a")).await;
            let (pid, runtime) = (node.pid(&id).await, runtime_of(node, &id).await);
            let victim = if is_ours { process::find(runtime).unwrap().parent } else { runtime };
            if !daemon_watches {
                node.crash();
            }
            process::signal(victim, Signal::KILL);
            if !daemon_watches {
                node.restart().await;
            }
            let status = node.exit_of(&id).await;
            assert_eq!((status.exit_code, &*status.reason), (255, "Unknown"));
            assert!(
                status.message.contains("shim") || status.message.contains("sandbox"),
                "{status:?}"
            );
            becomes_unready(node, &pod).await;
            let is_gone = |pid| process::find(pid).is_none();
            until("the processes to go", async || is_gone(pid) && is_gone(runtime)).await;
        }
        node.sh(&bystander, "true").await;
    });
}

fn frozen() {
    story(async |node| {
        let pod = node.run_pod(pod("web")).await;
        let id = node.launch(&pod, sleeper("a")).await;
        let runtime = runtime_of(node, &id).await;
        assert!(stats_of(node, &id).await.cpu.is_some());
        process::signal(runtime, Signal::STOP);

        // A wait for one of the deadlines would slow every try, and load only some.
        until("a look that does not wait for the runtime", async || {
            let began = Instant::now();
            look_around(node).await;
            began.elapsed() < Duration::from_secs(1)
        })
        .await;
        assert_refused(node.try_exec(&id, &["true"], 1).await, Code::DeadlineExceeded, "timed out");
        assert!(stats_of(node, &id).await.cpu.is_some());
        node.restart().await;
        assert_eq!(node.status(&id).await.state(), ContainerState::ContainerRunning);
        tokio::join!(live(node, host_pod("bystander")), node.delete_pod(&pod));
        until("the runtime to go", async || process::find(runtime).is_none()).await;
    });
}

fn broken() {
    story(async |node| {
        let (kind, path) = (Kind::chosen().unwrap(), scratch().join("broken"));
        davit_linux::file::replace(&path, b"#!/bin/sh\necho no KVM here >&2\nexit 1\n", 0o755)
            .unwrap();
        let table =
            kind.table("").replace(kind.program().to_str().unwrap(), path.to_str().unwrap());
        node.settings = format!("handlers.broken = {table}");
        node.restart().await;
        assert_refused(
            node.try_run_pod_with(pod("web"), "broken").await,
            Code::Unknown,
            "no KVM here",
        );
        assert_eq!(node.pod_files(), Vec::<std::path::PathBuf>::new());
    });
}
