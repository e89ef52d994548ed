//! A Deployment from its creation to the deletion of its namespace.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::cluster::{census, image_digest, kubectl, name, text, until, within};
use crate::namespace::{Namespace, is_ready};

#[test]
#[ignore = "needs a cluster: make e2e"]
fn a_deployment_rolls_out_heals_scales_updates_and_leaves_nothing() {
    let namespace = Namespace::alone("deployment");
    let before = census();
    let digest = image_digest("library/busybox:latest");

    namespace.apply(&deployment(&format!("busybox:latest@{digest}")));
    namespace.kubectl("rollout status deployment/web --timeout 90s");
    let pods = namespace.list("pods");
    assert_eq!(pods.len(), 2);
    for pod in &pods {
        let image = &pod["status"]["containerStatuses"][0]["imageID"];
        assert_eq!(*image, format!("docker.io/library/busybox@{digest}"));
        let set = namespace.get(&format!("replicaset {}", owner(pod, "ReplicaSet")));
        assert_eq!(owner(&set, "Deployment"), "web");
        assert_announces_itself(&namespace, name(pod));
    }
    let running = census();
    for kind in ["/var/lib/davit/containers/", "/run/netns/", "/sys/fs/cgroup/", "veth", "10.244."]
    {
        let mut added = running.difference(&before);
        assert!(added.any(|line| line.starts_with(kind)), "the census is blind to {kind}");
    }

    replace_a_pod(&namespace, &pods);

    namespace.kubectl("scale deployment/web --replicas 3");
    until(
        "third replica",
        || namespace.get("deployment web"),
        |web| web["status"]["readyReplicas"] == 3,
    );

    let patch = json!({"spec": {"template": {"metadata": {"annotations": {"release": "two"}}}}});
    namespace.kubectl(&format!("patch deployment/web --patch {patch}"));
    namespace.kubectl("rollout status deployment/web --timeout 4m");
    let sets = namespace.list("replicasets");
    let mut sizes: Vec<_> = sets.iter().map(|set| set["status"]["replicas"].as_u64()).collect();
    sizes.sort();
    assert_eq!(sizes, [Some(0), Some(3)]);

    kubectl(&format!("delete namespace {} --timeout 4m", namespace.name));
    until("clean node", || &census() - &before, |left| left.is_empty());
}

fn replace_a_pod(namespace: &Namespace, pods: &[Value]) {
    let (deleted, start) = (name(&pods[0]), Instant::now());
    namespace.kubectl(&format!("delete pod {deleted} --timeout 30s"));
    let limit = Duration::from_secs(30).saturating_sub(start.elapsed());
    let new = within(limit, "replacement", || {
        let now = namespace.list("pods");
        let is_new = |pod: &&Value| pods.iter().all(|old| name(old) != name(pod));
        let new = now.iter().find(is_new).filter(|pod| is_ready(&pod["status"]));
        new.cloned().ok_or(format!("{now:?}"))
    });
    let old_log = namespace.command(&format!("logs {deleted}")).output().unwrap();
    assert!(!old_log.status.success() && text(&old_log.stderr).contains("NotFound"), "{old_log:?}");
    assert_announces_itself(namespace, name(&new));
}

fn assert_announces_itself(namespace: &Namespace, pod: &str) {
    let log = until("log", || namespace.kubectl(&format!("logs {pod}")), |log| !log.is_empty());
    assert_eq!(log, format!("READY version=v1 pod={pod}\n"));
}

fn owner<'a>(object: &'a Value, kind: &str) -> &'a str {
    let owner = &object["metadata"]["ownerReferences"][0];
    assert_eq!(owner["kind"], kind);
    owner["name"].as_str().unwrap()
}

fn deployment(image: &str) -> Value {
    let script = "echo READY version=v1 pod=$(hostname); while true; do sleep 5; done";
    let labels = json!({"app": "web"});
    let pod = json!({
        "terminationGracePeriodSeconds": 3,
        "containers": [{"name": "main", "image": image, "command": ["sh", "-c", script]}],
    });
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"},
        "spec": {
            "replicas": 2,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    })
}
