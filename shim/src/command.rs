//! The process of an exec: a child of ours, or one that only a guest knows.

use anyhow::Result;
use async_trait::async_trait;
use davit_proto::shim::report::Report;
use davit_proto::shim::session::Descriptors;
use davit_proto::shim::{StartRequest, Streams};

use crate::pod::Pod;
use crate::reaper::Child;

/// It is killed if it is dropped before its exit, unless it is released.
#[async_trait]
pub trait Command: Send {
    /// Waits for its exit code. It can be cancelled, but must not be called again once it has
    /// returned.
    async fn exit(&mut self) -> Result<i32>;

    /// Returns its exit code, unless that is slow to come.
    async fn kill(self: Box<Self>) -> Option<i32>;

    /// Lets it live on.
    fn release(self: Box<Self>);
}

/// A command that runs, and our ends of its streams.
pub type Started = (Box<dyn Command>, Descriptors);

/// `process` is the OCI's, as JSON.
pub async fn start(
    pod: &Pod,
    container: &StartRequest,
    process: Vec<u8>,
    streams: Streams,
    report: &mut Report,
) -> Result<Started> {
    if let Some(guest) = pod.guest() {
        return guest.exec(container, process, streams, report).await;
    }
    let (child, ours) = pod.runtime.exec(container, process, streams, report).await?;
    Ok((Box::new(child), ours))
}

#[async_trait]
impl Command for Child {
    async fn exit(&mut self) -> Result<i32> {
        Ok(Child::exit(self).await.code)
    }

    async fn kill(self: Box<Self>) -> Option<i32> {
        Some(Child::kill(*self).await?.code)
    }

    fn release(self: Box<Self>) {
        Child::release(*self);
    }
}
