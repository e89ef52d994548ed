//! The stream behind GetContainerEvents.

use davit_proto::cri::{ContainerEventResponse, ContainerEventType};
use tokio::sync::broadcast::{self, error::RecvError};
use tonic::Status;

use super::describe::{container_statuses, pod_status};
use crate::api::Items;
use crate::node::{Change, Event, Node};

/// How many events a client may fall behind before its stream ends in an error.
const BACKLOG: usize = 1024;

#[derive(Clone)]
pub struct Stream(broadcast::Sender<Box<ContainerEventResponse>>);

impl Stream {
    pub fn of(node: &Node) -> Self {
        let sender = broadcast::Sender::new(BACKLOG);
        let stream = Self(sender.clone());
        node.events.subscribe(move |event| {
            if sender.receiver_count() > 0 {
                let _ = sender.send(Box::new(describe(event)));
            }
        });
        stream
    }

    pub fn follow(&self) -> Items<ContainerEventResponse> {
        Box::pin(futures_util::stream::try_unfold(self.0.subscribe(), async |mut events| {
            match events.recv().await {
                Ok(event) => Ok(Some((*event, events))),
                Err(RecvError::Closed) => Ok(None),
                Err(RecvError::Lagged(missed)) => {
                    Err(Status::resource_exhausted(format!("the client missed {missed} events")))
                }
            }
        }))
    }
}

fn describe(&Event { change, pod, container }: &Event<'_>) -> ContainerEventResponse {
    let kind = match change {
        Change::Created => ContainerEventType::ContainerCreatedEvent,
        Change::Started => ContainerEventType::ContainerStartedEvent,
        Change::Stopped => ContainerEventType::ContainerStoppedEvent,
        Change::Deleted => ContainerEventType::ContainerDeletedEvent,
    };
    ContainerEventResponse {
        container_id: container.map_or(&*pod.id, |container| &container.id).into(),
        container_event_type: kind.into(),
        created_at: davit_linux::clock::now(),
        pod_sandbox_status: Some(pod_status(pod)),
        containers_statuses: container_statuses(pod),
    }
}
