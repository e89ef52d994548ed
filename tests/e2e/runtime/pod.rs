//! Network devices and sysctls of containers that join a pod's namespaces, run as the shim runs them.

use davit_tests::bundle::{Bundle, Outcome, bundle_story};

use crate::prelude::*;

/// The shim is in the pod's network namespace, and tells the runtime where the host's is.
const IN_POD: &str = "nsenter --net=/run/pod/net";

/// Runs the story twice, in a pod without a user namespace and in one with. The pod has an `eth0`,
/// and the host a device called `card`, with an address.
fn pod_story(body: impl Fn(&mut Bundle)) {
    bundle_story(async |bundle| {
        for mapped in [false, true] {
            let mut flags = "--pin net=/run/pod/net --pin ipc=/run/pod/ipc".to_owned();
            if mapped {
                let map = "'0 100000 65536'";
                flags += &format!(" --pin user=/run/pod/user --uid-map {map} --gid-map {map}");
                bundle.add_user_namespace();
                bundle.set_namespace("user", Some("/run/pod/user"));
            }
            let keeper = "/bin/sh -c 'exec sleep 1000 >&- 2>&-'";
            let started = bundle.shell(&format!("mkdir -p /run/pod; $OCI pod {flags} {keeper}"));
            shell(&format!(
                "{IN_POD} ip link add eth0 type veth peer name cni
                 ip link add card type veth peer name wire; ip address add 10.9.8.7/24 dev card"
            ));
            bundle.set_namespace("network", Some("/run/pod/net"));
            bundle.set_namespace("ipc", Some("/run/pod/ipc"));
            body(bundle);
            let keeper = started.split(' ').next().unwrap();
            shell(&format!(
                "ip link delete wire; rm /run/pod/ipc; umount /run/pod/*; kill {keeper}"
            ));
        }
    });
}

fn run(bundle: &mut Bundle, script: &str) -> Outcome {
    bundle.set_script(script);
    let host = format!("/proc/{}/ns/net", std::process::id());
    let shown = bundle
        .shell(&format!("{IN_POD} $OCI --network {host} run box 2>errors && echo 0 || echo 1"));
    let (stdout, code) = shown.split_at(shown.len() - 2);
    let (code, stderr) = (code.trim().parse().unwrap(), bundle.shell("cat errors"));
    Outcome { code, stdout: stdout.into(), stderr }
}

fn ask_for(bundle: &mut Bundle, device: &str, name: &str) {
    bundle.config["linux"]["netDevices"] = json!({device: {"name": name}});
}

fn is_on_host(device: &str) -> bool {
    Path::new("/sys/class/net").join(device).exists()
}

#[test]
fn a_device_moves_into_the_pod_and_a_restarted_container_finds_it_there() {
    pod_story(|bundle| {
        shell("ip link set card alias uplink");
        ask_for(bundle, "card", "net1");
        for _ in 0..2 {
            let shown = run(bundle, "ip address show net1; cat /sys/class/net/net1/ifalias").ok();
            assert!(
                ["10.9.8.7/24", ",UP", "uplink"].iter().all(|part| shown.contains(part)),
                "{shown}"
            );
            assert!(!is_on_host("card"));
        }
        shell(&format!("{IN_POD} sh -c 'ip link set net1 down; ip link set net1 name other'"));
        run(bundle, "true").fails_with("has been renamed to other");
    });
}

#[test]
fn a_restarted_container_does_not_take_a_second_device_of_the_same_name() {
    pod_story(|bundle| {
        ask_for(bundle, "card", "net%d");
        assert_eq!(run(bundle, "echo /sys/class/net/net*").ok(), "/sys/class/net/net0\n");
        shell("ip link add card type veth peer name second");
        assert_eq!(run(bundle, "echo /sys/class/net/net*").ok(), "/sys/class/net/net0\n");
        shell("ip link delete card");
    });
}

#[test]
fn no_other_interface_of_the_pod_passes_for_the_device() {
    pod_story(|bundle| {
        ask_for(bundle, "card", "eth0");
        run(bundle, "true").fails_with("already has a eth0");
        assert!(is_on_host("card"));
        ask_for(bundle, "card", "net1");
        run(bundle, "true").ok();
        for (device, name) in
            [("absent", "eth0"), ("eth0", "eth0"), ("absent", "net1"), ("card", "eth0")]
        {
            ask_for(bundle, device, name);
            run(bundle, "true").fails_with(&format!("link not found for interface {device}"));
        }
    });
}

#[test]
fn a_device_that_has_come_back_to_the_host_can_be_moved_again() {
    pod_story(|bundle| {
        let back = |name| {
            format!("{IN_POD} ip link set {name} down netns {} name card", std::process::id())
        };
        for name in ["net1", "net1", "net2"] {
            ask_for(bundle, "card", name);
            run(bundle, "true").ok();
            let marks = shell(&format!("{IN_POD} ip link show {name} | grep -o 'davit:.*'"));
            assert_eq!(marks, format!("davit:card:{name}\n"));
            shell(&back(name));
        }
    });
}

#[test]
fn sysctls_change_the_pods_namespaces_and_not_the_hosts() {
    pod_story(|bundle| {
        let read = "cd /proc/sys; cat net/ipv4/ip_default_ttl kernel/shmmni fs/mqueue/msg_max";
        let before = shell(read);
        ask_for(bundle, "card", "net1");
        bundle.config["linux"]["sysctl"] = json!({
            "net.ipv4.ip_default_ttl": "17", "kernel.shmmni": "99", "fs.mqueue.msg_max": "7",
            "net.ipv4.conf.net1.arp_ignore": "2",
        });
        assert_eq!(run(bundle, "cat /proc/sys/net/ipv4/conf/net1/arp_ignore").ok(), "2\n");
        assert_eq!(shell(&format!("{IN_POD} --ipc=/run/pod/ipc sh -c '{read}'")), "17\n99\n7\n");
        assert_eq!(shell(read), before);
    });
}

#[test]
fn the_hosts_namespaces_take_no_sysctl_or_device_even_through_a_path() {
    pod_story(|bundle| {
        let good = bundle.config.clone();
        for (kind, name, field, value, words) in [
            ("network", "net", "sysctl", json!({"net.ipv4.ip_default_ttl": "17"}), "not allowed"),
            ("ipc", "ipc", "sysctl", json!({"kernel.shmmni": "99"}), "not allowed"),
            ("network", "net", "netDevices", json!({"card": {"name": "net1"}}), "unable to move"),
        ] {
            for path in [None, Some(format!("/proc/{}/ns/{name}", std::process::id()))] {
                bundle.config = good.clone();
                bundle.config["linux"][field] = value.clone();
                bundle.set_namespace(kind, path.as_deref());
                run(bundle, "true").fails_with(words);
            }
        }
        assert!(is_on_host("card"));
        bundle.config = good;
    });
}
