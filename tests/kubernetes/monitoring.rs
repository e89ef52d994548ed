//! The kubelet's metrics pages carry what they do on containerd.
//!
//! `containerd-series.txt` is what this story sees of its pod on a node with containerd 2.3.4 and
//! runc, under Kubernetes 1.34.3 in the test VM. Each run leaves its own in `target/tmp/series.txt`.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::cluster::{from_kubelet, until};
use crate::disruption::restart_services;
use crate::namespace::{IDLE, Namespace, container, first};

#[test]
#[ignore = "needs a cluster: make e2e"]
fn a_pods_series_are_containerds_and_survive_restarts() {
    let namespace = Namespace::alone("metrics");
    // It writes to the disk, since the series on I/O appear only then.
    let script = format!("dd if=/dev/zero of=/file bs=4k count=1 conv=fsync; {IDLE}");
    let limits = json!({"resources": {"limits": {"cpu": "500m", "memory": "64Mi"}}});
    let spec = json!({
        "initContainers": [container("init", "true", json!({}))],
        "containers": [container("main", &script, limits)],
    });
    namespace.run_pod("app", spec);
    assert_series_as_on_containerd(&namespace);
    assert_traffic_is_counted(&namespace);

    // The exec may end with the container.
    namespace.command("exec app -- kill 1").output().unwrap();
    namespace.await_status("app", "restart", |status| first(status)["restartCount"] == 1);
    assert_traffic_is_counted(&namespace);

    restart_services(&namespace);
    assert_series_as_on_containerd(&namespace);
    assert_traffic_is_counted(&namespace);
}

fn assert_series_as_on_containerd(namespace: &Namespace) {
    let expected: BTreeSet<_> =
        include_str!("containerd-series.txt").lines().map(String::from).collect();
    let differences = || {
        let seen = series(namespace);
        let text: String = seen.iter().flat_map(|line| [line, "\n"]).collect();
        std::fs::write(concat!(env!("CARGO_TARGET_TMPDIR"), "/series.txt"), text).unwrap();
        [("missing", &expected - &seen), ("extra", &seen - &expected)]
    };
    until("match with containerd", differences, |both| {
        both.iter().all(|(_, lines)| lines.is_empty())
    });
}

/// Pings the pod's gateway, and waits for both pages to count the replies.
fn assert_traffic_is_counted(namespace: &Namespace) {
    let script =
        "ping -q -c 2 -s 1000 10.244.0.1 >/dev/null; cat /sys/class/net/eth0/statistics/rx_bytes";
    let received: f64 = namespace.sh("app", script).parse().unwrap();
    let counts = || {
        let samples = samples("/metrics/cadvisor", namespace);
        let sample = samples.iter().find(|line| {
            line.starts_with("container_network_receive_bytes_total") && line.contains("\"eth0\"")
        });
        let value = sample.and_then(|line| line.split(' ').nth(1)?.parse().ok());
        [value, summary(namespace)["network"]["rxBytes"].as_f64()]
    };
    // The upper bound tells the pod's interface from the node's, which has the same name.
    until("count of the traffic", counts, |counts| {
        counts
            .iter()
            .all(|count| count.is_some_and(|count| (received..received + 1e4).contains(&count)))
    });
}

/// Every series of the pod without its value, and every field of its summary.
fn series(namespace: &Namespace) -> BTreeSet<String> {
    let mut all = BTreeSet::new();
    for page in ["/metrics/cadvisor", "/metrics/resource"] {
        all.extend(samples(page, namespace).iter().map(|line| format!("{page} {}", shape(line))));
    }
    // The sandbox's other series measure the pause container, or the shim.
    all.retain(|line| !line.contains("image=*") || line.contains("container_network_"));
    // A 1.36 kubelet has these by itself.
    all.retain(|line| !line.contains("_cfs_burst_") && !line.contains("container_health_state"));
    add_fields("/stats/summary ", &summary(namespace), &mut all);
    all
}

fn samples(page: &str, namespace: &Namespace) -> Vec<String> {
    let ours = format!("namespace=\"{}\"", namespace.name);
    let page = from_kubelet(page);
    let lines = page.lines().filter(|line| line.contains(&ours) && line.contains("pod=\"app\""));
    lines.map(String::from).collect()
}

/// A sample's name and labels, with `*` for the values that differ from run to run. The sandbox's
/// image is among those: it is the pause image on containerd.
fn shape(sample: &str) -> String {
    let (name, labels) = sample.split_once('{').unwrap();
    let labels = labels.split_once('}').unwrap().0;
    let is_sandbox = labels.contains("container=\"\"");
    let labels = labels.split(',').map(|label| match label.split_once('=').unwrap() {
        (_, "\"\"") => label.into(),
        (key @ ("id" | "name" | "namespace"), _) => format!("{key}=*"),
        ("image", _) if is_sandbox => "image=*".into(),
        _ => label.into(),
    });
    format!("{name}{{{}}}", labels.collect::<Vec<String>>().join(","))
}

fn summary(namespace: &Namespace) -> Value {
    let summary: Value = serde_json::from_str(&from_kubelet("/stats/summary")).unwrap();
    let mut pods = summary["pods"].as_array().into_iter().flatten();
    let ours = |pod: &&Value| {
        pod["podRef"]["namespace"] == *namespace.name && pod["podRef"]["name"] == "app"
    };
    pods.find(ours).cloned().unwrap_or_default()
}

fn add_fields(path: &str, value: &Value, all: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, value)| add_fields(&format!("{path}.{key}"), value, all));
        }
        Value::Array(items) => {
            items.iter().for_each(|item| add_fields(&format!("{path}[]"), item, all))
        }
        // The kubelet measures volumes itself, once a minute.
        _ if path.contains(".volume") => {}
        _ => _ = all.insert(path.into()),
    }
}
