//! Seccomp filters, and the cache that spares each start from compiling one.

mod bpf;
mod compile;
mod newer;

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_linux::error::found;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use compile::{allow_only, library_version};

use crate::state::SECCOMP_CACHE;

/// When the cache holds this many filters, it is emptied.
const MAX_CACHED: usize = 256;

/// Part of every cache key. Raise it when the same profile would compile or be stored differently.
const FORMAT: u32 = 3;

/// A container's copy of its filter, which `exec` shares.
const SAVED: &str = "seccomp";

#[derive(Debug, PartialEq, Eq)]
pub struct Filter {
    pub program: Vec<u64>,
    pub options: Options,
}

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// `SECCOMP_FILTER_FLAG_*`.
    pub flags: u64,
    /// The socket of the agent that answers notifications, and the text to pass to it.
    pub listener: Option<(PathBuf, String)>,
}

impl Filter {
    /// The filter for a profile, from the cache under `root` if it is there.
    pub fn for_profile(profile: &Value, root: &Path) -> Result<Self> {
        let key =
            format!("{FORMAT} {} {} {profile}\n", env!("CARGO_PKG_VERSION"), library_version());
        let mut hasher = DefaultHasher::new();
        hasher.write(key.as_bytes());
        let cache = root.join(SECCOMP_CACHE);
        let path = cache.join(format!("{:016x}", hasher.finish()));
        // An entry starts with its whole key, so two profiles with one hash cannot share a filter.
        let entry = std::fs::read(&path).unwrap_or_default();
        if let Some(filter) = entry.strip_prefix(key.as_bytes()).and_then(Self::decode) {
            return Ok(filter);
        }
        let mut filter = compile::compile(profile).context("linux.seccomp")?;
        filter.program = bpf::shorten(&filter.program).unwrap_or(filter.program);
        if let Err(error) = store(&cache, &path, &[key.into_bytes(), filter.encode()?].concat()) {
            crate::log::debug(format_args!("cannot cache the seccomp filter: {error}"));
        }
        Ok(filter)
    }

    /// Keeps a copy in a container's directory.
    pub fn save(&self, dir: &Path) -> Result<()> {
        std::fs::write(dir.join(SAVED), self.encode()?).context("save the seccomp filter")
    }

    /// The copy in a container's directory, if it has a filter.
    pub fn saved(dir: &Path) -> Result<Option<Self>> {
        let bytes =
            found(std::fs::read(dir.join(SAVED))).context("read the saved seccomp filter")?;
        bytes
            .map(|bytes| Self::decode(&bytes).context("the saved seccomp filter is damaged"))
            .transpose()
    }

    /// A line of JSON with the options and the program's length, then the program.
    fn encode(&self) -> Result<Vec<u8>> {
        let mut bytes = serde_json::to_vec(&(&self.options, self.program.len()))?;
        bytes.push(b'\n');
        bytes.extend(self.program.iter().flat_map(|instruction| instruction.to_ne_bytes()));
        Ok(bytes)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (header, rest) = bytes.split_at(bytes.iter().position(|byte| *byte == b'\n')? + 1);
        let (options, length): (Options, usize) = serde_json::from_slice(header).ok()?;
        let program = instructions(rest);
        (program.len() == length).then_some(Self { program, options })
    }
}

fn instructions(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
}

fn store(cache: &Path, path: &Path, entry: &[u8]) -> std::io::Result<()> {
    if std::fs::read_dir(cache).is_ok_and(|entries| entries.count() >= MAX_CACHED) {
        std::fs::remove_dir_all(cache)?;
    }
    davit_linux::file::create_private_dir(cache)?;
    // Runtimes in different PID namespaces may share a pid, but not the nanosecond too.
    let draft =
        path.with_extension(format!("{}-{}", std::process::id(), davit_linux::clock::now()));
    std::fs::write(&draft, entry)?;
    std::fs::rename(draft, path)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn denying(name: &str) -> Value {
        json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": [name], "action": "SCMP_ACT_ERRNO"}]})
    }

    fn only_entry(root: &Path) -> PathBuf {
        let mut entries: Vec<_> = root.join(SECCOMP_CACHE).read_dir().unwrap().collect();
        assert_eq!(entries.len(), 1);
        entries.remove(0).unwrap().path()
    }

    #[test]
    fn a_cached_filter_is_used_as_it_stands() {
        let root = tempfile::tempdir().unwrap();
        let compiled = Filter::for_profile(&denying("mkdirat"), root.path()).unwrap();
        let mut entry = std::fs::read(only_entry(root.path())).unwrap();
        *entry.last_mut().unwrap() ^= 1;
        std::fs::write(only_entry(root.path()), entry).unwrap();
        assert_ne!(Filter::for_profile(&denying("mkdirat"), root.path()).unwrap(), compiled);
    }

    #[test]
    fn an_entry_that_is_torn_or_has_another_key_is_compiled_afresh() {
        let (root, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let right = Filter::for_profile(&denying("mkdirat"), root.path()).unwrap();
        assert_ne!(Filter::for_profile(&denying("chdir"), other.path()).unwrap(), right);
        let whole = std::fs::read(only_entry(root.path())).unwrap();
        for wrong in [&std::fs::read(only_entry(other.path())).unwrap(), &whole[..whole.len() - 8]]
        {
            std::fs::write(only_entry(root.path()), wrong).unwrap();
            assert_eq!(Filter::for_profile(&denying("mkdirat"), root.path()).unwrap(), right);
        }
    }
}
