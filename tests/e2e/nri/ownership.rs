//! Several plugins at work on one container.

use super::*;

fn both(script: &str, first: &Value, second: &Value) -> cri::ContainerConfig {
    adjusted(container("a", script), json!({"10-first": first, "20-second": second}))
}

fn memory_at(destination: &str, size: &str) -> Value {
    json!({"destination": destination, "type": "tmpfs", "source": "tmpfs", "options": [format!("size={size}")]})
}

fn device(path: &str, minor: u32) -> Value {
    json!({"path": path, "type": "c", "major": 1, "minor": minor})
}

#[test]
fn two_claims_on_one_field_fail_the_creation_and_name_both_plugins() {
    story(async |node| {
        let _plugins = [join("10-first").await, join("20-second").await];
        let pod = node.run_pod(pod("web")).await;
        specify("a", json!({"env": ["A=1"]}));
        for (claim, field) in [
            (json!({"annotations": {"contested": "1"}}), "contested"),
            (json!({"env": ["CONTESTED=1"]}), "CONTESTED"),
            (json!({"args": ["true"]}), "args"),
            (json!({"mounts": [memory_at("/contested", "64k")]}), "/contested"),
            (json!({"devices": [device("/dev/contested", 3)]}), "/dev/contested"),
            (json!({"cdi": ["vendor.test/card=a"]}), "vendor.test/card=a"),
            (
                json!({"rlimits": [{"type": "RLIMIT_NOFILE", "soft": 99, "hard": 99}]}),
                "RLIMIT_NOFILE",
            ),
            (json!({"resources": {"hugepageLimits": [{"pageSize": "2MB", "limit": 0}]}}), "2MB"),
            (json!({"resources": {"cpu": {"shares": 100}}}), "shares"),
            (json!({"resources": {"unified": {"cgroup.max.depth": "5"}}}), "cgroup.max.depth"),
            (json!({"oomScoreAdj": 500}), "oom_score_adj"),
            (json!({"ioPriority": {"class": "IOPRIO_CLASS_BE", "priority": 6}}), "io_priority"),
            (json!({"scheduler": {"policy": "SCHED_BATCH", "nice": 1}}), "sched"),
            (
                json!({"memoryPolicy": {"mode": "MPOL_BIND", "nodes": "0", "flag": "MPOL_F_STATIC_NODES"}}),
                "memory_policy",
            ),
            (json!({"seccomp": {"defaultAction": "SCMP_ACT_ALLOW"}}), "seccomp"),
            (json!({"namespaces": [{"type": "ipc"}]}), "ipc"),
            (json!({"sysctl": {"net.ipv4.ip_default_ttl": "9"}}), "ip_default_ttl"),
            (json!({"netDevices": {"card0": {"name": "fast0"}}}), "card0"),
        ] {
            let creation = node.try_create(&pod, both("true", &claim, &claim)).await;
            assert_names(creation, &["10-first", "20-second", field]);
        }
        // A claim lasts for one creation.
        let (claim, nothing) = (json!({"env": ["CONTESTED=1"]}), json!({}));
        for (first, second) in [(&claim, &nothing), (&nothing, &claim)] {
            assert_eq!(node.output(&pod, both("echo $CONTESTED", first, second)).await, "1\n");
        }
    });
}

#[test]
fn a_later_plugin_sees_the_earlier_ones_work_and_can_remove_it_or_take_it_over() {
    story(async |node| {
        let (_first, second) = (join("10-first").await, join("20-second").await);
        let pod = node.run_pod(host_pod("web")).await;
        let first = json!({
            "annotations": {"taken": "first", "removed": "first"},
            "args": ["false"],
            "env": ["TAKEN=first", "REMOVED=first", "KEPT=first"],
            "mounts": [memory_at("/taken", "64k"), memory_at("/removed", "64k")],
            "devices": [device("/dev/taken", 3), device("/dev/removed", 3)],
            "resources": children(3),
        });
        let script = "echo $TAKEN ${REMOVED-gone} $KEPT; grep -E ' /(taken|removed) ' /proc/mounts | grep -o 'size=[0-9]*k'
            stat -c %T /dev/taken; [ ! -e /dev/removed ]";
        let later = json!({
            "annotations": {"-taken": "", "taken": "second", "-removed": ""},
            "args": ["", "sh", "-c", script],
            "env": ["-TAKEN", "TAKEN=second", "-REMOVED"],
            // The order within an answer does not matter.
            "mounts": [memory_at("/taken", "128k"), {"destination": "-/taken"}, {"destination": "-/removed"}],
            "devices": [{"path": "-/dev/taken"}, device("/dev/taken", 5), {"path": "-/dev/removed"}],
        });
        assert_eq!(
            node.output(&pod, both("exit 1", &first, &later)).await,
            "second gone first\nsize=128k\n5\n"
        );

        let seen = second.heard("CreateContainer").await.container();
        assert_eq!((&seen.args[..], &*seen.annotations["taken"]), (&["false".into()][..], "first"));
        assert!(seen.env.contains(&"TAKEN=first".into()));
        assert!(seen.mounts.iter().any(|mount| mount.destination == "/removed"));
        let linux = seen.linux.unwrap();
        assert!(linux.devices.iter().any(|device| device.path == "/dev/removed"));
        assert_eq!(linux.resources.unwrap().unified[CHILDREN], "3");
        let after = second.heard("PostCreateContainer").await.container().annotations;
        assert_eq!((&*after["taken"], after.get("removed")), ("second", None));
    });
}

#[test]
fn hooks_and_device_rules_add_up_and_cdi_devices_come_last() {
    story(async |node| {
        let (_first, second) = (join("10-first").await, join("20-second").await);
        let pod = node.run_pod(host_pod("web")).await;
        specify("a", json!({"env": ["WHO=card"]}));
        // No driver has these numbers: the kernel says so only to those who may open them.
        let wishes = |name: &str, minor: u32| {
            json!({
                "hooks": {"createRuntime": [hook(&format!("echo {name} >>order"))]},
                "resources": {"devices": [{"allow": true, "type": "c", "major": 4000, "minor": minor, "access": "rw"}]},
            })
        };
        let (mut first, mut later) = (wishes("first", 1), wishes("second", 2));
        (first["cdi"], later["env"]) = (json!(["vendor.test/card=a"]), json!(["WHO=second"]));
        let script = "echo $WHO; for minor in 1 2 3; do
            mknod /dev/$minor c 4000 $minor && cat /dev/$minor; done 2>&1 | grep -oE 'No such device|not permitted'";
        let shown = node.output(&pod, both(script, &first, &later)).await;
        assert_eq!(shown, "card\nNo such device\nNo such device\nnot permitted\n");
        assert_eq!(note("order"), "first\nsecond\n");
        let seen = second.heard("CreateContainer").await.container();
        assert!(!seen.env.contains(&"WHO=card".into()));
    });
}
