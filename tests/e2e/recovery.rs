use std::time::{Duration, Instant};

use davit_tests::operator::operator;

use crate::prelude::*;
use crate::reliability::look_around;
use crate::stats::stats_of;

pub async fn everything(node: &Node) -> (Vec<cri::PodSandboxStatus>, Vec<cri::ContainerStatus>) {
    let (mut pods, mut containers) = (Vec::new(), Vec::new());
    for pod in node.pods(Default::default()).await {
        pods.push(node.pod_status(&pod.id).await);
    }
    for container in node.containers(Default::default()).await {
        containers.push(node.status(&container.id).await);
    }
    (pods, containers)
}

async fn shim_of(node: &Node, container: &str) -> i32 {
    process::find(node.pid(container).await).unwrap().parent
}

#[test]
pub fn every_status_is_the_same_after_a_crash_and_every_container_still_obeys() {
    story(async |node| {
        let (web, stopped) = (node.run_pod(pod("web")).await, node.run_pod(pod("stopped")).await);
        node.launch(&stopped, sleeper("a")).await;
        node.try_stop_pod(&stopped).await.unwrap();
        let running = node.launch(&web, sleeper("running")).await;
        let created = node.try_create(&web, container("created", "echo late")).await.unwrap();
        node.exit_of(&node.launch(&web, container("exited", "exit 3")).await).await;

        let before = everything(node).await;
        node.restart().await;
        assert_eq!(everything(node).await, before);
        assert_refused(node.try_run_pod(pod("web")).await, Code::AlreadyExists, &web);
        assert_refused(
            node.try_create(&web, sleeper("running")).await,
            Code::AlreadyExists,
            &running,
        );
        assert_eq!(node.sh(&running, "hostname").await, "web\n");
        node.try_start(&created).await.unwrap();
        node.wait_for_log(&created, "late").await;
        node.try_stop(&running, 0).await.unwrap();
        assert_eq!(node.status(&running).await.exit_code, 137);
    });
}

#[test]
fn a_restart_leaves_the_record_of_a_running_container_alone() {
    story(async |node| {
        let web = node.run_pod(pod("web")).await;
        let id = node.launch(&web, sleeper("app")).await;
        until("the record of the start", async || {
            operator("davit trace web").contains("record the start")
        })
        .await;
        // This waits for the lock under which the record is written.
        let settle = async |node: &Node| node.try_start(&id).await.unwrap_err();
        settle(node).await;
        let record = node.root.join("containers").join(&id).join("record");
        let written = || record.metadata().unwrap().modified().unwrap();
        let before = written();
        node.restart().await;
        settle(node).await;
        assert_eq!(written(), before);
    });
}

#[test]
fn output_and_an_exit_are_kept_while_the_daemon_is_down() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let id = node
            .launch(
                &pod,
                container("app", "trap 'seq 100000; exit 6' USR1; echo ready; sleep 1000 & wait"),
            )
            .await;
        node.wait_for_log(&id, "ready").await;
        let pid = node.pid(&id).await;
        node.crash();
        process::signal(pid, Signal::USR1);
        until("the exit", async || process::find(pid).is_none()).await;
        let gone_by = davit_linux::clock::now();

        node.restart().await;
        let status = node.exit_of(&id).await;
        assert!(
            status.exit_code == 6 && status.finished_at < gone_by + 1_000_000_000,
            "{status:?}"
        );
        assert_eq!(node.log(&id).await.lines().count(), 100_001);
    });
}

#[test]
fn a_killed_shim_takes_its_own_pod_with_it_and_no_other() {
    story(async |node| {
        let bystander = node.launch(&node.run_pod(pod("other")).await, sleeper("a")).await;
        for (name, daemon_watches) in [("watched", true), ("unwatched", false)] {
            let pod = node.run_pod(pod(name)).await;
            let id = node.launch(&pod, sleeper("a")).await;
            let (pid, shim) = (node.pid(&id).await, shim_of(node, &id).await);
            if !daemon_watches {
                node.crash();
            }
            process::signal(shim, Signal::KILL);
            if !daemon_watches {
                node.restart().await;
            }
            let status = node.exit_of(&id).await;
            assert!(
                status.exit_code == 255
                    && status.reason == "Unknown"
                    && status.message.contains("shim"),
                "{status:?}"
            );
            until("the workload to go", async || process::find(pid).is_none()).await;
            until("the pod to be not ready", async || {
                node.pod_status(&pod).await.state() == PodSandboxState::SandboxNotready
            })
            .await;
        }
        node.sh(&bystander, "true").await;
    });
}

/// The bytes and the connections that wait in a process's sockets.
fn unread_by(pid: i32) -> u64 {
    let sockets = shell("ss --unix --all --processes --no-header");
    let own = sockets.lines().filter(|line| line.contains(&format!(",pid={pid},")));
    own.map(|line| line.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap()).sum()
}

/// Asks for every list, status and statistic that shows this running container or its pod.
async fn look_at(node: &Node, pod: &str, id: &str) {
    look_around(node).await;
    everything(node).await;
    assert_eq!(node.status(id).await.state(), ContainerState::ContainerRunning);
    assert!(stats_of(node, id).await.cpu.is_some());
    let request = cri::PodSandboxStatsRequest { pod_sandbox_id: pod.into() };
    node.runtime().pod_sandbox_stats(request).await.unwrap();
    node.runtime().list_pod_sandbox_metrics(cri::ListPodSandboxMetricsRequest {}).await.unwrap();
}

#[test]
fn a_frozen_shim_delays_no_restart_list_or_stats_and_its_pod_can_be_removed() {
    story(async |node| {
        let pod = node.run_pod(pod("web")).await;
        let id = node.launch(&pod, sleeper("a")).await;
        let late = node.try_create(&pod, sleeper("late")).await.unwrap();
        let shim = shim_of(node, &id).await;
        until("the shim to read its requests", async || unread_by(shim) == 0).await;
        process::signal(shim, Signal::STOP);
        until("the shim to freeze", async || {
            shell(&format!("cat /proc/{shim}/stat")).contains(") T ")
        })
        .await;

        // A start waits for the shim without a deadline. The answers come while it does, and
        // without a word to the shim. The start's own request, or the daemon's watch on the first
        // container, may still arrive during a look, but each can spoil only one.
        let looks = async {
            until("a request to reach the shim", async || unread_by(shim) > 0).await;
            for _ in 0..5 {
                let before = unread_by(shim);
                look_at(node, &pod, &id).await;
                if unread_by(shim) == before {
                    return;
                }
            }
            panic!("a list, a status or a statistic asks the shim");
        };
        tokio::select! {
            started = node.try_start(&late) => panic!("the start did not wait: {started:?}"),
            () = looks => {}
        }

        // A new daemon does ask the shim, so only the clock shows that nothing waits for the answer.
        // A wait for one of its deadlines, of 5 and 10 s, would slow every try, and load only some.
        until("a restart and a look that do not wait for the shim", async || {
            let began = Instant::now();
            node.restart().await;
            look_at(node, &pod, &id).await;
            began.elapsed() < Duration::from_secs(2)
        })
        .await;

        assert_refused(node.try_exec(&id, &["true"], 1).await, Code::DeadlineExceeded, "timed out");
        node.delete_pod(&pod).await;
        until("the shim to go", async || process::find(shim).is_none()).await;
    });
}

#[test]
fn a_container_is_unknown_for_as_long_as_its_shim_does_not_say_whether_it_started() {
    story(async |node| {
        let shared = host_pod("web").with(|config| config.namespaces().set_pid(NamespaceMode::Pod));
        let pod = node.run_pod(shared).await;
        let shim = shim_of(node, &node.launch(&pod, sleeper("a")).await).await;
        let idle = node.try_create(&pod, sleeper("idle")).await.unwrap();
        let hook = json!({"hookName": "createRuntime", "path": "/bin/sh", "args": ["sh", "-c",
            format!("cd {:?}; touch hangs; until [ -e go ]; do sleep 0.01; done", scratch())]});
        let device = json!({"name": "0", "containerEdits": {"hooks": [hook]}});
        let file = json!({"kind": "vendor.test/slow", "devices": [device]});
        std::fs::create_dir(scratch().join("cdi")).unwrap();
        std::fs::write(scratch().join("cdi/slow.json"), file.to_string()).unwrap();
        let slow = async |name| {
            let config = sleeper(name).with(|config| {
                // The first process of a PID namespace would ignore SIGTERM.
                config.namespaces().set_pid(NamespaceMode::Pod);
                config.cdi_devices = vec![cri::CdiDevice { name: "vendor.test/slow=0".into() }]
            });
            let id = node.try_create(&pod, config).await.unwrap();
            tokio::select! {
                started = node.try_start(&id) => panic!("the start did not wait: {started:?}"),
                () = until("the hook", async || std::fs::remove_file(scratch().join("hangs")).is_ok()) => id,
            }
        };
        let (asked, stopped) = (slow("asked").await, slow("stopped").await);
        process::signal(shim, Signal::STOP);
        node.restart().await;

        let becomes = async |id: &str, state| {
            until("the state", async || node.status(id).await.state() == state).await
        };
        for id in [&idle, &asked, &stopped] {
            becomes(id, ContainerState::ContainerUnknown).await;
        }
        assert_refused(node.try_start(&idle).await, Code::FailedPrecondition, "CONTAINER_UNKNOWN");
        process::signal(shim, Signal::CONT);
        becomes(&idle, ContainerState::ContainerCreated).await;
        node.try_start(&idle).await.unwrap();

        let cgroup = shell(&format!("find /sys/fs/cgroup -type d -name '*{stopped}*'"));
        let processes = Path::new(cgroup.trim()).join("cgroup.procs");
        // systemd removes a cgroup that is empty.
        let is_empty = || std::fs::read(&processes).unwrap_or_default().is_empty();
        assert!(!is_empty());
        // The stop signal waits until it can reach the container, and a stop without grace does not.
        let (polite, stop, ()) =
            tokio::join!(node.try_stop(&asked, 600), node.try_stop(&stopped, 0), async {
                until("the kill", async || is_empty()).await;
                std::fs::write(scratch().join("go"), "").unwrap();
            });
        polite.and(stop).unwrap();
        assert_eq!(node.status(&stopped).await.state(), ContainerState::ContainerExited);
        assert_eq!(node.status(&asked).await.exit_code, 143);
    });
}

#[test]
pub fn a_torn_record_costs_one_pod_and_leaks_nothing() {
    story(async |node| {
        let (torn, sound) = (node.run_pod(pod("torn")).await, node.run_pod(pod("sound")).await);
        node.launch(&torn, sleeper("a")).await;
        let (lost, kept) =
            (node.launch(&sound, sleeper("a")).await, node.launch(&sound, sleeper("b")).await);
        node.crash();
        std::fs::write(node.root.join("pods").join(&torn), "davit\x01").unwrap();
        std::fs::write(node.root.join("containers").join(&lost).join("record"), "").unwrap();
        node.restart().await;
        let (pods, containers) = everything(node).await;
        assert_eq!(
            (pods.len(), &pods[0].id, containers.len(), &containers[0].id),
            (1, &sound, 1, &kept)
        );
        let remains = |path: &std::path::PathBuf| path.ends_with(&torn) || path.ends_with(&lost);
        until("the sweep", async || !node.pod_files().iter().any(remains)).await;
    });
}

#[test]
fn after_a_reboot_pods_are_not_ready_and_their_addresses_can_be_freed() {
    story(async |node| {
        let pod = node.run_pod(pod("web")).await;
        let running = node.launch(&pod, sleeper("running")).await;
        let exited = node.launch(&pod, container("exited", "exit 3")).await;
        node.exit_of(&exited).await;
        let cgroup =
            shell(&format!("find /sys/fs/cgroup -type d -name '*davit?pod?{}*'", &pod[..32]));
        let cgroup = cgroup.trim();
        let record = node.root.join("containers").join(&exited).join("record");
        let finished_at = node.status(&exited).await.finished_at;
        let mut stored = Vec::new();
        prost::encoding::encode_varint(finished_at.unsigned_abs(), &mut stored);
        until("the exit to be stored", async || {
            std::fs::read(&record).unwrap().windows(stored.len()).any(|bytes| bytes == stored)
        })
        .await;
        node.crash();
        shell(&format!(
            "echo 1 >{cgroup}/cgroup.kill; while [ -d {cgroup} ] && ! find {cgroup} -depth -type d -exec rmdir {{}} + 2>/dev/null; do sleep 0.01; done
             case {cgroup} in *.slice) systemctl stop $(basename {cgroup});; esac
             grep -oE ' /run/(davit|netns)[^ ]*' /proc/self/mounts | sort -ru | xargs umount; rm -rf --one-file-system /run/davit /run/netns
             echo another >/run/boot_id; mount --bind /run/boot_id /proc/sys/kernel/random/boot_id"
        ));
        node.restart().await;
        assert_eq!(node.pod_status(&pod).await.state(), PodSandboxState::SandboxNotready);
        let status = node.status(&running).await;
        assert_eq!(
            (status.state(), status.exit_code, &*status.message),
            (ContainerState::ContainerExited, 255, "the node rebooted")
        );
        assert_eq!(node.status(&exited).await.exit_code, 3);
        until("the writable layer to go", async || {
            !node.root.join("containers").join(&running).join("upper").exists()
        })
        .await;
        shell("umount /proc/sys/kernel/random/boot_id");
    });
}

#[test]
fn a_pod_whose_reaper_died_unwatched_is_not_ready() {
    story(async |node| {
        let pod = node
            .run_pod(pod("web").with(|config| config.namespaces().set_pid(NamespaceMode::Pod)))
            .await;
        node.crash();
        let reaper =
            process::all().into_iter().find(|process| process.name == "davit-reaper").unwrap().pid;
        process::signal(reaper, Signal::KILL);
        until("the reaper to go", async || process::find(reaper).is_none()).await;
        node.restart().await;
        until("the pod to be not ready", async || {
            node.pod_status(&pod).await.state() == PodSandboxState::SandboxNotready
        })
        .await;
    });
}
