//! Lazy pulls: containers start while their image is still arriving.
//!
//! `begin` reads each missing layer's index and turns it into `metadata`: an EROFS image with every
//! name and attribute, and no data. At a file's first open, overlayfs looks for its data in these
//! layers in turn, and goes on to the next after any error:
//!
//! | Data layer | Answers |
//! |---|---|
//! | The `gate` | "Not here", once the file is in one of the next two |
//! | `early/` | With a single file, which the `fetcher` has checked against the index |
//! | The trees | With a file of a layer that `landing` has unpacked and checked as a whole |
//! | The gate's `fail` | With an error, so that a missing file does not pass for an absent one |
//!
//! So no byte has a name before it is checked, and no program of ours serves data. The gate and the
//! fetcher are `helper` processes, which outlast the daemon. The `steward` keeps them running and
//! takes the image to its end. `docs/lazy-pulls.md` has the operator's view.

mod arrival;
mod arrivals;
mod begin;
mod fetcher;
mod gate;
mod helper;
mod landing;
pub(crate) mod metadata;
mod probe;
mod site;
mod steward;

use std::path::PathBuf;
use std::time::Duration;

pub use self::arrival::{Arrival, Gated, News, Wait};
pub(crate) use self::arrivals::{Arrivals, Resumed};
pub(crate) use self::begin::Attempt;
pub(crate) use self::helper::dismantle;
pub use self::helper::{Role, run_helper};
pub(crate) use self::site::Site;

/// How lazy pulls are done.
#[derive(Clone, Debug)]
pub struct LazyOptions {
    /// Whether new ones are begun. The other settings also hold for those that are under way.
    pub is_on: bool,
    /// A program that calls [`run_helper`] when it is given `helper`, a [`Role`] and a directory.
    pub program: PathBuf,
    /// Where the helpers run.
    pub cgroups: HelperCgroups,
    /// An open fails once its file has made no progress for so long.
    pub patience: Duration,
}

impl Default for LazyOptions {
    fn default() -> Self {
        let (program, patience) = ("/proc/self/exe".into(), Duration::from_secs(600));
        Self { is_on: false, program, cgroups: HelperCgroups::Inherited, patience }
    }
}

/// How helpers leave their parent's cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HelperCgroups {
    /// They stay.
    Inherited,
    /// For one at the top of the tree.
    Cgroupfs,
    /// For a scope.
    Systemd,
}

/// What lazy pulls have come to since the store was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LazyFigures {
    /// Images that are arriving now.
    pub arriving: u64,
    /// Images that have become ordinary ones.
    pub completed: u64,
    /// Images that proved faulty after they had been offered to containers.
    pub failed: u64,
    /// Pulls that could not be lazy.
    pub declined: u64,
    /// Opens that wait now.
    pub waiting: u64,
    /// Opens that have waited.
    pub waits: u64,
    /// Those of them that ended without their file.
    pub failed_waits: u64,
    /// The time that they all took.
    pub waited: Duration,
}
