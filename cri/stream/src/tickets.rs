//! Requests that wait for their client, each under a path that ends in a secret token.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use crate::command::Command;
use crate::forward::Forward;
use crate::limits;
use crate::process::Kind;

/// A request of either kind.
pub enum Ticket {
    Command(Command),
    Forward(Forward),
}

struct Entry {
    ticket: Ticket,
    deadline: Instant,
    /// Frees what the ticket holds if no client comes.
    _expiry: AbortOnDropHandle<()>,
}

/// The outstanding tickets.
pub struct Tickets {
    entries: Mutex<HashMap<String, Entry>>,
    runtime: Handle,
}

impl Tickets {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { entries: Mutex::default(), runtime: Handle::current() })
    }

    /// The path that redeems `ticket`, unless too many are outstanding.
    pub fn issue(self: &Arc<Self>, ticket: Ticket) -> Option<String> {
        let verb = match &ticket {
            Ticket::Command(Command { kind: Kind::Exec, .. }) => "exec",
            Ticket::Command(Command { kind: Kind::Attach, .. }) => "attach",
            Ticket::Forward(_) => "portforward",
        };
        // This generator is a cryptographic one, seeded by the kernel.
        let path = format!("/{verb}/{:032x}", rand::random::<u128>());
        let mut entries = self.entries();
        if entries.len() >= limits::TOKENS {
            return None;
        }
        let deadline = Instant::now() + limits::TOKEN_LIFE;
        let (tickets, key) = (Arc::downgrade(self), path.clone());
        let expiry = self.runtime.spawn(async move {
            sleep_until(deadline).await;
            drop(tickets.upgrade().map(|tickets| tickets.redeem(&key)));
        });
        let _expiry = AbortOnDropHandle::new(expiry);
        entries.insert(path.clone(), Entry { ticket, deadline, _expiry });
        Some(path)
    }

    /// The ticket under `path`, once.
    pub fn redeem(&self, path: &str) -> Option<Ticket> {
        let entry = self.entries().remove(path)?;
        (Instant::now() < entry.deadline).then_some(entry.ticket)
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<String, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
