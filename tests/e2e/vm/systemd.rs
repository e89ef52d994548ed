use std::path::PathBuf;

use davit_tests::dice::rounds;
use davit_tests::isolation::Host;
use davit_tests::node::story_on;

use crate::handlers::wrap_crun;
use crate::prelude::*;
use crate::reliability::points::{Fault, inject_everywhere};

const SLICE: &str = "/test.slice/test-web.slice";

async fn pod_in_slice(node: &Node, name: &str, handler: &str) -> String {
    let config = host_pod(name).with(|config| {
        config.linux.as_mut().unwrap().cgroup_parent = SLICE.into();
        config.namespaces().set_pid(NamespaceMode::Pod);
    });
    node.try_run_pod_with(config, handler).await.unwrap()
}

/// As the kubelet asks: an OOM kill takes all of the container's processes.
fn as_one(config: cri::ContainerConfig) -> cri::ContainerConfig {
    config.with(|config| {
        config.resources().unified = [("memory.oom.group".into(), "1".into())].into()
    })
}

fn scope_of(id: &str) -> PathBuf {
    format!("/sys/fs/cgroup{SLICE}/cri-containerd-{id}.scope").into()
}

async fn ending(node: &Node, id: &str) -> (i32, String) {
    let status = node.exit_of(id).await;
    (status.exit_code, status.reason)
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn a_container_has_containerds_scope_whose_limits_and_device_rules_outlast_a_reload() {
    story_on(Host::Systemd, async |node| {
        let config =
            node.runtime().runtime_config(cri::RuntimeConfigRequest {}).await.unwrap().into_inner();
        assert_eq!(config.linux.unwrap().cgroup_driver(), cri::CgroupDriver::Systemd);
        let limited = super::limits::hungry(node).await;
        wrap_crun(node).await;
        for handler in ["", "runc", "wrapper"] {
            let pod = pod_in_slice(node, &format!("web{handler}"), handler).await;
            let id = node.launch(&pod, as_one(limited("a", "exec sleep 1000"))).await;
            let spec = std::fs::read(format!("{}/containers/{id}/config.json", node::STATE));
            let spec: serde_json::Value = serde_json::from_slice(&spec.unwrap()).unwrap();
            assert_eq!(spec["linux"]["cgroupsPath"], format!("test-web.slice:cri-containerd:{id}"));
            let pid = node.pid(&id).await;
            for (pid, id) in [(pid, &id), (process::find(pid).unwrap().parent, &pod)] {
                // crun puts the processes in a cgroup of its own beneath the scope.
                let cgroup =
                    shell(&format!("cat /proc/{pid}/cgroup")).replace("/container\n", "\n");
                assert_eq!(cgroup, format!("0::{SLICE}/cri-containerd-{id}.scope\n"));
            }

            let linux = Some(cri::LinuxContainerResources {
                memory_limit_in_bytes: 32 << 20,
                cpu_quota: 50_000,
                cpu_period: 100_000,
                ..Default::default()
            });
            let update = cri::UpdateContainerResourcesRequest {
                container_id: id.clone(),
                linux,
                ..Default::default()
            };
            node.runtime().update_container_resources(update).await.unwrap();
            shell("systemctl daemon-reload");
            node.restart().await;
            let script = "cd /sys/fs/cgroup; cat memory.max cpu.max; echo >/dev/null
                mknod /dev/node c 1 11; (: >/dev/node) 2>&1 | grep -o 'not permitted'";
            assert_eq!(node.sh(&id, script).await, "33554432\n50000 100000\nnot permitted\n");
            if handler.is_empty() {
                assert_eq!(node.sh(&id, "cat /sys/fs/cgroup/memory.oom.group").await, "1\n");
            }
            assert!(crate::stats::stats_of(node, &id).await.memory.is_some());
            node.delete_pod(&pod).await;
        }
        node.output(&node.run_pod(host_pod("parentless")).await, container("a", "true")).await;
        node.delete_all_pods().await;
        let is_ours = |unit: &str| unit.contains("cri-containerd") || unit.contains("davit_pod");
        until("the units to go", async || !is_ours(&shell("systemctl list-units --all"))).await;
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn an_oom_kill_is_reported_every_time_although_systemd_removes_the_scope() {
    story_on(Host::Systemd, async |node| {
        let limited = super::limits::hungry(node).await;
        wrap_crun(node).await;
        for (handler, rounds) in
            [("", rounds(20, 100)), ("runc", rounds(3, 100)), ("wrapper", rounds(3, 100))]
        {
            let pod = pod_in_slice(node, &format!("web{handler}"), handler).await;
            for round in 0..rounds {
                let config = match round % 2 {
                    0 => limited(&round.to_string(), "exec probe eat 64"),
                    _ => as_one(limited(&round.to_string(), "probe eat 64; sleep 1000")),
                };
                let id = node.launch(&pod, config).await;
                assert_eq!(ending(node, &id).await, (137, "OOMKilled".into()), "{handler}");
            }
        }
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn an_oom_kill_that_takes_the_shim_too_is_reported_although_its_scope_has_gone() {
    story_on(Host::Systemd, async |node| super::limits::lose_a_shim_to_the_oom_killer(node).await);
}

/// The shim is stopped, so that systemd is sure to remove each scope before the shim can look.
#[test]
#[ignore = "runs in the VM: make test-vm"]
fn a_scope_that_has_gone_gets_its_own_verdict_and_never_a_siblings() {
    story_on(Host::Systemd, async |node| {
        let limited = super::limits::hungry(node).await;
        let (pod, neighbour) =
            (pod_in_slice(node, "web", "").await, pod_in_slice(node, "other", "").await);
        let waiting = async |pod: &str, name: &str, then: &str| {
            let script =
                format!("trap '{then}' USR1; echo ready; while :; do sleep 1000 & wait; done");
            let id = node.launch(pod, limited(name, &script)).await;
            node.wait_for_log(&id, "ready").await;
            (node.pid(&id).await, id)
        };
        let end = async |(pid, id): &(i32, String), signal| {
            process::signal(*pid, signal);
            until("the scope to go", async || !scope_of(id).exists()).await;
        };
        const EAT: &str = "exec probe eat 64";
        let (oom, error) = ((137, "OOMKilled".to_owned()), (137, "Error".to_owned()));
        let [first, second, third] = [
            waiting(&pod, "first", EAT).await,
            waiting(&pod, "second", EAT).await,
            waiting(&pod, "third", EAT).await,
        ];
        let (hungry, also_hungry) =
            (waiting(&pod, "hungry", EAT).await, waiting(&pod, "also", EAT).await);
        let survivor = waiting(&pod, "survivor", "probe eat 64; echo survived").await;
        let shim = process::find(first.0).unwrap().parent;

        // A sibling dies in the same instant. This comes first, while the kernel still logs kills.
        process::signal(shim, Signal::STOP);
        end(&hungry, Signal::USR1).await;
        end(&first, Signal::KILL).await;
        process::signal(shim, Signal::CONT);
        assert_eq!(
            [ending(node, &hungry.1).await, ending(node, &first.1).await],
            [oom.clone(), error.clone()]
        );

        // A sibling loses a child, and lives.
        process::signal(shim, Signal::STOP);
        process::signal(survivor.0, Signal::USR1);
        let kills = || shell(&format!("cat {}/memory.events", scope_of(&survivor.1).display()));
        until("the kill", async || !kills().contains("oom_kill 0")).await;
        end(&second, Signal::KILL).await;
        process::signal(shim, Signal::CONT);
        assert_eq!(ending(node, &second.1).await, error);

        // Another pod in the slice has had a kill, in a scope that has gone.
        let stranger = waiting(&neighbour, "stranger", EAT).await;
        end(&stranger, Signal::USR1).await;
        assert_eq!(ending(node, &stranger.1).await, oom);
        node.sh(&third.1, "true").await;
        for (container, signal, expected) in
            [(third, Signal::KILL, error), (also_hungry, Signal::USR1, oom)]
        {
            process::signal(shim, Signal::STOP);
            end(&container, signal).await;
            process::signal(shim, Signal::CONT);
            assert_eq!(ending(node, &container.1).await, expected);
        }
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn the_runtimes_own_scope_keeps_limits_updates_and_device_rules_across_a_reload() {
    davit_tests::bundle::bundle_story_on(Host::Systemd, async |bundle| {
        bundle.config["linux"]["cgroupsPath"] = json!("test.slice:oci:box");
        bundle.config["linux"]["resources"] = json!({"memory": {"limit": 32 << 20}, "pids": {"limit": 20}, "cpu": {"quota": 50_000, "shares": 2000, "cpus": "0"}});
        bundle.push(
            "/linux/devices",
            json!({"path": "/dev/kmsg", "type": "c", "major": 1, "minor": 11}),
        );
        bundle.set_script("exec sleep 1000");
        bundle.call(&["--systemd-cgroup", "run", "-d", "box"]).ok();
        bundle.call(&["--systemd-cgroup", "run", "-d", "twin"]).fails_with("oci-box.scope");
        bundle.call(&["update", "--memory", "64M", "box"]).ok();
        assert_eq!(
            shell("systemctl daemon-reload; systemctl show -P ControlGroup oci-box.scope"),
            "/test.slice/oci-box.scope\n"
        );
        let limits = bundle.exec("cat /proc/1/cgroup; cd /sys/fs/cgroup; cat memory.max pids.max cpu.max cpu.weight cpuset.cpus").ok();
        assert_eq!(limits, "0::/\n67108864\n20\n50000 100000\n170\n0\n");
        bundle.exec(": >/dev/kmsg").fails_with("operation not permitted");
        bundle.call(&["delete", "-f", "box"]).ok();
        assert!(!shell("systemctl list-units --all").contains("oci-box"));
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn the_start_of_a_scope_can_be_cut_short() {
    story_on(Host::Systemd, async |node| {
        for fault in [Fault::Crash, Fault::Fail] {
            inject_everywhere(node, fault, "systemd").await;
        }
    });
}
