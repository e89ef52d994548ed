//! A container's checkpoint through the kubelet, by the real CRIU and judged by checkpointctl.

use std::process::Command;

use serde_json::{Value, json};

use crate::cluster::{kubectl, node, on_node, stdout};
use crate::namespace::{Namespace, first};

/// The daemon looks for CRIU at each use, so it needs no restart.
fn install_criu() {
    let mut put = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/put-criu"));
    stdout(put.env("VM_NAME", std::env::var("VM_NAME").as_deref().unwrap_or("cluster")));
    on_node("ln -sf /opt/criu/bin/* /usr/local/bin");
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn the_kubelet_checkpoints_a_container_that_goes_on_serving() {
    install_criu();
    let namespace = Namespace::shared("checkpoints");
    let nginx =
        json!({"name": "nginx", "image": "nginx:latest", "imagePullPolicy": "IfNotPresent"});
    let status = namespace.run_pod("web", json!({"containers": [nginx]}));
    on_node(&format!("echo evidence >/tmp/clue; davit cp /tmp/clue {}/web:/clue", namespace.name));

    let port = &node()["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"];
    let answer = kubectl(&format!(
        "create --server https://127.0.0.1:{port} --insecure-skip-tls-verify --filename /dev/null \
         --raw /checkpoint/{}/web/nginx?timeout=200",
        namespace.name
    ));
    let answer: Value = answer.parse().unwrap();
    let archive = answer["items"][0].as_str().unwrap();
    assert_eq!(on_node(&format!("stat -c %a '{archive}'")), "600\n");

    let report = on_node(&format!("checkpointctl inspect --format json --ps-tree '{archive}'"));
    let report = &report.parse::<Value>().unwrap()[0];
    assert_eq!(
        (&report["container_name"], &report["engine"]),
        (&json!("nginx"), &json!("containerd"))
    );
    let id = first(&status)["containerID"].as_str().unwrap();
    assert_eq!(report["id"], id.trim_start_matches("davit://"));
    assert_eq!(report["process_tree"]["command"], "nginx", "{report}");
    let clue = format!("tar -xOf '{archive}' rootfs-diff.tar | tar -xzO clue; rm '{archive}'");
    assert_eq!(on_node(&clue), "evidence\n");

    let ip = status["podIP"].as_str().unwrap();
    assert_eq!(on_node(&format!("busybox wget -qO- {ip}")), "web\n");
    assert_eq!(first(&namespace.get("pod web")["status"])["restartCount"], 0);
}
