//! Having the shim start a container. After an error nothing was tried. A start that was tried and
//! failed is reported as an exit.
//!
//! A start has no deadline, as it may be slow. Stopping the pod ends one that hangs.

use std::path::Path;

use anyhow::{Context, Result};
use davit_linux::clock;
use davit_linux::error::describe;
use davit_proto::cri::ContainerConfig;
use davit_proto::shim::{HOLD, PROCEED, START_IN_SCOPE, StartRequest, Status, Verdict};
use prost::Message;

use super::Task;
use super::checkpoint::restore_flags;
use super::{Cause, Exit, State};
use crate::fault::{Code, Fault, report};
use crate::request::{AWAIT_CLIENT, ROTATE_LOG};
use crate::text::text;
use crate::trace::Tracer;

const STEP: &str = "start the container";

impl Task {
    pub async fn start(&self, config: &ContainerConfig, log_path: String) -> Result<State> {
        let request = self.start_request(config, log_path).await?;
        Ok(self.conclude(self.start_at_once(&request).await).await)
    }

    /// Holds the first process back from its program while `ask` is given its pid. An error from
    /// that fails the start.
    pub async fn start_with_leave<F: Future<Output = Result<()>>>(
        &self,
        config: &ContainerConfig,
        log_path: String,
        ask: impl FnOnce(i32) -> F,
    ) -> Result<State> {
        let request = self.start_request(config, log_path).await?;
        let started = match self.insist("create the first process", HOLD, &request).await {
            Ok(Status { pid, exit: None, .. }) => {
                let refusal = ask(pid).await.err().as_ref().map(describe).unwrap_or_default();
                let step = if refusal.is_empty() { STEP } else { "kill the refused process" };
                self.insist(step, PROCEED, &Verdict { bundle: request.bundle, refusal }).await
            }
            Err(error) if is_too_old(&error) => {
                tracing::warn!(
                    container = &*self.id,
                    "the pod's shim is too old to give plugins a pid"
                );
                if let Err(refusal) = ask(0).await {
                    return Ok(refused(&refusal));
                }
                self.start_at_once(&request).await
            }
            failed => failed,
        };
        Ok(self.conclude(started).await)
    }

    /// Starts it from CRIU's `images`. Its processes have no pid before they run, so any `leave`
    /// is awaited first.
    pub async fn resume(
        &self,
        config: &ContainerConfig,
        log_path: String,
        images: &Path,
        leave: impl Future<Output = Result<()>>,
    ) -> Result<State> {
        let request = self.start_request(config, log_path).await?;
        let request = StartRequest { restore: restore_flags(images), ..request };
        if let Err(refusal) = leave.await {
            return Ok(refused(&refusal));
        }
        Ok(self.conclude(self.start_at_once(&request).await).await)
    }

    async fn start_request(
        &self,
        config: &ContainerConfig,
        log_path: String,
    ) -> Result<StartRequest> {
        let (handler, shim) = (self.handler()?, self.shim()?);
        if shim.is_alive() {
            shim.client().await?;
            self.sandbox.offer_runtime().await;
        }
        Ok(StartRequest {
            id: self.id.to_string(),
            bundle: text(&self.bundle),
            runtime: handler.program_for_shim().await,
            runtime_root: text(&handler.root),
            cgroup: text(self.cgroup.as_ref().context("the container has no cgroup")?),
            await_client: log_path.is_empty() && config.annotations.contains_key(AWAIT_CLIENT),
            log_path,
            terminal: config.tty,
            stdin: config.stdin,
            stdin_once: config.stdin_once,
            scope: self.sandbox.placement().has_scopes(),
            max_log_line: self.sandbox.all.max_log_line,
            rotate_log: config.annotations.contains_key(ROTATE_LOG),
            restore: Vec::new(),
        })
    }

    async fn start_at_once(&self, request: &StartRequest) -> Result<Status> {
        self.insist(STEP, if request.scope { START_IN_SCOPE } else { "Start" }, request).await
    }

    /// The connection may break, perhaps after the shim has acted. It does nothing twice.
    async fn insist(
        &self,
        step: &'static str,
        method: &str,
        request: &impl Message,
    ) -> Result<Status> {
        let shim = self.shim()?;
        let call =
            async || shim.call(method, request).await?.context("the shim lost the container");
        match self.trace.step(step, call()).await {
            Err(error) if shim.is_alive() && !is_too_old(&error) => {
                report::<()>(&self.id, "reach the shim, and will try once more", Err(error));
                self.trace.step(step, call()).await
            }
            outcome => outcome,
        }
    }

    async fn conclude(&self, started: Result<Status>) -> State {
        match started.inspect(|status| trace_runtime_steps(status, &self.trace)) {
            Ok(status) => self.hear(Some(status), true),
            Err(error) => self.give_up(None, &describe(&error)).await,
        }
    }
}

fn refused(refusal: &anyhow::Error) -> State {
    let (finished_at, cause) = (clock::now(), Cause::StartFailed(describe(refusal)));
    State::Exited(Exit { run: None, code: 128, finished_at, cause })
}

fn is_too_old(error: &anyhow::Error) -> bool {
    Fault::from(error).code == Code::Unimplemented
}

/// What the runtime did within a start that has just ended. If that failed, so did its last step.
fn trace_runtime_steps(status: &Status, trace: &Tracer) {
    let error = status.exit.as_ref().map(|exit| &*exit.start_error).filter(|why| !why.is_empty());
    let ends = status.steps.iter().skip(1).map(|next| (next.began_at, None));
    for (step, (ended, error)) in status.steps.iter().zip(ends.chain([(clock::now(), error)])) {
        trace.past_part(&step.name, step.began_at, ended, error);
    }
}
