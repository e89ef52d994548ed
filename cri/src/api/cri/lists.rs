//! What each list holds, by its filter. A debugger and its pod are found only by their ids.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use davit_proto::cri::{self, PodSandboxState};
use prost::Message;

use super::describe::{container_state, container_summary, pod_state, pod_summary};
use super::listing::Listing;
use super::{Cri, stats};
use crate::node::{Container, Node, Pod, State};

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
                && !(pod.is_for_debugging() && filter.id.is_empty())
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
                && !(container.is_debugger && filter.id.is_empty())
                && has_all(&container.record().config.labels, &filter.label_selector)
        });
        containers
    }

    pub fn pod_summaries(&self, filter: Option<cri::PodSandboxFilter>) -> Listing<cri::PodSandbox> {
        Listing::from_memory(self.pods(filter).into_iter().map(|pod| pod_summary(&pod)))
    }

    pub fn container_summaries(
        &self,
        filter: Option<cri::ContainerFilter>,
    ) -> Listing<cri::Container> {
        Listing::from_memory(self.containers(filter).into_iter().map(|one| container_summary(&one)))
    }

    /// Exited containers are listed too: their writable layers still count towards eviction.
    pub fn all_container_stats(
        &self,
        filter: Option<cri::ContainerStatsFilter>,
    ) -> Listing<cri::ContainerStats> {
        let cri::ContainerStatsFilter { id, pod_sandbox_id, label_selector } =
            filter.unwrap_or_default();
        let mut containers = self.containers(Some(cri::ContainerFilter {
            id,
            state: None,
            pod_sandbox_id,
            label_selector,
        }));
        containers.retain(|container| container.state() != State::Created);
        containers.iter().for_each(|container| container.task.expect_sample());
        let node = self.node;
        Listing::measured(containers.into_iter().map(move |one| stats::of_container(node, &one)))
    }

    /// `read` for each ready pod that the filter selects.
    pub fn of_ready_pods<T: Message + 'static>(
        &self,
        filter: Option<cri::PodSandboxStatsFilter>,
        read: fn(&Node, &Pod) -> Result<T>,
    ) -> Listing<T> {
        let cri::PodSandboxStatsFilter { id, label_selector } = filter.unwrap_or_default();
        let state = Some(cri::PodSandboxStateValue { state: PodSandboxState::SandboxReady.into() });
        let (node, pods) =
            (self.node, self.pods(Some(cri::PodSandboxFilter { id, state, label_selector })));
        pods.iter().flat_map(|pod| pod.workloads()).for_each(|one| one.task.expect_sample());
        Listing::measured(pods.into_iter().map(move |pod| read(node, &pod)))
    }
}
