//! RuntimeClasses that name gVisor, and another project's shim.

use std::fs::File;

use davit_tests::sandboxed::Kind;
use serde_json::json;

use crate::cluster::{cluster, from_kubelet, on_node, stdout, until};
use crate::namespace::{IDLE, Namespace, container, first};

const DROP_IN: &str = "/etc/davit/config.d/sandboxed.toml";

#[test]
#[ignore = "needs a cluster: make test-kubernetes"]
fn a_runtime_class_runs_its_pods_in_a_sandbox_that_outlasts_the_daemon() {
    // The daemon reads its handlers only as it starts.
    let namespace = Namespace::alone("sandboxed");
    for (kind, name) in [(Kind::Runsc, "runsc"), (Kind::Shim, "containerd-shim-runc-v2")] {
        let install = format!("install /dev/stdin /usr/local/bin/{name}");
        stdout(cluster("ssh").arg(install).stdin(File::open(kind.program()).unwrap()));
    }
    let settings =
        "handlers.gvisor = { kind = 'runsc', path = 'runsc', flags = ['--network=host'] }
        handlers.foreign = { kind = 'shim-v2', path = 'containerd-shim-runc-v2' }";
    on_node(&format!(
        "set -e; mkdir -p /etc/davit/config.d; echo \"{settings}\" >{DROP_IN}; systemctl restart davit"
    ));

    for handler in ["gvisor", "foreign"] {
        namespace.apply(&json!({
            "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": handler},
            "handler": handler, "overhead": {"podFixed": {"memory": "128Mi"}},
        }));
        let script = format!("echo served >index.html; httpd -p 80; cat /proc/version; {IDLE}");
        let fields = json!({
            "resources": {"limits": {"memory": "64Mi"}},
            "readinessProbe": {"httpGet": {"port": 80}, "timeoutSeconds": 30},
        });
        let containers = [container("main", &script, fields)];
        namespace
            .create_pod(handler, json!({"runtimeClassName": handler, "containers": containers}));
    }
    let statuses = ["gvisor", "foreign"]
        .map(|pod| namespace.await_status(pod, "readiness", crate::namespace::is_ready));
    let hosts = on_node("cat /proc/version");
    assert!(namespace.kubectl("logs gvisor").starts_with("Linux version 4.4.0"));
    assert_eq!(namespace.kubectl("logs foreign"), hosts);
    // gVisor sizes itself by the kubelet's cgroup, which has the overhead too.
    assert_eq!(namespace.sh("gvisor", "awk '/MemTotal/ { print $2 }' /proc/meminfo"), "196608");

    on_node("systemctl kill --kill-whom main --signal KILL davit");
    for (pod, before) in ["gvisor", "foreign"].into_iter().zip(statuses) {
        let works = || namespace.command(&format!("exec {pod} -- true")).output().unwrap().status;
        until("new daemon", works, |status| status.success());
        let status = namespace.get(&format!("pod {pod}"))["status"].take();
        assert_eq!(first(&status)["containerID"], first(&before)["containerID"]);
        let memory = || {
            let summary: serde_json::Value =
                serde_json::from_str(&from_kubelet("/stats/summary")).unwrap();
            let mut pods = summary["pods"].as_array()?.iter();
            pods.find(|one| one["podRef"]["name"] == pod)?["containers"][0]["memory"]["workingSetBytes"].as_u64()
        };
        until("figures", memory, |bytes| bytes.is_some_and(|bytes| bytes > 0));
    }
    namespace.kubectl("delete pods,runtimeclasses gvisor foreign");
    until(
        "end of the runtimes",
        || on_node("ps -e -o args"),
        |all| !all.contains("runsc") && !all.contains("containerd-shim"),
    );
    on_node(&format!("rm {DROP_IN}"));
}
