//! Reading `config.json`, `process.json` and resource updates.
//!
//! Callers write these files for runc, whose JSON decoder is more lenient than `oci-spec`. Each
//! document is therefore tidied as plain JSON before it gets its types.

use std::path::Path;

use anyhow::{Context, Result};
use base64::Engine;
use oci_spec::runtime::{Capability, LinuxResources, Process, Spec};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::log;

/// A bundle's configuration.
#[derive(Debug)]
pub struct Config {
    pub spec: Spec,
    /// The process, if the bundle has one.
    pub process: Option<ProcessConfig>,
    /// `linux.seccomp`, left as JSON because it is the key of the cache of compiled filters.
    pub seccomp: Option<Value>,
}

/// An OCI process.
#[derive(Debug)]
pub struct ProcessConfig {
    pub spec: Process,
    /// `env`, then `envBase64`: our extension for variables that JSON strings cannot carry.
    pub env: Vec<Vec<u8>>,
}

impl Config {
    pub fn load(bundle: &Path) -> Result<Self> {
        load(&bundle.join("config.json"), Self::from_json)
    }

    pub fn from_json(mut json: Value) -> Result<Self> {
        tidy(&mut json);
        let process = take(&mut json, "process").map(ProcessConfig::from_json).transpose()?;
        let seccomp = json.get_mut("linux").and_then(|linux| take(linux, "seccomp"));
        json.pointer_mut("/linux/resources").map(tidy_resources);
        Ok(Self { spec: Spec::deserialize(json)?, process, seccomp })
    }
}

impl ProcessConfig {
    pub fn load(path: &Path) -> Result<Self> {
        load(path, Self::from_json)
    }

    pub fn from_json(mut json: Value) -> Result<Self> {
        tidy(&mut json);
        let fields = json.as_object_mut().context("the process is not an object")?;
        fields.entry("user").or_insert(json!({}));
        fields.entry("cwd").or_insert(json!(""));
        let sets = fields.get_mut("capabilities").and_then(Value::as_object_mut);
        for set in
            sets.into_iter().flat_map(|sets| sets.values_mut()).filter_map(Value::as_array_mut)
        {
            set.retain(is_known_capability);
        }
        let flags = json.pointer_mut("/scheduler/flags").and_then(Value::as_array_mut);
        flags.into_iter().flatten().for_each(respell_scheduler_flag);

        let encoded = take(&mut json, "envBase64").map(Vec::<String>::deserialize).transpose()?;
        let spec = Process::deserialize(json).context("process")?;
        let mut env: Vec<_> =
            spec.env().iter().flatten().map(|entry| entry.clone().into_bytes()).collect();
        for entry in encoded.into_iter().flatten() {
            env.push(
                base64::prelude::BASE64_STANDARD
                    .decode(entry)
                    .ok()
                    .context("process.envBase64 is not base64")?,
            );
        }
        Ok(Self { spec, env })
    }
}

/// Reads the argument of `update --resources`.
pub fn resources(mut json: Value) -> Result<LinuxResources> {
    tidy(&mut json);
    tidy_resources(&mut json);
    Ok(LinuxResources::deserialize(json)?)
}

/// Reads a JSON file and hands it to `convert`, naming the file in any error.
pub fn load<T>(path: &Path, convert: impl FnOnce(Value) -> Result<T>) -> Result<T> {
    let read = || {
        let bytes = davit_linux::file::read_text(path)?;
        convert(serde_json::from_str(&String::from_utf8_lossy(&bytes))?)
    };
    read().with_context(|| format!("read {}", path.display()))
}

fn take(object: &mut Value, key: &str) -> Option<Value> {
    object.as_object_mut()?.remove(key)
}

/// Drops nulls, and the empty strings that Go writes for unset fields. In maps that users fill,
/// an empty string is a value.
fn tidy(json: &mut Value) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Object(fields) => fields.retain(|key, value| {
            match (key.as_str(), &mut *value) {
                ("annotations" | "sysctl" | "unified", Value::Object(map)) => {
                    map.values_mut()
                        .filter(|value| value.is_null())
                        .for_each(|value| *value = json!(""));
                }
                _ => tidy(value),
            }
            !value.is_null() && value != ""
        }),
        _ => {}
    }
}

/// `oci-spec` would read an absent pids limit as 0.
fn tidy_resources(resources: &mut Value) {
    if resources.pointer("/pids/limit").is_none() {
        take(resources, "pids");
    }
}

/// The specification asks for a warning here: an unknown capability is simply not granted.
fn is_known_capability(name: &Value) -> bool {
    let known = Capability::deserialize(name).is_ok();
    if !known {
        log::warn(format_args!("ignoring unknown or unavailable capabilities: [{name}]"));
    }
    known
}

/// `oci-spec` spells two flags differently from the specification.
fn respell_scheduler_flag(flag: &mut Value) {
    use oci_spec::runtime::LinuxSchedulerFlag::{SchedFlagDLOverrun, SchedResetOnFork};
    match flag.as_str() {
        Some("SCHED_FLAG_RESET_ON_FORK") => *flag = json!(SchedResetOnFork),
        Some("SCHED_FLAG_DL_OVERRUN") => *flag = json!(SchedFlagDLOverrun),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_go_writes_for_unset_fields_is_accepted() {
        let config = Config::from_json(json!({
            "ociVersion": "1.3.0", "hooks": null, "novel": 1, "annotations": {"empty": ""},
            "process": {
                "cwd": "/", "user": null, "args": ["sh", ""], "env": null,
                "capabilities": {"bounding": ["CAP_KILL", "CAP_FROM_THE_FUTURE"]},
                "scheduler": {"policy": "SCHED_OTHER", "flags": ["SCHED_FLAG_RESET_ON_FORK", "SCHED_FLAG_DL_OVERRUN"]},
            },
            "linux": {
                "namespaces": [{"type": "pid", "path": ""}],
                "resources": {"pids": {"limit": null}, "devices": [{"allow": false, "type": ""}]},
            },
        }))
        .unwrap();
        let linux = config.spec.linux().as_ref().unwrap();
        assert_eq!(linux.namespaces().as_ref().unwrap()[0].path(), &None);
        assert_eq!(linux.resources().as_ref().unwrap().pids(), &None);
        assert_eq!(config.spec.annotations().as_ref().unwrap()["empty"], "");
        let process = config.process.unwrap().spec;
        assert_eq!(process.args().as_ref().unwrap(), &["sh", ""]);
        assert_eq!(process.capabilities().as_ref().unwrap().bounding().as_ref().unwrap().len(), 1);
    }

    #[test]
    fn variables_that_are_not_text_arrive_as_bytes() {
        let json = json!({"cwd": "/", "env": ["A=1"], "envBase64": ["Qj3/"]});
        assert_eq!(ProcessConfig::from_json(json).unwrap().env, [&b"A=1"[..], b"B=\xff"]);
    }
}
