//! The CRI's two services.

mod checkpoint;
mod describe;
mod events;
mod images;
mod listing;
mod lists;
mod runtime;
mod stats;
mod status;
mod streaming;
pub(super) mod verbose;

use std::sync::Arc;

use anyhow::Result;

pub use self::describe::container_status;
use super::call::{self, Subject};
use crate::node::{Container, Node, Pod};

#[derive(Clone)]
pub struct Cri {
    node: &'static Node,
    events: events::Stream,
}

/// The look-ups also tell the log what a call is about.
impl Cri {
    pub fn new(node: &'static Node) -> Self {
        Self { node, events: events::Stream::of(node) }
    }

    fn find_pod(&self, id: &str) -> Result<Option<Arc<Pod>>> {
        self.node.pods.find(call::is_about(Subject::Pod, id))
    }

    fn pod(&self, id: &str) -> Result<Arc<Pod>> {
        self.node.pods.get(call::is_about(Subject::Pod, id))
    }

    fn find_container(&self, id: &str) -> Result<Option<Arc<Container>>> {
        self.node.containers.find(call::is_about(Subject::Container, id))
    }

    fn container(&self, id: &str) -> Result<Arc<Container>> {
        self.node.containers.get(call::is_about(Subject::Container, id))
    }
}
