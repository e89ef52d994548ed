//! The pod's containers, and what they share.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, bail};
use davit_proto::shim::{SandboxRequest, StartRequest, Status};

use crate::container::Container;
use crate::guest::Guest;
use crate::hold::Hold;
use crate::oom::{Slice, Tally};
use crate::runtime::Runtime;
use crate::{lock, spare};

/// The containers that have not yet exited, by bundle. An exit lives on in the bundle's file.
pub struct Pod {
    pub runtime: Arc<Runtime>,
    /// The sandboxed runtime that has all its containers, if one has.
    guest: OnceLock<Box<Guest>>,
    containers: Mutex<BTreeMap<String, Arc<Container>>>,
    /// Followed from the first start of a container that gets a scope.
    slice: OnceLock<Option<Arc<Mutex<Slice>>>>,
}

impl Pod {
    pub fn new(runtime: Runtime) -> Self {
        let (guest, containers, slice) = Default::default();
        Self { runtime: runtime.into(), guest, containers, slice }
    }

    pub fn guest(&self) -> Option<&Guest> {
        self.guest.get().map(|guest| &**guest)
    }

    /// Gives the pod to a sandboxed runtime, and begins to start that one's sandbox container.
    pub fn start_sandbox(self: &Arc<Self>, request: SandboxRequest) -> Result<()> {
        let SandboxRequest { container: Some(container), kind: Some(kind) } = request else {
            bail!("the request names no known kind of sandbox")
        };
        self.guest.get_or_init(|| Guest::new(self.runtime.clone(), &container, kind).into());
        self.start(container, None)
    }

    pub fn find(&self, bundle: &str) -> Option<Arc<Container>> {
        lock(&self.containers).get(bundle).cloned()
    }

    /// Begins to start the container, unless that was done before.
    pub fn start(self: &Arc<Self>, request: StartRequest, hold: Option<Hold>) -> Result<()> {
        let bundle = request.bundle.clone();
        if self.find(&bundle).is_some() || recorded(&bundle)?.is_some() {
            return Ok(());
        }
        let container = Arc::new(Container::new(request, hold));
        lock(&self.containers).insert(bundle.clone(), container.clone());
        let pod = self.clone();
        tokio::spawn(async move {
            // If the file cannot be written, memory is the only place that holds the exit.
            if container.run(&pod).await {
                lock(&pod.containers).remove(&bundle);
            }
        });
        Ok(())
    }

    /// The container's pid once its start is held, or its status if that start is over.
    pub async fn held(&self, bundle: &str) -> Result<Option<Status>> {
        let Some(container) = self.find(bundle) else { return recorded(bundle) };
        let Some(hold) = &container.hold else { return container.status(|_| true).await };
        tokio::select! {
            biased;
            status = container.status(|_| true) => status,
            pid = hold.waiting() => Ok(Some(Status { pid, ..Status::default() })),
        }
    }

    /// Does nothing unless the container's start awaits a verdict.
    pub fn decide(&self, bundle: &str, verdict: Result<(), String>) {
        if let Some(hold) = self.find(bundle).as_ref().and_then(|container| container.hold.as_ref())
        {
            hold.decide(verdict);
        }
    }

    pub fn tally(&self, request: &StartRequest) -> Result<Tally> {
        let cgroup = Path::new(&request.cgroup);
        let cgroup = match self.guest().and_then(|guest| Some((guest, guest.shared_cgroup()?))) {
            // It outlasts every container but the sandbox's own.
            Some((guest, shared)) if !guest.is_sandbox(request) => return Ok(Tally::join(shared)),
            Some((_, shared)) => shared,
            None => cgroup,
        };
        let slice = match (cgroup.parent().filter(|_| request.scope), self.slice.get()) {
            (None, _) => None,
            (Some(_), Some(followed)) => followed.clone(),
            (Some(dir), None) => {
                Slice::follow(dir).map(|new| self.slice.get_or_init(|| new))?.clone()
            }
        };
        Ok(Tally::begin(cgroup, slice))
    }

    /// Resolves once every container's exit has been recorded.
    pub async fn all_exited(&self) {
        let bundles: Vec<_> = lock(&self.containers).keys().cloned().collect();
        for bundle in bundles {
            let _ = self.status(&bundle, |status| status.exit.is_some()).await;
        }
    }

    /// The container's status once it satisfies `wanted`, or `None` if it was never started.
    pub async fn status(
        &self,
        bundle: &str,
        wanted: fn(&Status) -> bool,
    ) -> Result<Option<Status>> {
        let Some(container) = self.find(bundle) else { return recorded(bundle) };
        container.status(wanted).await
    }
}

fn recorded(bundle: &str) -> Result<Option<Status>> {
    spare::with(|| Status::read(bundle.as_ref())).context("read the container's status")
}
