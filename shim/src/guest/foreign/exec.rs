//! A further process in a container of a foreign shim.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
use async_trait::async_trait;
use davit_linux::cgroup::Cgroup;
use davit_linux::signal::Signal;
use davit_proto::shim::{StartRequest, Streams};
use davit_proto::task::{self, Any};
use rustix::process::{self, Pid, kill_process_group};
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
    running: Running,
    /// Whether it has exited, or been let go.
    is_spared: bool,
    /// Tells that task that the client has gone. Without a message, the process is killed.
    spare: Option<oneshot::Sender<()>>,
}

#[derive(Clone)]
struct Running {
    process: Remote,
    pid: i32,
    /// The directory of its container's cgroup.
    cgroup: PathBuf,
}

pub async fn start(
    process: Remote,
    container: &StartRequest,
    json: Vec<u8>,
    streams: Streams,
) -> Result<Started> {
    let task::Process { id, exec_id } = process.name.clone();
    let (mut fifos, mut ours) = Fifos::make(&Path::new(&container.bundle).join(&exec_id), streams)?;
    let ([stdin, stdout, stderr], terminal) = (fifos.paths(), streams.terminal);
    let json = Some(Any::of_oci("Process", json));
    let request = task::Exec { id, exec_id, terminal, stdin, stdout, stderr, process: json };
    let copy = |fd: &Option<OwnedFd>| fd.as_ref().map(OwnedFd::try_clone).transpose();
    let (outputs, cgroup) = ([copy(&ours.stdout)?, copy(&ours.stderr)?], container.cgroup.clone());

    // The calls go on if our caller gives up, or the kill that follows could overtake them.
    let ((started, outcome), (spare, spared)) = (oneshot::channel(), oneshot::channel());
    tokio::spawn(async move {
        let start = async {
            process.shim.call::<()>("Exec", &request).await?;
            process.start().await
        };
        let start = start.await;
        drop(request);
        match start {
            Ok(pid) => {
                let running = Running { process: process.clone(), pid, cgroup: cgroup.into() };
                let connected = fifos.connect(&process, &mut ours);
                let _ = started.send(connected.map(|()| (running.clone(), ours)));
                running.see_out(spared.await.is_ok(), terminal, outputs).await;
            }
            Err(error) => drop(started.send(Err(error))),
        }
        process.delete().await
    });
    let (running, ours) = outcome.await??;
    Ok((Box::new(Exec { running, is_spared: false, spare: Some(spare) }), ours))
}

impl Running {
    /// A shim signals only the process itself. If that is on the host, we can reach its group.
    async fn kill(&self) -> Result<()> {
        let pids = Cgroup::open(&self.cgroup).ok().and_then(|cgroup| cgroup.pids().ok());
        let on_host = pids.into_iter().flatten().find(|pid| *pid == self.pid);
        on_host
            .and_then(Pid::from_raw)
            .map(|group| kill_process_group(group, process::Signal::KILL));
        self.process.kill(Signal::KILL, false).await
    }

    /// Once the client has gone. The shim would keep the process waiting for room in its FIFOs.
    async fn see_out(&self, is_spared: bool, has_terminal: bool, outputs: [Option<OwnedFd>; 2]) {
        if !is_spared {
            let _ = self.kill().await;
        } else if has_terminal {
            // gVisor's shim keeps the terminal open, and a shell would wait on it for ever.
            let _ = self.process.kill(Signal::HUP, false).await;
        }
        let discard = async {
            if let Ok(mut sources) = Sources::new(outputs) {
                sources.copy(&Mutex::default()).await;
            }
        };
        let _ = tokio::join!(self.process.wait(), discard);
    }
}

#[async_trait]
impl Command for Exec {
    async fn exit(&mut self) -> Result<i32> {
        let code = self.running.process.wait().await?;
        self.is_spared = true;
        Ok(code)
    }

    async fn kill(mut self: Box<Self>) -> Option<i32> {
        promptly(self.running.kill()).await.ok()?;
        timeout(DYING, self.exit()).await.ok()?.ok()
    }

    fn release(mut self: Box<Self>) {
        self.is_spared = true;
    }
}

impl Drop for Exec {
    fn drop(&mut self) {
        self.spare.take().filter(|_| self.is_spared).map(|spare| spare.send(()));
    }
}
