//! Restarts and reboots under running pods.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::cluster::{cluster, leases, on_node, stdout, until};
use crate::namespace::{IDLE, Namespace, first, is_ready, one_container};
use crate::service::{assert_all_answer, serve_nginx};

/// Returns once the new kubelet has started a pod, by when it has looked at all the others.
pub fn restart_services(namespace: &Namespace) {
    on_node("systemctl restart davit && systemctl restart kubelet");
    namespace.run_pod("witness", one_container(IDLE, json!({})));
    namespace.kubectl("delete pod witness");
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn restarting_davit_and_the_kubelet_restarts_no_container() {
    let namespace = Namespace::alone("restart");
    let (pods, address) = serve_nginx(&namespace, json!({}));
    let identities = || -> Vec<_> {
        let identity = |pod: &Value| {
            let container = first(&pod["status"]);
            json!([pod["status"]["podIP"], container["containerID"], container["state"]])
        };
        namespace.list("pods").iter().map(identity).collect()
    };
    let before = (identities(), on_node("pgrep nginx"));

    on_node("systemctl stop davit");
    assert_all_answer(&pods, &address, on_node);
    on_node("systemctl start davit && systemctl kill --kill-whom main --signal KILL davit");
    restart_services(&namespace);

    assert_eq!((identities(), on_node("pgrep nginx")), before);
    assert_all_answer(&pods, &address, on_node);
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn pods_come_back_after_a_reboot_and_no_address_leaks() {
    let namespace = Namespace::alone("reboot");
    let others = leases().len();
    let (_, address) = serve_nginx(&namespace, json!({}));
    stdout(&mut cluster("reboot"));

    let is_back =
        |pod: &Value| is_ready(&pod["status"]) && first(&pod["status"])["restartCount"] == 1;
    let pods =
        until("return of the pods", || namespace.list("pods"), |pods| pods.iter().all(is_back));
    assert_eq!(pods.len(), 3);
    assert_all_answer(&pods, &address, on_node);
    let used: BTreeSet<String> =
        pods.iter().map(|pod| pod["status"]["podIP"].as_str().unwrap().into()).collect();
    until("release of the old addresses", leases, |leases| {
        leases.is_superset(&used) && leases.len() == others + used.len()
    });
}
