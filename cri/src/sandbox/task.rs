//! One container in a sandbox: its bundle, its cgroup, and its process as the shim tells of it.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use davit_linux::cgroup::Cgroup;
use davit_linux::error::describe;
use davit_linux::signal::Signal;
use davit_linux::{clock, failure};
use davit_proto::shim::{SignalRequest, Status, Target};
use tokio::time::timeout;

use super::call::log_warnings;
use super::handlers::Handler;
use super::kind;
use super::reports::Reports;
use super::sample::Sample;
use super::{Cause, Details, Exit, Run, State};
use super::{Sandbox, Shim};
use crate::config::HandlerKind;
use crate::fault::{fault, is_shortage, outlast_shortage, report};
use crate::id::ContainerId;
use crate::request::PidChoice;
use crate::spec::{Namespace, NamespaceKind, Place, Resources};
use crate::text::text;
use crate::trace::Tracer;
use crate::{layout, task};

pub struct Task {
    pub(super) id: ContainerId,
    pub(super) sandbox: Arc<Sandbox>,
    pub(super) bundle: PathBuf,
    /// Its cgroup's directory, which exists from its start until it is released. It is unknown if
    /// the records are lost.
    pub(super) cgroup: Option<PathBuf>,
    pub(super) trace: Tracer,
    /// Whether this daemon has written its spec for our own runtime, with nothing in it that only
    /// the runtime can undo.
    pub(super) is_plain: AtomicBool,
    pub(super) reports: OnceLock<Arc<Reports>>,
}

impl Task {
    /// It makes nothing yet.
    pub fn new(id: &ContainerId, sandbox: Arc<Sandbox>, trace: Tracer) -> Self {
        let (bundle, cgroup) = (sandbox.all.layout.bundle(id), sandbox.cgroup_of(id));
        let (is_plain, reports) = Default::default();
        Self { id: id.clone(), sandbox, bundle, cgroup, trace, is_plain, reports }
    }

    /// Whether it is its pod's sandbox container.
    pub(super) fn is_sandbox(&self) -> bool {
        *self.id == *self.sandbox.id
    }

    /// Refuses `what` for a running container whose processes the host cannot see. Blocks.
    pub(super) fn require_on_host(&self, what: &str) -> Result<()> {
        if self.sandbox.kind().is_on_host(self) {
            Ok(())
        } else {
            self.sandbox.require_native(what)
        }
    }

    /// Once it has exited, they are in its writable layer, unless gVisor kept them. Blocks.
    pub fn require_files_on_host(&self, is_running: bool) -> Result<()> {
        if is_running || self.sandbox.handler_kind() == HandlerKind::Runsc {
            self.require_on_host("reaching a container's files")?;
        }
        Ok(())
    }

    pub(super) fn shim(&self) -> Result<&Shim> {
        self.sandbox.shim.get().context("the pod has no shim")
    }

    pub(super) fn handler(&self) -> Result<&'static Handler> {
        self.sandbox.handler()
    }

    fn target(&self) -> Target {
        Target { bundle: text(&self.bundle) }
    }

    /// `target` is the container whose PID namespace it asks for, with its run if it is running.
    pub fn place(&self, choice: &PidChoice, target: Option<(&Self, Option<Run>)>) -> Result<Place> {
        let kind = self.sandbox.kind();
        let path = match (choice, target) {
            (_, Some((target, run))) => {
                Some(kind.pids_of(self, target, run.ok_or_else(|| target.is_no_target())?)?)
            }
            (PidChoice::Pod, _) => self.sandbox.pid_namespace().or_else(|| kind.own_pids(self)),
            _ => kind.own_pids(self),
        };
        let name = if self.is_sandbox() { &self.sandbox.guest_name() } else { &*self.id };
        let name = kind.takes_cgroups(&self.handler()?.settings).then_some(name);
        Ok(Place {
            cgroup: name
                .map(|name| self.sandbox.placement().cgroups_path(name))
                .unwrap_or_default(),
            shared: self.sandbox.shared_namespaces(),
            pid: (*choice != PidChoice::Host)
                .then_some(Namespace { kind: NamespaceKind::Pid, path }),
        })
    }

    fn is_no_target(&self) -> anyhow::Error {
        fault!(FailedPrecondition, "the target container {} is not running", self.id)
    }

    /// By StartContainer the target's pid could be a stranger's.
    pub(super) fn pin_pids_of(&self, target: &Self, run: Run) -> Result<PathBuf> {
        let namespace = target.namespace(run, "pid")?.ok_or_else(|| target.is_no_target())?;
        let pin = self.bundle.join("pid");
        std::fs::File::create(&pin)?;
        rustix::mount::mount_bind(format!("/proc/self/fd/{}", namespace.as_raw_fd()), &pin)?;
        Ok(pin)
    }

    /// Logs the warnings in the shim's answer. Those of the start come again with the exit.
    pub(super) fn hear(&self, status: Option<Status>, of_start: bool) -> State {
        if let Some(Status { warnings, exit, .. }) = &status {
            log_warnings(&self.id, if of_start { warnings } else { &[] });
            exit.iter().for_each(|exit| log_warnings(&self.id, &exit.warnings));
        }
        status.into()
    }

    /// What the shim last recorded. It asks nobody, so [`State::Created`] leaves a doubt. Blocks.
    pub fn recorded(&self) -> State {
        Status::load(&self.bundle).into()
    }

    /// Waits for a start in flight. `None` means that the shim has died.
    pub async fn find_out(&self) -> Option<State> {
        Some(self.hear(self.persist("State").await?, true))
    }

    pub async fn wait(&self, run: Run) -> State {
        match self.persist("Wait").await.map(|status| self.hear(status, false)) {
            Some(exited @ State::Exited(_)) => exited,
            _ => self.orphaned(Some(run)).await,
        }
    }

    /// A connection may break while the shim lives, as when descriptors run out.
    pub(super) async fn persist(&self, method: &str) -> Option<Option<Status>> {
        loop {
            let shim = self.shim().ok().filter(|shim| shim.is_alive())?;
            match shim.call::<Status>(method, &self.target()).await {
                Ok(status) => return Some(status),
                Err(_) => drop(timeout(Duration::from_secs(1), shim.broken()).await),
            }
        }
    }

    /// Kills a container whose shim has died.
    pub async fn orphaned(&self, run: Option<Run>) -> State {
        let was_ended = self.shim().is_ok_and(|shim| shim.death().is_none());
        let why = match was_ended && self.sandbox.has_guest() {
            true => "the pod's sandbox did not end when it was told to, and was killed",
            false => "the pod's shim died, so the container was killed",
        };
        self.give_up(run, why).await
    }

    /// Reports a container whose shim cannot, once it is certain that nothing of it still runs.
    pub(super) async fn give_up(&self, run: Option<Run>, why: &str) -> State {
        let (container, pod) = (&*self.id, &*self.sandbox.id);
        let shim_lives = self.shim().is_ok_and(Shim::is_alive);
        let obituary = if shim_lives { None } else { self.sandbox.obituary().await };
        let out_of_memory = obituary.is_some() && self.sandbox.ran_out_of_memory().await;
        let why = obituary.map_or(why.into(), |obituary| format!("{why}: {obituary}"));
        tracing::warn!(container, pod, why, out_of_memory, "giving up on the container");
        if !shim_lives {
            report(container, "kill the runtime", self.sandbox.end_runtime_calls().await);
        }
        let kill = || {
            let (sandbox, id) = (self.sandbox.clone(), self.id.clone());
            task::blocking(move || sandbox.destroy_cgroup_of(&id))
        };
        report(container, "kill the container", outlast_shortage(container, kill).await);
        let read = || {
            let bundle = self.bundle.clone();
            task::blocking(move || read_status(&bundle))
        };
        match exit_of(outlast_shortage(container, read).await, run, &why) {
            State::Exited(exit @ Exit { run: Some(_), cause: Cause::Lost(_), .. })
                if out_of_memory =>
            {
                State::Exited(Exit {
                    code: 128 + Signal::KILL.number(),
                    cause: Cause::OutOfMemory,
                    ..exit
                })
            }
            state => state,
        }
    }

    /// For a container that no longer runs: the exit that the shim recorded, or else a lost one.
    /// It fails only in a shortage, after which the record may yet be read. Blocks.
    pub fn last_known(&self, run: Option<Run>, why: &str) -> Result<State> {
        match read_status(&self.bundle) {
            Err(error) if is_shortage(&error) => Err(error),
            recorded => Ok(exit_of(recorded, run, why)),
        }
    }

    /// Signals its first process, once that runs.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        let request = SignalRequest { bundle: text(&self.bundle), signal: signal.number() };
        let sent = self.shim()?.call_promptly("Signal", &request).await;
        if self.sandbox.has_guest() {
            sent.context("signal it through the pod's sandbox")
        } else {
            sent
        }
    }

    /// Kills all its processes without the shim, which may be dead, frozen or still starting it.
    /// A failure is also logged, since the container may end all the same.
    pub async fn kill_all(&self) -> Result<()> {
        self.sandbox.kind().kill_all(self).await.inspect_err(|error| {
            let (container, error) = (&*self.id, describe(error));
            tracing::warn!(container, error, "cannot kill the container's cgroup");
        })
    }

    pub(super) async fn kill_cgroup(&self) -> Result<()> {
        let Some(cgroup) = self.cgroup.clone() else { return Ok(()) };
        task::blocking(move || Cgroup::kill_at(&cgroup)).await
    }

    pub async fn reopen_log(&self) -> Result<()> {
        let (shim, target) = (self.shim()?, self.target());
        self.trace.step("reopen the log", shim.call_promptly("ReopenLog", &target)).await
    }

    /// Of a running container, unless its shim is slow to answer.
    pub async fn dropped_log_bytes(&self) -> Option<u64> {
        let status = timeout(Duration::from_millis(500), self.persist("State")).await;
        Some(State::from(status.ok()??).run()?.dropped_log_bytes)
    }

    /// Changes the limits of a running container.
    pub async fn update(&self, limits: &Resources) -> Result<()> {
        let updated =
            self.trace.step("change the limits", self.sandbox.kind().update(self, limits));
        updated.await.context("update the container's limits")
    }

    pub(super) async fn call(
        &self,
        handler: &Handler,
        command: &[&str],
        input: &[u8],
    ) -> Result<Vec<u8>> {
        let scope = self.sandbox.placement().has_scopes().then_some("--systemd-cgroup");
        let args = Vec::from_iter(scope.into_iter().chain(command.iter().copied()));
        handler.call(Some((&self.id, &self.bundle)), &args, input).await
    }

    /// Blocks.
    pub fn sample(&self) -> Result<Option<Sample>> {
        if self.sandbox.kind().is_on_host(self) {
            return Sample::take(self.cgroup.as_deref());
        }
        self.expect_sample();
        self.reported_sample()
    }

    pub fn details(&self, run: Option<Run>) -> Details {
        let cgroup = text(&self.sandbox.placement().child(&self.id));
        Details { pid: run.map(|run| run.pid), cgroup, directory: self.bundle.clone() }
    }

    /// Whether its root must stay mounted on the host while it runs, where its runtime looks for it.
    pub fn keeps_root(&self) -> bool {
        self.sandbox.has_guest()
    }

    /// Whether the runtime's `delete` would do nothing that [`Self::release`] does not. After any
    /// other end it may yet find a first process that has left the cgroup.
    fn needs_no_delete(&self, state: &State) -> bool {
        let cause = state.exit().map(|exit| &exit.cause);
        self.is_plain.load(Ordering::Relaxed)
            && matches!(cause, Some(Cause::Ended | Cause::OutOfMemory))
    }

    /// Has its runtime forget it. Without the records, that could be of any kind.
    pub async fn delete_runtime_state(&self, state: &State) -> Result<()> {
        if self.needs_no_delete(state) {
            return Ok(());
        }
        let own = [self.sandbox.kind()];
        for kind in if self.sandbox.is_on_record() { &own[..] } else { &kind::ALL } {
            kind.clear_up(self).await?;
        }
        Ok(())
    }

    /// Kills what is left, and removes the cgroup. Blocks.
    pub fn release(&self, state: &State) -> Result<()> {
        self.sandbox.destroy_cgroup_of(&self.id)?;
        if self.needs_no_delete(state) {
            layout::remove(&self.handler()?.root.join(&*self.id))?;
        }
        Ok(())
    }

    /// Deletes the bundle, and any state that a runtime has failed to. Blocks.
    pub fn remove(&self) -> Result<()> {
        let mut handlers = self.sandbox.all.handlers.all();
        handlers.try_for_each(|(_, handler)| layout::remove(&handler.root.join(&*self.id)))?;
        failure::point("before 'delete the bundle'")?;
        layout::remove(&self.bundle)
    }
}

fn read_status(bundle: &Path) -> Result<State> {
    Ok(Status::read(bundle).context("read its recorded status")?.into())
}

/// The recorded exit, or else one that is lost for the reason `why`.
fn exit_of(recorded: Result<State>, run: Option<Run>, why: &str) -> State {
    let (recorded, why) = match recorded {
        Ok(exited @ State::Exited(_)) => return exited,
        Ok(recorded) => (recorded.run(), why.into()),
        Err(error) => (None, format!("{why}; cannot {}", describe(&error))),
    };
    let (run, cause) = (recorded.or(run), Cause::Lost(why));
    State::Exited(Exit { run, code: 255, finished_at: clock::now(), cause })
}
