//! A container's life, from the runtime call to the recorded exit.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use davit_linux::cgroup::Cgroup;
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use davit_proto::shim::session::Descriptors;
use davit_proto::shim::{Exit, StartRequest, Status, Step, Streams};
use rustix::pty::OpenptFlags;
use tokio::sync::{oneshot, watch};

use crate::lock;
use crate::log::{Log, Stream};
use crate::oom::{Slice, Tally};
use crate::output::{Output, pump};
use crate::reaper::Child;
use crate::runtime::Runtime;

/// How long output may go on once a container's processes have been killed. Only a pipe that was
/// handed to some other process stays open so long.
const DRAIN: Duration = Duration::from_secs(2);

/// How long output that is kept for a client waits for it.
const CLIENT: Duration = Duration::from_secs(60);

/// The containers that have not yet exited, by bundle. An exit lives on in the bundle's file.
pub struct Pod {
    pub runtime: Runtime,
    containers: Mutex<BTreeMap<String, Arc<Container>>>,
    /// Followed from the first start of a container that gets a scope.
    slice: OnceLock<Option<Arc<Mutex<Slice>>>>,
}

pub struct Container {
    pub request: StartRequest,
    /// `None` while it is starting.
    status: watch::Sender<Option<Status>>,
    running: Mutex<Option<Running>>,
}

/// What is held from a successful start to the exit.
pub struct Running {
    process: Option<Process>,
    cgroup: Option<Cgroup>,
    oom: Tally,
    pub stdin: Option<OwnedFd>,
    pub terminal: Option<OwnedFd>,
    pub output: Arc<Mutex<Output>>,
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

impl Pod {
    pub fn new(runtime: Runtime) -> Self {
        Self { runtime, containers: Mutex::default(), slice: OnceLock::new() }
    }

    pub fn find(&self, bundle: &str) -> Option<Arc<Container>> {
        lock(&self.containers).get(bundle).cloned()
    }

    /// Begins to start the container, unless that was done before.
    pub fn start(self: &Arc<Self>, request: StartRequest) {
        let bundle = request.bundle.clone();
        if self.find(&bundle).is_some() || Status::load(bundle.as_ref()).is_some() {
            return;
        }
        let container = Arc::new(Container {
            request,
            status: watch::Sender::new(None),
            running: Mutex::default(),
        });
        lock(&self.containers).insert(bundle.clone(), container.clone());
        let pod = self.clone();
        tokio::spawn(async move {
            let mut steps = Vec::new();
            let lived = container.live(&pod, &mut steps).await;
            let last = Status { steps, ..lived.unwrap_or_else(|error| never_started(&error)) };
            // If the file cannot be written, memory is the only place that holds the exit.
            if container.publish(last) {
                lock(&pod.containers).remove(&bundle);
            }
        });
    }

    fn tally(&self, request: &StartRequest) -> Tally {
        let cgroup = Path::new(&request.cgroup);
        let slice = cgroup.parent().filter(|_| request.scope);
        Tally::begin(
            cgroup,
            slice.and_then(|dir| self.slice.get_or_init(|| Slice::follow(dir)).clone()),
        )
    }

    /// Resolves once every container's exit has been recorded.
    pub async fn all_exited(&self) {
        let bundles: Vec<_> = lock(&self.containers).keys().cloned().collect();
        for bundle in bundles {
            self.status(&bundle, |status| status.exit.is_some()).await;
        }
    }

    /// The container's status once it satisfies `wanted`, or `None` if it was never started.
    pub async fn status(&self, bundle: &str, wanted: fn(&Status) -> bool) -> Option<Status> {
        let Some(container) = self.find(bundle) else { return Status::load(bundle.as_ref()) };
        let mut updates = container.status.subscribe();
        let status =
            updates.wait_for(|status| status.as_ref().is_some_and(wanted)).await.ok()?.clone()?;
        let dropped = container.while_running(|running| Ok(lock(&running.output).log.dropped));
        Some(Status { dropped_log_bytes: dropped.unwrap_or(status.dropped_log_bytes), ..status })
    }
}

impl Container {
    /// Runs the container, and returns its final status.
    async fn live(&self, pod: &Pod, steps: &mut Vec<Step>) -> Result<Status> {
        let request = &self.request;
        let path = Some(Path::new(&request.log_path)).filter(|_| !request.log_path.is_empty());
        let log = Log::open(path, request.max_log_line)?;
        let streams = Streams {
            stdin: request.stdin,
            stdout: true,
            stderr: true,
            terminal: request.terminal,
        };
        let (started_at, oom) = (davit_linux::clock::now(), pod.tally(request));
        let (mut child, Descriptors { stdin, mut stdout, mut stderr, terminal }) =
            pod.runtime.start(request, streams, steps).await?;
        oom.kills();

        let output = Arc::new(Mutex::new(Output::new(log)));
        let (_waiting, claimed) = oneshot::channel();
        let unclaimed = request.await_client.then(|| Unclaimed {
            stdout: stdout.take(),
            stderr: stderr.take(),
            _waiting,
        });
        *lock(&self.running) = Some(Running {
            process: child.process.take(),
            cgroup: Cgroup::open(request.cgroup.as_ref()).ok(),
            oom,
            _terminal_peer: terminal.as_ref().and_then(|master| {
                let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
                rustix::pty::ioctl_tiocgptpeer(master, flags).ok()
            }),
            stdin,
            terminal,
            output: output.clone(),
            unclaimed,
        });
        let status = Status { pid: child.pid, started_at, ..Status::default() };
        self.publish(Status { steps: steps.clone(), ..status.clone() });
        let _ = tokio::time::timeout(CLIENT, claimed).await;

        let mut copying = pin!(async {
            tokio::join!(
                pump(stdout, Stream::Stdout, &output),
                pump(stderr, Stream::Stderr, &output)
            )
        });
        let mut exiting = pin!(self.wait_for_exit(&mut child));
        let exit = tokio::select! {
            _ = &mut copying => exiting.await,
            exit = &mut exiting => {
                let _ = tokio::time::timeout(DRAIN, copying).await;
                exit
            }
        };
        let mut output = lock(&output);
        output.end();
        Ok(Status { exit: Some(exit), dropped_log_bytes: output.log.dropped, ..status })
    }

    async fn wait_for_exit(&self, child: &mut Child) -> Exit {
        let exit = child.exit().await;
        let running = lock(&self.running).take();
        let oom_killed = running.as_ref().is_some_and(|running| running.oom.explains(exit.code));
        // In a shared PID namespace the container's other processes outlive its first.
        if let Some(cgroup) = running.and_then(|running| running.cgroup) {
            let _ = cgroup.kill();
        }
        Exit { code: exit.code, finished_at: exit.time, oom_killed, start_error: String::new() }
    }

    /// Records the status and tells those who wait. Returns whether the file was written.
    fn publish(&self, status: Status) -> bool {
        let saved = status.save(self.request.bundle.as_ref()).is_ok();
        self.status.send_replace(Some(status));
        saved
    }

    pub fn while_running<T>(&self, action: impl FnOnce(&mut Running) -> Result<T>) -> Result<T> {
        action(lock(&self.running).as_mut().context("container not running")?)
    }
}

impl Running {
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        self.unclaimed = None;
        let process = self
            .process
            .as_ref()
            .filter(|process| !process.has_exited())
            .context("container not running")?;
        self.oom.note(signal);
        Ok(process.signal(signal)?)
    }
}

fn never_started(error: &anyhow::Error) -> Status {
    let start_error = davit_linux::error::describe(error);
    let exit =
        Exit { code: 128, finished_at: davit_linux::clock::now(), oom_killed: false, start_error };
    Status { exit: Some(exit), ..Status::default() }
}
