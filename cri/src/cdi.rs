//! The Container Device Interface: files in which a device's vendor says what a container needs
//! in order to use it. They are read when a container asks for a device, so nothing is watched.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_proto::cri::ContainerConfig;
use serde::Deserialize;
use serde_json::Value;

use crate::fault::{fault, require};
use crate::host::devices;
use crate::request::clean;
use crate::spec;
use crate::text::text;

const ANNOTATION_PREFIX: &str = "cdi.k8s.io/";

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

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Edits {
    env: Vec<String>,
    device_nodes: Vec<DeviceNode>,
    mounts: Vec<Mount>,
    additional_gids: Vec<u32>,
    hooks: Vec<Hook>,
    /// Edits that davit cannot make, such as `intelRdt`.
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeviceNode {
    path: String,
    host_path: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
    major: Option<i64>,
    minor: Option<i64>,
    file_mode: Option<u32>,
    permissions: Option<String>,
    uid: Option<u32>,
    gid: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    container_path: String,
    host_path: String,
    #[serde(rename = "type")]
    kind: Option<String>,
    options: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Hook {
    hook_name: String,
    #[serde(flatten)]
    hook: spec::Hook,
}

impl Edits {
    fn add_to(&self, all: &mut spec::Edits) -> Result<()> {
        let others = self.others.iter().filter(|(_, value)| !value.is_null());
        let others: Vec<_> = others.map(|(key, _)| key).collect();
        require!(
            others.is_empty(),
            Unimplemented,
            "a CDI device needs edits that davit cannot make: {others:?}"
        );
        all.env.extend(self.env.clone());
        all.groups.extend(self.additional_gids.iter().filter(|gid| **gid != 0));
        for node in &self.device_nodes {
            let device = node.resolve();
            all.devices
                .push(device.with_context(|| format!("the CDI device node {:?}", node.path))?);
        }
        for Mount { container_path, host_path, kind, options } in &self.mounts {
            let kind = kind.as_deref().unwrap_or("bind");
            let mount = spec::Mount::new(&clean(container_path), kind, host_path.as_ref(), "");
            all.mounts.push(spec::Mount { options: options.clone(), ..mount });
        }
        for Hook { hook_name, hook } in &self.hooks {
            let stage = spec::Stage::deserialize(Value::from(hook_name.as_str())).ok();
            let unknown = || format!("a CDI device has the unknown hook {hook_name:?}");
            all.hooks.push((stage.with_context(unknown)?, hook.clone()));
        }
        Ok(())
    }
}

impl DeviceNode {
    /// What the specification leaves out is taken from the host's node.
    fn resolve(&self) -> Result<devices::Device> {
        let inside = clean(&self.path);
        let mut node = match &self.kind {
            Some(kind) if self.major.is_some() || kind == "p" => devices::DeviceNode {
                path: text(&inside),
                kind: kind.clone(),
                major: self.major.unwrap_or(0),
                minor: self.minor.unwrap_or(0),
                ..Default::default()
            },
            _ => {
                let hosts = Path::new(self.host_path.as_ref().unwrap_or(&self.path)).metadata()?;
                devices::describe(&hosts, &inside).context("it is not a device")?
            }
        };
        node.file_mode = self.file_mode.or(node.file_mode);
        (node.uid, node.gid) = (self.uid.or(node.uid), self.gid.or(node.gid));
        devices::Device::new(node, self.permissions.as_deref().unwrap_or_default())
    }
}

pub type Names = BTreeSet<String>;

/// The devices that a container names, by its field or by annotation.
pub fn names(config: &ContainerConfig) -> Names {
    let annotations =
        config.annotations.iter().filter(|(key, _)| key.starts_with(ANNOTATION_PREFIX));
    let annotated = annotations.flat_map(|(_, names)| names.split(','));
    let listed = config.cdi_devices.iter().map(|device| device.name.as_str());
    listed.chain(annotated).map(|name| name.trim().into()).collect()
}

/// What those devices need. Blocks.
pub fn edits(dirs: &[PathBuf], names: &Names) -> Result<spec::Edits> {
    let mut edits = spec::Edits::default();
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
        let common = specification.container_edits.as_ref().filter(|_| used.insert(index));
        common
            .into_iter()
            .chain(&device.container_edits)
            .try_for_each(|one| one.add_to(&mut edits))?;
    }
    Ok(edits)
}

/// One vendor's broken file must not block another's devices, so it only explains a missing one.
fn read_all(dirs: &[PathBuf]) -> (Vec<Specification>, String) {
    let (mut specifications, mut problems) = (Vec::new(), String::new());
    for dir in dirs {
        let paths: BTreeSet<PathBuf> = crate::layout::entries(dir).collect();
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
