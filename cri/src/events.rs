//! The stream behind GetContainerEvents.

use davit_proto::cri::{ContainerEventResponse, ContainerEventType};
use tokio::sync::broadcast;

use crate::id::Id;
use crate::pod::Pod;

/// How many events a subscriber may fall behind before its stream ends in an error.
const BACKLOG: usize = 1024;

pub struct Events(broadcast::Sender<Box<ContainerEventResponse>>);

impl Default for Events {
    fn default() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }
}

impl Events {
    pub fn subscribe(&self) -> broadcast::Receiver<Box<ContainerEventResponse>> {
        self.0.subscribe()
    }

    /// Announces a change to `id`, which is the pod itself or one of its containers.
    pub fn publish(&self, kind: ContainerEventType, id: &Id, pod: &Pod) {
        if self.0.receiver_count() == 0 {
            return;
        }
        let _ = self.0.send(Box::new(ContainerEventResponse {
            container_id: id.to_string(),
            container_event_type: kind.into(),
            created_at: davit_linux::clock::now(),
            pod_sandbox_status: Some(pod.status()),
            containers_statuses: pod
                .containers()
                .iter()
                .map(|container| container.status())
                .collect(),
        }));
    }
}
