//! What a pod's spec can ask for: volumes, networks, namespaces and a runtime.

use serde_json::json;

use crate::cluster::{kubectl, on_node, until};
use crate::namespace::{IDLE, Namespace, container, first, one_container};

#[test]
#[ignore = "needs a cluster: make e2e"]
fn each_kind_of_volume_is_mounted() {
    let namespace = Namespace::shared("volumes");
    namespace.kubectl("create configmap settings --from-literal colour=blue");
    namespace.kubectl("create secret generic keys --from-literal door=sesame");
    let host = format!("/var/tmp/{}", namespace.name);
    let mounts = json!({"volumeMounts": [
        {"name": "settings", "mountPath": "/settings"},
        {"name": "settings", "mountPath": "/etc/colour", "subPath": "colour"},
        {"name": "keys", "mountPath": "/keys"},
        {"name": "work", "mountPath": "/work"},
        {"name": "work", "mountPath": "/part", "subPath": "part"},
        {"name": "host", "mountPath": "/host"},
    ]});
    let mut spec = one_container(IDLE, mounts);
    spec["volumes"] = json!([
        {"name": "settings", "configMap": {"name": "settings"}},
        {"name": "keys", "secret": {"secretName": "keys"}},
        {"name": "work", "emptyDir": {}},
        {"name": "host", "hostPath": {"path": host, "type": "DirectoryOrCreate"}},
    ]);
    namespace.run_pod("app", spec);
    let script = "echo out >/host/file; echo -n shared >/part/file
        for file in /settings/colour /etc/colour /keys/door /work/part/file; do cat $file; echo; done
        touch /keys/new 2>&1 || true";
    assert_eq!(
        namespace.sh("app", script),
        "blue\nblue\nsesame\nshared\ntouch: /keys/new: Read-only file system"
    );
    assert_eq!(on_node(&format!("cat {host}/file")), "out\n");
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn host_ports_and_the_host_network_answer_on_the_nodes_address() {
    let namespace = Namespace::shared("host");
    let serve = |page, port| format!("echo {page} >/tmp/page; httpd -p {port} -h /tmp; {IDLE}");
    let ports = json!({"ports": [{"containerPort": 80, "hostPort": 8081}]});
    let mapped = namespace.run_pod("mapped", one_container(&serve("mapped", 80), ports));
    let mut spec = one_container(&serve("direct", 8082), json!({}));
    spec["hostNetwork"] = true.into();
    let direct = namespace.run_pod("direct", spec);

    assert_ne!(mapped["podIP"], mapped["hostIP"]);
    assert_eq!(direct["podIP"], direct["hostIP"]);
    let node = direct["hostIP"].as_str().unwrap();
    let fetch =
        format!("for port in 8081 8082; do busybox wget -qO- {node}:$port/page; done; true");
    until("both pages", || on_node(&fetch), |pages| pages == "mapped\ndirect\n");
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn root_in_a_user_namespace_is_nobody_on_the_node() {
    let namespace = Namespace::shared("users");
    let mut spec =
        one_container(IDLE, json!({"volumeMounts": [{"name": "work", "mountPath": "/work"}]}));
    (spec["hostUsers"], spec["volumes"]) =
        (false.into(), json!([{"name": "work", "emptyDir": {}}]));
    namespace.run_pod("app", spec);
    let script = "touch /new /work/new; id -u; stat -c %u /bin/busybox /new /work/new";
    assert_eq!(namespace.sh("app", script), "0\n0\n0\n0");
    let map = namespace.sh("app", "cat /proc/self/uid_map");
    let map: Vec<u64> = map.split_whitespace().map(|number| number.parse().unwrap()).collect();
    assert!(matches!(map[..], [0, outside, 65536] if outside >= 65536), "{map:?}");
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn containers_that_share_processes_see_each_other() {
    let namespace = Namespace::shared("processes");
    let containers =
        [container("one", "exec sleep 4321", json!({})), container("two", IDLE, json!({}))];
    namespace.run_pod("app", json!({"shareProcessNamespace": true, "containers": containers}));
    let processes = namespace.sh("app -c two", "ps -o pid,args");
    let other = processes.lines().find(|line| line.ends_with(" sleep 4321")).expect(&processes);
    assert!(!other.trim().starts_with("1 "), "{processes}");
    assert!(!processes.contains("kubelet"), "{processes}");
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn a_runtime_class_runs_its_pods_with_runc() {
    let namespace = Namespace::shared("class");
    namespace.apply(&json!({
        "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass",
        "metadata": {"name": namespace.name}, "handler": "runc",
    }));
    let mut spec = one_container(IDLE, json!({}));
    spec["runtimeClassName"] = namespace.name.clone().into();
    let status = namespace.run_pod("app", spec);
    let id = first(&status)["containerID"].as_str().unwrap().trim_start_matches("davit://");
    let state = on_node(&format!("runc --root /run/davit/runtimes/runc state {id}"));
    assert!(state.contains(r#""status": "running""#), "{state}");
    assert_eq!(namespace.sh("app", "hostname"), "app");
    kubectl(&format!("delete runtimeclass {}", namespace.name));
}
