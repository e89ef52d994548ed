//! Filters, and cutting long lists into batches.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use davit_proto::cri::{self, PodSandboxState};
use prost::Message;

use super::describe::{container_state, container_summary, pod_state, pod_summary};
use super::{Cri, stats};
use crate::api::Items;
use crate::node::{Container, Node, Pod, State};
use crate::task;

/// The size at which a batch is full.
const BATCH: usize = 1 << 20;

type Labels = BTreeMap<String, String>;

fn has_all(labels: &Labels, selector: &Labels) -> bool {
    selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}

impl Cri {
    pub fn pods(&self, filter: Option<cri::PodSandboxFilter>) -> Vec<Arc<Pod>> {
        let filter = filter.unwrap_or_default();
        let mut pods = self.node.pods.select(&filter.id);
        pods.retain(|pod| {
            filter.state.is_none_or(|wanted| wanted.state() == pod_state(pod))
                && has_all(&pod.request.config.labels, &filter.label_selector)
        });
        pods
    }

    pub fn containers(&self, filter: Option<cri::ContainerFilter>) -> Vec<Arc<Container>> {
        let filter = filter.unwrap_or_default();
        let mut containers = match (filter.id.as_str(), filter.pod_sandbox_id.as_str()) {
            (id, "") => self.node.containers.select(id),
            (id, pod) => {
                let mut containers: Vec<_> =
                    self.node.pods.select(pod).iter().flat_map(|pod| pod.containers()).collect();
                containers.retain(|container| container.id.starts_with(id));
                containers
            }
        };
        containers.retain(|container| {
            filter.state.is_none_or(|wanted| wanted.state() == container_state(&container.state()))
                && has_all(&container.record().config.labels, &filter.label_selector)
        });
        containers
    }

    pub fn pod_summaries(&self, filter: Option<cri::PodSandboxFilter>) -> Vec<cri::PodSandbox> {
        self.pods(filter).iter().map(|pod| pod_summary(pod)).collect()
    }

    pub fn container_summaries(&self, filter: Option<cri::ContainerFilter>) -> Vec<cri::Container> {
        self.containers(filter).iter().map(|container| container_summary(container)).collect()
    }

    /// Exited containers are listed too: their writable layers still count towards eviction.
    pub async fn all_container_stats(
        &self,
        filter: Option<cri::ContainerStatsFilter>,
    ) -> Result<Vec<cri::ContainerStats>> {
        let cri::ContainerStatsFilter { id, pod_sandbox_id, label_selector } =
            filter.unwrap_or_default();
        let mut containers = self.containers(Some(cri::ContainerFilter {
            id,
            state: None,
            pod_sandbox_id,
            label_selector,
        }));
        containers.retain(|container| container.state() != State::Created);
        let node = self.node;
        task::blocking(move || {
            Ok(containers.iter().map(|container| stats::of_container(node, container)).collect())
        })
        .await
    }

    /// `read` for each ready pod that the filter selects.
    pub async fn of_ready_pods<T: Send + 'static>(
        &self,
        filter: Option<cri::PodSandboxStatsFilter>,
        read: fn(&Node, &Pod) -> T,
    ) -> Result<Vec<T>> {
        let cri::PodSandboxStatsFilter { id, label_selector } = filter.unwrap_or_default();
        let state = Some(cri::PodSandboxStateValue { state: PodSandboxState::SandboxReady.into() });
        let (node, pods) =
            (self.node, self.pods(Some(cri::PodSandboxFilter { id, state, label_selector })));
        task::blocking(move || Ok(pods.iter().map(|pod| read(node, pod)).collect())).await
    }
}

/// Each item once, in batches of which none is empty.
pub fn batches<T: Message + 'static, R: Send + 'static>(
    items: Vec<T>,
    wrap: fn(Vec<T>) -> R,
) -> Items<R> {
    let mut items = items.into_iter().peekable();
    let next_batch = move || {
        let (mut batch, mut size) = (vec![items.next()?], 0);
        size += batch[0].encoded_len();
        while let Some(item) = items.next_if(|item| size + item.encoded_len() <= BATCH) {
            size += item.encoded_len();
            batch.push(item);
        }
        Some(Ok(wrap(batch)))
    };
    Box::pin(futures_util::stream::iter(std::iter::from_fn(next_batch)))
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;

    use super::*;

    #[tokio::test]
    async fn batches_are_bounded_and_never_empty() {
        let lengths = async |sizes: &[usize]| {
            let items = sizes.iter().map(|size| "x".repeat(*size)).collect();
            batches(items, |batch| batch.len()).map(Result::unwrap).collect::<Vec<_>>().await
        };
        assert_eq!(lengths(&[]).await, [0; 0]);
        assert_eq!(lengths(&[400_000, 400_000, 400_000, 2 * BATCH, 1]).await, [2, 1, 1, 1]);
    }
}
