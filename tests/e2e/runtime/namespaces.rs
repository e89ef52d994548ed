use davit_tests::bundle::bundle_story;

use crate::prelude::*;

const KINDS: [(&str, &str); 6] = [
    ("pid", "pid"),
    ("network", "net"),
    ("ipc", "ipc"),
    ("uts", "uts"),
    ("cgroup", "cgroup"),
    ("time", "time"),
];

fn namespace(pid: impl std::fmt::Display, name: &str) -> String {
    std::fs::read_link(format!("/proc/{pid}/ns/{name}")).unwrap().display().to_string() + "\n"
}

#[test]
fn each_namespace_can_be_new_joined_or_the_hosts() {
    bundle_story(async |bundle| {
        bundle.push("/linux/namespaces", json!({"type": "time"}));
        let first = bundle.run_sleeper();
        bundle.config["hostname"] = json!(null);
        bundle.config["linux"]["cgroupsPath"] = json!("/second");
        for (kind, name) in KINDS {
            assert_ne!(namespace(first, name), namespace("self", name));
            bundle.set_script(&format!("readlink /proc/self/ns/{name}"));
            bundle.set_namespace(kind, Some(&format!("/proc/{first}/ns/{name}")));
            assert_eq!(bundle.call(&["run", "second"]).ok(), namespace(first, name));
            bundle.set_namespace(kind, None);
            assert_eq!(bundle.call(&["run", "second"]).ok(), namespace("self", name));
        }
    });
}

#[test]
fn new_namespaces_get_their_settings() {
    bundle_story(async |bundle| {
        bundle.config["hostname"] = json!("inside");
        bundle.config["linux"]["sysctl"] =
            json!({"net.ipv4.ip_default_ttl": "17", "kernel.shmmni": "99"});
        bundle.push("/linux/namespaces", json!({"type": "time"}));
        bundle.config["linux"]["timeOffsets"] = json!({"boottime": {"secs": 900_000_000}});
        let script = "echo $$ $(hostname) $(cat /proc/sys/net/ipv4/ip_default_ttl /proc/sys/kernel/shmmni /sys/class/net/lo/flags) $(cut -c1-2 /proc/uptime) $(grep ^0 /proc/self/cgroup)";
        assert_eq!(bundle.run(script).ok(), "1 inside 17 99 0x9 90 0::/\n");
        assert_ne!(shell("cat /proc/sys/kernel/shmmni"), "99\n");
    });
}

#[test]
fn a_sysctl_of_the_host_is_refused_even_through_a_path() {
    bundle_story(async |bundle| {
        bundle.config["linux"]["sysctl"] = json!({"net.ipv4.ip_default_ttl": "17"});
        bundle.set_namespace("network", Some("/proc/1/ns/net"));
        bundle.run("true").fails_with("not allowed");
    });
}

#[test]
fn a_user_namespace_maps_ids_for_run_and_exec() {
    bundle_story(async |bundle| {
        let private = scratch().join("private");
        shell(&format!(
            "mkdir -p {0}/data; echo secret >{0}/data/file; chmod 700 {0}; chown 77 {0}; mkdir {1}/mnt/plain {1}/mnt/mapped",
            private.display(),
            bundle.rootfs().display()
        ));
        bundle.add_user_namespace();
        bundle.bind(&private.join("data"), "/mnt/plain", &["bind"]);
        bundle.bind(&private.join("data"), "/mnt/mapped", &["bind", "idmap"]);
        let pid = bundle.run_sleeper();
        assert!(shell(&format!("grep Uid /proc/{pid}/status")).contains("100000"));
        assert_eq!(
            bundle.exec("id -u; stat -c %u /mnt/plain/file /mnt/mapped/file; echo >/dev/null").ok(),
            "0\n65534\n0\n"
        );
    });
}

#[test]
fn a_network_device_moves_in_with_its_address() {
    bundle_story(async |bundle| {
        shell("ip link add moved type veth peer name stays; ip address add 10.9.8.7/24 dev moved");
        bundle.config["linux"]["netDevices"] = json!({"moved": {"name": "inner"}});
        assert!(bundle.run("ip -o address show inner").ok().contains("10.9.8.7/24"));
    });
}
