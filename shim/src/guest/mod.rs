//! A sandboxed runtime that has the pod's containers. Their processes are not our children, so it
//! must be asked to start them, to signal them and to tell of their exits.
//!
//! Its first container is the sandbox container. When that ends, or the runtime loses track of any
//! container, the guest is lost: all of it is killed, and every container ends for that reason.

mod foreign;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use async_trait::async_trait;
use davit_linux::cgroup::Cgroup;
use davit_linux::clock;
use davit_linux::error::describe;
use davit_linux::signal::Signal;
use davit_proto::shim::report::Report;
use davit_proto::shim::sandbox_request::Kind;
use davit_proto::shim::session::Descriptors;
use davit_proto::shim::{Exit, StartRequest, Streams};
use tokio::sync::watch;
use tokio::time::timeout;

use self::foreign::Foreign;
use crate::command::Started;
use crate::hold::Hold;
use crate::runtime::Runtime;
use crate::runtime::runsc::Runsc;
use crate::spare;

/// How long a call may take that a sound runtime answers at once.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// How long an exit waits for the runtime to delete the container, which then goes on unwatched.
const DELETION: Duration = Duration::from_secs(5);

/// How long a container that its runtime has lost waits to hear that the whole sandbox has ended.
const AFTERMATH: Duration = Duration::from_secs(2);

/// One way of speaking to a sandboxed runtime.
#[async_trait]
pub trait Driver: Send + Sync {
    /// Returns the pid that stands for the container on the host. Whatever becomes of this call,
    /// [`Self::delete`] follows.
    async fn start(
        self: Arc<Self>,
        container: &StartRequest,
        streams: Streams,
        hold: Option<&Hold>,
        report: &mut Report,
    ) -> Result<(i32, Descriptors)>;

    /// Resolves once all the container's processes have been killed, to the first one's end.
    async fn wait(&self, container: &StartRequest) -> Result<Ending>;

    async fn signal(&self, container: &StartRequest, signal: Signal) -> Result<()>;

    /// Leaves nothing of a container, however far its start came.
    async fn delete(&self, container: &StartRequest) -> Result<()>;

    async fn exec(
        self: Arc<Self>,
        container: &StartRequest,
        process: Vec<u8>,
        streams: Streams,
        report: &mut Report,
    ) -> Result<Started>;

    /// Makes a call of containerd's Task service.
    async fn relay(&self, _: &StartRequest, method: &str, _request: Vec<u8>) -> Result<Vec<u8>> {
        bail!("this runtime has no shim that could answer {method}")
    }
}

pub struct Ending {
    pub code: i32,
    pub oom_killed: bool,
}

pub struct Guest {
    driver: Arc<dyn Driver>,
    sandbox: StartRequest,
    shared_cgroup: Option<PathBuf>,
    loss: watch::Sender<Option<Loss>>,
}

#[derive(Clone)]
enum Loss {
    OutOfMemory,
    Because(String),
}

impl Guest {
    pub fn new(runtime: Arc<Runtime>, sandbox: &StartRequest, kind: Kind) -> Self {
        let (driver, shared_cgroup): (Arc<dyn Driver>, _) = match kind {
            Kind::Runsc(runsc) => {
                (Arc::new(Runsc::new(runtime, sandbox, runsc.flags)), Some(runsc.cgroup.into()))
            }
            Kind::Shim(shim) => (Arc::new(Foreign::new(runtime, sandbox, shim)), None),
        };
        Self { driver, sandbox: sandbox.clone(), shared_cgroup, loss: Default::default() }
    }

    pub fn is_sandbox(&self, container: &StartRequest) -> bool {
        container.id == self.sandbox.id
    }

    /// The one cgroup that holds all its containers, if they have none of their own.
    pub fn shared_cgroup(&self) -> Option<&Path> {
        self.shared_cgroup.as_deref()
    }

    pub async fn start(
        &self,
        container: &StartRequest,
        streams: Streams,
        hold: Option<&Hold>,
        report: &mut Report,
    ) -> Result<(i32, Descriptors)> {
        self.unless_lost(self.driver.clone().start(container, streams, hold, report)).await
    }

    pub async fn exec(
        &self,
        container: &StartRequest,
        process: Vec<u8>,
        streams: Streams,
        report: &mut Report,
    ) -> Result<Started> {
        self.unless_lost(self.driver.clone().exec(container, process, streams, report)).await
    }

    pub async fn signal(&self, container: &StartRequest, signal: Signal) -> Result<()> {
        promptly(self.driver.signal(container, signal)).await
    }

    pub async fn relay(
        &self,
        to: &StartRequest,
        method: &str,
        request: Vec<u8>,
    ) -> Result<Vec<u8>> {
        promptly(self.driver.relay(to, method, request)).await
    }

    pub async fn wait(&self, container: &StartRequest) -> Exit {
        let ended = self.unless_lost(self.driver.wait(container)).await;
        let exit = Exit { finished_at: clock::now(), ..Exit::default() };
        let error = match ended {
            Ok(Ending { code, oom_killed }) => return Exit { code, oom_killed, ..exit },
            Err(error) => error,
        };
        if !self.is_sandbox(container) {
            let _ = timeout(AFTERMATH, self.lost()).await;
        }
        self.lose(Loss::Because(describe(&error)));
        match self.lost().await {
            Loss::OutOfMemory => {
                Exit { code: 128 + Signal::KILL.number(), oom_killed: true, ..exit }
            }
            Loss::Because(lost) => Exit { code: 255, lost, ..exit },
        }
    }

    /// After a container's exit and its last output, or after its failure to start.
    pub async fn part_with(&self, container: &StartRequest, exit: &mut Exit) {
        let was_lost = self.loss.borrow().is_some();
        if self.is_sandbox(container) {
            self.lose(match exit.oom_killed {
                true => Loss::OutOfMemory,
                false => Loss::Because(format!("the pod's sandbox ended with code {}", exit.code)),
            });
        }
        let (driver, container) = (self.driver.clone(), container.clone());
        let deletion = tokio::spawn(async move { driver.delete(&container).await });
        if let Ok(Ok(Err(error))) = timeout(DELETION, deletion).await
            && !was_lost
        {
            exit.warnings.push(format!("cannot delete the container: {}", describe(&error)));
        }
    }

    /// Only the first cause counts. If the kill fails, the daemon's follows.
    fn lose(&self, loss: Loss) {
        let _ = spare::with(|| Cgroup::kill_at(self.sandbox.cgroup.as_ref()));
        self.loss.send_modify(|known| _ = known.get_or_insert(loss));
    }

    async fn lost(&self) -> Loss {
        let loss = self.loss.subscribe().wait_for(Option::is_some).await.map(|loss| loss.clone());
        let Ok(Some(loss)) = loss else { return std::future::pending().await };
        loss
    }

    async fn unless_lost<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            loss = self.lost() => Err(match loss {
                Loss::OutOfMemory => anyhow!("the pod's sandbox ran out of memory"),
                Loss::Because(why) => anyhow!(why),
            }),
            done = work => done,
        }
    }
}

pub async fn promptly<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = timeout(PATIENCE, call).await.ok();
    answer.with_context(|| format!("the pod's sandbox did not answer within {PATIENCE:?}"))?
}
