//! The pod's containers, and what they share.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result};
use davit_proto::shim::{StartRequest, Status};

use crate::container::Container;
use crate::hold::Hold;
use crate::oom::{Slice, Tally};
use crate::runtime::Runtime;
use crate::{lock, spare};

/// The containers that have not yet exited, by bundle. An exit lives on in the bundle's file.
pub struct Pod {
    pub runtime: Runtime,
    containers: Mutex<BTreeMap<String, Arc<Container>>>,
    /// Followed from the first start of a container that gets a scope.
    slice: OnceLock<Option<Arc<Mutex<Slice>>>>,
}

impl Pod {
    pub fn new(runtime: Runtime) -> Self {
        Self { runtime, containers: Mutex::default(), slice: OnceLock::new() }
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
