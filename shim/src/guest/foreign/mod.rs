//! Another runtime's shim, through containerd's Task service: Kata's, gVisor's or runwasi's.
//!
//! We stand where containerd would. Its events and its containers' output come to us, since we
//! outlive the daemon.

mod connection;
mod events;
mod exec;
mod fifos;
mod launch;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use async_trait::async_trait;
use davit_linux::signal::Signal;
use davit_proto::shim::report::Report;
use davit_proto::shim::session::Descriptors;
use davit_proto::shim::{ForeignNote, ForeignShim, StartRequest, Streams};
use davit_proto::task::{self, Any};
use prost::Message;
use tokio::sync::{OnceCell, oneshot};
use tokio::task::JoinHandle;

use self::connection::{Connection, Remote};
use self::events::Events;
use self::fifos::Fifos;
use super::{Driver, Ending};
use crate::command::Started;
use crate::hold::Hold;
use crate::runtime::Runtime;
use crate::{lock, spare};

pub struct Foreign {
    runtime: Arc<Runtime>,
    sandbox: StartRequest,
    settings: ForeignShim,
    events: OnceCell<Events>,
    /// By their ids, from before their creation until their deletion.
    containers: Mutex<BTreeMap<String, Known>>,
    /// Whether each container's [`Self::create`] has succeeded. That goes on if the start is given
    /// up, and a deletion waits for it, since a shim may say "not found" of what it is still making.
    creations: Mutex<BTreeMap<String, JoinHandle<bool>>>,
    execs: AtomicU64,
}

struct Known {
    first: Remote,
    /// Set once it has started.
    _fifos: Option<Fifos>,
}

/// A container whose program has yet to run.
struct Created {
    first: Remote,
    pid: i32,
    fifos: Fifos,
    ours: Descriptors,
}

impl Foreign {
    pub fn new(runtime: Arc<Runtime>, sandbox: &StartRequest, settings: ForeignShim) -> Self {
        let (events, containers, creations, execs) = Default::default();
        Self { runtime, sandbox: sandbox.clone(), settings, events, containers, creations, execs }
    }

    fn first_of(&self, id: &str) -> Result<Remote> {
        let first = lock(&self.containers).get(id).map(|known| known.first.clone());
        first.context("container not running")
    }

    async fn events(&self) -> Result<&Events> {
        self.events.get_or_try_init(|| Events::listen(self.sandbox.bundle.as_ref())).await
    }

    /// A shim of version 3 serves its whole pod. One of version 2 is started for each container, and
    /// either names the one that runs already or starts another.
    async fn shim_for(&self, container: &StartRequest) -> Result<Arc<Connection>> {
        let bundle = Path::new(&container.bundle);
        let (program, daemon_socket) =
            (self.sandbox.runtime.clone(), self.settings.daemon_socket.clone());
        let note = ForeignNote { program, daemon_socket, ..Default::default() };
        note.save(bundle).context("note the runtime's shim in the bundle")?;
        let pods = self.first_of(&self.sandbox.id).ok().map(|first| first.shim);
        if let Some(shim) = pods.clone().filter(|shim| shim.version >= 3) {
            return Ok(shim);
        }
        let listening =
            launch::start(&self.runtime, &note, container, self.events().await?).await?;
        match pods.filter(|shim| shim.address == listening.address) {
            Some(shim) => Ok(shim),
            None => Ok(Connection::open(listening, note, container).await?.into()),
        }
    }

    async fn create(&self, container: &StartRequest, streams: Streams) -> Result<Created> {
        let StartRequest { id, bundle, .. } = container;
        let first = Remote::new(self.shim_for(container).await?, id, "");
        lock(&self.containers).insert(id.clone(), Known { first: first.clone(), _fifos: None });
        self.events().await?.follow(id);

        let (fifos, ours) = Fifos::make(&Path::new(bundle).join("first"), streams)?;
        let ([stdin, stdout, stderr], options) = (fifos.paths(), &*self.settings.options);
        let options = (!options.is_empty()).then(|| Any::decode(options)).transpose()?;
        let (id, bundle, terminal) = (id.clone(), bundle.clone(), streams.terminal);
        let create = task::Create { id, bundle, terminal, stdin, stdout, stderr, options };
        let task::Started { pid } = first.shim.call("Create", &create).await?;
        Ok(Created { first, pid: pid.cast_signed(), fifos, ours })
    }
}

#[async_trait]
impl Driver for Foreign {
    async fn start(
        self: Arc<Self>,
        container: &StartRequest,
        streams: Streams,
        hold: Option<&Hold>,
        _: &mut Report,
    ) -> Result<(i32, Descriptors)> {
        let ((done, created), this, request) =
            (oneshot::channel(), self.clone(), container.clone());
        let creation = async move {
            let created = this.create(&request, streams).await;
            let is_created = created.is_ok();
            let _ = done.send(created);
            is_created
        };
        lock(&self.creations).insert(container.id.clone(), tokio::spawn(creation));
        let Created { first, pid, mut fifos, mut ours } = created.await??;
        if let Some(hold) = hold {
            hold.keep(pid).await;
        }
        let pid = first.start().await?;
        fifos.connect(&first, &mut ours)?;
        lock(&self.containers).insert(container.id.clone(), Known { first, _fifos: Some(fifos) });
        // The daemon would take a container without a pid for one that never ran.
        Ok((if pid > 0 { pid } else { std::process::id().cast_signed() }, ours))
    }

    async fn wait(&self, container: &StartRequest) -> Result<Ending> {
        let code = self.first_of(&container.id)?.wait().await?;
        // gVisor's says 128 of a container whose whole sandbox has been killed.
        let killed = 128 + Signal::KILL.number();
        let was_killed = [128, killed].contains(&code);
        let oom_killed = was_killed && self.events().await?.ran_out_of_memory(&container.id).await;
        Ok(Ending { code: if oom_killed { killed } else { code }, oom_killed })
    }

    async fn signal(&self, container: &StartRequest, signal: Signal) -> Result<()> {
        self.first_of(&container.id)?.kill(signal, false).await
    }

    /// Wherever the bundle's note stays, the daemon runs the program's `delete` afterwards.
    async fn delete(&self, container: &StartRequest) -> Result<()> {
        let Some(creation) = lock(&self.creations).remove(&container.id) else { return Ok(()) };
        let was_created = creation.await?;
        let Some(known) = lock(&self.containers).remove(&container.id) else { return Ok(()) };
        self.events().await?.forget(&container.id);
        if known.first.delete().await.is_err() {
            // Its start was given up, and it runs all the same.
            known.first.kill(Signal::KILL, true).await?;
            known.first.wait().await?;
            known.first.delete().await?;
        }
        if !lock(&self.containers).values().any(|other| other.first.shares_shim(&known.first)) {
            known.first.shim.shut_down(&container.id).await?;
        }
        // A shim forgets what it has failed to create, although its runtime may not. And the
        // sandbox's note names the pod's socket, which another container may yet hold or make anew.
        if was_created && container.id != self.sandbox.id {
            spare::with(|| ForeignNote::remove(container.bundle.as_ref()))?;
        }
        Ok(())
    }

    async fn exec(
        self: Arc<Self>,
        container: &StartRequest,
        process: Vec<u8>,
        streams: Streams,
        _: &mut Report,
    ) -> Result<Started> {
        let name = format!("exec-{}", self.execs.fetch_add(1, Ordering::Relaxed));
        let remote = Remote::new(self.first_of(&container.id)?.shim, &container.id, &name);
        exec::start(remote, container, process, streams).await
    }

    async fn relay(&self, to: &StartRequest, method: &str, request: Vec<u8>) -> Result<Vec<u8>> {
        self.first_of(&to.id)?.shim.call_encoded(method, request).await
    }
}
