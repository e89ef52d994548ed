//! The daemon's side of a pod's shim: starting it, finding it again, calling it and ending it.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use davit_linux::error::found;
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use davit_linux::socket;
use davit_linux::spawn::Spawn;
use davit_proto::shim::{Done, SERVICE};
use futures_util::future::select_all;
use prost::Message;
use rustix::process::{Pid, WaitOptions};
use tokio::net::UnixStream;
use ttrpc::asynchronous::Client;

use super::handlers::Handlers;
use crate::host;
use crate::task::{self, lock};

const CONTROL: &str = "control.sock";
const SESSIONS: &str = "sessions.sock";
/// The pids and start times of the shim and the reaper, written by the program that starts them.
const PIDS: &str = "pids";
const LOG: &str = "shim.log";

/// The deadline of calls that a healthy shim answers at once.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Shim {
    dir: PathBuf,
    /// The shim, then the reaper if the pod has one.
    processes: Vec<Process>,
    /// False if the reaper had gone when the shim was found.
    whole: bool,
    client: std::sync::Mutex<Option<Client>>,
}

impl Shim {
    /// Has `davit-runtime pod`, given `flags`, make the pod's namespaces and start its shim.
    /// The sockets listen from before that, so there is no readiness to wait for.
    pub async fn start(
        handlers: &Handlers,
        dir: &Path,
        pod: &str,
        flags: Vec<OsString>,
        own_network: bool,
    ) -> Result<Self> {
        let (control, sessions) =
            (socket::listen(&dir.join(CONTROL))?, socket::listen(&dir.join(SESSIONS))?);
        let (null, pids, log) =
            (File::open("/dev/null")?, File::create(dir.join(PIDS))?, File::create(dir.join(LOG))?);
        // The helper inherits this lock, so a later daemon can wait for one that is still at work.
        pids.lock()?;
        let mut args: Vec<OsString> = vec!["davit-runtime".into(), "pod".into()];
        args.extend(flags);
        args.extend([host::shim_path()?.into(), pod.into()]);
        let program = handlers.own_runtime()?;
        let runtime = File::open(&program)?;
        let host_network = own_network.then(|| File::open("/proc/self/ns/net")).transpose()?;
        let mut fds = vec![
            null.as_fd(),
            pids.as_fd(),
            log.as_fd(),
            control.as_fd(),
            sessions.as_fd(),
            runtime.as_fd(),
        ];
        fds.extend(host_network.as_ref().map(AsFd::as_fd));
        let spawn = Spawn { program: &program, args: &args, env: &task::environment(), fds: &fds };
        let helper = Process::open(spawn.start().context("run davit-runtime")?)?;

        helper.exited().await;
        let (code, shim) = (helper.reap()?, Self::find(dir)?);
        if code != 0 || shim.is_none() {
            // What it started and then killed is ours to reap, and is still in its process group.
            let group = Pid::from_raw(helper.pid()).context("no pid")?;
            task::blocking(move || {
                while rustix::process::waitpgid(group, WaitOptions::empty()).is_ok() {}
                Ok(())
            })
            .await?;
            bail!(
                "{}",
                std::fs::read_to_string(dir.join(LOG))?
                    .trim()
                    .trim_start_matches("davit-runtime: ")
            );
        }
        shim.context("the shim has exited")
    }

    /// The shim that was started in `dir`, if it still runs.
    pub fn find(dir: &Path) -> Result<Option<Self>> {
        let mut listed = Vec::new();
        for line in found(std::fs::read_to_string(dir.join(PIDS)))?.unwrap_or_default().lines() {
            let numbers = line
                .split_once(' ')
                .and_then(|(pid, time)| Some((pid.parse().ok()?, time.parse().ok()?)));
            listed.push(
                numbers
                    .map(|(pid, start_time)| Process::find(pid, start_time))
                    .transpose()?
                    .flatten(),
            );
        }
        let (runs, whole) =
            (listed.first().is_some_and(Option::is_some), listed.iter().all(Option::is_some));
        let processes = listed.into_iter().flatten().collect();
        Ok(runs.then(|| Self { dir: dir.into(), processes, whole, client: Default::default() }))
    }

    /// As [`Self::find`], after waiting for a start that an earlier daemon left in flight.
    pub fn find_settled(dir: &Path) -> Result<Option<Self>> {
        found(File::open(dir.join(PIDS)))?.map(|pids| pids.lock()).transpose()?;
        Self::find(dir)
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

    /// Kills the shim and the reaper, and waits for both.
    pub async fn kill(&self) -> Result<()> {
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
    pub fn open_session(&self) -> Result<UnixStream> {
        self.connect(SESSIONS)
    }

    fn connect(&self, name: &str) -> Result<UnixStream> {
        Ok(UnixStream::from_std(
            socket::connect(&self.dir.join(name)).context("connect to the pod's shim")?,
        )?)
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
        let client = match &mut *lock(&self.client) {
            Some(client) => client.clone(),
            empty => empty.insert(Client::new(self.connect(CONTROL)?.into())).clone(),
        };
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
            Err(ttrpc::Error::RpcStatus(status)) => bail!("{}", status.message),
            Err(error) => {
                lock(&self.client).take();
                Err(error).context("call the pod's shim")
            }
        }
    }
}
