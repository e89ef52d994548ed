//! The CRI's two services.

mod describe;
mod events;
mod images;
mod lists;
mod runtime;
mod stats;
mod status;
mod streaming;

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
        call::is_about(Subject::Pod(id.into()));
        self.node.pods.find(id)
    }

    fn pod(&self, id: &str) -> Result<Arc<Pod>> {
        call::is_about(Subject::Pod(id.into()));
        self.node.pods.get(id)
    }

    fn find_container(&self, id: &str) -> Result<Option<Arc<Container>>> {
        call::is_about(Subject::Container(id.into()));
        self.node.containers.find(id)
    }

    fn container(&self, id: &str) -> Result<Arc<Container>> {
        call::is_about(Subject::Container(id.into()));
        self.node.containers.get(id)
    }
}
