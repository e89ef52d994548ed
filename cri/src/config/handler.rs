//! One entry of `[handlers]`: a runtime that a RuntimeClass may name, and what its pods get.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use davit_linux::spawn::find_program;
use glob::{MatchOptions, Pattern};
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The name of the built-in handler.
pub const OWN_HANDLER: &str = "davit";

/// The `path` that stands for our own runtime, wherever that is installed.
const OWN_PROGRAM: &str = "davit-runtime";

const RESERVED_FLAGS: [&str; 4] = ["root", "log", "log-format", "systemd-cgroup"];

/// How a handler's program is driven. A pod's record has the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, prost::Enumeration)]
#[serde(rename_all = "kebab-case")]
pub enum HandlerKind {
    /// By runc's command line. Its containers run on the host's kernel.
    Runc = 0,
    /// By gVisor's command line.
    Runsc = 1,
    /// By containerd's shim protocol.
    ShimV2 = 2,
}

/// In a file it is a table, or only its `path`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub struct HandlerSettings {
    pub kind: HandlerKind,
    pub path: Option<PathBuf>,
    /// What a handler of the kind `runsc` gets before its command.
    pub flags: Vec<String>,
    /// The file in which a handler of the kind `shim-v2` is told to find its own settings.
    pub config_path: Option<PathBuf>,
    /// Patterns of the annotations that reach the runtime, which may read them as options.
    pub pod_annotations: Vec<String>,
    pub container_annotations: Vec<String>,
    pub privileged_without_host_devices: bool,
    pub cgroup_writable: bool,
}

impl HandlerSettings {
    pub fn of_program(path: impl Into<PathBuf>) -> Self {
        Self { path: Some(path.into()), ..Self::default() }
    }

    /// `None` for our own runtime.
    pub fn foreign_program(&self) -> Option<&Path> {
        self.path.as_deref().filter(|path| *path != Path::new(OWN_PROGRAM))
    }

    /// containerd's name for a shim called `containerd-shim-NAME-VERSION`.
    pub fn runtime_type(&self) -> Option<String> {
        let name = self.path.as_ref()?.file_name()?.to_str()?.strip_prefix("containerd-shim-")?;
        name.rsplit_once('-').map(|(name, version)| format!("io.containerd.{name}.{version}"))
    }

    /// Whether it is containerd's own shim, whose options are unlike any other's.
    pub fn is_runc_shim(&self) -> bool {
        self.runtime_type().is_some_and(|name| name.starts_with("io.containerd.runc."))
    }

    /// The annotations of a pod and its container that the runtime is told. The container's win.
    pub fn passed_on(
        &self,
        pods: &BTreeMap<String, String>,
        containers: &BTreeMap<String, String>,
    ) -> BTreeMap<String, String> {
        let pods = pods.iter().filter(|(key, _)| matches(&self.pod_annotations, key));
        let own = containers.iter().filter(|(key, _)| matches(&self.container_annotations, key));
        pods.chain(own).map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    /// Its program need not be there: a GPU operator installs one while the node runs.
    pub(super) fn check(&self, name: &str) -> Result<()> {
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        ensure!(plain && !name.is_empty(), "the name {name:?} is not letters, digits and dashes");
        if name == OWN_HANDLER {
            ensure!(self.foreign_program().is_none(), "davit's own handler takes no other program");
        } else {
            ensure!(self.path.as_ref().is_some_and(|path| *path != *""), "it needs a path");
        }
        self.check_kind()?;
        self.pod_annotations.iter().chain(&self.container_annotations).try_for_each(|text| {
            pattern(text).map(drop).with_context(|| format!("the pattern {text:?}"))
        })
    }

    fn check_kind(&self) -> Result<()> {
        let is_own = self.foreign_program().is_none();
        ensure!(self.kind == HandlerKind::Runc || !is_own, "davit's own runtime is of kind runc");
        let takes_flags = self.kind == HandlerKind::Runsc;
        ensure!(takes_flags || self.flags.is_empty(), "only the kind runsc takes flags");
        for flag in &self.flags {
            let name = flag.trim_start_matches('-').split('=').next().unwrap_or_default();
            ensure!(flag.starts_with('-'), "the flag {flag:?} is not in the form --NAME=VALUE");
            ensure!(!RESERVED_FLAGS.contains(&name), "the flag {flag:?} is set by davit");
        }
        let Some(path) = &self.config_path else { return Ok(()) };
        ensure!(self.kind == HandlerKind::ShimV2, "only the kind shim-v2 takes a config_path");
        ensure!(!self.is_runc_shim(), "containerd's shim for runc takes no config_path");
        ensure!(path.is_absolute(), "the config_path {path:?} is not absolute");
        Ok(())
    }
}

/// Finds a handler's program, which is an absolute path or a name on PATH.
pub fn locate_handler(name: &str, program: &Path) -> Result<PathBuf> {
    let found = if program.is_absolute() {
        Some(program.to_owned()).filter(|path| path.is_file())
    } else {
        program.to_str().and_then(find_program)
    };
    found.with_context(|| format!("the program {program:?} of handler {name:?} was not found"))
}

/// containerd's patterns, where `[^…]` negates.
fn pattern(text: &str) -> Result<Pattern, glob::PatternError> {
    Pattern::new(&text.replace("[^", "[!"))
}

/// As in containerd, a wildcard stops at a slash.
fn matches(patterns: &[String], key: &str) -> bool {
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    patterns.iter().flat_map(|text| pattern(text)).any(|one| one.matches_with(key, options))
}

impl<'de> Deserialize<'de> for HandlerSettings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct PathOrTable;

        impl<'de> Visitor<'de> for PathOrTable {
            type Value = HandlerSettings;

            fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.write_str("a program, or a table with its path")
            }

            fn visit_str<E>(self, path: &str) -> Result<Self::Value, E> {
                Ok(HandlerSettings::of_program(path))
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
                HandlerSettings::deserialize(MapAccessDeserializer::new(table))
            }
        }

        deserializer.deserialize_any(PathOrTable)
    }
}

impl Serialize for HandlerSettings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.path {
            Some(path) if *self == Self::of_program(path) => path.serialize(serializer),
            _ => Self::serialize(self, serializer),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_stops_at_a_slash() {
        for (pattern, key, expected) in [
            ("io.katacontainers.*", "io.katacontainers.config.x", true),
            ("nvidia.com/*", "nvidia.com/gpu", true),
            ("*", "nvidia.com/gpu", false),
            ("*/*", "nvidia.com/gpu", true),
            ("[^a]?", "bc", true),
            ("[^a]?", "ac", false),
            ("Key", "key", false),
        ] {
            assert_eq!(matches(&[pattern.into()], key), expected, "{pattern} {key}");
        }
    }
}
