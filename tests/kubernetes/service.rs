//! Three nginx pods behind a Service.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::cluster::{name, on_node, stdout, until};
use crate::namespace::{Namespace, is_ready};

#[test]
#[ignore = "needs a cluster: make e2e"]
fn three_nginx_pods_answer_through_their_service() {
    let namespace = Namespace::shared("service");
    let (pods, address) = serve_nginx(&namespace, json!({}));
    assert_all_answer(&pods, &address, on_node);
}

/// Returns the ready pods, and the ClusterIP. `spec` holds further fields of the pods.
pub fn serve_nginx(namespace: &Namespace, mut spec: Value) -> (Vec<Value>, String) {
    // `kubectl create deployment` has no flag for a probe, so it is added on the way.
    let words =
        "create deployment nginx --image=nginx:latest --replicas=3 --dry-run=client -o json";
    let mut deployment: Value =
        serde_json::from_str(&stdout(&mut namespace.command(words))).unwrap();
    let template = &mut deployment["spec"]["template"]["spec"];
    template["containers"][0]["readinessProbe"] =
        json!({"httpGet": {"port": 80}, "periodSeconds": 2, "timeoutSeconds": 10});
    template.as_object_mut().unwrap().append(spec.as_object_mut().unwrap());
    namespace.apply(&deployment);
    namespace.kubectl("expose deployment nginx --port 80");

    let all_ready =
        |pods: &Vec<Value>| pods.len() == 3 && pods.iter().all(|pod| is_ready(&pod["status"]));
    let pods = until("three ready pods", || namespace.list("pods"), all_ready);
    for pod in &pods {
        let id = pod["status"]["containerStatuses"][0]["containerID"].as_str().unwrap();
        assert!(id.starts_with("davit://"), "{id}");
    }
    let addresses = pods.iter().map(|pod| pod["status"]["podIP"].to_string()).collect();
    until("three endpoints", || ready_endpoints(namespace), |ready| *ready == addresses);
    (pods, namespace.get("service nginx")["spec"]["clusterIP"].as_str().unwrap().into())
}

fn ready_endpoints(namespace: &Namespace) -> BTreeSet<String> {
    let slices = namespace.list("endpointslices");
    let endpoints = slices.iter().filter_map(|slice| slice["endpoints"].as_array()).flatten();
    let ready = endpoints.filter(|endpoint| endpoint["conditions"]["ready"] == true);
    ready.map(|endpoint| endpoint["addresses"][0].to_string()).collect()
}

/// Each pod answers with its name. `shell` runs a line where the client is.
pub fn assert_all_answer(pods: &[Value], address: &str, shell: impl Fn(&str) -> String) {
    let mut silent: BTreeSet<_> = pods.iter().map(name).collect();
    let requests = format!(
        "for i in 1 2 3 4 5 6; do timeout 5 busybox wget -qO- http://{address} || break; done"
    );
    let ask = || {
        shell(&requests).lines().for_each(|answer| _ = silent.remove(answer));
        silent.clone()
    };
    until("answer from every pod", ask, BTreeSet::is_empty);
}
