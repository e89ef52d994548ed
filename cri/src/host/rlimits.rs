//! The resource limits that containers start with, as far as this host lets the daemon grant them.

use anyhow::Result;
use rustix::process::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::config::{Config, rlimits};

/// As an OCI configuration lists it.
#[derive(Clone, Deserialize, Serialize)]
pub struct Rlimit {
    #[serde(rename = "type")]
    pub kind: String,
    pub soft: u64,
    pub hard: u64,
}

/// `may_raise` says whether the daemon can go above its own hard limits.
pub(super) fn settle(config: &Config, may_raise: bool) -> Result<Vec<Rlimit>> {
    let open_files = (!config.rlimits.contains_key("nofile"))
        .then_some(("nofile", (config.open_files_limit, config.open_files_limit)));
    let listed = config.rlimits.iter().map(|(name, limit)| (name.as_str(), limit.values()));
    let settle = |(name, (soft, wanted)): (&str, (u64, u64))| {
        let hard = match rlimits::resource(name)? {
            Resource::Nofile => raise_open_files(wanted),
            _ if may_raise => wanted,
            resource => wanted.min(getrlimit(resource).maximum.unwrap_or(u64::MAX)),
        };
        if hard < wanted && config.rlimits.contains_key(name) {
            tracing::warn!(rlimit = name, hard, "this host allows no higher limit");
        }
        Ok(Rlimit { kind: format!("RLIMIT_{}", name.to_uppercase()), soft: soft.min(hard), hard })
    };
    open_files.into_iter().chain(listed).map(settle).collect()
}

/// Raises the daemon's own limit too, since trying is the only way to learn how far it goes.
fn raise_open_files(wanted: u64) -> u64 {
    let set = |limit| {
        let both = rustix::process::Rlimit { current: Some(limit), maximum: Some(limit) };
        setrlimit(Resource::Nofile, both)
    };
    let present = getrlimit(Resource::Nofile).maximum.unwrap_or(wanted);
    if set(wanted.max(present)).is_ok() {
        return wanted;
    }
    let _ = set(present);
    wanted.min(present)
}
