//! Two nodes that kubeadm set up.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::cluster::{cluster, kubectl, name, on_node, stdout, until};
use crate::namespace::{IDLE, Namespace, first, is_ready, one_container};
use crate::service::{assert_all_answer, serve_nginx};

fn node_of(pod: &Value) -> &str {
    pod["spec"]["nodeName"].as_str().unwrap()
}

#[test]
#[ignore = "needs two nodes: make e2e-kubeadm"]
fn the_control_plane_and_kube_proxy_run_on_davit() {
    let pods = || {
        let list: Value =
            serde_json::from_str(&kubectl("get pods -n kube-system -o json")).unwrap();
        let on_davit = |pod: &&Value| {
            let id = first(&pod["status"])["containerID"].as_str();
            is_ready(&pod["status"]) && id.is_some_and(|id| id.starts_with("davit://"))
        };
        let pods = list["items"].as_array().unwrap().iter().filter(on_davit);
        pods.map(|pod| pod["spec"]["containers"][0]["name"].to_string()).collect::<Vec<_>>()
    };
    let expected =
        "etcd kube-apiserver kube-controller-manager kube-proxy kube-proxy kube-scheduler";
    until("whole control plane", pods, |names| names.join(" ").replace('"', "") == expected);
}

#[test]
#[ignore = "needs two nodes: make e2e-kubeadm"]
fn a_service_answers_across_both_nodes() {
    let namespace = Namespace::shared("nodes");
    let spread = json!({
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "nginx"}},
    });
    let (pods, address) = serve_nginx(&namespace, json!({"topologySpreadConstraints": [spread]}));
    let nodes: BTreeSet<_> = pods.iter().map(node_of).collect();
    assert_eq!(nodes.len(), 2, "{:?}", pods.iter().map(name).collect::<Vec<_>>());

    assert_all_answer(&pods, &address, on_node);
    assert_all_answer(&pods, &address, |line| stdout(cluster("worker").arg(line)));
    for node in nodes {
        let mut client = one_container(IDLE, json!({}));
        client["nodeName"] = node.into();
        namespace.run_pod(node, client);
        assert_all_answer(&pods, &address, |line| namespace.sh(node, line));
    }
}
