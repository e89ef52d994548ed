//! The parts of `config.json` that davit writes. Every default is empty, and `None` is left out.
//!
//! A handler may edit a bundle, as nvidia-container-runtime does. The `foreign` fields carry what
//! it added through an update or an exec, and davit itself never puts anything in them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::host::devices::DeviceNode;
use crate::host::rlimits::Rlimit;

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub(super) oci_version: String,
    pub(super) root: Root,
    /// Only a sandbox container has one. Any other joins a namespace that has its name already.
    pub(super) hostname: Option<String>,
    pub(super) process: Process,
    pub(super) mounts: Vec<Mount>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) hooks: BTreeMap<Stage, Vec<Hook>>,
    pub(super) annotations: BTreeMap<String, String>,
    pub(super) linux: Linux,
    #[serde(flatten)]
    pub(super) foreign: Map<String, Value>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Root {
    pub path: PathBuf,
    pub readonly: bool,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Process {
    pub terminal: bool,
    pub console_size: Option<ConsoleSize>,
    pub args: Vec<String>,
    pub env: Vec<String>,
    /// Entries that are not UTF-8. Only our own runtime reads this field.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env_base64: Vec<String>,
    pub cwd: PathBuf,
    pub user: User,
    pub capabilities: Capabilities,
    pub no_new_privileges: bool,
    pub rlimits: Vec<Rlimit>,
    pub oom_score_adj: Option<i64>,
    pub apparmor_profile: Option<String>,
    pub selinux_label: Option<String>,
    pub io_priority: Option<IoPriority>,
    pub scheduler: Option<Scheduler>,
    #[serde(flatten)]
    pub(super) foreign: Map<String, Value>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct IoPriority {
    pub class: String,
    pub priority: i32,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Scheduler {
    pub policy: String,
    pub nice: i32,
    pub priority: i32,
    pub flags: Vec<String>,
    pub runtime: u64,
    pub deadline: u64,
    pub period: u64,
}

#[derive(Deserialize, Serialize)]
pub struct ConsoleSize {
    pub height: u16,
    pub width: u16,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub additional_gids: Vec<u32>,
    #[serde(flatten)]
    pub(super) foreign: Map<String, Value>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Capabilities {
    pub bounding: Vec<String>,
    pub effective: Vec<String>,
    pub permitted: Vec<String>,
    pub inheritable: Vec<String>,
    pub ambient: Vec<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mount {
    pub destination: PathBuf,
    #[serde(rename = "type", skip_serializing_if = "String::is_empty")]
    pub kind: String,
    pub source: PathBuf,
    pub options: Option<Vec<String>>,
    pub uid_mappings: Option<Vec<IdMapping>>,
    pub gid_mappings: Option<Vec<IdMapping>>,
    /// Whether it is one that every container gets, and so gives way to one that is asked for.
    /// A bundle does not say, so none that is read back does.
    #[serde(skip)]
    pub is_standard: bool,
}

#[derive(Deserialize, Serialize)]
pub struct IdMapping {
    #[serde(rename = "containerID")]
    pub container_id: u32,
    #[serde(rename = "hostID")]
    pub host_id: u32,
    pub size: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    Prestart,
    CreateRuntime,
    CreateContainer,
    StartContainer,
    Poststart,
    Poststop,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Hook {
    pub path: String,
    pub args: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    pub timeout: Option<i64>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Linux {
    pub cgroups_path: PathBuf,
    pub namespaces: Vec<Namespace>,
    pub uid_mappings: Option<Vec<IdMapping>>,
    pub gid_mappings: Option<Vec<IdMapping>>,
    pub resources: Resources,
    pub devices: Vec<DeviceNode>,
    pub rootfs_propagation: Option<String>,
    pub masked_paths: Vec<String>,
    pub readonly_paths: Vec<String>,
    pub seccomp: Option<Seccomp>,
    pub mount_label: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sysctl: BTreeMap<String, String>,
    /// By their names on the host.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub net_devices: BTreeMap<String, NetDevice>,
    pub intel_rdt: Option<IntelRdt>,
    pub memory_policy: Option<MemoryPolicy>,
    #[serde(flatten)]
    pub foreign: Map<String, Value>,
}

#[derive(Deserialize, Serialize)]
pub struct NetDevice {
    /// `None` keeps the name.
    pub name: Option<String>,
}

/// A CDI file has the same fields.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct IntelRdt {
    #[serde(rename = "closID", skip_serializing_if = "String::is_empty")]
    pub clos_id: String,
    pub l3_cache_schema: Option<String>,
    pub mem_bw_schema: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub schemata: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub enable_monitoring: bool,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct MemoryPolicy {
    pub mode: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub nodes: String,
    pub flags: Vec<String>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Namespace {
    #[serde(rename = "type")]
    pub kind: NamespaceKind,
    /// `None` makes a new one.
    pub path: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum NamespaceKind {
    User,
    Network,
    Uts,
    Ipc,
    Mount,
    Pid,
    Cgroup,
    Time,
}

#[derive(Deserialize, Serialize)]
#[serde(untagged)]
pub enum Seccomp {
    /// A user's profile may use any field that the runtime knows, so it passes through untouched.
    Raw(Value),
    #[serde(skip_deserializing)]
    Own(super::seccomp::Filter),
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Resources {
    pub cpu: Option<Cpu>,
    pub memory: Option<Memory>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hugepage_limits: Vec<HugepageLimit>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unified: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) devices: Vec<DeviceRule>,
}

#[derive(Default, PartialEq, Deserialize, Serialize)]
pub struct Cpu {
    pub shares: Option<i64>,
    pub quota: Option<i64>,
    pub period: Option<i64>,
    pub cpus: Option<String>,
    pub mems: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Memory {
    pub limit: Option<i64>,
    pub swap: Option<i64>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HugepageLimit {
    pub page_size: String,
    pub limit: u64,
}

/// What it leaves out matches every device.
#[derive(Default, PartialEq, Deserialize, Serialize)]
pub struct DeviceRule {
    pub allow: bool,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub major: Option<i64>,
    pub minor: Option<i64>,
    pub access: Option<String>,
}

/// As JSON. crun, unlike runc, does not take null for absent.
pub fn to_json(part: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&to_value(part)?)
}

/// As [`to_json`], before it is text.
pub fn to_value(part: &impl Serialize) -> serde_json::Result<Value> {
    fn drop_nulls(json: &mut Value) {
        match json {
            Value::Array(items) => items.iter_mut().for_each(drop_nulls),
            Value::Object(fields) => {
                fields.retain(|_, value| !value.is_null());
                fields.values_mut().for_each(drop_nulls);
            }
            _ => {}
        }
    }
    let mut json = serde_json::to_value(part)?;
    drop_nulls(&mut json);
    Ok(json)
}
