//! The node's status, and the verbose details that `crictl info` and `inspect` show.

use std::collections::BTreeMap;

use davit_proto::cri;
use serde_json::{Value, json};

use super::Cri;
use crate::container::Container;
use crate::pod::Pod;

/// Values are JSON, and crictl unfolds the one called `info`.
pub fn details(
    verbose: bool,
    key: &str,
    value: impl FnOnce() -> Value,
) -> BTreeMap<String, String> {
    verbose.then(|| (key.to_owned(), value().to_string())).into_iter().collect()
}

impl Cri {
    pub async fn node_status(&self, verbose: bool) -> cri::StatusResponse {
        let node = &self.0;
        let condition = |kind: &str, reason: &str, problem: Option<String>| cri::RuntimeCondition {
            r#type: kind.into(),
            status: problem.is_none(),
            reason: problem.as_ref().map_or("", |_| reason).into(),
            message: problem.unwrap_or_default(),
        };
        let problem = node.problem().await;
        let conditions = vec![
            condition(
                "RuntimeReady",
                problem.as_ref().map_or("", |problem| problem.reason),
                problem.map(|problem| problem.message),
            ),
            condition(
                "NetworkReady",
                "NetworkPluginNotReady",
                node.cni().status().await.err().map(|error| error.to_string()),
            ),
        ];
        let mut runtime_handlers = Vec::new();
        for (name, handler) in node.handlers.all() {
            let features = cri::RuntimeHandlerFeatures {
                recursive_read_only_mounts: handler.supports_recursive_read_only().await,
                user_namespaces: handler.own && node.host.user_namespaces,
            };
            runtime_handlers
                .push(cri::RuntimeHandler { name: name.into(), features: Some(features) });
        }
        cri::StatusResponse {
            status: Some(cri::RuntimeStatus { conditions }),
            info: details(verbose, "config", || json!(*node.config())),
            runtime_handlers,
            features: Some(cri::RuntimeFeatures {
                supplemental_groups_policy: true,
                user_namespaces_host_network: node.host.user_namespaces,
            }),
        }
    }
}

pub fn pod_details(pod: &Pod) -> Value {
    let pid = pod.ready_shim().ok().and_then(|shim| shim.pids().first().copied());
    let record = pod.record();
    let network = serde_json::from_slice::<Value>(&record.attachment).ok();
    json!({"pid": pid.unwrap_or(0), "netNamespace": pod.isolation.network, "cgroup": record.cgroups.parent, "directory": pod.dir, "cni": network})
}

pub fn container_details(container: &Container, dropped: u64) -> Value {
    json!({
        "sandboxID": &*container.pod.id,
        "pid": container.pid().unwrap_or(0),
        "bundle": container.bundle,
        "droppedLogBytes": dropped,
        "runtimeSpec": container.spec::<serde_json::Value>().ok(),
    })
}
