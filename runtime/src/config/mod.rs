//! Reading `config.json`, `process.json` and resource updates into `oci-spec`'s types.
//!
//! Only the two outermost structures are our own. `oci-spec`'s would bring in those of other
//! systems, and a regular expression engine as large as the rest of the runtime.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::runtime::{self as oci, LinuxResources};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use davit_lenient::find;
pub use davit_lenient::{take, typed};

/// What a process of `exec` takes from the container's first, unless it says otherwise.
const INHERITED: [&str; 8] = [
    "apparmorProfile",
    "capabilities",
    "execCPUAffinity",
    "ioPriority",
    "oomScoreAdj",
    "rlimits",
    "scheduler",
    "selinuxLabel",
];

/// A bundle's configuration.
#[derive(Debug, Deserialize)]
pub struct Config {
    pub root: Option<oci::Root>,
    pub mounts: Vec<oci::Mount>,
    pub process: Option<Process>,
    pub hostname: Option<String>,
    pub domainname: Option<String>,
    pub hooks: oci::Hooks,
    pub annotations: BTreeMap<String, String>,
    pub linux: Option<oci::Linux>,
    /// `linux.seccomp`, left as JSON because it is the key of the cache of compiled filters.
    #[serde(skip)]
    pub seccomp: Option<Value>,
    /// The process's [`INHERITED`] fields.
    #[serde(skip)]
    pub exec_defaults: Map<String, Value>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    pub terminal: bool,
    pub console_size: Option<oci::Box>,
    pub user: oci::User,
    pub args: Vec<String>,
    pub env: Vec<String>,
    /// Our extension, for variables that JSON strings cannot carry.
    pub env_base64: Vec<String>,
    pub cwd: PathBuf,
    pub capabilities: Capabilities,
    pub rlimits: Vec<oci::PosixRlimit>,
    pub no_new_privileges: bool,
    pub apparmor_profile: Option<String>,
    pub oom_score_adj: Option<i32>,
    pub selinux_label: Option<String>,
    pub io_priority: Option<oci::LinuxIOPriority>,
    pub scheduler: Option<oci::Scheduler>,
    #[serde(rename = "execCPUAffinity")]
    pub exec_cpu_affinity: Affinity,
}

/// Names stay text, since an unknown one deserves only a warning.
#[derive(Debug, Deserialize)]
pub struct Capabilities {
    pub bounding: Vec<String>,
    pub effective: Vec<String>,
    pub permitted: Vec<String>,
    pub inheritable: Vec<String>,
    pub ambient: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct Affinity {
    pub initial: String,
    pub r#final: String,
}

impl Config {
    pub fn load(bundle: &Path) -> Result<Self> {
        load(&bundle.join("config.json"), Self::from_json)
    }

    pub fn from_json(mut json: Value) -> Result<Self> {
        find(&mut json, &["process"]).map(respell_scheduler_flags);
        find(&mut json, &["linux", "resources"]).map(drop_unset_pids);
        find(&mut json, &["linux", "memoryPolicy"]).map(check_memory_policy).transpose()?;
        let mut seccomp = find(&mut json, &["linux"]).map(|linux| take(linux, "seccomp"));
        // As with runc, a profile that says nothing is none.
        seccomp.take_if(|profile| {
            find(profile, &["defaultAction"]).is_none()
                && find(profile, &["syscalls"]).is_none_or(|rules| *rules == json!([]))
        });
        let mut exec_defaults = Map::new();
        for name in INHERITED {
            let value = find(&mut json, &["process", name]);
            exec_defaults.extend(value.map(|value| (name.into(), value.clone())));
        }
        Ok(Self { seccomp, exec_defaults, ..typed(json)? })
    }
}

impl Process {
    /// The process of an `exec`. What it leaves unsaid must not lift the container's confinement.
    pub fn from_json(mut json: Value, defaults: &Map<String, Value>) -> Result<Self> {
        anyhow::ensure!(json.is_object(), "the process is not an object");
        for (name, default) in defaults {
            if find(&mut json, &[name]).is_none_or(|own| *own == json!([])) {
                take(&mut json, name);
                json[name] = default.clone();
            }
        }
        respell_scheduler_flags(&mut json);
        Ok(typed(json).map_err(|error| error.within(".process"))?)
    }
}

/// Reads the argument of `update --resources`.
pub fn resources(mut json: Value) -> Result<LinuxResources> {
    drop_unset_pids(&mut json);
    Ok(typed(json)?)
}

/// Reads a JSON file and hands it to `convert`, naming the file in any error.
pub fn load<T>(path: &Path, convert: impl FnOnce(Value) -> Result<T>) -> Result<T> {
    read(path).and_then(convert).with_context(|| format!("read {}", path.display()))
}

fn read(path: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&davit_linux::file::read_text(path)?)?)
}

/// `oci-spec` would read an absent pids limit as 0.
fn drop_unset_pids(resources: &mut Value) {
    if find(resources, &["pids", "limit"]).is_none() {
        take(resources, "pids");
    }
}

/// Fails in runc's words.
fn check_memory_policy(policy: &mut Value) -> Result<()> {
    let mut field = |name| find(policy, &[name]).cloned().unwrap_or_default();
    typed::<oci::MemoryPolicyModeType>(field("mode")).context("invalid memory policy mode")?;
    typed::<Vec<oci::MemoryPolicyFlagType>>(field("flags"))
        .context("invalid memory policy flag")?;
    Ok(())
}

/// `oci-spec` spells two flags differently from the specification.
fn respell_scheduler_flags(process: &mut Value) {
    use oci::LinuxSchedulerFlag::{SchedFlagDLOverrun, SchedResetOnFork};
    let flags = find(process, &["scheduler", "flags"]).and_then(Value::as_array_mut);
    for flag in flags.into_iter().flatten() {
        match flag.as_str() {
            Some("SCHED_FLAG_RESET_ON_FORK") => *flag = json!(SchedResetOnFork),
            Some("SCHED_FLAG_DL_OVERRUN") => *flag = json!(SchedFlagDLOverrun),
            _ => {}
        }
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
                "scheduler": {"policy": "SCHED_OTHER", "flags": ["SCHED_FLAG_RESET_ON_FORK", "SCHED_FLAG_DL_OVERRUN"]},
            },
            "linux": {
                "namespaces": [{"type": "pid", "path": ""}],
                "resources": {"pids": {"limit": null}, "devices": [{"allow": false, "type": ""}]},
                "seccomp": {"defaultAction": ""},
            },
        }))
        .unwrap();
        let linux = config.linux.unwrap();
        assert_eq!(linux.namespaces().as_ref().unwrap()[0].path(), &None);
        assert_eq!(linux.resources().as_ref().unwrap().pids(), &None);
        assert_eq!((&*config.annotations["empty"], config.seccomp), ("", None));
        assert_eq!(config.process.unwrap().args, ["sh", ""]);
    }

    #[test]
    fn an_exec_inherits_only_what_it_leaves_unsaid() {
        let first = json!({"apparmorProfile": "strict", "oomScoreAdj": 5, "env": ["A=1"], "capabilities": {"bounding": ["CAP_KILL"]}});
        let defaults = Config::from_json(json!({"process": first})).unwrap().exec_defaults;
        let own = json!({"apparmorProfile": "", "oomScoreAdj": 0, "capabilities": {}});
        let process = Process::from_json(own, &defaults).unwrap();
        assert_eq!(
            (process.apparmor_profile.as_deref(), process.oom_score_adj),
            (Some("strict"), Some(0))
        );
        assert!(process.env.is_empty() && process.capabilities.bounding.is_empty());
    }
}
