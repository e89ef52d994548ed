//! The daemon's side of a pod's shim: starting it, finding it again, calling it and ending it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use davit_linux::socket;
use davit_proto::shim::{Done, SERVICE};
use futures_util::future::select_all;
use prost::Message;
use tokio::net::UnixStream;
use ttrpc::asynchronous::Client;

use super::handlers::Handlers;
use super::keeper::{self, CONTROL, DEADLINE, Listed, Run, SESSIONS};
use crate::fault::fault;
use crate::host;
use crate::task::{self, lock};

/// The deadline of calls that a healthy shim answers at once.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Shim {
    dir: PathBuf,
    /// The shim, then the reaper if the pod has one.
    processes: Vec<Process>,
    /// False if the reaper had gone when the shim was found.
    whole: bool,
    client: std::sync::Mutex<Option<Client>>,
    /// The generation of the daemon's runtime that it was last given, or 0.
    pub offered_runtime: tokio::sync::Mutex<u64>,
    /// [`Self::death`], once that is final.
    ending: OnceLock<Option<String>>,
}

impl Shim {
    /// Has `davit-runtime pod`, given `flags`, make `dir`, the pod's namespaces and its shim.
    pub async fn start(
        handlers: &'static Handlers,
        dir: &Path,
        pod: &str,
        flags: Vec<OsString>,
        own_network: bool,
    ) -> Result<Self> {
        let (pod, generation) = (OsString::from(pod), handlers.generation());
        let command = move || {
            let mut args: Vec<OsString> = vec!["davit-runtime".into(), "pod".into()];
            args.extend(flags.into_iter().chain([host::shim_path()?.into(), pod]));
            Ok((handlers.own_runtime()?, args))
        };
        let listed = Run { dir: dir.into(), own_network }.finish(command).await?;
        Self::new(dir, listed, generation).context("the shim has exited")
    }

    /// The shim that was started in `dir`, if it still runs. Blocks.
    pub fn find(dir: &Path) -> Result<Option<Self>> {
        Ok(Self::new(dir, keeper::find(dir)?, 0))
    }

    /// As [`Self::find`], after waiting for a start that an earlier daemon left in flight.
    pub async fn find_settled(dir: &Path) -> Result<Option<Self>> {
        Ok(Self::new(dir, keeper::find_settled(dir, DEADLINE * 5 / 4).await?, 0))
    }

    fn new(dir: &Path, listed: Listed, generation: u64) -> Option<Self> {
        listed.first()?.as_ref()?;
        Some(Self {
            dir: dir.into(),
            whole: listed.iter().all(Option::is_some),
            processes: listed.into_iter().flatten().collect(),
            client: Default::default(),
            offered_runtime: generation.into(),
            ending: OnceLock::new(),
        })
    }

    pub fn pids(&self) -> Vec<i32> {
        self.processes.iter().map(Process::pid).collect()
    }

    pub fn pid(&self) -> Option<i32> {
        self.processes.first().map(Process::pid)
    }

    pub fn is_alive(&self) -> bool {
        self.processes.first().is_some_and(|shim| !shim.has_exited())
    }

    /// Resolves when the shim or the reaper dies. Either way the pod can start nothing more.
    pub async fn broken(&self) {
        if self.whole {
            select_all(self.processes.iter().map(|process| Box::pin(process.exited()))).await;
        }
    }

    /// How the shim or the reaper has ended, unless both run or we killed them.
    pub fn death(&self) -> Option<String> {
        let tell = |name, process: &Process| match process.ending() {
            Ok(Some(ending)) => format!("the {name} {ending}"),
            _ => format!("the {name} has ended, and only the daemon that started it could say how"),
        };
        match (self.ending.get(), &self.processes[..]) {
            (Some(ending), _) => ending.clone(),
            (_, [shim, ..]) if shim.has_exited() => {
                self.ending.get_or_init(|| Some(tell("shim", shim))).clone()
            }
            (_, [_, reaper]) if reaper.has_exited() => Some(tell("reaper", reaper)),
            _ => None,
        }
    }

    /// Kills the shim and the reaper, and waits for both.
    pub async fn kill(&self) -> Result<()> {
        // Reaping it loses its exit code.
        let death = self.death();
        self.ending.get_or_init(|| death);
        self.processes.iter().for_each(|process| drop(process.signal(Signal::KILL)));
        for process in &self.processes {
            let exited = tokio::time::timeout(PATIENCE * 2, process.exited()).await;
            exited.with_context(|| format!("process {} of the pod does not die", process.pid()))?;
            // After a restart it is no longer our child.
            let _ = process.reap();
        }
        lock(&self.client).take();
        Ok(())
    }

    /// A connection for one exec or attach.
    pub async fn open_session(&self) -> Result<UnixStream> {
        self.connect(SESSIONS).await
    }

    async fn connect(&self, name: &str) -> Result<UnixStream> {
        let path = self.dir.join(name);
        let connected = task::blocking(move || Ok(socket::connect(&path)?)).await;
        Ok(UnixStream::from_std(connected.context("connect to the pod's shim")?)?)
    }

    /// The connection that all calls share.
    pub async fn client(&self) -> Result<Client> {
        if let Some(client) = lock(&self.client).clone() {
            return Ok(client);
        }
        let connection = self.connect(CONTROL).await?;
        Ok(lock(&self.client).get_or_insert_with(|| Client::new(connection.into())).clone())
    }

    pub async fn call_promptly(&self, method: &str, request: &impl Message) -> Result<()> {
        let reply = tokio::time::timeout(PATIENCE, self.call::<Done>(method, request)).await;
        reply.map_err(|_| anyhow!("the pod's shim did not answer within {PATIENCE:?}"))?.map(drop)
    }

    /// `None` if the shim knows no such container.
    pub async fn call<R: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
    ) -> Result<Option<R>> {
        ensure!(self.is_alive(), "the pod's shim has exited");
        let client = self.client().await?;
        let request = ttrpc::Request {
            service: SERVICE.into(),
            method: method.into(),
            payload: request.encode_to_vec(),
            ..Default::default()
        };
        match client.request(request).await {
            Ok(response) => Ok(Some(R::decode(response.payload.as_slice())?)),
            Err(ttrpc::Error::RpcStatus(status)) if status.code() == ttrpc::Code::NOT_FOUND => {
                Ok(None)
            }
            Err(ttrpc::Error::RpcStatus(status)) if status.code() == ttrpc::Code::UNIMPLEMENTED => {
                Err(fault!(Unimplemented, "the pod's shim is too old for {method}"))
            }
            Err(ttrpc::Error::RpcStatus(status)) => bail!("{}", status.message),
            Err(error) => {
                lock(&self.client).take();
                Err(error).context("call the pod's shim")
            }
        }
    }
}
