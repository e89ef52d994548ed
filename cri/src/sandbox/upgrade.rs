//! Bringing a newly installed runtime to the pods that already run, and telling which of them
//! still use other programs than those that are installed.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use davit_linux::error::found;
use davit_proto::shim::session_event::Event;
use davit_proto::shim::{RUNTIME_FD, SessionEvent, SessionRequest, session};
use futures_util::future::join_all;

use super::{Sandbox, Sandboxes, Shim};
use crate::fault::report;
use crate::{host, task};

/// How long an exec or a start waits for its shim to take the runtime. A shim that is slower gets
/// another offer with the next.
const PATIENCE: Duration = Duration::from_secs(1);

/// Who uses other programs than those that are installed.
pub struct Outdated {
    /// Whether the daemon's own runtime is one, so that it cannot hand on the installed one.
    pub daemon: bool,
    /// For each sandbox in turn, the names of such programs.
    pub sandboxes: Vec<Vec<&'static str>>,
}

impl Sandbox {
    /// Offers its shim the daemon's runtime, once, if that has run the trial container. After a
    /// failure the shim goes on with the runtime that it has, until the next offer.
    pub(super) async fn offer_runtime(&self) {
        let Some(shim) = self.shim.get().filter(|shim| shim.is_alive()) else { return };
        let offer = async {
            let mut offered = shim.offered_runtime.lock().await;
            if let Some((generation, runtime)) = self.all.handlers.proven_after(*offered)? {
                for warning in hand_over(shim, runtime).await? {
                    tracing::warn!(pod = &*self.id, "{warning}");
                }
                *offered = generation;
            }
            Ok(())
        };
        let outcome = tokio::time::timeout(PATIENCE, offer).await.context("hear from its shim");
        report(&self.id, "give the pod the new runtime", outcome.flatten());
    }
}

/// Returns the shim's warnings.
async fn hand_over(shim: &Shim, runtime: OwnedFd) -> Result<Vec<String>> {
    let mut connection = shim.open_session().await?;
    let request = SessionRequest { new_runtime: true, ..Default::default() };
    session::send_with(&mut connection, &request, &[runtime.as_fd()]).await?;
    let answer = session::receive(&mut connection).await;
    let (SessionEvent { event, warnings }, _) = answer.context("hear from the pod's shim")?;
    match event {
        // These are the words of a shim that is too old to take one.
        Some(Event::Failed(why)) if why != "container not running" => bail!(why),
        _ => Ok(warnings),
    }
}

impl Sandboxes {
    /// Each sandbox is first offered the runtime, as it would be at its next exec.
    pub async fn outdated(&'static self, sandboxes: Vec<Arc<Sandbox>>) -> Result<Outdated> {
        join_all(sandboxes.iter().map(|sandbox| sandbox.offer_runtime())).await;
        task::blocking(move || {
            let [mut shim, mut runtime] =
                [host::shim_path()?, host::runtime_path()?].map(Installed::new);
            let daemon = runtime.differs_from(&self.handlers.own_runtime()?)?;
            let mut of_sandbox = |sandbox: &Arc<Sandbox>| {
                let alive = sandbox.shim.get().filter(|shim| shim.is_alive());
                let (pids, mut names) = (alive.map(Shim::pids).unwrap_or_default(), Vec::new());
                let in_proc = |pid, name: &str| PathBuf::from(format!("/proc/{pid}/{name}"));
                if let Some(pid) = pids.first() {
                    names.extend(shim.differs_from(&in_proc(pid, "exe"))?.then_some("shim"));
                    let held = in_proc(pid, &format!("fd/{RUNTIME_FD}"));
                    names.extend(runtime.differs_from(&held)?.then_some("runtime"));
                }
                if let Some(pid) = pids.get(1) {
                    names.extend(runtime.differs_from(&in_proc(pid, "exe"))?.then_some("reaper"));
                }
                Ok(names)
            };
            Ok(Outdated {
                daemon,
                sandboxes: sandboxes.iter().map(&mut of_sandbox).collect::<Result<_>>()?,
            })
        })
        .await
    }
}

/// A program as it is installed. Content decides, since the same release may be installed again.
struct Installed {
    path: PathBuf,
    /// Whether a file differs from it, by device and inode.
    verdicts: HashMap<(u64, u64), bool>,
}

impl Installed {
    fn new(path: PathBuf) -> Self {
        Self { path, verdicts: HashMap::new() }
    }

    /// One whose process has just gone does not. Blocks.
    fn differs_from(&mut self, other: &Path) -> Result<bool> {
        let context = || format!("compare {} with {}", other.display(), self.path.display());
        let Some(file) = found(File::open(other)).with_context(context)? else { return Ok(false) };
        let identity = file.metadata().map(|file| (file.dev(), file.ino()))?;
        if let Some(verdict) = self.verdicts.get(&identity) {
            return Ok(*verdict);
        }
        let verdict =
            File::open(&self.path).and_then(|own| differ(own, file)).with_context(context)?;
        self.verdicts.insert(identity, verdict);
        Ok(verdict)
    }
}

fn differ(one: File, other: File) -> std::io::Result<bool> {
    let (mut one, mut other) = (BufReader::new(one), BufReader::new(other));
    loop {
        let (ours, theirs) = (one.fill_buf()?, other.fill_buf()?);
        let length = ours.len().min(theirs.len());
        if length == 0 || ours[..length] != theirs[..length] {
            return Ok(ours != theirs);
        }
        one.consume(length);
        other.consume(length);
    }
}
