//! gVisor, through runsc's command line. It looks like runc's, but every container has the pid of
//! the one process that is the sandbox. So only runsc can signal a container or tell of its exit.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use async_trait::async_trait;
use davit_linux::signal::Signal;
use davit_proto::shim::report::Report;
use davit_proto::shim::session::Descriptors;
use davit_proto::shim::{StartRequest, Streams};
use tokio::time::{sleep, timeout};

use super::streams::{Console, pipes};
use super::{Launch, Runtime, new_in_memory, start_of};
use crate::command::{Command, Started};
use crate::guest::{Driver, Ending, PATIENCE, promptly};
use crate::hold::Hold;
use crate::reaper::{Child, DYING};
use crate::{lock, spare};

pub struct Runsc {
    runtime: Arc<Runtime>,
    sandbox: StartRequest,
    flags: Vec<String>,
    /// The sandbox's pid, and its process until that is waited for.
    process: Mutex<(i32, Option<Child>)>,
}

/// What `runsc wait` prints.
#[derive(serde::Deserialize)]
#[serde(rename_all = "camelCase")]
struct Waited {
    exit_status: i32,
}

/// How much is read of what a command prints, which is enough for a table of 10,000 processes.
const MAX_PRINTED: u64 = 1 << 20;

/// How often `runsc wait` may fail before the container counts as lost.
const WAITS: u32 = 10;

/// The streams of a call that passes them to no container.
const WORDS: Streams = Streams { stdin: false, stdout: true, stderr: true, terminal: false };

impl Runsc {
    pub fn new(runtime: Arc<Runtime>, sandbox: &StartRequest, flags: Vec<String>) -> Self {
        Self { runtime, sandbox: sandbox.clone(), flags, process: Mutex::default() }
    }

    /// The container, with the runtime that the sandbox has, whatever the handler has become since.
    fn within(&self, container: &StartRequest) -> StartRequest {
        let (id, bundle) = (container.id.clone(), container.bundle.clone());
        StartRequest { id, bundle, ..self.sandbox.clone() }
    }

    fn prepare<'a>(&'a self, of: &'a StartRequest, report: &'a mut Report) -> Result<Launch<'a>> {
        let mut launch = self.runtime.prepare(of, report)?;
        launch.flags = &self.flags;
        Ok(launch)
    }

    /// Runs a command that starts nothing, and returns what it prints.
    async fn run(&self, container: &StartRequest, command: &[&str]) -> Result<String> {
        let (container, mut report) = (self.within(container), Report::default());
        let (launch, printed) = (self.prepare(&container, &mut report)?, new_in_memory()?);
        let ([input, _, errors], ours) = pipes(Streams { stdout: false, ..WORDS })?;
        let theirs = [input, printed.try_clone()?.into(), errors];
        self.runtime.call(&launch, words(command), theirs.into(), &ours).await?;
        Ok(String::from_utf8_lossy(&start_of(&printed, MAX_PRINTED)?).into())
    }

    /// A runsc that cannot be started, or is killed, says nothing of the container, and the question
    /// can be put again. Only failures that follow one another count.
    async fn run_wait(&self, container: &StartRequest) -> Result<String> {
        let mut failures = 0;
        loop {
            let began = Instant::now();
            let printed = self.run(container, &["wait", &container.id]).await;
            failures = if began.elapsed() < PATIENCE { failures + 1 } else { 1 };
            if printed.is_ok() || failures == WAITS {
                return printed;
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// The sandbox keeps the streams of `create`, and says there why it could not boot.
    async fn start_sandbox(&self, launch: &mut Launch<'_>) -> Result<(i32, Descriptors)> {
        let create = ["create", "--bundle", &self.sandbox.bundle];
        let (child, ours) = self.runtime.create_and_start(launch, &create, WORDS, None).await?;
        let pid = child.handle.pid;
        *lock(&self.process) = (pid, Some(child));
        Ok((pid, ours))
    }

    /// Any other container gets its terminal from `create`, but its pipes from `start`.
    async fn start_container(
        &self,
        launch: &Launch<'_>,
        streams: Streams,
        hold: Option<&Hold>,
    ) -> Result<(i32, Descriptors)> {
        let (StartRequest { id, bundle, .. }, pid) = (launch.container, lock(&self.process).0);
        let console =
            streams.terminal.then(|| Console::listen(&launch.files.console())).transpose()?;
        let mut create = words(&["create", "--bundle", bundle]);
        create.extend(console.iter().flat_map(Console::flag).chain([id.into()]));
        let (theirs, ours) = pipes(WORDS)?;
        self.runtime.call(launch, create, theirs.into(), &ours).await?;
        let terminal = console.map(|console| console.accept(streams)).transpose()?;
        if let Some(hold) = hold {
            hold.keep(pid).await;
        }
        let (theirs, ours) = pipes(if streams.terminal { WORDS } else { streams })?;
        self.runtime.call(launch, words(&["start", id]), theirs.into(), &ours).await?;
        Ok((pid, terminal.unwrap_or(ours)))
    }
}

#[async_trait]
impl Driver for Runsc {
    async fn start(
        self: Arc<Self>,
        container: &StartRequest,
        streams: Streams,
        hold: Option<&Hold>,
        report: &mut Report,
    ) -> Result<(i32, Descriptors)> {
        let container = self.within(container);
        let mut launch = self.prepare(&container, report)?;
        match container.id == self.sandbox.id {
            true => self.start_sandbox(&mut launch).await,
            false => self.start_container(&launch, streams, hold).await,
        }
    }

    async fn wait(&self, container: &StartRequest) -> Result<Ending> {
        if container.id == self.sandbox.id {
            let mut process = lock(&self.process).1.take().context("the sandbox has no process")?;
            return Ok(Ending { code: process.exit().await.code, oom_killed: false });
        }
        let printed = self.run_wait(container).await?;
        let Waited { exit_status } = serde_json::from_str(&printed)
            .with_context(|| format!("read {printed:?}, which runsc wait has printed"))?;
        // In a shared PID namespace the others outlive it. runsc may object that none is left.
        let _ = promptly(self.run(container, &["kill", "--all", &container.id, "KILL"])).await;
        Ok(Ending { code: exit_status, oom_killed: false })
    }

    async fn signal(&self, container: &StartRequest, signal: Signal) -> Result<()> {
        let number = signal.number().to_string();
        let sent = self.run(container, &["kill", &container.id, &number]).await;
        sent.map(drop).with_context(|| format!("send signal {number}"))
    }

    async fn delete(&self, container: &StartRequest) -> Result<()> {
        self.run(container, &["delete", "--force", &container.id]).await.map(drop)
    }

    async fn exec(
        self: Arc<Self>,
        container: &StartRequest,
        process: Vec<u8>,
        streams: Streams,
        report: &mut Report,
    ) -> Result<Started> {
        let container = self.within(container);
        let mut launch = self.prepare(&container, report)?;
        let (path, pid_file) = (launch.files.write_process(&process)?, launch.files.inner_pid());
        let (path, named) = (path.to_string_lossy(), pid_file.to_string_lossy().into_owned());
        // From here on the process may run, and must be killed if this is given up.
        let (runsc, within) = (self.clone(), container.clone());
        let inner = Inner(Some(Target { runsc, container: within, pid_file }));
        let exec = ["exec", "--process", &path, "--internal-pid-file", &named, "--detach"];
        let (waiter, ours) = self.runtime.launch(&mut launch, &exec, streams, None).await?;
        Ok((Box::new(Exec { waiter, inner }), ours))
    }
}

/// A command in the sandbox.
struct Exec {
    /// The runsc that waits for it on the host, and exits with its code.
    waiter: Child,
    inner: Inner,
}

/// Kills the process inside when it is dropped, unless it has been let go.
struct Inner(Option<Target>);

struct Target {
    runsc: Arc<Runsc>,
    container: StartRequest,
    pid_file: PathBuf,
}

impl Target {
    /// With its group, and since not every runsc can signal that, with its descendants.
    async fn kill(self) -> Result<()> {
        let (Self { runsc, container, pid_file }, id) = (&self, &*self.container.id);
        let pid: NonZeroU32 = spare::with(|| std::fs::read_to_string(pid_file))?.parse()?;
        let table = promptly(runsc.run(container, &["ps", id])).await.unwrap_or_default();
        let family = family_of(pid, &table).into_iter().map(|pid| ("--pid", pid));
        for (flag, pid) in [("--pgid", pid)].into_iter().chain(family) {
            // It fails for one that has just ended.
            let kill = ["kill", flag, &pid.to_string(), id, "KILL"];
            let _ = promptly(runsc.run(container, &kill)).await;
        }
        Ok(())
    }
}

/// A process and its descendants, parents first, by the table that `runsc ps` prints.
fn family_of(head: NonZeroU32, table: &str) -> Vec<NonZeroU32> {
    let row = |line: &str| {
        let mut numbers = line.split_whitespace().skip(1).map(str::parse::<NonZeroU32>);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    };
    let (mut others, mut family) = (Vec::from_iter(table.lines().filter_map(row)), vec![head]);
    while let Some(next) = others.iter().position(|(_, parent)| family.contains(parent)) {
        family.push(others.swap_remove(next).0);
    }
    family
}

impl Drop for Target {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.pid_file);
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.0.take().map(|target| tokio::spawn(target.kill()));
    }
}

#[async_trait]
impl Command for Exec {
    async fn exit(&mut self) -> Result<i32> {
        let code = self.waiter.exit().await.code;
        self.inner.0 = None;
        Ok(code)
    }

    async fn kill(mut self: Box<Self>) -> Option<i32> {
        let _ = self.inner.0.take()?.kill().await;
        Some(timeout(DYING, self.waiter.exit()).await.ok()?.code)
    }

    fn release(mut self: Box<Self>) {
        self.inner.0 = None;
        self.waiter.release();
    }
}

fn words(command: &[&str]) -> Vec<OsString> {
    command.iter().map(Into::into).collect()
}
