//! The reference plugins, each test in network and mount namespaces of its own.

use std::fs::{self, File};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::process::Command;
use std::thread;

use davit_cni::{Pod, PortMapping};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use serde_json::{Value, json};

use crate::node::{Node, assert_mentions, ips, pod};

/// Moves this thread, and so the plugins it starts, to an empty network and an empty /run, and
/// makes the pod's namespace there.
fn isolated_node() -> Node {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).expect("this test needs root");
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
    mount(Some("tmpfs"), "/run", Some("tmpfs"), MsFlags::empty(), none).unwrap();
    run("ip link set lo up");
    run("ip netns add abc123");
    Node::new()
}

fn run(line: &str) -> String {
    let words: Vec<_> = line.split(' ').collect();
    let output = Command::new(words[0]).args(&words[1..]).output();
    let output = output.unwrap_or_else(|error| panic!("this test needs {}: {error}", words[0]));
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A plugin that makes an interface, with addresses from these subnets.
fn interface(kind: &str, subnets: &[&str]) -> Value {
    let ranges: Vec<_> = subnets.iter().map(|subnet| json!([{ "subnet": subnet }])).collect();
    let ipam = json!({ "type": "host-local", "dataDir": "/run/leases", "ranges": ranges });
    json!({ "type": kind, "isGateway": true, "ipam": ipam })
}

fn leases() -> usize {
    let names = fs::read_dir("/run/leases/pods").unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| name.to_str().unwrap().parse::<IpAddr>().is_ok()).count()
}

fn listen_in_pod(port: u16) -> TcpListener {
    let listen = move || {
        setns(File::open(pod().netns).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
        TcpListener::bind(("0.0.0.0", port)).unwrap()
    };
    thread::spawn(listen).join().unwrap()
}

#[tokio::test]
async fn a_pod_joins_and_leaves_a_bridge_in_every_version() {
    for version in ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0"] {
        let node = isolated_node();
        node.configure(version, json!([interface("bridge", &["10.88.0.0/24"])]));
        node.cni.status().await.unwrap();
        let attachment = node.add(pod()).await;
        assert_eq!(ips(&attachment), ["10.88.0.2"], "{version}");
        let _server = listen_in_pod(80);
        TcpStream::connect("10.88.0.2:80").unwrap();

        node.cni.del(&attachment).await.unwrap();
        assert_eq!((leases(), run("ip link show type veth")), (0, String::new()), "{version}");
        node.cni.del(&attachment).await.unwrap();
    }
}

#[tokio::test]
async fn a_dual_stack_pod_has_ipv4_first() {
    let node = isolated_node();
    node.configure("1.0.0", json!([interface("ptp", &["fd00:88::/64", "10.88.0.0/24"])]));
    let attachment = node.add(pod()).await;
    assert_eq!(ips(&attachment), ["10.88.0.2", "fd00:88::2"]);
    assert_mentions(run("ip -n abc123 address show eth0"), "fd00:88::2/64");
    node.cni.del(&attachment).await.unwrap();
    assert_eq!(leases(), 0);
}

#[tokio::test]
async fn a_host_port_leads_to_the_pod_until_del() {
    let node = isolated_node();
    let portmap = json!({ "type": "portmap", "capabilities": { "portMappings": true } });
    node.configure("1.0.0", json!([interface("bridge", &["10.88.0.0/24"]), portmap]));
    let port = PortMapping { host_port: 8080, container_port: 80, ..PortMapping::default() };
    let attachment = node.add(Pod { port_mappings: vec![port], ..pod() }).await;
    let _server = listen_in_pod(80);
    TcpStream::connect("10.88.0.1:8080").unwrap();

    node.cni.del(&attachment).await.unwrap();
    assert!(!run("iptables -t nat -S").contains("8080"));
}

#[tokio::test]
async fn a_bandwidth_annotation_shapes_the_link() {
    let node = isolated_node();
    let bandwidth = json!({ "type": "bandwidth", "capabilities": { "bandwidth": true } });
    node.configure("1.0.0", json!([interface("ptp", &["10.88.0.0/24"]), bandwidth]));
    let annotations = [("kubernetes.io/ingress-bandwidth".into(), "10M".into())].into();
    let attachment = node.add(Pod { annotations, ..pod() }).await;
    assert_mentions(run("tc qdisc show"), "rate 10Mbit");
    node.cni.del(&attachment).await.unwrap();
    assert!(!run("tc qdisc show").contains("tbf"));
}

#[tokio::test]
async fn the_record_from_before_add_frees_the_address_once_the_namespace_is_gone() {
    let node = isolated_node();
    node.configure("1.0.0", json!([interface("bridge", &["10.88.0.0/24"])]));
    let before = node.plan(pod());
    node.add(pod()).await;
    run("umount /run/netns/abc123");
    assert_eq!(leases(), 1);
    node.cni.del(&before).await.unwrap();
    assert_eq!(leases(), 0);
}

#[tokio::test]
async fn a_broken_second_plugin_leaks_no_address() {
    let node = isolated_node();
    node.install("broken", "exit 1");
    node.configure("1.0.0", json!([interface("bridge", &["10.88.0.0/24"]), { "type": "broken" }]));
    let mut attachment = node.plan(pod());
    assert_mentions(node.cni.add(&mut attachment).await.unwrap_err(), r#""broken" failed ADD"#);
    assert_eq!(leases(), 1);
    assert_mentions(node.cni.del(&attachment).await.unwrap_err(), r#""broken" failed DEL"#);
    assert_eq!(leases(), 0);
}

#[tokio::test]
async fn a_full_subnet_is_reported_in_the_plugins_words() {
    let node = isolated_node();
    node.configure("1.0.0", json!([interface("bridge", &["10.88.0.0/30"])]));
    run("ip netns add other");
    node.add(Pod { id: "other".into(), netns: "/run/netns/other".into(), ..pod() }).await;
    assert_mentions(node.failed_add().await, "no IP addresses available");
}
