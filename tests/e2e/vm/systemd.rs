use davit_tests::isolation::Host;
use davit_tests::node::story_on;

use crate::prelude::*;
use crate::reliability::points::{Fault, inject_everywhere};

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn a_pod_is_one_delegated_scope_whose_limits_outlast_a_reload() {
    story_on(Host::Systemd, async |node| {
        let config =
            node.runtime().runtime_config(cri::RuntimeConfigRequest {}).await.unwrap().into_inner();
        assert_eq!(config.linux.unwrap().cgroup_driver(), cri::CgroupDriver::Systemd);
        let limited = super::limits::hungry(node).await;
        let config = pod("web").with(|config| {
            config.linux.as_mut().unwrap().cgroup_parent = "/test.slice/test-web.slice".into();
            config.namespaces().set_pid(NamespaceMode::Pod);
        });
        let pod = node.run_pod(config).await;
        let id = node.launch(&pod, limited("a", "exec sleep 1000")).await;
        let scope = format!("davit-pod-{}.scope", &pod[..32]);
        let cgroup = |pid: i32| shell(&format!("cat /proc/{pid}/cgroup"));
        let pid = node.pid(&id).await;
        assert_eq!(
            cgroup(pid),
            format!("0::/test.slice/test-web.slice/{scope}/davit-{id}.scope\n")
        );
        assert_eq!(
            cgroup(process::find(pid).unwrap().parent),
            format!("0::/test.slice/test-web.slice/{scope}/davit-{pod}.scope\n")
        );
        assert_eq!(
            shell(&format!("systemctl daemon-reload; systemctl show -P Delegate {scope}")),
            "yes\n"
        );
        assert_eq!(
            node.sh(&id, "cat /sys/fs/cgroup/memory.max; echo >/dev/null").await,
            "15728640\n"
        );

        node.restart().await;
        assert_eq!(
            node.exit_of(&node.launch(&pod, limited("b", "exec probe eat 64")).await).await.reason,
            "OOMKilled"
        );
        node.delete_pod(&pod).await;
        until("the scope to go", async || !shell("systemctl list-units --all").contains(&scope))
            .await;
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
