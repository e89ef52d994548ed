//! A container from its start to its removal.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use davit_linux::cgroup::Cgroup;
use davit_linux::failure;
use davit_linux::signal::Signal;
use davit_proto::cri::{ContainerEventType, ContainerState};
use davit_proto::shim::{Exit, StartRequest, Status};
use tokio::time::timeout;

use super::{AWAIT_CLIENT, Container, Remains, state_of};
use crate::fault::{report, require};
use crate::id::Id;
use crate::layout::{self, text};
use crate::node::Node;
use crate::task::{self, lock};

/// How long an exit may take after SIGKILL, the flush of the log included.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

impl Node {
    pub async fn start_container(self: &Arc<Self>, container: &Arc<Container>) -> Result<()> {
        let _pod_stays = container.pod.lifecycle.read().await;
        // A repeated call that finds the first still at work shares its outcome.
        let joined = container.state() == ContainerState::ContainerCreated;
        let remains = container.lifecycle.lock().await;
        require!(
            *remains != Remains::Nothing,
            NotFound,
            "container {} has been removed",
            container.id
        );
        let state = container.state();
        require!(
            joined,
            FailedPrecondition,
            "container {} cannot be started: it is in {}",
            container.id,
            state.as_str_name()
        );
        if state == ContainerState::ContainerCreated {
            let request = self.start_request(container)?;
            let shim = container.pod.ready_shim()?;
            let start =
                || container.trace.step("start the container", shim.start_container(&request));
            let mut started = start().await;
            if started.is_err() && shim.is_alive() {
                // The connection broke, perhaps after the shim had acted. It starts nothing twice.
                report(&container.id, "reach the shim, and will try once more", started);
                started = start().await;
            }
            match started {
                Ok(status) => {
                    container.trace.runtime_steps(&status);
                    self.publish(container, status, "");
                }
                Err(error) => {
                    self.give_up_on(container, &davit_linux::error::describe(&error)).await
                }
            }
            self.monitor(container);
        }
        let record = container.record();
        match record
            .status
            .as_ref()
            .and_then(|status| status.exit.as_ref().filter(|_| status.pid == 0))
        {
            Some(exit) => {
                bail!("start container {}: {}{}", container.id, exit.start_error, record.lost)
            }
            None => Ok(()),
        }
    }

    fn start_request(&self, container: &Container) -> Result<StartRequest> {
        let handler = self.handlers.get(&container.pod.record().handler)?;
        let record = container.record();
        Ok(StartRequest {
            id: container.id.to_string(),
            bundle: text(&container.bundle),
            runtime: handler.program_for_shim(),
            runtime_root: text(&handler.root),
            cgroup: text(&container.cgroup),
            log_path: record.log_path.clone(),
            terminal: record.config.tty,
            stdin: record.config.stdin,
            stdin_once: record.config.stdin_once,
            await_client: record.log_path.is_empty()
                && record.config.annotations.contains_key(AWAIT_CLIENT),
        })
    }

    /// Makes a new status visible. An exit is final.
    pub fn publish(&self, container: &Container, status: Status, lost: &str) {
        // The steps belong to the trace, and are not recorded.
        let status = Status { steps: Vec::new(), ..status };
        let (before, started, exit) = (container.state(), status.pid != 0, status.exit.clone());
        let changed = container.record.send_if_modified(|record| {
            let open = state_of(record) != ContainerState::ContainerExited
                && record.status.as_ref() != Some(&status);
            if open {
                (record.status, record.lost) = (Some(status), lost.into());
            }
            open
        });
        if changed && started && before == ContainerState::ContainerCreated {
            tracing::info!(
                container = &*container.id,
                pod = &*container.pod.id,
                "container started"
            );
            self.events.publish(
                ContainerEventType::ContainerStartedEvent,
                &container.id,
                &container.pod,
            );
        }
        if let Some(exit) = exit.filter(|_| changed) {
            tracing::info!(
                container = &*container.id,
                pod = &*container.pod.id,
                code = exit.code,
                oom_killed = exit.oom_killed,
                "container exited"
            );
            self.events.publish(
                ContainerEventType::ContainerStoppedEvent,
                &container.id,
                &container.pod,
            );
        }
    }

    /// Reports a container whose shim cannot, once it is certain that nothing of it still runs.
    async fn give_up_on(&self, container: &Container, why: &str) {
        tracing::warn!(
            container = &*container.id,
            pod = &*container.pod.id,
            why,
            "giving up on the container"
        );
        if !container.pod.shim.get().is_some_and(crate::shim::Shim::is_alive) {
            report(&container.id, "kill the runtime", self.end_runtime_calls(&container.pod).await);
        }
        let cgroup = container.cgroup.clone();
        report(
            &container.id,
            "kill the container",
            task::blocking(move || Cgroup::destroy(&cgroup)).await,
        );
        self.publish_last_known(container, why);
    }

    /// Publishes the exit that the shim recorded, or else an unknown one.
    pub fn publish_last_known(&self, container: &Container, why: &str) {
        let known = Status::load(&container.bundle)
            .or_else(|| container.record().status.clone())
            .unwrap_or_default();
        if known.exit.is_some() {
            return self.publish(container, known, "");
        }
        let exit = Exit { code: 255, finished_at: davit_linux::clock::now(), ..Exit::default() };
        self.publish(container, Status { exit: Some(exit), ..known }, why);
    }

    /// Follows a started container to its exit, and then frees what only a running one needs.
    pub fn monitor(self: &Arc<Self>, container: &Arc<Container>) {
        let (node, container) = (self.clone(), container.clone());
        tokio::spawn(async move {
            if container.state() == ContainerState::ContainerRunning {
                let (_, settled) = tokio::join!(node.follow(&container), settle(&container));
                report(&container.id, "record the start", settled);
            }
            report(
                &container.id,
                "clean up after the container",
                node.release_container(&container).await,
            );
        });
    }

    /// After a restart: learns of a start that the shim was asked for but had not yet recorded.
    pub fn ask_after(self: &Arc<Self>, container: &Arc<Container>) {
        let (node, container) = (self.clone(), container.clone());
        tokio::spawn(async move {
            let _turn = container.lifecycle.lock().await;
            let Some(shim) = container
                .pod
                .shim
                .get()
                .filter(|_| container.state() == ContainerState::ContainerCreated)
            else {
                return;
            };
            if let Ok(Ok(Some(status))) =
                timeout(KILL_PATIENCE, shim.state(text(&container.bundle))).await
            {
                node.publish(&container, status, "");
                node.monitor(&container);
            }
        });
    }

    async fn follow(&self, container: &Container) {
        // A connection may break while the shim lives, as when descriptors run out.
        while let Some(shim) = container.pod.shim.get().filter(|shim| shim.is_alive()) {
            match shim.wait(text(&container.bundle)).await {
                Ok(Some(status)) => return self.publish(container, status, ""),
                Ok(None) => break,
                Err(_) => drop(timeout(Duration::from_secs(1), shim.broken()).await),
            }
        }
        self.give_up_on(container, "the pod's shim died, so the container was killed").await;
    }

    /// Waits out a start in flight, and stops the container if it runs.
    pub async fn stop_container(&self, container: &Container, grace: Duration) -> Result<()> {
        if container.state() == ContainerState::ContainerCreated {
            drop(container.lifecycle.lock().await);
        }
        self.signal_and_wait(container, grace).await
    }

    /// It holds no lock, so a later stop with less grace is not kept waiting.
    pub async fn signal_and_wait(&self, container: &Container, grace: Duration) -> Result<()> {
        if container.state() != ContainerState::ContainerRunning {
            return Ok(());
        }
        let signal = async |step, signal| {
            let shim = container.pod.shim.get().context("the pod has no shim")?;
            container.trace.step(step, shim.signal(text(&container.bundle), signal)).await
        };
        let mut updates = container.record.subscribe();
        let mut exits_within = async |limit| {
            timeout(
                limit,
                updates.wait_for(|record| state_of(record) == ContainerState::ContainerExited),
            )
            .await
            .is_ok()
        };

        if !grace.is_zero() {
            if !container.stop_signal_sent.swap(true, Ordering::Relaxed) {
                let stop =
                    Signal::from_number(container.record().stop_signal).unwrap_or(Signal::TERM);
                let sent = signal("send the stop signal", stop).await;
                container.stop_signal_sent.store(sent.is_ok(), Ordering::Relaxed);
                report(&container.id, "send the stop signal", sent);
            }
            if exits_within(grace).await {
                return Ok(());
            }
        }
        if let failed @ Err(_) = signal("kill the container", Signal::KILL).await {
            report(&container.id, "kill the container through its shim", failed);
            // The shim is dead or frozen. The kernel can do without it.
            Cgroup::open(&container.cgroup).ok().map(|cgroup| cgroup.kill());
        }
        require!(
            exits_within(KILL_PATIENCE).await,
            DeadlineExceeded,
            "container {} was killed, but its exit was not reported within {KILL_PATIENCE:?}",
            container.id
        );
        Ok(())
    }

    /// Kills what is left, and frees the cgroup, the runtime's state and the mounts.
    pub async fn release_container(&self, container: &Container) -> Result<()> {
        let mut remains = container.lifecycle.lock().await;
        if *remains != Remains::All {
            return Ok(());
        }
        self.delete_runtime_state(container).await;
        let (cgroup, bundle) = (container.cgroup.clone(), container.bundle.clone());
        let free = move || Cgroup::destroy(&cgroup).and_then(|()| layout::unmount_entries(&bundle));
        container.trace.blocking_step("remove the container's cgroup and mounts", free).await?;
        self.publish_last_known(container, "the pod was stopped, and no exit was reported");
        // A full disk must not keep it from stopping. Until a reboot the shim's copy serves.
        report(&container.id, "record the exit", container.save("record the exit").await);
        *remains = Remains::Files;
        Ok(())
    }

    /// A failure must not keep a container from stopping. Its removal tries again.
    async fn delete_runtime_state(&self, container: &Container) {
        const STEP: &str = "delete the runtime's state";
        let handler = self.handlers.get(&container.pod.record().handler);
        if let Some(handler) = handler.ok().filter(|handler| handler.knows(&container.id)) {
            report(
                &container.id,
                STEP,
                container.trace.step(STEP, handler.delete(&container.id)).await,
            );
        }
    }

    pub async fn remove_container(self: &Arc<Self>, container: &Arc<Container>) -> Result<()> {
        report(
            &container.id,
            "stop the container",
            self.stop_container(container, Duration::ZERO).await,
        );
        self.release_container(container).await?;
        let mut remains = container.lifecycle.lock().await;
        if *remains == Remains::Nothing {
            return Ok(());
        }
        self.delete_runtime_state(container).await;
        let (node, id) = (self.clone(), container.id.clone());
        container
            .trace
            .blocking_step("delete the container's files", move || node.delete_container_files(&id))
            .await?;
        *remains = Remains::Nothing;
        self.dropped_by_removed.fetch_add(container.dropped_log_bytes().await, Ordering::Relaxed);
        lock(&container.leases).clear();
        self.container_names.release(&container.name(), &container.id).await;
        self.containers.remove(&container.id);
        container.pod.disown(container);
        self.events.publish(
            ContainerEventType::ContainerDeletedEvent,
            &container.id,
            &container.pod,
        );
        Ok(())
    }

    /// The record goes first, so that a crash leaves a directory that recovery sweeps away.
    pub fn delete_container_files(&self, id: &Id) -> Result<()> {
        layout::remove_file(&self.layout.container_record(id))?;
        // What a runtime has twice failed to delete.
        self.handlers
            .all()
            .try_for_each(|(_, handler)| layout::remove(&handler.root.join(&**id)))?;
        failure::point("before 'delete the bundle'")?;
        layout::remove(&self.layout.bundle(id))?;
        failure::point("before 'delete the writable layer'")?;
        davit_rootdir::remove_tree(&self.layout.container_dir(id))
            .context("delete the writable layer")
    }
}

/// After a start: the container has its own copies of its mounts. Every later container would
/// have to copy and drop ours, so they leave the host's table.
async fn settle(container: &Container) -> Result<()> {
    let remains = container.lifecycle.lock().await;
    if *remains != Remains::All {
        return Ok(());
    }
    let bundle = container.bundle.clone();
    container
        .trace
        .blocking_step("detach the root from the host", move || layout::unmount_entries(&bundle))
        .await?;
    container.save("record the start").await
}
