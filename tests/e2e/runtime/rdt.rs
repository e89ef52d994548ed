//! `linux.intelRdt`. No test machine has the hardware, so a plain directory stands in for resctrl.
//! It shows what the runtime writes where, and not what the kernel makes of that.

use davit_tests::bundle::{Bundle, bundle_story};
use serde_json::Value;

use crate::prelude::*;

const ROOT: &str = "/sys/fs/resctrl";

/// A story on a host with an empty directory where resctrl belongs.
fn unmounted_story(body: impl AsyncFnOnce(&mut Bundle)) {
    bundle_story(async |bundle| {
        // Not every kernel has the directory, and sysfs takes no new one.
        bundle.shell(
            "mkdir -p fs/cgroup fs/resctrl; mount --bind /sys/fs/cgroup fs/cgroup
             mount --make-private /sys; mount --rbind fs /sys/fs; mount --make-rprivate /sys/fs
             umount fs/cgroup",
        );
        body(bundle).await;
        shell("umount --lazy /sys/fs");
    });
}

/// A story on a host that has monitoring, and a group called `gold`.
fn rdt_story(body: impl AsyncFnOnce(&mut Bundle)) {
    unmounted_story(async |bundle| {
        resctrl("mkdir -p info mon_groups gold/mon_groups; echo '  L3:0=7ff' >schemata");
        resctrl("echo '  L3:0=0f0;1=7ff' >gold/schemata");
        body(bundle).await;
    });
}

fn resctrl(line: &str) -> String {
    shell(&format!("cd {ROOT}; {line}"))
}

/// The kernel would remove a group with all that is in it. The stand-in must be emptied first.
fn emptying(group: &str) -> String {
    format!("find {ROOT}/{group} -xdev -mindepth 1 -delete")
}

fn exists(group: &str) -> bool {
    Path::new(ROOT).join(group).exists()
}

fn hook(script: &str) -> Value {
    json!([{"path": "/bin/sh", "args": ["sh", "-ec", script]}])
}

#[test]
fn a_host_without_resctrl_refuses_it_by_name() {
    unmounted_story(async |bundle| {
        bundle.run("true").ok();
        bundle.config["linux"]["intelRdt"] = json!({});
        bundle.run("true").fails_with("linux.intelRdt: the host has no resctrl");
        assert_eq!(resctrl("ls . /run/oci | xargs"), ".: /run/oci:\n");
        // This is about the runtime, whatever the host has.
        let features: Value = bundle.call(&["features"]).ok().parse().unwrap();
        let all = json!({"enabled": true, "schemata": true, "monitoring": true});
        assert_eq!(features["linux"]["intelRdt"], all);
    });
}

#[test]
fn a_container_without_a_class_has_a_group_of_its_own_until_it_is_deleted() {
    rdt_story(async |bundle| {
        bundle.config["linux"]["intelRdt"] = json!({
            "schemata": ["L2:0=f", "SMBA:0=8"], "memBwSchema": "MB:0=20", "l3CacheSchema": "L3:0=1f",
            "enableMonitoring": true,
        });
        let pid = bundle.run_sleeper();
        assert_eq!(resctrl("cat box/schemata"), "L3:0=1f\nMB:0=20\nL2:0=f\nSMBA:0=8\n");
        assert_eq!(resctrl("cat box/tasks box/mon_groups/box/tasks"), format!("{pid}\n{pid}\n"));

        bundle.call(&["update", "--mem-bw-schema", "MB:0=50", "box"]).ok();
        assert_eq!(resctrl("cat box/schemata"), "MB:0=50\n");

        // A group that cannot be removed is an error, and `delete` can be tried again.
        bundle.call(&["delete", "--force", "box"]).fails_with("remove /sys/fs/resctrl/box");
        shell(&emptying("box"));
        bundle.call(&["delete", "--force", "box"]).ok();
        assert!(!exists("box"));
    });
}

#[test]
fn each_process_is_in_its_groups_before_its_program_runs() {
    rdt_story(async |bundle| {
        bundle.config["linux"]["intelRdt"] = json!({"closID": "gold", "enableMonitoring": true});
        bundle.set_namespace("pid", None);
        bundle.bind(&Path::new(ROOT).join("gold"), "/mnt", &["bind"]);
        let check = "grep -qx $$ /mnt/tasks; grep -qx $$ /mnt/mon_groups/box/tasks";
        bundle.set_script(&format!("{check}; exec sleep 1000"));
        bundle.call(&["run", "-d", "box"]).ok();
        bundle.exec(check).ok();
        let name = format!("/proc/{}/comm", bundle.state()["pid"]);
        until("sleep", async || std::fs::read_to_string(&name).unwrap() == "sleep\n").await;

        shell(&emptying("gold/mon_groups/box"));
        bundle.call(&["delete", "--force", "box"]).ok();
        assert!(!exists("gold/mon_groups/box"));
        assert_eq!(resctrl("cat gold/schemata"), "  L3:0=0f0;1=7ff\n");
    });
}

#[test]
fn a_named_group_is_made_only_from_a_schema_and_is_never_removed() {
    rdt_story(async |bundle| {
        bundle.config["linux"]["intelRdt"] = json!({"closID": "silver"});
        bundle.run("true").fails_with("resctrl/silver does not exist");
        assert!(!exists("silver"));

        bundle.config["linux"]["intelRdt"]["schemata"] = json!(["L3:0=3"]);
        bundle.run_sleeper();
        assert_eq!(resctrl("cat silver/schemata"), "L3:0=3\n");
        shell(&emptying("silver"));
        bundle.call(&["delete", "--force", "box"]).ok();
        assert!(exists("silver"));
    });
}

#[test]
fn a_schema_must_match_the_named_group_that_exists() {
    rdt_story(async |bundle| {
        bundle.config["linux"]["intelRdt"] = json!({"closID": "gold", "l3CacheSchema": "L3:0=f"});
        bundle.run("true").fails_with("differs from /sys/fs/resctrl/gold/schemata");
        assert_eq!(resctrl("cat gold/schemata"), "  L3:0=0f0;1=7ff\n");
        bundle.config["linux"]["intelRdt"]["l3CacheSchema"] = json!("L3:0=f0");
        bundle.run("true").ok();
    });
}

#[test]
fn a_slash_names_the_default_group() {
    rdt_story(async |bundle| {
        bundle.config["linux"]["intelRdt"] = json!({"closID": "/"});
        let pid = bundle.run_sleeper();
        assert_eq!(resctrl("cat tasks"), format!("{pid}\n"));
        assert!(!exists("box"));
    });
}

#[test]
fn a_group_that_was_there_before_its_container_stays() {
    rdt_story(async |bundle| {
        bundle.config["linux"]["intelRdt"] = json!({});
        resctrl("mkdir box");
        bundle.run_sleeper();
        assert_eq!(resctrl("ls box; rm box/tasks"), "tasks\n");
        bundle.call(&["delete", "--force", "box"]).ok();
        assert!(exists("box"));
    });
}

#[test]
fn a_create_that_fails_or_is_killed_leaves_no_group() {
    rdt_story(async |bundle| {
        bundle.config["linux"]["intelRdt"] = json!({"l3CacheSchema": "L3:0=1f"});
        let empty = emptying("box");
        bundle.config["hooks"]["createRuntime"] = hook(&format!("{empty}; exit 7"));
        bundle.run("true").fails_with("7");
        assert!(!exists("box"));

        // As the shim does with a start that it gives up. The daemon then finds the state.
        bundle.config["hooks"]["createRuntime"] = hook(&format!("{empty}; kill -9 $PPID"));
        bundle.shell("! $OCI run -d box >shown 2>&1; test -d /run/oci/box");
        assert!(exists("box"));
        bundle.call(&["delete", "--force", "box"]).ok();
        assert!(!exists("box"));
    });
}

#[test]
fn what_the_host_or_the_container_lacks_is_refused_with_the_kernels_reason() {
    rdt_story(async |bundle| {
        resctrl("rmdir mon_groups; mkdir gold/tasks; echo No task >info/last_cmd_status");
        bundle.config["linux"]["intelRdt"] = json!({"enableMonitoring": true});
        bundle.run("true").fails_with("has no monitoring");
        bundle.config["linux"]["intelRdt"] = json!({"closID": "gold"});
        bundle.run("true").fails_with("gold/tasks (resctrl says \"No task\")");
        bundle.config["linux"]["intelRdt"] = json!(null);
        bundle.run_sleeper();
        let update = bundle.call(&["update", "--l3-cache-schema", "L3:0=f", "box"]);
        update.fails_with("without linux.intelRdt");
    });
}
