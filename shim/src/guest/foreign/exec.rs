//! A further process in a container of a foreign shim.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Mutex;

use anyhow::Result;
use async_trait::async_trait;
use davit_linux::signal::Signal;
use davit_proto::shim::Streams;
use davit_proto::task::{self, Any};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::connection::Remote;
use super::fifos::Fifos;
use crate::command::{Command, Started};
use crate::guest::promptly;
use crate::output::Sources;
use crate::reaper::DYING;

/// The shim keeps a process until it is deleted, so each has a task that sees it to that end.
struct Exec {
    process: Remote,
    /// Tells that task that the process may live on. Dropping it has the process killed.
    spare: oneshot::Sender<()>,
}

/// Its FIFOs are named after `stem`.
pub async fn start(
    process: Remote,
    stem: &Path,
    json: Vec<u8>,
    streams: Streams,
) -> Result<Started> {
    let (fifos, mut ours) = Fifos::make(stem, streams)?;
    let ([stdin, stdout, stderr], task::Process { id, exec_id }) =
        (fifos.paths(), process.name.clone());
    let (terminal, json) = (streams.terminal, Some(Any::of_oci("Process", json)));
    let request = task::Exec { id, exec_id, terminal, stdin, stdout, stderr, process: json };
    let copy = |fd: &Option<OwnedFd>| fd.as_ref().map(OwnedFd::try_clone).transpose();
    let outputs = [copy(&ours.stdout)?, copy(&ours.stderr)?];

    // The calls go on if our caller gives up, or the kill that follows could overtake them.
    let ((started, outcome), (spare, spared)) = (oneshot::channel(), oneshot::channel());
    let own = process.clone();
    tokio::spawn(async move {
        let mut fifos = fifos;
        let start = async {
            own.shim.call::<()>("Exec", &request).await?;
            own.start().await?;
            fifos.connect(&own, &mut ours)
        };
        let has_started = start.await;
        let is_running = has_started.is_ok();
        let _ = started.send(has_started.map(|()| ours));
        if is_running {
            see_out(&own, spared.await.is_ok(), outputs).await;
        }
        own.delete().await
    });
    Ok((Box::new(Exec { process, spare }), outcome.await??))
}

/// Once the client has gone. The shim would keep the process waiting for room in its FIFOs.
async fn see_out(process: &Remote, is_spared: bool, outputs: [Option<OwnedFd>; 2]) {
    if !is_spared {
        let _ = process.kill(Signal::KILL, false).await;
    }
    let discard = async {
        if let Ok(mut sources) = Sources::new(outputs) {
            sources.copy(&Mutex::default()).await;
        }
    };
    let _ = tokio::join!(process.wait(), discard);
}

#[async_trait]
impl Command for Exec {
    async fn exit(&mut self) -> Result<i32> {
        self.process.wait().await
    }

    async fn kill(self: Box<Self>) -> Option<i32> {
        promptly(self.process.kill(Signal::KILL, false)).await.ok()?;
        timeout(DYING, self.process.wait()).await.ok()?.ok()
    }

    fn release(self: Box<Self>) {
        let _ = self.spare.send(());
    }
}
