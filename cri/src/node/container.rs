//! A container: a root, a task in its pod's sandbox, a state and a record.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use anyhow::{Context, Result};
use davit_linux::error::found;
use davit_linux::file;
use davit_proto::bounded::weight;
use davit_proto::cri::{ContainerConfig, KeyValue};
use prost::Message;
use tokio::sync::{Semaphore, watch};

use super::announce::Progress;
use super::records::ContainerRecord;
use super::transition::transition;
use super::{Change, Node, Pod, State};
use crate::fault::require;
use crate::id::ContainerId;
use crate::log::Named;
use crate::memory::{Need, Share};
use crate::nri::View;
use crate::record::Version;
use crate::sandbox::{Cause, CpuMeter, Task};
use crate::storage::Root;
use crate::task::lock;
use crate::trace::Tracer;
use crate::{record, request};

pub struct Container {
    pub id: ContainerId,
    pub pod: Arc<Pod>,
    pub task: Task,
    pub root: Root,
    pub cpu: CpuMeter,
    pub is_debugger: bool,
    pub(super) trace: Tracer,
    pub(super) record_path: PathBuf,
    /// Held while it is started, updated, released or removed. A stop does without it.
    pub(super) lifecycle: tokio::sync::Mutex<Remains>,
    /// The stop signal goes once, however often the kubelet repeats StopContainer.
    pub(super) stop_signal_sent: AtomicBool,
    /// Set before a start asks for `lifecycle`.
    pub(super) start_asked: AtomicBool,
    pub(super) queued_updates: Arc<Semaphore>,
    pub(super) told: Progress,
    /// Why it may not run, if its image has failed.
    pub(super) condemned: OnceLock<String>,
    /// What plugins are shown of its spec, from its creation until its start or its first update.
    pub(super) view: Mutex<Option<Box<(View, Share)>>>,
    pub(super) availability: Mutex<super::checkpoint::Availability>,
    /// The state is added to it when it is saved.
    record: Mutex<ContainerRecord>,
    state: watch::Sender<State>,
    memory: Mutex<Share>,
    _named: Named,
}

/// How far the teardown has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Remains {
    All,
    Files,
    Nothing,
}

impl Container {
    /// It makes nothing yet.
    pub(super) fn new(
        node: &'static Node,
        id: ContainerId,
        pod: Arc<Pod>,
        mut record: ContainerRecord,
        memory: Share,
    ) -> Arc<Self> {
        let state = State::from_stored(record.state.take(), std::mem::take(&mut record.lost));
        let trace = pod.trace.of_container(&record.config);
        let name = record.config.metadata.as_ref().map_or("", |metadata| &metadata.name);
        Arc::new(Self {
            _named: pod.named.container(&id, name),
            is_debugger: !record.debugs.is_empty(),
            task: Task::new(&id, pod.sandbox.clone(), trace.clone()),
            root: Root::new(&node.storage, &id, record.created_at, &record.layers, trace.clone()),
            cpu: CpuMeter::default(),
            record_path: node.layout.container_record(&id),
            lifecycle: tokio::sync::Mutex::new(Remains::All),
            stop_signal_sent: AtomicBool::new(false),
            start_asked: AtomicBool::new(false),
            queued_updates: Semaphore::new(super::update::MAX_QUEUED).into(),
            told: Progress::default(),
            condemned: OnceLock::new(),
            view: Mutex::default(),
            availability: Mutex::default(),
            record: Mutex::new(record),
            state: watch::Sender::new(state),
            memory: Mutex::new(memory),
            id,
            pod,
            trace,
        })
    }

    /// About how much memory a container with this record takes.
    pub(super) fn weight(record: &ContainerRecord) -> usize {
        weight(record) + (2 << 10)
    }

    /// Takes the memory for its record as it now stands, and for so many bytes more.
    pub(super) fn make_room(&self, more: usize) -> Result<()> {
        let weight = Self::weight(&self.record()) + more;
        Ok(lock(&self.memory).grow_to(Need::Essential, weight)?)
    }

    pub fn record(&self) -> MutexGuard<'_, ContainerRecord> {
        lock(&self.record)
    }

    /// The name that only one container may have.
    pub(super) fn name(&self) -> String {
        request::container_name(&self.pod.id, &self.record().config)
    }

    /// Writes the record as it now stands. Only one caller at a time may. Blocks.
    pub(super) fn save(&self, step: &'static str) -> Result<()> {
        let mut record = self.record().clone();
        (record.state, record.lost) = self.state().to_stored();
        // An older davit would start it afresh.
        let version =
            if record.resumes && record.state.is_none() { Version::Second } else { Version::First };
        self.trace.step_here(step, || record::save(version, &self.record_path, &record))
    }

    /// Keeps the request's environment, which the record leaves out, where a reboot erases it. Blocks.
    pub(super) fn keep_environment(&self, envs: Vec<KeyValue>) -> Result<()> {
        if envs.is_empty() {
            return Ok(());
        }
        let bytes = ContainerConfig { envs, ..Default::default() }.encode_to_vec();
        file::replace(&self.environment_path(), &bytes, 0o600).context("write the environment")
    }

    /// The request as it came, but for changes to its limits. After a reboot it has no environment.
    pub fn config(&self) -> Result<ContainerConfig> {
        let kept = found(std::fs::read(self.environment_path())).context("read the environment")?;
        let envs = ContainerConfig::decode(&*kept.unwrap_or_default())?.envs;
        Ok(ContainerConfig { envs, ..self.record().config.clone() })
    }

    fn environment_path(&self) -> PathBuf {
        self.task.details(None).directory.join("environment")
    }

    /// Tells a later daemon that the container may no longer be as it was created. Blocks.
    pub(super) fn announce_start(&self) -> Result<()> {
        std::fs::File::create(self.start_mark()).map(drop).context("record the intent to start")
    }

    /// Blocks.
    pub(super) fn was_asked_to_start(&self) -> bool {
        self.start_mark().exists()
    }

    fn start_mark(&self) -> PathBuf {
        self.task.details(None).directory.join("starting")
    }

    /// Runs work on it that blocks, away from the threads that serve.
    pub(super) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let own = self.clone();
        crate::task::blocking(move || work(&own)).await
    }

    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    /// Whether a start has been asked for, of this daemon or perhaps of an earlier one.
    pub fn may_be_starting(&self) -> bool {
        self.start_asked.load(Ordering::SeqCst) || self.state() == State::Unknown
    }

    /// Resolves once its state is one that is wanted.
    pub async fn reaches(&self, wanted: impl FnMut(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(wanted).await;
    }

    /// Moves to another state if [`transition`] allows it, and tells of the changes.
    pub(super) fn advance(&self, to: State) {
        let mut changes = None;
        self.state.send_if_modified(|state| {
            changes = transition(state, &to);
            changes.inspect(|_| *state = to.clone()).is_some()
        });
        let (container, pod) = (&*self.id, &*self.pod.id);
        for &change in changes.unwrap_or_default() {
            match to.exit().filter(|_| change == Change::Stopped) {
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
        Ok(&self.task)
    }

    /// Output that could not be logged. While the container runs, only its sandbox knows.
    pub async fn dropped_log_bytes(&self) -> u64 {
        let live = async { self.running_task().ok()?.dropped_log_bytes().await }.await;
        live.or_else(|| Some(self.state().run()?.dropped_log_bytes)).unwrap_or(0)
    }
}
