//! Whether the OOM killer ended a container.
//!
//! Its cgroup's `memory.events` says so, while there is one. systemd removes a scope with its last
//! process, often before we have looked. The slice above it goes on counting the kills of all its
//! scopes, past and present. So a kill that no present scope accounts for was in one that has gone.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use davit_linux::error::found;
use davit_linux::oom::{EVENTS, kills_in, logged_victims};
use davit_linux::signal::Signal;
use tokio::net::unix::pipe;

use crate::{lock, spare};

/// One container's OOM kills, from before its start to its exit.
pub struct Tally {
    cgroup: PathBuf,
    /// `None` if its cgroup outlasts its processes.
    slice: Option<Arc<Mutex<Slice>>>,
    /// Kills that came before we last signalled it, and so cannot be why it ended.
    earlier: u64,
}

impl Tally {
    pub fn begin(cgroup: &Path, slice: Option<Arc<Mutex<Slice>>>) -> Self {
        if let Some(mut slice) = slice.as_deref().map(lock) {
            slice.account();
            slice.containers.insert(cgroup.into(), 0);
        }
        Self { cgroup: cgroup.into(), slice, earlier: 0 }
    }

    /// For a container that shares a cgroup in which others may have been killed already.
    pub fn join(cgroup: &Path) -> Self {
        let earlier = spare::with(|| kills_in(cgroup)).unwrap_or(0);
        Self { cgroup: cgroup.into(), slice: None, earlier }
    }

    /// Looks at the cgroup. Until its scope has been seen, a container could pass for one whose
    /// scope has gone.
    pub fn kills(&self) -> u64 {
        let exact = spare::with(|| kills_in(&self.cgroup));
        let Some(mut slice) = self.slice.as_deref().map(lock) else { return exact.unwrap_or(0) };
        slice.account();
        let known = slice.containers.entry(self.cgroup.clone()).or_default();
        *known = exact.unwrap_or(*known);
        *known
    }

    /// Call it before the signal is sent.
    pub fn note(&mut self, signal: Signal) {
        self.earlier = if signal == Signal::KILL { u64::MAX } else { self.kills() };
    }

    pub fn explains(&self, exit_code: i32) -> bool {
        exit_code == 128 + Signal::KILL.number() && self.kills() > self.earlier
    }
}

impl Drop for Tally {
    /// Its last kills must not be left for a sibling to be blamed for.
    fn drop(&mut self) {
        if let Some(mut slice) = self.slice.as_deref().map(lock) {
            slice.account();
            slice.containers.remove(&self.cgroup);
        }
    }
}

/// The kills in the slice that holds the pod's scopes, and perhaps those of others.
pub struct Slice {
    dir: PathBuf,
    /// How many of its kills have been put down to some scope.
    accounted: u64,
    /// Each scope's count at that time.
    scopes: BTreeMap<PathBuf, u64>,
    /// The best known count of each of our containers.
    containers: BTreeMap<PathBuf, u64>,
}

impl Slice {
    /// Accounts for each kill as it happens, so that few scopes can have gone since the last.
    /// `None` without the memory controller.
    pub fn follow(dir: &Path) -> Result<Option<Arc<Mutex<Self>>>> {
        // The file is always readable, and tokio hears of that afresh at each change.
        let open = || pipe::Receiver::from_owned_fd_unchecked(File::open(dir.join(EVENTS))?.into());
        let changes =
            found(open()).with_context(|| format!("follow {}/{EVENTS}", dir.display()))?;
        let Some(changes) = changes else { return Ok(None) };
        let (scopes, containers) = Default::default();
        let slice =
            Arc::new(Mutex::new(Self { dir: dir.into(), accounted: 0, scopes, containers }));
        let own = slice.clone();
        tokio::spawn(async move {
            while changes.readable().await.is_ok() {
                let _ = changes.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
                lock(&own).account();
            }
        });
        Ok(Some(slice))
    }

    /// A file that could not be opened would pass for a scope that has gone.
    fn account(&mut self) {
        spare::with(|| self.account_for_new_kills());
    }

    fn account_for_new_kills(&mut self) {
        let Some(mut total) = kills_in(&self.dir).filter(|total| *total > self.accounted) else {
            return;
        };
        let mut scopes = self.count_scopes();
        // A kill in the middle of the count could hide one in a scope that has gone. The kernel
        // kills far more slowly than we count.
        while let Some(later) = kills_in(&self.dir).filter(|later| *later > total) {
            (total, scopes) = (later, self.count_scopes());
        }
        let rise = |(scope, now): (_, &u64)| {
            now.saturating_sub(self.scopes.get(scope).copied().unwrap_or(0))
        };
        let explained = self.accounted + scopes.iter().map(rise).sum::<u64>();
        for (container, known) in &mut self.containers {
            *known = scopes.get(container).copied().unwrap_or(*known);
        }
        (self.accounted, self.scopes) = (total.max(explained), scopes);
        if total > explained {
            self.blame_the_departed();
        }
    }

    fn count_scopes(&self) -> BTreeMap<PathBuf, u64> {
        let entries = std::fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let scopes = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        scopes.filter_map(|scope| Some((scope.path(), kills_in(&scope.path())?))).collect()
    }

    /// If several have gone at once, only the kernel's log can tell them apart. It leaves kills
    /// out when they come thick and fast, and then each of the several is suspect.
    fn blame_the_departed(&mut self) {
        let containers = self.containers.iter_mut();
        let mut gone: Vec<_> =
            containers.filter(|(dir, _)| !self.scopes.contains_key(*dir)).collect();
        let logged = if gone.len() > 1 { logged_victims() } else { Vec::new() };
        let is_logged = |dir: &Path| {
            let name = dir.file_name().unwrap_or_default().to_string_lossy();
            logged.iter().any(|victim| victim.contains(&*name))
        };
        if gone.iter().any(|(dir, _)| is_logged(dir)) {
            gone.retain(|(dir, _)| is_logged(dir));
        }
        gone.into_iter().for_each(|(_, known)| *known += 1);
    }
}
