//! A container from its start to its exit.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use davit_linux::signal::Signal;
use davit_proto::nri::Event;
use tokio::time::timeout;

use super::announce::Told;
use super::container::Remains;
use super::records::ContainerRecord;
use super::{Container, State};
use crate::fault::{Code, Fault, fault, is_shortage, persevere, report, require};
use crate::sandbox::{Cause, Exit};

/// How long a sandbox may take to tell of a container: of its exit after SIGKILL, the flush of the
/// log included, or of its start after a restart of ours.
const PATIENCE: Duration = Duration::from_secs(10);

/// How long a stop with little or no grace lets a start go on, before it takes that for hung.
const START_PATIENCE: Duration = Duration::from_secs(5);

/// The pause before a signal is sent again.
const RETRY: Duration = Duration::from_secs(1);

impl Container {
    pub async fn start(self: &Arc<Self>) -> Result<()> {
        let _pod_stays = self.pod.lifecycle.read().await;
        // A repeated call that finds the first still at work shares its outcome.
        let joined = matches!(self.state(), State::Created | State::Unknown);
        self.start_asked.store(true, Ordering::SeqCst);
        let remains = self.lifecycle.lock().await;
        let (id, state) = (&self.id, self.state());
        require!(*remains != Remains::Nothing, NotFound, "container {id} has been removed");
        require!(
            joined && state != State::Unknown,
            FailedPrecondition,
            "container {id} cannot be started: it is in {}",
            state.name()
        );
        if state == State::Created {
            self.pod.require_ready()?;
            if let Some(why) = self.condemned.get() {
                return Err(fault!(FailedPrecondition, "container {id} cannot be started: {why}"));
            }
            self.blocking(Self::announce_start).await?;
            self.launch().await?;
            tokio::spawn(self.clone().monitor(false));
        }
        let State::Exited(Exit { run: None, cause, .. }) = self.state() else { return Ok(()) };
        let message = format!("start container {id}: {}", cause.message());
        Err(Fault::error(Code::Unknown, cause.diagnosis(), message))
    }

    /// The start is held before the program runs only if a plugin wants a say in it.
    async fn launch(self: &Arc<Self>) -> Result<()> {
        let turn = self.pod.node.plugins.turn().await;
        let (is_held, mut arrivals) = (turn.wants(Event::StartContainer), turn.arrivals);
        drop(turn);
        let (ContainerRecord { config, log_path, resumes, .. }, task) =
            (self.record().clone(), &self.task);
        let state = if resumes {
            let leave =
                async { if is_held { self.ask_to_start(0, &mut arrivals).await } else { Ok(()) } };
            task.resume(&config, log_path, &self.root.images(), leave).await?
        } else if is_held {
            task.start_with_leave(&config, log_path, |pid| self.ask_to_start(pid, &mut arrivals))
                .await?
        } else {
            task.start(&config, log_path).await?
        };
        self.conclude_start(state, arrivals).await;
        Ok(())
    }

    /// Follows a started container to its exit, and then frees what only a running one needs.
    /// It `is_settled` if an earlier daemon has done [`Self::settle`].
    pub(super) async fn monitor(self: Arc<Self>, is_settled: bool) {
        if let Some(run) = self.state().running() {
            let follow = async {
                let mut state = self.task.wait(run).await;
                if let (State::Exited(exit), Some(why)) = (&mut state, self.condemned.get()) {
                    exit.cause = Cause::Lost(why.clone());
                }
                self.advance(state);
            };
            let settle = async { if is_settled { Ok(()) } else { self.settle().await } };
            let ((), settled, ()) = tokio::join!(follow, settle, self.discard_images());
            report(&self.id, "record the start", settled);
        } else {
            self.discard_images().await;
        }
        self.announce(Told::Stopped).await;
        persevere(&self.id, "clean up after the container", || self.release()).await;
    }

    /// After a start: every later container would have to copy and drop this one's mounts, so they
    /// leave the host's table.
    async fn settle(self: &Arc<Self>) -> Result<()> {
        let remains = self.lifecycle.lock().await;
        if *remains != Remains::All {
            return Ok(());
        }
        let settled = self.blocking(|own| {
            if !own.task.keeps_root() {
                own.trace.step_here("detach the root from the host", || own.root.detach())?;
            }
            own.save("record the start")
        });
        settled.await
    }

    /// After a restart: learns of a start that the earlier daemon may have asked for. Calls on the
    /// container wait for the answer, which a sound sandbox gives at once, but not for ever.
    pub(super) async fn find_out(self: Arc<Self>) {
        let mut turn = Some(self.lifecycle.lock().await);
        if !matches!(self.state(), State::Created | State::Unknown) {
            return;
        }
        let mut asking = pin!(self.task.find_out());
        let answer = match timeout(PATIENCE, &mut asking).await {
            Ok(answer) => answer,
            Err(_) => {
                self.advance(State::Unknown);
                turn.take();
                asking.await
            }
        };
        let state = match answer {
            None if self.state() == State::Unknown => self.task.orphaned(None).await,
            answer => answer.unwrap_or(State::Created),
        };
        self.advance(state.clone());
        if state != State::Created {
            tokio::spawn(self.clone().monitor(false));
        }
    }

    /// Stops the container if it runs. A start in flight is waited for, and ended if it hangs.
    pub async fn stop(self: &Arc<Self>, grace: Duration) -> Result<()> {
        let began = Instant::now();
        if self.state() == State::Created {
            let mut started = pin!(self.lifecycle.lock());
            if timeout(grace.max(START_PATIENCE), &mut started).await.is_err() {
                self.kill_until(started).await?;
            }
        }
        self.signal_and_wait(grace.saturating_sub(began.elapsed())).await?;
        // Before the reply, so that plugins have its CPUs back before its successor asks for some.
        if self.state().exit().is_some() {
            self.announce(Told::Stopped).await;
        }
        Ok(())
    }

    /// It holds no lock, so a later stop with less grace is not kept waiting.
    pub(super) async fn signal_and_wait(&self, grace: Duration) -> Result<()> {
        let is_still = |state: &State| matches!(state, State::Created | State::Exited(_));
        if is_still(&self.state()) {
            return Ok(());
        }
        self.cancel_dump();
        let ends_within = async |limit| timeout(limit, self.reaches(is_still)).await.is_ok();

        // A signal does not reach a container that is still starting, as an unknown one may be.
        let (began, known) = (Instant::now(), self.reaches(|state| *state != State::Unknown));
        if !grace.is_zero() && timeout(grace, known).await.is_ok() {
            while !self.send_stop_signal().await && began.elapsed() < grace {
                tokio::time::sleep(RETRY).await;
            }
            if ends_within(grace.saturating_sub(began.elapsed())).await {
                return Ok(());
            }
        }
        self.kill_until(self.reaches(is_still)).await
    }

    /// Returns false if a shortage kept it from being sent.
    async fn send_stop_signal(&self) -> bool {
        if self.state().running().is_none() || self.stop_signal_sent.swap(true, Ordering::Relaxed) {
            return true;
        }
        let stop = Signal::from_number(self.record().stop_signal).unwrap_or(Signal::TERM);
        let sent = self.trace.step("send the stop signal", self.task.signal(stop)).await;
        self.stop_signal_sent.store(sent.is_ok(), Ordering::Relaxed);
        let was_tried = !sent.as_ref().is_err_and(is_shortage);
        report(&self.id, "send the stop signal", sent);
        was_tried
    }

    /// A start in flight can outrun a kill, and a shortage can defeat one, so it is repeated.
    async fn kill_until(&self, ended: impl Future) -> Result<()> {
        let mut killed = self.kill().await;
        let again = async {
            loop {
                tokio::time::sleep(RETRY).await;
                killed = self.kill().await;
            }
        };
        let has_ended = tokio::select! {
            ended = timeout(PATIENCE, ended) => ended.is_ok(),
            never = again => never,
        };
        if has_ended {
            return Ok(());
        }
        let id = &self.id;
        killed.with_context(|| format!("kill container {id}"))?;
        Err(fault!(
            DeadlineExceeded,
            "container {id} was killed, but its exit was not reported within {PATIENCE:?}"
        ))
    }

    async fn kill(&self) -> Result<()> {
        let is_starting = self.state().running().is_none();
        let killed = self.trace.step("kill the container", self.task.signal(Signal::KILL)).await;
        if is_starting || killed.is_err() {
            report(&self.id, "kill the container through its shim", killed);
            self.task.kill_all().await?;
        }
        Ok(())
    }
}
