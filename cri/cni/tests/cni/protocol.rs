//! What plugins are given, in which order, and what is made of their replies.

use davit_cni::{Dns, Error, Pod, PortMapping};
use serde_json::{Value, json};

use crate::node::{GIVES_ADDRESS, Node, assert_mentions, ips, pod};

const FAILS: &str =
    r#"printf %s '{"code": 11, "msg": "agent is down", "details": "no\nsocket"}'; exit 1"#;

fn port(host_port: u16, container_port: u16, protocol: &str, host_ip: &str) -> PortMapping {
    PortMapping { host_port, container_port, protocol: protocol.into(), host_ip: host_ip.into() }
}

#[tokio::test]
async fn each_plugin_gets_the_pod_its_own_fields_and_the_previous_result() {
    let node = Node::new();
    node.install("first", r#"echo '{"ips": [{"address": "10.1.0.9/24"}], "vendor": 7}'"#);
    node.install("second", GIVES_ADDRESS);
    node.configure("1.0.0", json!([{ "type": "first", "odd": [1, {}] }, { "type": "second" }]));
    let attachment = node.add(pod()).await;

    assert!(attachment.is_complete());
    assert_eq!(ips(&attachment), ["10.1.0.2"]);
    let first = json!({
        "call": "ADD first", "id": "abc123", "netns": "/run/netns/abc123", "ifname": "eth0",
        "args": "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web;\
                 K8S_POD_INFRA_CONTAINER_ID=abc123;K8S_POD_UID=u-1",
        "path": format!("{}:/opt/cni/bin:/usr/lib/cni", node.path("bin").display()),
        "input": { "cniVersion": "1.0.0", "name": "pods", "type": "first", "odd": [1, {}] },
    });
    assert_eq!(node.calls()[0], first);
    let previous =
        json!({ "cniVersion": "1.0.0", "ips": [{ "address": "10.1.0.9/24" }], "vendor": 7 });
    assert_eq!(node.calls()[1]["input"]["prevResult"], previous);
}

#[tokio::test]
async fn capability_arguments_go_only_to_plugins_that_declare_them() {
    let node = Node::new();
    node.install("p", GIVES_ADDRESS);
    let all = json!({
        "portMappings": true, "bandwidth": true, "dns": true, "cgroupPath": true,
        "io.kubernetes.cri.pod-annotations": true,
    });
    let some = json!({ "cgroupPath": true, "dns": false, "unheardOf": true });
    let plugins = [all, some, json!({})].map(|set| json!({ "type": "p", "capabilities": set }));
    node.configure("1.0.0", json!(plugins));
    node.add(Pod {
        port_mappings: vec![port(0, 1, "TCP", ""), port(53, 5353, "UDP", "127.0.0.1")],
        annotations: [("kubernetes.io/egress-bandwidth".into(), "2M".into())].into(),
        cgroup_path: "/pods/web".into(),
        dns: Some(Dns { servers: vec!["10.0.0.10".into()], ..Dns::default() }),
        ..pod()
    })
    .await;

    let given: Vec<_> = node.calls().iter().map(|c| c["input"]["runtimeConfig"].clone()).collect();
    let everything = json!({
        "portMappings":
            [{ "HostPort": 53, "ContainerPort": 5353, "Protocol": "udp", "HostIP": "127.0.0.1" }],
        "bandwidth":
            { "IngressRate": 0, "IngressBurst": 0, "EgressRate": 2_000_000, "EgressBurst": u32::MAX },
        "dns": { "Servers": ["10.0.0.10"], "Searches": null, "Options": null },
        "cgroupPath": "/pods/web",
        "io.kubernetes.cri.pod-annotations": { "kubernetes.io/egress-bandwidth": "2M" },
    });
    assert_eq!(given, [everything, json!({ "cgroupPath": "/pods/web" }), Value::Null]);
}

#[test]
fn a_pod_that_cannot_be_described_is_refused() {
    let network = Node::with_chain("1.0.0", &[("first", "")]).cni.network().unwrap();
    let limit = [("kubernetes.io/ingress-bandwidth".into(), "fast".into())].into();
    for (pod, cause) in [
        (Pod { name: "web;IP=10.1.0.1".into(), ..pod() }, "name \"web;IP=10.1.0.1\" has a ';'"),
        (Pod { namespace: "a=b".into(), ..pod() }, "namespace \"a=b\" has a '='"),
        (Pod { uid: "a\0".into(), ..pod() }, "uid"),
        (Pod { id: "../a".into(), ..pod() }, "id is \"../a\""),
        (Pod { annotations: limit, ..pod() }, "kubernetes.io/ingress-bandwidth is \"fast\""),
        (Pod { port_mappings: vec![port(80, 0, "", "")], ..pod() }, "container port is 0"),
        (Pod { port_mappings: vec![port(80, 80, "icmp", "")], ..pod() }, "icmp"),
        (Pod { port_mappings: vec![port(80, 80, "", "here")], ..pod() }, "here"),
    ] {
        let error = network.attachment(pod).unwrap_err();
        assert!(matches!(error, Error::InvalidPod(_)));
        assert_mentions(error, cause);
    }
}

#[tokio::test]
async fn the_addresses_are_those_of_eth0_with_ipv4_first() {
    let reply = json!({
        "interfaces": [{ "name": "cni0" }, { "name": "eth0" }, { "name": "net1" }],
        "ips": [
            { "address": "fd00::2/64", "interface": 1 },
            { "address": "10.9.0.1/24", "interface": 0 },
            { "address": "10.2.0.2/24", "interface": 1 },
            { "address": "10.8.0.2/24", "interface": 2 },
            { "address": "10.1.0.2/24" },
        ],
    });
    let node = Node::with_chain("1.0.0", &[("first", &format!("echo '{reply}'"))]);
    assert_eq!(ips(&node.add(pod()).await), ["10.2.0.2", "fd00::2", "10.1.0.2"]);
}

#[tokio::test]
async fn a_reply_in_another_version_is_passed_on_in_the_networks() {
    let old = json!({
        "cniVersion": "0.2.0",
        "ip4": { "ip": "10.1.0.2/24", "gateway": "10.1.0.1", "routes": [{ "dst": "0.0.0.0/0" }] },
    });
    let node = Node::with_chain("0.4.0", &[("first", &format!("echo '{old}'"))]);
    node.cni.del(&node.add(pod()).await).await.unwrap();
    let restated = json!({
        "cniVersion": "0.4.0",
        "ips": [{ "version": "4", "address": "10.1.0.2/24", "gateway": "10.1.0.1" }],
        "routes": [{ "dst": "0.0.0.0/0" }],
    });
    assert_eq!(node.calls()[1]["input"]["prevResult"], restated);
}

#[tokio::test]
async fn del_runs_the_saved_chain_backwards_with_the_result_from_0_4_on() {
    for (version, address) in [("0.3.1", Value::Null), ("0.4.0", json!("10.1.0.2/24"))] {
        let node = Node::with_chain(version, &[("a", GIVES_ADDRESS), ("b", GIVES_ADDRESS)]);
        let attachment = node.add(pod()).await;
        node.write("net.d/10-pods.conflist", "broken since");
        node.cni.del(&attachment).await.unwrap();
        assert_eq!(node.order(), ["ADD a", "ADD b", "DEL b", "DEL a"]);
        assert_eq!(node.calls()[3]["input"]["prevResult"]["ips"][0]["address"], address);
    }
}

#[tokio::test]
async fn del_names_the_namespace_only_while_it_is_one() {
    let node = Node::with_chain("1.0.0", &[("first", "")]);
    node.write("unmounted", "");
    for netns in ["/proc/self/ns/net".into(), node.path("unmounted"), node.path("gone")] {
        node.cni.del(&node.plan(Pod { netns, ..pod() })).await.unwrap();
    }
    let given: Vec<_> = node.calls().iter().map(|call| call["netns"].clone()).collect();
    assert_eq!(given, ["/proc/self/ns/net", "", ""]);
}

#[tokio::test]
async fn after_a_failed_add_del_reaches_every_plugin() {
    let node = Node::with_chain("1.0.0", &[("a", GIVES_ADDRESS), ("b", FAILS), ("c", FAILS)]);
    let mut attachment = node.plan(pod());
    assert_eq!(
        node.cni.add(&mut attachment).await.unwrap_err().to_string(),
        r#"CNI plugin "b" failed ADD on network "pods": agent is down: no socket (code 11)"#
    );
    let error = node.cni.del(&attachment).await.unwrap_err();
    assert_mentions(&error, r#""c" failed DEL"#);
    assert_mentions(&error, r#""b" failed DEL"#);
    assert_eq!(node.order(), ["ADD a", "ADD b", "DEL c", "DEL b", "DEL a"]);
}

#[tokio::test]
async fn a_working_pod_keeps_its_address_until_the_later_plugins_let_go() {
    let node = Node::with_chain("1.0.0", &[("a", GIVES_ADDRESS), ("b", GIVES_ADDRESS)]);
    let attachment = node.add(pod()).await;
    node.install("b", FAILS);
    assert_mentions(node.cni.del(&attachment).await.unwrap_err(), "agent is down");
    node.install("b", "");
    node.cni.del(&attachment).await.unwrap();
    assert_eq!(node.order()[2..], ["DEL b", "DEL b", "DEL a"]);
}

#[tokio::test]
async fn del_goes_on_past_a_plugin_that_finds_nothing_to_delete() {
    for (message, netns, passes) in [
        ("endpoint not found", "/proc/self/ns/net", true),
        ("open x: no such file or directory", "/gone", true),
        ("open x: no such file or directory", "/proc/self/ns/net", false),
        ("exec: iptables: executable file not found in $PATH", "/gone", false),
        ("dial unix /run/agent.sock: connect: no such file or directory", "/gone", false),
    ] {
        let node = Node::with_chain("1.0.0", &[("a", GIVES_ADDRESS), ("b", GIVES_ADDRESS)]);
        let attachment = node.add(Pod { netns: netns.into(), ..pod() }).await;
        node.install("b", &format!(r#"echo '{{"msg": "{message}"}}'; exit 1"#));
        assert_eq!(node.cni.del(&attachment).await.is_ok(), passes, "{message} in {netns}");
        assert_eq!(node.order().contains(&"DEL a".into()), passes);
    }
}

#[tokio::test]
async fn del_passes_over_a_plugin_only_once_the_configuration_has_let_it_go() {
    let (removed, broken) = (None, Some(FAILS));
    for (plugin, script, network, listed, passes) in [
        ("b", removed, "pods", "a", true),
        ("b", broken, "pods", "a", true),
        ("a", removed, "other", "c", true),
        ("b", removed, "pods", "a b", false),
        ("b", removed, "pods", "", false),
        ("b", broken, "other", "c", false),
        ("a", broken, "pods", "c", false),
    ] {
        let node = Node::with_chain("1.0.0", &[("a", GIVES_ADDRESS), ("b", GIVES_ADDRESS)]);
        let attachment = node.add(pod()).await;
        std::fs::remove_file(node.path("bin").join(plugin)).unwrap();
        script.inspect(|script| node.install(plugin, script));
        let plugins: Vec<_> = listed.split_whitespace().map(|it| json!({ "type": it })).collect();
        node.write("net.d/10-pods.conflist", json!({ "name": network, "plugins": plugins }));
        let outcome = node.cni.del(&attachment).await;
        assert_eq!(outcome.is_ok(), passes, "{plugin}, {script:?}, {network}: {listed}");
        assert_eq!(node.order().contains(&"DEL a".into()), passes == (plugin == "b"));
    }
}

#[tokio::test]
async fn a_del_that_fails_is_tried_with_the_plugins_present_settings() {
    let node = Node::with_chain("1.0.0", &[("a", GIVES_ADDRESS)]);
    let attachment = node.add(pod()).await;
    node.install("a", "tail -n 1 calls | grep -q renewed");
    node.configure("1.0.0", json!([{ "type": "a", "token": "renewed" }]));
    node.cni.del(&attachment).await.unwrap();
    assert_eq!(node.order(), ["ADD a", "DEL a", "DEL a"]);

    let other_pool = json!([{ "type": "a", "token": "renewed", "ipam": { "type": "a" } }]);
    node.configure("1.0.0", other_pool);
    node.cni.del(&attachment).await.unwrap_err();
}

#[tokio::test]
async fn a_script_that_lacks_a_program_has_deleted_nothing() {
    let node = Node::with_chain("1.0.0", &[("a", GIVES_ADDRESS)]);
    let attachment = node.add(pod()).await;
    node.install("a", "no-such-program");
    assert_mentions(node.cni.del(&attachment).await.unwrap_err(), "not found");
}

#[tokio::test]
async fn names_match_in_any_case_in_configurations_results_and_errors() {
    let node = Node::new();
    let reply = json!({
        "Interfaces": [{ "Name": "eth0" }], "IPs": [{ "Address": "10.1.0.2/24", "Interface": 0 }],
    });
    node.install("a", &format!("echo '{reply}'"));
    let capabilities = json!({ "cgroupPath": true, "dns": null });
    let file =
        json!({ "CNIVersion": "1.0.0", "Name": "pods", "Type": "a", "Capabilities": capabilities });
    node.write("net.d/1.conf", file);
    let attachment = node.add(Pod { cgroup_path: "/pods".into(), ..pod() }).await;
    assert_eq!(ips(&attachment), ["10.1.0.2"]);

    node.install("a", r#"echo '{"Code": 7, "Msg": "no", "Details": "never"}'; exit 1"#);
    assert_mentions(node.cni.del(&attachment).await.unwrap_err(), ": no: never (code 7)");
    let input = &node.calls()[1]["input"];
    assert_eq!(input["runtimeConfig"], json!({ "cgroupPath": "/pods" }));
    assert_eq!(input["prevResult"]["ips"], json!([{ "address": "10.1.0.2/24", "interface": 0 }]));
}

#[tokio::test]
async fn status_and_gc_are_not_sent_before_1_1() {
    let node = Node::with_chain("1.0.0", &[("first", FAILS)]);
    node.cni.status().await.unwrap();
    node.cni.gc(&[]).await.unwrap();
    assert!(node.calls().is_empty());
}

#[tokio::test]
async fn status_repeats_why_a_plugin_is_not_ready() {
    let node = Node::with_chain("1.1.0", &[("a", ""), ("b", FAILS)]);
    let error = node.cni.status().await.unwrap_err();
    assert_mentions(error, r#""b" failed STATUS on network "pods": agent is down"#);
}

#[tokio::test]
async fn gc_tells_every_plugin_which_pods_remain() {
    let node = Node::with_chain("1.1.0", &[("a", FAILS), ("b", "")]);
    assert_mentions(node.cni.gc(&["abc".into()]).await.unwrap_err(), r#""a" failed GC"#);
    assert_eq!(node.order(), ["GC a", "GC b"]);
    let valid = json!([{ "containerID": "abc", "ifname": "eth0" }]);
    assert_eq!(node.calls()[1]["input"]["cni.dev/valid-attachments"], valid);
}

#[tokio::test]
async fn gc_can_be_disabled() {
    for disabled in [json!(true), json!("True")] {
        let node = Node::new();
        node.install("a", FAILS);
        let list = json!({
            "cniVersion": "1.1.0", "name": "a", "disableGC": disabled, "plugins": [{ "type": "a" }],
        });
        node.write("net.d/1.conflist", list);
        node.cni.gc(&[]).await.unwrap();
        assert!(node.calls().is_empty());
    }
}
