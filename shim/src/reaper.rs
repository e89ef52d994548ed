//! The one place where children are reaped. As a subreaper, the shim adopts each container when
//! the runtime that started it exits.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use davit_linux::process::{Process, exit_code};
use davit_linux::signal::Signal;
use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions};
use tokio::sync::oneshot;

use crate::signals::Arrivals;
use crate::{family, lock, spare};

/// How long a process that was killed is waited for. One that is stuck in the kernel dies late.
pub const DYING: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub struct Exit {
    pub code: i32,
    pub time: i64,
}

type Exits = Mutex<Vec<(i32, Exit)>>;

#[derive(Default)]
struct State {
    waiters: BTreeMap<i32, (oneshot::Sender<Exit>, Arc<()>)>,
    watches: Vec<Weak<Exits>>,
}

#[derive(Clone)]
pub struct Reaper(Arc<Mutex<State>>);

/// Remembers unclaimed exits while a runtime call is in flight, because a process may well be
/// reaped before we have read its pid.
pub struct Watch {
    reaper: Reaper,
    exits: Arc<Exits>,
}

/// It is killed with all its descendants if it is dropped before its exit, unless it is released.
pub struct Child {
    pub handle: Handle,
    exit: oneshot::Receiver<Exit>,
}

/// A way to signal a child. Its pid is its own until we reap it, so no descriptor need be held.
#[derive(Clone)]
pub struct Handle {
    pub pid: i32,
    /// Lasts until it is reaped.
    unreaped: Weak<()>,
}

impl Reaper {
    pub fn start() -> Result<Self> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
            .context("become a subreaper")?;
        let exits = Arrivals::of(nix::sys::signal::SIGCHLD)?;
        let reaper = Self(Arc::default());
        let own = reaper.clone();
        tokio::spawn(async move {
            while exits.next().await.is_ok() {
                own.reap();
            }
        });
        Ok(reaper)
    }

    pub fn watch(&self) -> Watch {
        let exits = Arc::default();
        let mut state = lock(&self.0);
        state.watches.retain(|watch| watch.strong_count() > 0);
        state.watches.push(Arc::downgrade(&exits));
        Watch { reaper: self.clone(), exits }
    }

    pub fn reap(&self) {
        let mut state = lock(&self.0);
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let pid = pid.as_raw_nonzero().get();
            let exit = Exit { code: exit_code(status), time: davit_linux::clock::now() };
            match state.waiters.remove(&pid) {
                Some((waiter, _)) => drop(waiter.send(exit)),
                None => state
                    .watches
                    .iter()
                    .filter_map(Weak::upgrade)
                    .for_each(|exits| lock(&exits).push((pid, exit))),
            }
        }
    }
}

impl Watch {
    /// Claims a child that was started after this watch began.
    pub fn claim(&self, pid: i32) -> Result<Child> {
        let (sender, exit) = oneshot::channel();
        if let Some((_, early)) = lock(&self.exits).iter().rfind(|(exited, _)| *exited == pid) {
            let _ = sender.send(*early);
            return Ok(Child { handle: Handle { pid, unreaped: Weak::new() }, exit });
        }
        let id = Some(pid).filter(|pid| *pid > 0).and_then(Pid::from_raw).context("no such pid")?;
        rustix::process::test_kill_process(id).with_context(|| format!("find process {pid}"))?;
        let alive = Arc::default();
        let handle = Handle { pid, unreaped: Arc::downgrade(&alive) };
        lock(&self.reaper.0).waiters.insert(pid, (sender, alive));
        Ok(Child { handle, exit })
    }

    /// Kills a process with its descendants, if it is a child of ours that nobody has claimed.
    pub fn kill_unclaimed(&self, pid: i32) {
        let unclaimed = pid > 0 && !lock(&self.reaper.0).waiters.contains_key(&pid);
        let flags = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let is_child = |pid: &Pid| rustix::process::waitid(WaitId::Pid(*pid), flags).is_ok();
        if let Some(pid) = Some(pid).filter(|_| unclaimed).and_then(Pid::from_raw).filter(is_child)
        {
            family::kill(pid);
        }
    }
}

impl Child {
    /// Waits for its exit. It can be cancelled, but must not be called again once it has returned.
    pub async fn exit(&mut self) -> Exit {
        (&mut self.exit).await.unwrap_or(Exit { code: 255, time: davit_linux::clock::now() })
    }

    /// Kills it and the process group that it leads. Returns its exit, unless that is slow to come.
    pub async fn kill(mut self) -> Option<Exit> {
        if let Some(pid) = self.handle.while_ours() {
            let _ = rustix::process::kill_process_group(pid, rustix::process::Signal::KILL);
            let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
        }
        self.handle.unreaped = Weak::new();
        tokio::time::timeout(DYING, self.exit()).await.ok()
    }

    /// Lets it live on.
    pub fn release(mut self) {
        self.handle.unreaped = Weak::new();
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(pid) = self.handle.while_ours() {
            family::kill(pid);
        }
    }
}

impl Handle {
    fn while_ours(&self) -> Option<Pid> {
        self.unreaped.upgrade().and_then(|_| Pid::from_raw(self.pid))
    }

    /// Does nothing once it has exited. Otherwise `before` is called just before the signal goes.
    pub fn signal(&self, signal: Signal, before: impl FnOnce()) -> Result<()> {
        let Some(pid) = self.while_ours() else { return Ok(()) };
        let flags = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        if let Ok(Some(_)) = rustix::process::waitid(WaitId::Pid(pid), flags) {
            return Ok(());
        }
        before();
        let sent = match rustix::process::Signal::from_named_raw(signal.number()) {
            Some(named) => rustix::process::kill_process(pid, named).map_err(Into::into),
            None => spare::with(|| Process::open(self.pid)?.signal(signal)),
        };
        sent.with_context(|| format!("signal process {}", self.pid))
    }
}
