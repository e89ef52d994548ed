//! A container: a root, a task in its pod's sandbox, a state and a record.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use tokio::sync::watch;

use super::records::ContainerRecord;
use super::teardown::Holdings;
use super::{Change, Pod, State};
use crate::fault::require;
use crate::id::ContainerId;
use crate::sandbox::{Cause, Report, Task};
use crate::storage::Root;
use crate::task::lock;
use crate::trace::Tracer;
use crate::{record, request};

pub struct Container {
    pub id: ContainerId,
    pub pod: Arc<Pod>,
    pub(super) holdings: Arc<Holdings>,
    pub(super) trace: Tracer,
    /// Held while it is started, updated, released or removed. A stop does without it.
    pub(super) lifecycle: tokio::sync::Mutex<Remains>,
    /// The stop signal goes once, however often the kubelet repeats StopContainer.
    pub(super) stop_signal_sent: AtomicBool,
    /// Without its report, which is the state's.
    record: Mutex<ContainerRecord>,
    state: watch::Sender<State>,
}

/// How far the teardown of its holdings has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Remains {
    All,
    Files,
    Nothing,
}

impl Container {
    pub(super) fn new(
        id: ContainerId,
        pod: Arc<Pod>,
        holdings: Arc<Holdings>,
        mut record: ContainerRecord,
    ) -> Arc<Self> {
        let lost = std::mem::take(&mut record.lost);
        let report = record.report.take().map(|stored| Report::from_stored(stored, lost));
        Arc::new(Self {
            trace: pod
                .trace
                .of_container(record.config.metadata.as_ref().map_or("", |data| &data.name)),
            lifecycle: tokio::sync::Mutex::new(Remains::All),
            stop_signal_sent: AtomicBool::new(false),
            record: Mutex::new(record),
            state: watch::Sender::new(report.map_or(State::Created, State::from)),
            id,
            pod,
            holdings,
        })
    }

    pub fn task(&self) -> &Task {
        &self.holdings.task
    }

    pub fn root(&self) -> &Root {
        &self.holdings.root
    }

    pub fn record(&self) -> MutexGuard<'_, ContainerRecord> {
        lock(&self.record)
    }

    /// The name that only one container may have.
    pub(super) fn name(&self) -> String {
        request::container_name(&self.pod.id, &self.record().config)
    }

    /// Writes the record as it now stands. The caller holds the lifecycle lock.
    pub(super) async fn save(&self, step: &'static str) -> Result<()> {
        let (path, mut record) = (self.holdings.record_path.clone(), self.record().clone());
        if let Some((stored, lost)) = self.state().report().map(Report::into_stored) {
            (record.report, record.lost) = (Some(stored), lost);
        }
        self.trace.blocking_step(step, move || record::save(&path, &record)).await
    }

    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    /// Resolves once its state is one that is wanted.
    pub async fn reaches(&self, wanted: impl FnMut(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(wanted).await;
    }

    /// Moves to another state if [`State::advance`] allows it, and tells of the changes.
    pub(super) fn advance(&self, to: State) {
        let (exit, mut changes) = (to.exit().cloned(), None);
        self.state.send_if_modified(|state| {
            changes = state.advance(to);
            changes.is_some()
        });
        let (container, pod) = (&*self.id, &*self.pod.id);
        for &change in changes.unwrap_or_default() {
            match exit.as_ref().filter(|_| change == Change::Stopped) {
                None => tracing::info!(container, pod, "container started"),
                Some(exit) => {
                    let oom_killed = exit.cause == Cause::OutOfMemory;
                    tracing::info!(container, pod, code = exit.code, oom_killed, "container exited")
                }
            }
            self.pod.emit(change, Some(self));
        }
    }

    /// Its task, if it is running.
    pub fn running_task(&self) -> Result<&Task> {
        let (id, state) = (&self.id, self.state());
        let (runs, name) = (state.running().is_some(), state.name());
        require!(runs, FailedPrecondition, "container {id} is not running: it is in {name}");
        Ok(self.task())
    }

    /// Output that could not be logged. While the container runs, only its sandbox knows.
    pub async fn dropped_log_bytes(&self) -> u64 {
        let live = async { self.running_task().ok()?.dropped_log_bytes().await }.await;
        live.or_else(|| Some(self.state().run()?.dropped_log_bytes)).unwrap_or(0)
    }

    pub async fn reopen_log(&self) -> Result<()> {
        self.trace.step("reopen the log", self.running_task()?.reopen_log()).await
    }
}
