//! One container in a sandbox: its bundle, its cgroup, and its process as the shim tells of it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use davit_linux::cgroup::{self, Cgroup};
use davit_linux::error::describe;
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use davit_linux::{clock, failure, file};
use davit_proto::cri::ContainerConfig;
use davit_proto::shim::{StartRequest, Status};
use tokio::time::timeout;

use super::handlers::Handler;
use super::sample::Sample;
use super::{Sandbox, Sandboxes, Shim};
use crate::fault::{fault, report, require};
use crate::id::ContainerId;
use crate::request::{AWAIT_CLIENT, PidChoice};
use crate::sandbox::{Cause, Details, Exit, Report, Run};
use crate::spec::{self, Namespace, NamespaceKind, Place, Resources, Spec};
use crate::text::text;
use crate::trace::Tracer;
use crate::{layout, task};

pub struct Task {
    all: &'static Sandboxes,
    id: ContainerId,
    pub(super) bundle: PathBuf,
    /// Unknown for a container that has lost its record.
    sandbox: Option<Arc<Sandbox>>,
    /// Its cgroup's directory, which exists from its start until it is released.
    cgroup: Option<PathBuf>,
}

impl Task {
    /// It makes nothing yet.
    pub fn new(all: &'static Sandboxes, id: &ContainerId, sandbox: Option<Arc<Sandbox>>) -> Self {
        let cgroup = sandbox.as_ref().and_then(|sandbox| sandbox.cgroup_of(id));
        Self { all, id: id.clone(), bundle: all.layout.bundle(id), sandbox, cgroup }
    }

    fn sandbox(&self) -> Result<&Sandbox> {
        self.sandbox.as_deref().context("the container has no pod")
    }

    pub(super) fn shim(&self) -> Result<&Shim> {
        self.sandbox()?.shim.get().context("the pod has no shim")
    }

    fn handler(&self) -> Result<&Handler> {
        self.all.handlers.get(&self.sandbox()?.handler)
    }

    /// `target` is the container whose PID namespace it asks for, with its run if it is running.
    pub fn place(&self, pid: &PidChoice, target: Option<(&Self, Option<Run>)>) -> Result<Place> {
        let sandbox = self.sandbox()?;
        let path = match (pid, target) {
            (_, Some((target, run))) => Some(self.pin_pids_of(target, run)?),
            (PidChoice::Pod, _) => sandbox.pid_namespace(),
            _ => None,
        };
        let pid = (!matches!(pid, PidChoice::Host))
            .then_some(Namespace { kind: NamespaceKind::Pid, path });
        Ok(Place {
            cgroup: sandbox.placement().child(&self.id),
            shared: sandbox.shared_namespaces(),
            pid,
        })
    }

    /// By StartContainer the target's pid could be a stranger's.
    fn pin_pids_of(&self, target: &Self, run: Option<Run>) -> Result<PathBuf> {
        let not_running =
            || fault!(FailedPrecondition, "the target container {} is not running", target.id);
        let process = run.and_then(|run| Process::open(run.pid).ok()).ok_or_else(not_running)?;
        let pin = self.bundle.join("pid");
        std::fs::File::create(&pin)?;
        rustix::mount::mount_bind(format!("/proc/{}/ns/pid", process.pid()), &pin)
            .map_err(|_| not_running())?;
        let cgroup = self.all.tree.path(&cgroup::name_of(process.pid())?)?;
        let is_targets = target.cgroup.as_ref().is_some_and(|own| cgroup.starts_with(own));
        if is_targets && !process.has_exited() { Ok(pin) } else { Err(not_running()) }
    }

    /// Its OCI configuration, which is kept in the bundle and not in memory.
    pub fn spec<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        let path = self.bundle.join("config.json");
        let bytes = std::fs::read(&path).with_context(|| format!("read {}", path.display()))?;
        Ok(serde_json::from_slice(&bytes)?)
    }

    /// Blocks.
    pub fn write_spec(&self, spec: &Spec) -> Result<()> {
        require!(
            spec.process().env_base64.is_empty() || self.handler()?.own,
            InvalidArgument,
            "the handler {:?} cannot pass environment values that are not UTF-8",
            self.sandbox()?.handler
        );
        file::replace(&self.bundle.join("config.json"), &spec::to_json(spec)?, 0o600)
            .context("write config.json")
    }

    /// After an error nothing was tried. A start that was tried and failed is reported as an exit.
    pub async fn start(
        &self,
        config: &ContainerConfig,
        log_path: String,
        trace: &Tracer,
    ) -> Result<Report> {
        let (handler, shim) = (self.handler()?, self.shim()?);
        let request = StartRequest {
            id: self.id.to_string(),
            bundle: text(&self.bundle),
            runtime: handler.program_for_shim(),
            runtime_root: text(&handler.root),
            cgroup: text(self.cgroup.as_ref().context("the container has no cgroup")?),
            await_client: log_path.is_empty() && config.annotations.contains_key(AWAIT_CLIENT),
            log_path,
            terminal: config.tty,
            stdin: config.stdin,
            stdin_once: config.stdin_once,
        };
        let start = || trace.step("start the container", shim.start_container(&request));
        let mut started = start().await;
        if started.is_err() && shim.is_alive() {
            // The connection broke, perhaps after the shim had acted. It starts nothing twice.
            report(&self.id, "reach the shim, and will try once more", started);
            started = start().await;
        }
        Ok(match started {
            Ok(status) => {
                trace_runtime_steps(&status, trace);
                status.into()
            }
            Err(error) => Report::Exited(self.give_up(None, &describe(&error)).await),
        })
    }

    /// What the shim last recorded. It asks nobody.
    pub fn recorded(&self) -> Option<Report> {
        Status::load(&self.bundle).map(Report::from)
    }

    /// Waits for a start in flight. `None` means that none was asked for, and an error that the
    /// shim has died.
    pub async fn find_out(&self) -> Result<Option<Report>> {
        self.persist(|shim| shim.state(text(&self.bundle))).await
    }

    pub async fn wait(&self, run: Run) -> Report {
        match self.persist(|shim| shim.wait(text(&self.bundle))).await {
            Ok(Some(report)) => report,
            _ => Report::Exited(self.orphaned(Some(run)).await),
        }
    }

    /// A connection may break while the shim lives, as when descriptors run out.
    async fn persist<'a, F>(&'a self, call: impl Fn(&'a Shim) -> F) -> Result<Option<Report>>
    where
        F: Future<Output = Result<Option<Status>>>,
    {
        let shim = self.shim()?;
        while shim.is_alive() {
            match call(shim).await {
                Ok(status) => return Ok(status.map(Report::from)),
                Err(_) => drop(timeout(Duration::from_secs(1), shim.broken()).await),
            }
        }
        bail!("the pod's shim has exited")
    }

    /// Kills a container whose shim has died.
    pub async fn orphaned(&self, run: Option<Run>) -> Exit {
        self.give_up(run, "the pod's shim died, so the container was killed").await
    }

    /// Reports a container whose shim cannot, once it is certain that nothing of it still runs.
    async fn give_up(&self, run: Option<Run>, why: &str) -> Exit {
        let pod = self.sandbox.as_ref().map(|sandbox| &*sandbox.id);
        tracing::warn!(container = &*self.id, pod, why, "giving up on the container");
        if let Some(sandbox) =
            self.sandbox.as_ref().filter(|_| !self.shim().is_ok_and(Shim::is_alive))
        {
            report(&self.id, "kill the runtime", sandbox.end_runtime_calls().await);
        }
        if let Some(cgroup) = self.cgroup.clone() {
            let killed = task::blocking(move || Cgroup::destroy(&cgroup)).await;
            report(&self.id, "kill the container", killed);
        }
        self.last_known(run, why)
    }

    /// For a container that no longer runs: the exit that the shim recorded, or else a lost one.
    pub fn last_known(&self, run: Option<Run>, why: &str) -> Exit {
        let run = match self.recorded() {
            Some(Report::Exited(exit)) => return exit,
            Some(Report::Running(recorded)) => Some(recorded),
            None => run,
        };
        Exit { run, code: 255, finished_at: clock::now(), cause: Cause::Lost(why.into()) }
    }

    /// Signals its first process, once that runs.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        self.shim()?.signal(text(&self.bundle), signal).await
    }

    /// Kills all its processes without the shim, which may be dead, frozen or still starting it.
    pub fn kill_all(&self) {
        self.cgroup
            .iter()
            .flat_map(|path| Cgroup::open(path))
            .for_each(|cgroup| drop(cgroup.kill()));
    }

    pub async fn reopen_log(&self) -> Result<()> {
        self.shim()?.reopen_log(text(&self.bundle)).await
    }

    /// Of a running container, unless its shim is slow to answer.
    pub async fn dropped_log_bytes(&self) -> Option<u64> {
        let ask = timeout(Duration::from_millis(500), self.shim().ok()?.state(text(&self.bundle)));
        Some(ask.await.ok()?.ok()??.dropped_log_bytes)
    }

    /// Changes the limits of a running container.
    pub async fn update(&self, limits: &Resources) -> Result<()> {
        let args = ["update", "--resources", "-", &self.id];
        self.handler()?.call(&args, &spec::to_json(limits)?).await.map(drop)
    }

    pub fn sample(&self) -> Option<Sample> {
        Sample::take(self.cgroup.as_ref()?)
    }

    pub fn details(&self, run: Option<Run>) -> Details {
        let cgroup = self.sandbox().map(|sandbox| text(&sandbox.placement().child(&self.id)));
        Details {
            pid: run.map(|run| run.pid),
            cgroup: cgroup.unwrap_or_default(),
            directory: self.bundle.clone(),
        }
    }

    /// Has the runtime that knows it delete its state, and run its poststop hooks. A failure must
    /// not keep it from stopping, unless its cgroup is unknown and only the runtime can kill it.
    pub async fn delete_runtime_state(&self, trace: &Tracer) -> Result<()> {
        const STEP: &str = "delete the runtime's state";
        for (_, handler) in self.all.handlers.all().filter(|(_, handler)| handler.knows(&self.id)) {
            match trace.step(STEP, handler.call(&["delete", "--force", &self.id], b"")).await {
                Err(error) if self.cgroup.is_none() => return Err(error),
                deleted => report(&self.id, STEP, deleted),
            }
        }
        Ok(())
    }

    /// Kills what is left, and removes the cgroup. Blocks.
    pub fn release(&self) -> Result<()> {
        self.cgroup.as_deref().map_or(Ok(()), Cgroup::destroy)
    }

    /// Deletes the bundle, and any state that a runtime has failed to. Blocks.
    pub fn remove(&self) -> Result<()> {
        let mut handlers = self.all.handlers.all();
        handlers.try_for_each(|(_, handler)| layout::remove(&handler.root.join(&*self.id)))?;
        failure::point("before 'delete the bundle'")?;
        layout::remove(&self.bundle)
    }
}

/// What the runtime did within a start that has just ended. If that failed, so did its last step.
fn trace_runtime_steps(status: &Status, trace: &Tracer) {
    let error = status.exit.as_ref().map(|exit| &*exit.start_error).filter(|why| !why.is_empty());
    let ends = status.steps.iter().skip(1).map(|next| (next.began_at, None));
    for (step, (ended, error)) in status.steps.iter().zip(ends.chain([(clock::now(), error)])) {
        trace.past_part(&step.name, step.began_at, ended, error);
    }
}
