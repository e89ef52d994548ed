//! The node's status.

use anyhow::Result;
use davit_proto::cri;

use super::{Cri, verbose};

impl Cri {
    pub async fn node_status(&self, verbose: bool) -> Result<cri::StatusResponse> {
        let (node, config) = (self.node, self.node.config());
        let condition = |kind: &str, reason: &str, problem: Option<String>| cri::RuntimeCondition {
            r#type: kind.into(),
            status: problem.is_none(),
            reason: problem.as_ref().map_or("", |_| reason).into(),
            message: problem.unwrap_or_default(),
        };
        let problem = node.problem().await;
        let network = node.network.problem().await;
        let offers = node.sandboxes.offers(&config.default_handler).await?;
        let info = verbose.then(|| verbose::node(&config, network.as_deref(), &offers));
        let conditions = vec![
            condition(
                "RuntimeReady",
                problem.as_ref().map_or("", |problem| problem.reason),
                problem.map(|problem| problem.message),
            ),
            condition("NetworkReady", "NetworkPluginNotReady", network),
        ];
        let runtime_handlers = offers.into_iter().map(|offer| {
            let features = cri::RuntimeHandlerFeatures {
                recursive_read_only_mounts: offer.recursive_read_only,
                user_namespaces: offer.user_namespaces,
            };
            cri::RuntimeHandler { name: offer.name.into(), features: Some(features) }
        });
        Ok(cri::StatusResponse {
            status: Some(cri::RuntimeStatus { conditions }),
            info: info.unwrap_or_default(),
            runtime_handlers: runtime_handlers.collect(),
            features: Some(cri::RuntimeFeatures {
                supplemental_groups_policy: true,
                mount_options: true,
                user_namespaces_host_network: node.host.user_namespaces,
            }),
        })
    }
}
