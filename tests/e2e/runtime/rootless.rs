use davit_tests::bundle::{Bundle, bundle_story};

use crate::prelude::*;

/// Gives the bundle to `nobody`, with the configuration that `spec --rootless` writes for it.
fn hand_over(bundle: &mut Bundle) {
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

const AS_NOBODY: &str =
    "XDG_RUNTIME_DIR=/run/user setpriv --reuid 65534 --regid 65534 --clear-groups";

/// Runs a shell line in which `oci` is the runtime as `nobody`. Returns both streams.
fn as_nobody(bundle: &Bundle, line: &str) -> String {
    std::fs::write(bundle.dir.join("config.json"), bundle.config.to_string()).unwrap();
    shell(&format!(
        "cd {}; exec 2>&1; oci() {{ {AS_NOBODY} ./runtime \"$@\"; }}; {line}",
        bundle.dir.display()
    ))
}

#[test]
fn a_user_runs_and_enters_a_container_without_a_cgroup() {
    bundle_story(async |bundle| {
        hand_over(bundle);
        bundle.set_script("exec sleep 1000");
        let line = "oci create box >/dev/null 2>&1; oci start box; oci exec box sh -c 'id -u; xargs </proc/self/uid_map'; ls /run/user/*; oci delete -f box";
        assert_eq!(as_nobody(bundle, line), "0\n0 65534 1\nbox\n");
        bundle.config["linux"]["resources"] = json!({"pids": {"limit": 10}});
        assert!(as_nobody(bundle, "oci run box || true").contains("rootless needs"));
    });
}

#[test]
fn a_user_with_subordinate_ids_and_a_delegated_cgroup_gets_both() {
    bundle_story(async |bundle| {
        hand_over(bundle);
        let ids = scratch().join("ids");
        shell(&format!(
            "echo nobody:300000:1000 >{0}; mount --bind {0} /etc/subuid; mount --bind {0} /etc/subgid",
            ids.display()
        ));
        shell("mkdir -p /sys/fs/cgroup/user/shell; chown -R 65534 /sys/fs/cgroup/user");
        for key in ["uidMappings", "gidMappings"] {
            bundle.push(
                &format!("/linux/{key}"),
                json!({"containerID": 1, "hostID": 300_000, "size": 1000}),
            );
        }
        bundle.config["process"]["user"] = json!({"uid": 5, "gid": 6, "additionalGids": [7]});
        bundle.set_script("exec sleep 1000");
        let line = "echo $$ >/sys/fs/cgroup/user/shell/cgroup.procs; oci run -d --pid-file pid box >/dev/null 2>&1; oci exec box id -G
            grep ^0 /proc/$(cat pid)/cgroup; stat -c %u /proc/$(cat pid); oci pause box; oci delete -f box";
        assert_eq!(as_nobody(bundle, line), "6 7\n0::/user/box\n300004\n");
        shell(
            "umount /etc/subuid /etc/subgid; rmdir /sys/fs/cgroup/user/shell /sys/fs/cgroup/user",
        );
    });
}
