//! The one place where children are reaped. As a subreaper, the shim adopts each container when
//! the runtime that started it exits.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result};
use davit_linux::process::{Process, exit_code};
use rustix::process::WaitOptions;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::lock;

#[derive(Clone, Copy, Debug)]
pub struct Exit {
    pub code: i32,
    pub time: i64,
}

type Exits = Mutex<Vec<(i32, Exit)>>;

#[derive(Default)]
struct State {
    waiters: BTreeMap<i32, oneshot::Sender<Exit>>,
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

pub struct Child {
    pub pid: i32,
    /// `None` if it was gone before we knew of it.
    pub process: Option<Process>,
    exit: oneshot::Receiver<Exit>,
}

impl Reaper {
    pub fn start() -> Result<Self> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
            .context("become a subreaper")?;
        let mut signals = signal(SignalKind::child())?;
        let reaper = Self(Arc::default());
        let own = reaper.clone();
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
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

    fn reap(&self) {
        let mut state = lock(&self.0);
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let pid = pid.as_raw_nonzero().get();
            let exit = Exit { code: exit_code(status), time: davit_linux::clock::now() };
            match state.waiters.remove(&pid) {
                Some(waiter) => drop(waiter.send(exit)),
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
            return Ok(Child { pid, process: None, exit });
        }
        // It has not been reaped, so the pid is still its own.
        let process = Process::open(pid).with_context(|| format!("find process {pid}"))?;
        lock(&self.reaper.0).waiters.insert(pid, sender);
        Ok(Child { pid, process: Some(process), exit })
    }
}

impl Child {
    /// Waits for its exit. It can be cancelled, but must not be called again once it has returned.
    pub async fn exit(&mut self) -> Exit {
        (&mut self.exit).await.unwrap_or(Exit { code: 255, time: davit_linux::clock::now() })
    }
}
