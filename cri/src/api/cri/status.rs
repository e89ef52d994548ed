//! The node's status, and the verbose details that `crictl info` and `inspect` show.

use std::collections::BTreeMap;

use anyhow::Result;
use davit_proto::cri;
use serde_json::{Value, json};

use super::Cri;
use crate::node::{Container, Pod};

/// Values are JSON, and crictl unfolds the one called `info`.
pub fn details(
    verbose: bool,
    key: &str,
    value: impl FnOnce() -> Value,
) -> BTreeMap<String, String> {
    verbose.then(|| (key.to_owned(), value().to_string())).into_iter().collect()
}

impl Cri {
    pub async fn node_status(&self, verbose: bool) -> Result<cri::StatusResponse> {
        let node = self.node;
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
            condition("NetworkReady", "NetworkPluginNotReady", node.network.problem().await),
        ];
        let runtime_handlers = node.sandboxes.offers().await?.into_iter().map(|offer| {
            let features = cri::RuntimeHandlerFeatures {
                recursive_read_only_mounts: offer.recursive_read_only,
                user_namespaces: offer.user_namespaces,
            };
            cri::RuntimeHandler { name: offer.name.into(), features: Some(features) }
        });
        Ok(cri::StatusResponse {
            status: Some(cri::RuntimeStatus { conditions }),
            info: details(verbose, "config", || json!(*node.config())),
            runtime_handlers: runtime_handlers.collect(),
            features: Some(cri::RuntimeFeatures {
                supplemental_groups_policy: true,
                user_namespaces_host_network: node.host.user_namespaces,
            }),
        })
    }
}

pub fn pod_details(pod: &Pod) -> Value {
    let details = pod.sandbox.details();
    json!({
        "pid": details.pid.filter(|_| pod.is_ready()).unwrap_or(0),
        "netNamespace": pod.link.namespace(),
        "cgroup": details.cgroup,
        "directory": details.directory,
        "cni": serde_json::from_slice::<Value>(&pod.link.added()).ok(),
    })
}

pub fn container_details(container: &Container, dropped: u64) -> Value {
    let details = container.task.details(container.state().running());
    json!({
        "sandboxID": &*container.pod.id,
        "pid": details.pid.unwrap_or(0),
        "bundle": details.directory,
        "droppedLogBytes": dropped,
        "runtimeSpec": container.task.spec::<Value>().ok(),
    })
}
