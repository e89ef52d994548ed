//! The server to which a foreign shim forwards its events. They are the only word of an OOM kill
//! inside a virtual machine, and gVisor's shim panics if nobody takes them.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use davit_linux::socket;
use davit_proto::task::{Envelope, Event, Forward};
use prost::Message;
use tokio::sync::watch;
use ttrpc::asynchronous::{MethodHandler, Server, Service, TtrpcContext};
use ttrpc::{Code, Request, Response, get_status};

use crate::runtime::path_for_others;
use crate::service;

const SERVICE: &str = "containerd.services.events.ttrpc.v1.Events";
const SOCKET: &str = "events.sock";

/// How long the event of an exit may lag behind the answer to Wait.
const LAG: Duration = Duration::from_secs(1);

pub struct Events {
    /// Short enough for a socket's address, by way of `_dir`.
    pub address: PathBuf,
    heard: Heard,
    _dir: File,
    _server: Mutex<Server>,
}

/// What has been heard of each container that is followed.
#[derive(Clone, Default)]
struct Heard(watch::Sender<BTreeMap<String, News>>);

#[derive(Clone, Copy, Default)]
struct News {
    oom: bool,
    exit: bool,
}

impl Events {
    pub async fn listen(dir: &Path) -> Result<Self> {
        let listener = socket::listen(&dir.join(SOCKET)).context("listen for the shim's events")?;
        let (heard, dir) = (Heard::default(), File::open(dir)?);
        let methods = [("Forward".to_owned(), Box::new(heard.clone()) as _)].into();
        let forward = Service { methods, streams: Default::default() };
        let server = service::start(listener, SERVICE, forward).await?;
        Ok(Self {
            address: path_for_others(&dir).join(SOCKET),
            heard,
            _dir: dir,
            _server: server.into(),
        })
    }

    pub fn follow(&self, id: &str) {
        self.heard.0.send_modify(|all| _ = all.insert(id.into(), News::default()));
    }

    pub fn forget(&self, id: &str) {
        self.heard.0.send_modify(|all| _ = all.remove(id));
    }

    /// For a container that has exited. Events come in order, and an OOM kill's before the exit's.
    pub async fn ran_out_of_memory(&self, id: &str) -> bool {
        let mut heard = self.heard.0.subscribe();
        let is_over = |all: &BTreeMap<String, News>| all.get(id).is_none_or(|news| news.exit);
        let _ = tokio::time::timeout(LAG, heard.wait_for(is_over)).await;
        heard.borrow().get(id).is_some_and(|news| news.oom)
    }
}

impl Heard {
    fn note(&self, payload: &[u8]) -> Option<()> {
        let Envelope { topic, event } = Forward::decode(payload).ok()?.envelope?;
        let Event { container_id, id } = Event::decode(&*event?.value).ok()?;
        self.0.send_modify(|all| match (all.get_mut(&container_id), &*topic) {
            (Some(news), "/tasks/oom") => news.oom = true,
            (Some(news), "/tasks/exit") => news.exit |= id == container_id,
            _ => {}
        });
        Some(())
    }
}

#[async_trait::async_trait]
impl MethodHandler for Heard {
    async fn handler(&self, _: TtrpcContext, request: Request) -> ttrpc::Result<Response> {
        self.note(&request.payload);
        let mut response = Response::new();
        response.set_status(get_status(Code::OK, ""));
        Ok(response)
    }
}
