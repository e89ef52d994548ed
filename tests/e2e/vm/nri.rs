//! A plugin's limits under the controllers that only the VM has.

use davit_tests::nri::update;

use crate::nri::{adjusted, join, story, try_update};
use crate::prelude::*;

/// What the cgroup has, and what the status says of the same.
async fn limits(node: &Node, id: &str) -> [String; 2] {
    let script = "cd /sys/fs/cgroup; echo $(cat cpuset.cpus cpuset.mems memory.max memory.swap.max memory.low pids.max cpu.max hugetlb.2MB.max)";
    let status = node.status(id).await.resources.unwrap().linux.unwrap();
    let said = format!(
        "{} {} {} {} {} {} {} {} {}\n",
        status.cpuset_cpus,
        status.cpuset_mems,
        status.memory_limit_in_bytes,
        status.memory_swap_limit_in_bytes - status.memory_limit_in_bytes,
        status.unified["memory.low"],
        status.unified["pids.max"],
        status.cpu_quota,
        status.cpu_period,
        status.hugepage_limits[0].limit,
    );
    [node.sh(id, script).await, said]
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn a_plugin_sets_and_updates_the_limits_of_each_controller_and_a_resize_keeps_them() {
    story(async |node| {
        let (plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        let resources = json!({
            "cpu": {"cpus": "1", "mems": "0", "quota": 90_000, "period": 100_000},
            "memory": {"limit": 64 << 20, "reservation": 8 << 20},
            "pids": {"limit": 50},
            "hugepageLimits": [{"pageSize": "2MB", "limit": 4 << 20}],
        });
        let config =
            adjusted(sleeper("a"), json!({"10-a": {"resources": resources}})).with(|config| {
                let limits = config.resources();
                (limits.memory_limit_in_bytes, limits.memory_swap_limit_in_bytes) =
                    (32 << 20, 32 << 20);
            });
        let id = node.launch(&pod, config).await;
        assert_eq!(
            limits(node, &id).await,
            ["1 0 67108864 0 8388608 50 90000 100000 4194304\n"; 2]
        );

        let more = json!({"cpu": {"cpus": "0"}, "memory": {"limit": 128 << 20, "swap": 192 << 20}, "pids": {"limit": 60}});
        assert_eq!(plugin.update(vec![update(&id, more)]).await, [""; 0]);
        node.restart().await;
        let resize = cri::LinuxContainerResources {
            cpu_quota: 80_000,
            cpu_period: 100_000,
            ..Default::default()
        };
        try_update(node, &id, resize).await.unwrap();
        assert_eq!(
            limits(node, &id).await,
            ["0 0 134217728 67108864 8388608 60 80000 100000 4194304\n"; 2]
        );
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn a_quota_of_zero_lifts_the_kubelets_as_policies_that_pin_cpus_expect() {
    story(async |node| {
        let (_plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        let wish = json!({"10-a": {"resources": {"cpu": {"quota": 0}}}});
        let config = adjusted(container("a", "cat /sys/fs/cgroup/cpu.max"), wish).with(|config| {
            (config.resources().cpu_quota, config.resources().cpu_period) = (50_000, 100_000);
        });
        assert_eq!(node.output(&pod, config).await, "max 100000\n");
    });
}
