//! The seccomp filter of the first process in a pod's shared PID namespace.

use davit_tests::image::probe;

use crate::prelude::*;

const REFUSE: u32 = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;

fn sharing_pod(name: &str) -> cri::PodSandboxConfig {
    pod(name).with(|config| config.namespaces().set_pid(NamespaceMode::Pod))
}

fn reapers() -> Vec<process::Process> {
    process::all().into_iter().filter(|process| process.name == "davit-reaper").collect()
}

/// Restarts the daemon under a filter for one call, as on a node that is itself a container.
async fn restart_under_filter(node: &mut Node, call: libc::c_long, verdict: u32) {
    let (probe, davit) = (probe(), davit_tests::program("davit"));
    let script = format!("#!/bin/sh\nexec {probe:?} filtered {call} {verdict} {davit:?} \"$@\"\n");
    node.build = scratch().join("filtered");
    std::fs::create_dir_all(&node.build).unwrap();
    davit_linux::file::replace(&node.build.join("davit"), script.as_bytes(), 0o755).unwrap();
    node.restart().await;
}

/// Tries a harmless call under copies of a process's filters.
fn may_call_getppid(pid: i32) -> bool {
    shell(&format!("{:?} getppid-as {pid}", probe())) == "0\n"
}

#[test]
fn the_reaper_is_confined_whether_or_not_the_node_runs_under_a_filter() {
    story(async |node| {
        for (name, node_has_filter) in [("plain", false), ("filtered", true)] {
            if node_has_filter {
                restart_under_filter(node, libc::SYS_acct, REFUSE).await;
                shell(&format!("grep -x 'Seccomp:.2' /proc/{}/status", node.daemon_pid()));
            }
            let pod = node.run_pod(sharing_pod(name)).await;
            let [reaper] = &reapers()[..] else { panic!("{:?}", reapers()) };
            assert!(may_call_getppid(node.daemon_pid()));
            assert!(!may_call_getppid(reaper.pid), "the reaper of {name} is not confined");

            let inside = container("a", "cat /proc/1/comm")
                .with(|config| config.namespaces().set_pid(NamespaceMode::Pod));
            assert_eq!(node.output(&pod, inside).await, "davit-reaper\n");
            node.delete_pod(&pod).await;
        }
    });
}

#[test]
fn the_confined_reaper_ends_by_itself_when_its_shim_dies() {
    story(async |node| {
        node.run_pod(sharing_pod("web")).await;
        node.crash();
        let shim = process::all().into_iter().find(|process| process.name == "davit-shim");
        assert_eq!(reapers().len(), 1);
        process::signal(shim.unwrap().pid, Signal::KILL);
        until("the reaper to end", async || reapers().is_empty()).await;
        node.restart().await;
    });
}

#[test]
fn a_pod_whose_reaper_cannot_be_confined_does_not_start() {
    story(async |node| {
        for (verdict, words) in [
            (REFUSE, "confine the pod's reaper: load its seccomp filter: operation not permitted"),
            (libc::SECCOMP_RET_KILL_PROCESS, "reaper was killed before it could confine itself"),
        ] {
            restart_under_filter(node, libc::SYS_seccomp, verdict).await;
            assert_refused(node.try_run_pod(sharing_pod("shared")).await, Code::Unknown, words);
            assert_eq!((node.pods(Default::default()).await.len(), reapers().len()), (0, 0));
            // A pod that needs no reaper still starts.
            node.delete_pod(&node.run_pod(pod("separate")).await).await;
        }
    });
}
