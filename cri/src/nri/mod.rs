//! The Node Resource Interface: plugins that follow pods and containers, and adjust them.
//!
//! [`Plugins`] knows who has joined. Every event happens within a [`Turn`], which lasts until its
//! result is visible. While there are plugins a turn is held alone, so they see one event at a time.
//! While there are none it is shared, and costs a few instructions. Joining always takes it alone,
//! so a container is either in the list that a plugin is given or announced to it later.
//!
//! A turn is taken last, after any lifecycle lock. Nothing within it waits without a deadline,
//! other than for the daemon's own files.

mod adjustment;
mod connection;
mod creation;
mod frames;
mod installed;
mod joining;
mod owners;
mod plugin;
pub mod resources;
mod turn;
mod updates;
mod validation;
mod view;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use davit_linux::error::describe;
use tokio::sync::{RwLock, Semaphore};

pub use self::creation::{Adjusted, Draft, Surroundings};
use self::installed::Child;
pub use self::joining::Session;
pub use self::plugin::Plugin;
pub use self::turn::Turn;
pub use self::updates::{Update, Updates};
pub use self::view::{View, fit_container, fit_pod, require_fit};
use crate::task::lock;

const MAX_CONNECTIONS: usize = 64;

/// How long it is worth telling that a plugin which connects by itself has gone.
const MEMORY: Duration = Duration::from_secs(3600);

pub struct Plugins {
    turn: RwLock<()>,
    roster: Mutex<Roster>,
    connections: Semaphore,
}

#[derive(Default)]
struct Roster {
    /// In the order of their indices, each with the number of its arrival.
    joined: Vec<(u64, Arc<Plugin>)>,
    arrivals: u64,
    /// What went wrong with a plugin, a socket or a directory, and until when that is told.
    problems: BTreeMap<String, (String, Option<Instant>)>,
    children: Vec<Weak<Child>>,
}

impl Default for Plugins {
    fn default() -> Self {
        let (turn, roster) = Default::default();
        Self { turn, roster, connections: Semaphore::new(MAX_CONNECTIONS) }
    }
}

impl Plugins {
    /// In the order in which they are called.
    pub fn joined(&self) -> Vec<Arc<Plugin>> {
        let all = lock(&self.roster).joined.clone().into_iter().map(|(_, plugin)| plugin);
        all.filter(|plugin| plugin.connection.is_open()).collect()
    }

    /// What was dropped or refused and has not come back, and why.
    pub fn problems(&self) -> BTreeMap<String, String> {
        let mut roster = lock(&self.roster);
        roster.problems.retain(|_, (_, until)| until.is_none_or(|until| until > Instant::now()));
        let is_back = |name| roster.joined.iter().any(|(_, plugin)| plugin.name == name);
        let all = roster.problems.iter().map(|(name, (why, _))| (name.clone(), why.clone()));
        all.filter(|(name, _)| !is_back(name.clone())).collect()
    }

    /// Logs a problem, and keeps it for the operator. One that `lasts` needs a restart to mend it.
    pub fn note_problem(&self, plugin: &str, error: &anyhow::Error, lasts: bool) {
        let error = describe(error);
        tracing::warn!(plugin, error, "going on without an NRI plugin");
        let problems = &mut lock(&self.roster).problems;
        if problems.len() >= 2 * MAX_CONNECTIONS {
            let passing = problems.iter().filter_map(|(name, (_, until))| Some(((*until)?, name)));
            passing.min().map(|(_, oldest)| oldest.clone()).map(|name| problems.remove(&name));
        }
        problems.insert(plugin.into(), (error, (!lasts).then(|| Instant::now() + MEMORY)));
    }

    /// For the daemon's end.
    pub fn kill_installed(&self) {
        lock(&self.roster).children.iter().filter_map(Weak::upgrade).for_each(|one| one.kill());
    }
}
