//! Sandboxed pods where there are limits: under systemd, whose scopes vanish with their processes.

use davit_tests::isolation::Host;
use davit_tests::node::story_on;
use davit_tests::sandboxed::Kind;

use super::limits::hungry;
use crate::prelude::*;
use crate::sandboxed::becomes_unready;
use crate::stats::stats_of;

fn sized(name: &str, mebibytes: i64) -> cri::PodSandboxConfig {
    host_pod(name).with(|config| {
        config.resources().memory_limit_in_bytes = mebibytes << 20;
        let overhead =
            cri::LinuxContainerResources { memory_limit_in_bytes: 64 << 20, ..Default::default() };
        config.linux.as_mut().unwrap().overhead = Some(overhead);
    })
}

/// A file of the cgroup that a process is in.
fn cgroup_file(pid: i32, name: &str) -> String {
    shell(&format!("cat /sys/fs/cgroup$(cut -d: -f3- /proc/{pid}/cgroup)/{name}"))
}

async fn gvisor_runs_out_of_memory(node: &mut Node) {
    let (limited, pod) = (hungry(node).await, node.run_pod(sized("web", 64)).await);
    let sibling = node.launch(&pod, sleeper("a")).await;
    assert_eq!(cgroup_file(node.pid(&sibling).await, "memory.max"), format!("{}\n", 128 << 20));
    let status = node.exit_of(&node.launch(&pod, limited("b", "exec probe eat 256")).await).await;
    assert_eq!((status.exit_code, &*status.reason), (137, "OOMKilled"));
    assert_eq!(node.exit_of(&sibling).await.reason, "OOMKilled");
    becomes_unready(node, &pod).await;
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn gvisor_is_held_to_the_pods_size_and_overhead_and_its_oom_kill_is_reported() {
    Kind::Runsc.run(|| story_on(Host::Systemd, gvisor_runs_out_of_memory));
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn gvisors_oom_kill_is_reported_without_systemd_too() {
    Kind::Runsc.run(|| story_on(Host::Private, gvisor_runs_out_of_memory));
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn under_a_foreign_shim_limits_are_changed_and_reported_and_an_oom_kill_costs_one_container() {
    Kind::Shim.run(|| {
        story_on(Host::Systemd, async |node| {
            let (limited, pod) = (hungry(node).await, node.run_pod(sized("web", 64)).await);
            let id = node.launch(&pod, limited("a", "exec sleep 1000")).await;
            let linux = cri::LinuxContainerResources {
                memory_limit_in_bytes: 32 << 20,
                ..Default::default()
            };
            let update = cri::UpdateContainerResourcesRequest {
                container_id: id.clone(),
                linux: Some(linux),
                ..Default::default()
            };
            node.runtime().update_container_resources(update).await.unwrap();
            assert_eq!(cgroup_file(node.pid(&id).await, "memory.max"), format!("{}\n", 32 << 20));

            for name in ["b", "c", "d"] {
                let status = node
                    .exit_of(&node.launch(&pod, limited(name, "exec probe eat 64")).await)
                    .await;
                assert_eq!((status.exit_code, &*status.reason), (137, "OOMKilled"));
            }
            node.sh(&id, "true").await;
        });
    });
}

/// Under Kata and gVisor the cgroup that a container is given stays empty.
#[test]
#[ignore = "runs in the VM: make test-vm"]
fn a_foreign_shim_is_asked_for_the_figures_of_a_container_that_is_not_in_its_cgroup() {
    Kind::Shim.run(|| {
        story_on(Host::Private, async |node| {
            let (limited, pod) = (hungry(node).await, node.run_pod(host_pod("web")).await);
            let id = node.launch(&pod, limited("a", "echo ready; exec sleep 1000")).await;
            node.wait_for_log(&id, "ready").await;
            assert!(stats_of(node, &id).await.cpu.unwrap().psi.is_some());
            shell(&format!("echo {} >/sys/fs/cgroup/harness/cgroup.procs", node.pid(&id).await));

            let stats = eventually("the shim's figures", async || {
                let stats = stats_of(node, &id).await;
                stats.cpu.zip(stats.memory)
            });
            let (cpu, memory) = stats.await;
            assert!(cpu.psi.is_none() && cpu.usage_core_nano_seconds.unwrap().value > 0);
            let (used, free) = (memory.working_set_bytes.unwrap(), memory.available_bytes.unwrap());
            assert!(used.value > 0 && used.value + free.value == 15 << 20, "{memory:?}");
        });
    });
}
