//! A container's first process: a child of ours, or one that only a guest knows.

use anyhow::Result;
use davit_proto::shim::report::Report;
use davit_proto::shim::session::Descriptors;
use davit_proto::shim::{Exit, StartRequest, Streams};

use crate::guest::Guest;
use crate::hold::Hold;
use crate::pod::Pod;
use crate::reaper::{Child, Handle};

pub enum First<'a> {
    Child(Child),
    /// With the pid that stands for it on the host, which may be the whole sandbox's.
    InGuest(&'a Guest, i32),
}

impl<'a> First<'a> {
    /// With a hold, its program runs only once that lets it.
    pub async fn start(
        pod: &'a Pod,
        container: &StartRequest,
        streams: Streams,
        hold: Option<&Hold>,
        report: &mut Report,
    ) -> Result<(Self, Descriptors)> {
        let Some(guest) = pod.guest() else {
            let (child, ours) = pod.runtime.start(container, streams, hold, report).await?;
            return Ok((Self::Child(child), ours));
        };
        let (pid, ours) = Box::pin(guest.start(container, streams, hold, report)).await?;
        Ok((Self::InGuest(guest, pid), ours))
    }

    pub fn pid(&self) -> i32 {
        match self {
            Self::Child(child) => child.handle.pid,
            Self::InGuest(_, pid) => *pid,
        }
    }

    pub fn handle(&self) -> Option<Handle> {
        if let Self::Child(child) = self { Some(child.handle.clone()) } else { None }
    }

    pub async fn exit(&mut self, container: &StartRequest) -> Exit {
        match self {
            Self::Child(child) => {
                let exit = child.exit().await;
                Exit { code: exit.code, finished_at: exit.time, ..Exit::default() }
            }
            Self::InGuest(guest, _) => Box::pin(guest.wait(container)).await,
        }
    }
}
