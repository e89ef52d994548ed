//! One entry of `[rlimits]`: a resource limit that every container starts with.

use anyhow::{Context, Result, ensure};
use rustix::process::Resource;
use serde::{Deserialize, Serialize};

/// By the names that Docker's `--ulimit` and limits.conf use.
const RESOURCES: [(&str, Resource); 16] = [
    ("as", Resource::As),
    ("core", Resource::Core),
    ("cpu", Resource::Cpu),
    ("data", Resource::Data),
    ("fsize", Resource::Fsize),
    ("locks", Resource::Locks),
    ("memlock", Resource::Memlock),
    ("msgqueue", Resource::Msgqueue),
    ("nice", Resource::Nice),
    ("nofile", Resource::Nofile),
    ("nproc", Resource::Nproc),
    ("rss", Resource::Rss),
    ("rtprio", Resource::Rtprio),
    ("rttime", Resource::Rttime),
    ("sigpending", Resource::Sigpending),
    ("stack", Resource::Stack),
];

/// -1 is no limit.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RlimitSettings {
    soft: i64,
    hard: i64,
}

impl RlimitSettings {
    /// The soft and the hard limit as the kernel takes them, where all bits set is none.
    pub fn values(self) -> (u64, u64) {
        (self.soft.cast_unsigned(), self.hard.cast_unsigned())
    }

    pub(super) fn check(self, name: &str) -> Result<()> {
        let (soft, hard) = self.values();
        ensure!(self.soft.min(self.hard) >= -1, "a limit is 0 or more, or -1 for none");
        ensure!(soft <= hard, "the soft limit is above the hard one");
        resource(name).map(drop)
    }
}

pub fn resource(name: &str) -> Result<Resource> {
    let known = RESOURCES.into_iter().find(|(known, _)| *known == name);
    let unknown = || format!("it is not among {}", RESOURCES.map(|(name, _)| name).join(", "));
    known.map(|(_, resource)| resource).with_context(unknown)
}
