//! Calls of a foreign shim's Task service.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use davit_linux::socket;
use davit_proto::shim::report::shorten;
use davit_proto::shim::{ForeignNote, StartRequest};
use davit_proto::task::{self, NAMESPACE};
use prost::Message;
use ttrpc::asynchronous::Client;
use ttrpc::proto::KeyValue;

use super::launch::{Listening, LogTail};
use crate::guest::promptly;

pub struct Connection {
    pub address: String,
    pub version: i32,
    client: Client,
    log: LogTail,
    /// The shim's own, once it has named that.
    process: Option<Process>,
}

/// The shim knows no such process, or that has ended.
#[derive(Debug)]
struct Gone;

impl std::fmt::Display for Gone {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("not found")
    }
}

impl Connection {
    /// Also completes the bundle's note, so that the daemon can end a shim that leaves our cgroup.
    pub async fn open(
        Listening { address, version, log }: Listening,
        note: ForeignNote,
        container: &StartRequest,
    ) -> Result<Self> {
        let (mut note, bundle) = (ForeignNote { address, ..note }, Path::new(&container.bundle));
        note.save(bundle).context("note the runtime's shim in the bundle")?;
        let stream = socket::connect(&note.socket().unwrap_or_default())
            .with_context(|| format!("connect to the runtime's shim at {}", note.address))?;
        let client = Client::new(tokio::net::UnixStream::from_std(stream)?.into());
        let mut shim = Self { address: note.address.clone(), version, client, log, process: None };

        let whose = task::Process { id: container.id.clone(), ..Default::default() };
        if let Ok(task::Started { pid }) = shim.call("Connect", &whose).await
            && let Ok(process) = Process::open(pid.cast_signed())
        {
            (note.pid, note.start_time) = (process.pid(), process.start_time()?);
            note.save(bundle).context("note the runtime's shim in the bundle")?;
            shim.process = Some(process);
        }
        Ok(shim)
    }

    pub async fn call<R: Message + Default>(
        &self,
        name: &str,
        request: &impl Message,
    ) -> Result<R> {
        Ok(R::decode(&*self.call_encoded(name, request.encode_to_vec()).await?)?)
    }

    pub async fn call_encoded(&self, method: &str, payload: Vec<u8>) -> Result<Vec<u8>> {
        let (key, value) = ("containerd-namespace-ttrpc".into(), NAMESPACE.into());
        let request = ttrpc::Request {
            service: format!("containerd.task.v{}.Task", self.version),
            method: method.into(),
            metadata: vec![KeyValue { key, value, ..Default::default() }],
            payload,
            ..Default::default()
        };
        match self.client.request(request).await {
            Ok(response) => Ok(response.payload),
            Err(ttrpc::Error::RpcStatus(status)) if status.code() == ttrpc::Code::NOT_FOUND => {
                Err(anyhow!(shorten(&status.message)).context(Gone))
            }
            Err(ttrpc::Error::RpcStatus(status)) => bail!(shorten(&status.message)),
            Err(_) => match self.log.text() {
                log if log.is_empty() => bail!("the runtime's shim has hung up"),
                log => bail!("the runtime's shim has hung up, and its log ends with {log:?}"),
            },
        }
    }

    /// For one that has no containers left. It removes its socket as it exits, and may not answer.
    pub async fn shut_down(&self, id: &str) -> Result<()> {
        let whose = task::Process { id: id.into(), ..Default::default() };
        let _ = self.call::<()>("Shutdown", &whose).await;
        let Some(process) = &self.process else { return Ok(()) };
        promptly(async {
            process.exited().await;
            Ok(())
        })
        .await
    }
}

/// One process, as its shim knows it.
#[derive(Clone)]
pub struct Remote {
    pub shim: Arc<Connection>,
    pub name: task::Process,
}

impl Remote {
    pub fn new(shim: Arc<Connection>, id: &str, exec_id: &str) -> Self {
        Self { shim, name: task::Process { id: id.into(), exec_id: exec_id.into() } }
    }

    pub fn shares_shim(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shim, &other.shim)
    }

    /// Returns its pid on the host.
    pub async fn start(&self) -> Result<i32> {
        let started: task::Started = self.shim.call("Start", &self.name).await?;
        Ok(started.pid.cast_signed())
    }

    pub async fn wait(&self) -> Result<i32> {
        let ended: task::Ended = self.shim.call("Wait", &self.name).await?;
        Ok(ended.code.cast_signed())
    }

    /// Once it has exited, this does nothing.
    pub async fn kill(&self, signal: Signal, all: bool) -> Result<()> {
        let task::Process { id, exec_id } = self.name.clone();
        let kill = task::Kill { id, exec_id, signal: signal.number().cast_unsigned(), all };
        unless_gone(self.shim.call("Kill", &kill).await)
    }

    /// It fails while the process runs.
    pub async fn delete(&self) -> Result<()> {
        unless_gone(self.shim.call("Delete", &self.name).await)
    }

    pub async fn resize(&self, width: u16, height: u16) -> Result<()> {
        let task::Process { id, exec_id } = self.name.clone();
        let size = task::Resize { id, exec_id, width: width.into(), height: height.into() };
        self.shim.call("ResizePty", &size).await
    }

    pub async fn close_input(&self) -> Result<()> {
        let task::Process { id, exec_id } = self.name.clone();
        self.shim.call("CloseIO", &task::CloseInput { id, exec_id, stdin: true }).await
    }
}

fn unless_gone(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.is::<Gone>() { Ok(()) } else { Err(error) })
}
