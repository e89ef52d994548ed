//! The Container Device Interface: files in which a device's vendor says what a container needs
//! in order to use it. They are read when a container asks for a device, so nothing is watched.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use davit_proto::cri::ContainerConfig;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::fault::{fault, require};

const ANNOTATION_PREFIX: &str = "cdi.k8s.io/";
const STAGES: [&str; 6] =
    ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Specification {
    kind: String,
    devices: Vec<Device>,
    /// For a container that uses any of the devices.
    container_edits: Option<Edits>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    container_edits: Option<Edits>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Edits {
    pub env: Vec<String>,
    pub device_nodes: Vec<DeviceNode>,
    pub mounts: Vec<Mount>,
    pub additional_gids: Vec<u32>,
    hooks: Vec<Hook>,
    /// Edits that davit cannot make, such as `intelRdt`.
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceNode {
    pub path: String,
    pub host_path: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub major: Option<i64>,
    pub minor: Option<i64>,
    pub file_mode: Option<u32>,
    pub permissions: Option<String>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub container_path: String,
    host_path: String,
    #[serde(rename = "type")]
    kind: Option<String>,
    options: Option<Vec<String>>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Hook {
    #[serde(skip_serializing)]
    hook_name: String,
    path: String,
    args: Option<Vec<String>>,
    env: Option<Vec<String>>,
    timeout: Option<i64>,
}

impl Mount {
    pub fn to_oci(&self) -> Value {
        json!({"type": self.kind.as_deref().unwrap_or("bind"), "source": self.host_path, "options": self.options})
    }
}

impl Edits {
    pub fn hooks_by_stage(&self) -> Result<Value> {
        let mut stages: BTreeMap<&str, Vec<&Hook>> = BTreeMap::new();
        for hook in &self.hooks {
            ensure!(
                STAGES.contains(&hook.hook_name.as_str()),
                "a CDI device has the unknown hook {:?}",
                hook.hook_name
            );
            stages.entry(&hook.hook_name).or_default().push(hook);
        }
        Ok(if stages.is_empty() { Value::Null } else { json!(stages) })
    }

    fn append(&mut self, more: Option<&Self>) {
        let more = more.cloned().unwrap_or_default();
        self.env.extend(more.env);
        self.device_nodes.extend(more.device_nodes);
        self.mounts.extend(more.mounts);
        self.additional_gids.extend(more.additional_gids.into_iter().filter(|gid| *gid != 0));
        self.hooks.extend(more.hooks);
        self.others.extend(more.others.into_iter().filter(|(_, value)| !value.is_null()));
    }
}

/// The edits for all devices that a container names, by its field or by annotation.
pub fn edits(dirs: &[PathBuf], config: &ContainerConfig) -> Result<Edits> {
    let annotated = config
        .annotations
        .iter()
        .filter(|(key, _)| key.starts_with(ANNOTATION_PREFIX))
        .flat_map(|(_, names)| names.split(','));
    let names: BTreeSet<&str> = config
        .cdi_devices
        .iter()
        .map(|device| device.name.as_str())
        .chain(annotated)
        .map(str::trim)
        .collect();
    let mut edits = Edits::default();
    if names.is_empty() {
        return Ok(edits);
    }
    let (specifications, problems) = read_all(dirs);
    let mut used = BTreeSet::new();
    for name in names {
        let (kind, wanted) = name.split_once('=').ok_or_else(|| {
            fault!(InvalidArgument, "the CDI device {name:?} is not vendor/class=name")
        })?;
        // A later directory overrides an earlier one.
        let candidates = specifications
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, specification)| specification.kind == kind);
        let mut devices = candidates.flat_map(|(index, specification)| {
            specification.devices.iter().map(move |device| (index, specification, device))
        });
        let (index, specification, device) =
            devices.find(|(.., device)| device.name == wanted).ok_or_else(|| {
                fault!(
                    InvalidArgument,
                    "unresolvable CDI device {name:?}: no file in {dirs:?} defines it{problems}"
                )
            })?;
        if used.insert(index) {
            edits.append(specification.container_edits.as_ref());
        }
        edits.append(device.container_edits.as_ref());
    }
    require!(
        edits.others.is_empty(),
        Unimplemented,
        "a CDI device needs edits that davit cannot make: {:?}",
        edits.others.keys()
    );
    Ok(edits)
}

/// One vendor's broken file must not block another's devices, so it only explains a missing one.
fn read_all(dirs: &[PathBuf]) -> (Vec<Specification>, String) {
    let (mut specifications, mut problems) = (Vec::new(), String::new());
    for dir in dirs {
        let paths: BTreeSet<PathBuf> = std::fs::read_dir(dir)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .collect();
        for path in paths.iter().filter(|path| {
            path.extension().is_some_and(|extension| extension == "json" || extension == "yaml")
        }) {
            match read(path).with_context(|| format!("; {} is unreadable", path.display())) {
                Ok(specification) => specifications.push(specification),
                Err(error) => problems += &davit_linux::error::describe(&error),
            }
        }
    }
    (specifications, problems)
}

fn read(path: &Path) -> Result<Specification> {
    let text = davit_linux::file::read_text(path)?;
    let json: Value = serde_json::from_slice(&text).or_else(|_| serde_norway::from_slice(&text))?;
    Ok(Specification::deserialize(json)?)
}
