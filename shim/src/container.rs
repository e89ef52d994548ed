//! A container's life, from the runtime call to the recorded exit.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::pin::pin;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use davit_linux::cgroup::Cgroup;
use davit_linux::error::describe;
use davit_linux::signal::Signal;
use davit_proto::shim::report::{MAX_WARNINGS, Report};
use davit_proto::shim::session::Descriptors;
use davit_proto::shim::{Exit, StartRequest, Status, Streams};
use rustix::io::Errno;
use rustix::pty::OpenptFlags;
use tokio::sync::{oneshot, watch};

use crate::first::First;
use crate::hold::Hold;
use crate::log::Log;
use crate::oom::Tally;
use crate::output::{Output, Sources};
use crate::pod::Pod;
use crate::reaper::Handle;
use crate::{lock, spare};

/// How long a log may take to reopen. The daemon waits a little longer, and so hears why it failed.
const REOPEN: Duration = Duration::from_secs(4);

/// How long output that is kept for a client waits for it.
const CLIENT: Duration = Duration::from_secs(60);

pub struct Container {
    pub request: StartRequest,
    /// `None` for a start that does not stop before the program.
    pub hold: Option<Hold>,
    /// `None` while it is starting.
    status: watch::Sender<Option<Status>>,
    running: Mutex<Option<Running>>,
    pub output: Mutex<Output>,
    /// Whether the daemon has asked for SIGKILL.
    killed: watch::Sender<bool>,
    /// The runtime's warnings that the daemon has been told.
    warned: Mutex<Vec<String>>,
}

/// What is held from a successful start to the exit.
pub struct Running {
    /// `None` if it is in a guest.
    process: Option<Handle>,
    oom: Tally,
    pub stdin: Option<OwnedFd>,
    pub terminal: Option<OwnedFd>,
    pub unclaimed: Option<Unclaimed>,
    /// Keeps the terminal from ending while the container has it closed, as systemd does for a time.
    _terminal_peer: Option<OwnedFd>,
}

/// Output that is kept for the first client. The exit is not reported while this lasts.
pub struct Unclaimed {
    pub stdout: Option<OwnedFd>,
    pub stderr: Option<OwnedFd>,
    _waiting: oneshot::Sender<()>,
}

impl Container {
    pub fn new(request: StartRequest, hold: Option<Hold>) -> Self {
        let (status, running, output, killed, warned) = Default::default();
        Self { request, hold, status, running, output, killed, warned }
    }

    /// Its status, once that satisfies `wanted`.
    pub async fn status(&self, wanted: fn(&Status) -> bool) -> Result<Option<Status>> {
        let mut updates = self.status.subscribe();
        let status = updates.wait_for(|status| status.as_ref().is_some_and(wanted)).await?.clone();
        Ok(status.map(|status| Status { dropped_log_bytes: self.dropped(), ..status }))
    }

    /// Takes it from its start to its exit. Returns whether that was written to its bundle.
    pub async fn run(&self, pod: &Pod) -> bool {
        let mut report = Report::default();
        let lived = self.live(pod, &mut report).await;
        let mut last = lived.unwrap_or_else(|error| self.never_started(&error));
        if let Some((guest, exit)) = pod.guest().zip(last.exit.as_mut()) {
            Box::pin(guest.part_with(&self.request, exit)).await;
        }
        self.publish(Status { steps: report.steps, warnings: report.warnings, ..last })
    }

    /// Returns its final status, or why it never started.
    async fn live(&self, pod: &Pod, report: &mut Report) -> Result<Status> {
        let request = &self.request;
        let path = Some(Path::new(&request.log_path)).filter(|_| !request.log_path.is_empty());
        let open = Log::open(path, request.max_log_line, request.rotate_log);
        let log = self.unless_ended(open).await?;
        let streams = Streams {
            stdin: request.stdin,
            stdout: true,
            stderr: true,
            terminal: request.terminal,
        };
        let (started_at, oom) = (davit_linux::clock::now(), pod.tally(request)?);
        let hold = self.hold.as_ref();
        // Boxed, so that the room for it is not kept while the container runs.
        let start = Box::pin(self.unless_ended(First::start(pod, request, streams, hold, report)));
        let (mut first, Descriptors { stdin, mut stdout, mut stderr, terminal }) = start.await?;
        let started_at = hold.and_then(Hold::released_at).unwrap_or(started_at);
        oom.kills();

        let (_waiting, claimed) = oneshot::channel();
        let unclaimed = request.await_client.then(|| Unclaimed {
            stdout: stdout.take(),
            stderr: stderr.take(),
            _waiting,
        });
        let mut sources = Sources::new([stdout, stderr]).context("watch the container's output")?;
        *lock(&self.running) = Some(Running {
            process: first.handle(),
            oom,
            _terminal_peer: terminal.as_ref().map(open_peer).transpose()?.flatten(),
            stdin,
            terminal,
            unclaimed,
        });
        *lock(&self.output) = Output::new(log);
        let status = Status { pid: first.pid(), started_at, ..Status::default() };
        let (steps, warnings) = (report.steps.clone(), self.news_among(report.warnings.clone()));
        self.publish(Status { steps, warnings, ..status.clone() });
        let _ = tokio::time::timeout(CLIENT, claimed).await;

        let mut exiting = pin!(self.wait_for_exit(&mut first));
        let mut exit = tokio::select! {
            () = sources.copy(&self.output) => exiting.await,
            exit = &mut exiting => exit,
        };
        exit.warnings.extend(sources.drain(&self.output, self.is_killed()).await);
        Ok(Status { exit: Some(exit), dropped_log_bytes: self.dropped(), ..status })
    }

    /// Does a part of the start, which SIGKILL or a refusal ends.
    async fn unless_ended<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let refused = async { Some(self.hold.as_ref()?.refused().await) };
        tokio::select! {
            biased;
            () = self.is_killed() => Err(anyhow!("the container was stopped while it was starting")),
            Some(refusal) = refused => Err(anyhow!(refusal)),
            done = work => done,
        }
    }

    async fn is_killed(&self) {
        let _ = self.killed.subscribe().wait_for(|killed| *killed).await;
    }

    async fn wait_for_exit(&self, first: &mut First<'_>) -> Exit {
        let mut exit = first.exit(&self.request).await;
        let running = lock(&self.running).take();
        exit.oom_killed |= running.is_some_and(|running| running.oom.explains(exit.code));
        // In a shared PID namespace the container's other processes outlive its first.
        Exit { warnings: self.kill_the_rest().warnings, ..exit }
    }

    fn never_started(&self, error: &anyhow::Error) -> Status {
        let (finished_at, start_error) = (davit_linux::clock::now(), describe(error));
        let exit = Exit { code: 128, finished_at, start_error, ..self.kill_the_rest() };
        Status { exit: Some(exit), ..Status::default() }
    }

    /// Kills what is left in its cgroup. The result holds only a warning, if that fails.
    fn kill_the_rest(&self) -> Exit {
        let killed = spare::with(|| Cgroup::kill_at(self.request.cgroup.as_ref()));
        let failure = killed.context("cannot kill what is left of the container").err();
        Exit { warnings: failure.iter().map(describe).collect(), ..Exit::default() }
    }

    /// Signals its first process, if that runs.
    pub async fn signal(&self, pod: &Pod, signal: Signal) -> Result<()> {
        self.killed.send_modify(|killed| *killed |= signal == Signal::KILL);
        {
            let Some(Running { process, oom, unclaimed, .. }) = &mut *lock(&self.running) else {
                return Ok(());
            };
            *unclaimed = None;
            match process {
                Some(process) => return process.signal(signal, || oom.note(signal)),
                None => oom.note(signal),
            }
        }
        let guest = pod.guest().context("the pod has no sandbox")?;
        // A guest refuses to signal what has just ended.
        let sent = Box::pin(guest.signal(&self.request, signal)).await;
        if sent.is_err() && lock(&self.running).is_none() { Ok(()) } else { sent }
    }

    pub async fn reopen_log(&self) -> Result<()> {
        self.while_running(|_| Ok(()))?;
        let Some(writer) = lock(&self.output).writer() else { return Ok(()) };
        tokio::time::timeout(REOPEN, writer.open()).await.unwrap_or_else(|_| {
            Err(anyhow!("the log {} has not answered for {REOPEN:?}", writer.path().display()))
        })
    }

    fn dropped(&self) -> u64 {
        lock(&self.output).writer().map_or(0, |writer| writer.dropped())
    }

    /// Those warnings that have not been told before, since a probe would repeat them for ever.
    pub fn news_among(&self, mut warnings: Vec<String>) -> Vec<String> {
        let mut warned = lock(&self.warned);
        warnings.retain(|warning| !warned.contains(warning));
        warnings.truncate(2 * MAX_WARNINGS - warned.len());
        warned.extend(warnings.iter().cloned());
        warnings
    }

    /// Records the status and tells those who wait. Returns whether the file was written.
    fn publish(&self, status: Status) -> bool {
        let saved = spare::with(|| status.save(self.request.bundle.as_ref())).is_ok();
        self.status.send_replace(Some(status));
        saved
    }

    pub fn while_running<T>(&self, action: impl FnOnce(&mut Running) -> Result<T>) -> Result<T> {
        action(lock(&self.running).as_mut().context("container not running")?)
    }
}

/// `None` if what a runtime has sent is no terminal's master.
fn open_peer(master: &OwnedFd) -> Result<Option<OwnedFd>> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    match rustix::pty::ioctl_tiocgptpeer(master, flags) {
        Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => {
            Err(error).context("open the terminal")
        }
        opened => Ok(opened.ok()),
    }
}
