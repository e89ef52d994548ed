use davit_tests::bundle::{Bundle, bundle_story};

use crate::prelude::*;

/// Gives the bundle to `nobody`, with the configuration that `spec --rootless` writes for it.
pub fn hand_over(bundle: &mut Bundle) {
    let dir = bundle.dir.display();
    shell(&format!(
        "cd {dir}; rm config.json; cp {} runtime; mkdir /run/user; chown -R 65534:65534 . /run/user",
        bundle.runtime.display()
    ));
    shell(&format!("cd {dir}; {AS_NOBODY} ./runtime spec --rootless"));
    bundle.config =
        std::fs::read_to_string(bundle.dir.join("config.json")).unwrap().parse().unwrap();
    bundle.config["process"]["terminal"] = json!(false);
}

/// Lends `nobody` a range of ids and maps them, until `/etc/subuid` and `/etc/subgid` are unmounted.
pub fn lend_ids(bundle: &mut Bundle) {
    let ids = scratch().join("ids");
    shell(&format!(
        "echo nobody:300000:1000 >{0}; mount --bind {0} /etc/subuid; mount --bind {0} /etc/subgid",
        ids.display()
    ));
    for key in ["uidMappings", "gidMappings"] {
        bundle.push(
            &format!("/linux/{key}"),
            json!({"containerID": 1, "hostID": 300_000, "size": 1000}),
        );
    }
}

const AS_NOBODY: &str =
    "XDG_RUNTIME_DIR=/run/user setpriv --reuid 65534 --regid 65534 --clear-groups";

/// Runs a shell line in which `oci` is the runtime as `nobody`. Returns both streams.
pub fn as_nobody(bundle: &Bundle, line: &str) -> String {
    bundle.shell(&format!("oci() {{ {AS_NOBODY} ./runtime \"$@\"; }}; {line}"))
}

#[test]
fn a_user_runs_and_enters_a_container_without_a_cgroup() {
    bundle_story(async |bundle| {
        hand_over(bundle);
        bundle.set_script("exec sleep 1000");
        let line = "oci create box >/dev/null 2>&1; oci start box; oci exec box sh -c 'id -u; xargs </proc/self/uid_map'; ls /run/user/*; oci delete -f box";
        assert_eq!(as_nobody(bundle, line), "0\n0 65534 1\nbox\n");
        bundle.config["linux"]["resources"] = json!({"pids": {"limit": 10}});
        let shown = as_nobody(bundle, "oci run box || true");
        assert!(shown.contains("rootless needs") || shown.contains("pids.max"), "{shown}");
    });
}

#[test]
fn a_user_with_subordinate_ids_and_a_delegated_cgroup_gets_both() {
    bundle_story(async |bundle| {
        hand_over(bundle);
        lend_ids(bundle);
        shell("mkdir -p /sys/fs/cgroup/user/shell; chown -R 65534 /sys/fs/cgroup/user");
        bundle.config["process"]["user"] = json!({"uid": 5, "gid": 6});
        bundle.set_script("exec sleep 1000");
        let line = "echo $$ >/sys/fs/cgroup/user/shell/cgroup.procs; oci run -d --pid-file pid box >log 2>&1 || cat log; oci exec box id -G
            grep ^0 /proc/$(cat pid)/cgroup; stat -c %u /proc/$(cat pid); oci pause box; oci delete -f box";
        assert_eq!(as_nobody(bundle, line), "6\n0::/user/box\n300004\n");
        shell(
            "umount /etc/subuid /etc/subgid; rmdir /sys/fs/cgroup/user/shell /sys/fs/cgroup/user",
        );
    });
}

#[test]
fn without_a_cgroup_a_user_cannot_name_one_and_is_warned_about_the_hosts_pids() {
    bundle_story(async |bundle| {
        hand_over(bundle);
        bundle.set_script("echo ran");
        bundle.set_namespace("pid", None);
        bundle.config["mounts"][0] =
            json!({"destination": "/proc", "source": "/proc", "options": ["rbind"]});
        let shown = as_nobody(bundle, "oci run box");
        assert!(shown.contains("strongly discouraged") && shown.ends_with("ran\n"), "{shown}");
        bundle.config["linux"]["cgroupsPath"] = json!("/box");
        let shown = as_nobody(bundle, "oci run box || true");
        assert!(shown.contains("unable to apply cgroup configuration"), "{shown}");
    });
}
