//! The host's devices that a container gets: their nodes, and the rules that allow their use.

use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result};
use davit_proto::cri;
use serde_json::{Value, json};

use super::cdi::DeviceNode;
use super::mounts::clean;
use crate::fault::{Code, WithCode, require};

/// What each container has of its own, and directories that hold no devices.
const NOT_SHARED: [&str; 6] =
    ["/dev/console", "/dev/ptmx", "/dev/pts", "/dev/shm", "/dev/mqueue", "/dev/hugepages"];

pub struct Devices {
    pub nodes: Vec<Value>,
    pub rules: Vec<Value>,
}

impl Devices {
    pub fn new(
        requested: &[cri::Device],
        from_cdi: &[DeviceNode],
        privileged: bool,
    ) -> Result<Self> {
        let mut devices =
            Self { nodes: Vec::new(), rules: vec![json!({"allow": false, "access": "rwm"})] };
        if privileged {
            devices
                .add_tree("/dev".as_ref(), "/dev".as_ref(), "rwm")
                .context("list the host's devices")?;
        }
        for device in requested {
            let inside = if device.container_path.is_empty() {
                &device.host_path
            } else {
                &device.container_path
            };
            let added = devices.add_requested(
                device.host_path.as_ref(),
                &clean(inside),
                &device.permissions,
            );
            added
                .with_context(|| format!("the device {:?}", device.host_path))
                .code(Code::InvalidArgument)?;
        }
        for node in from_cdi {
            devices
                .add_from_cdi(node)
                .with_context(|| format!("the CDI device node {:?}", node.path))?;
        }
        if privileged {
            devices.rules = vec![json!({"allow": true, "access": "rwm"})];
        }
        Ok(devices)
    }

    fn add_requested(&mut self, host: &Path, inside: &Path, access: &str) -> Result<()> {
        let metadata = host.metadata()?;
        if metadata.is_dir() {
            return self.add_tree(host, inside, access);
        }
        self.add(describe(&metadata).context("it is not a device")?, inside, access)
    }

    /// Links are not followed, so each device appears once.
    fn add_tree(&mut self, host: &Path, inside: &Path, access: &str) -> Result<()> {
        for entry in std::fs::read_dir(host)?.flatten() {
            let inside = inside.join(entry.file_name());
            // Devices come and go while we look.
            let Ok(metadata) = entry.metadata() else { continue };
            if NOT_SHARED.iter().any(|path| entry.path() == Path::new(path)) {
            } else if metadata.is_dir() {
                self.add_tree(&entry.path(), &inside, access)
                    .or_else(|error| if entry.path().exists() { Err(error) } else { Ok(()) })?;
            } else if let Some(node) = describe(&metadata) {
                self.add(node, &inside, access)?;
            }
        }
        Ok(())
    }

    /// What the specification leaves out is taken from the host's node.
    fn add_from_cdi(&mut self, spec: &DeviceNode) -> Result<()> {
        let mut node = if spec.kind.is_some()
            && (spec.major.is_some() || spec.kind.as_deref() == Some("p"))
        {
            json!({"type": spec.kind, "major": spec.major.unwrap_or(0), "minor": spec.minor.unwrap_or(0)})
        } else {
            describe(&Path::new(spec.host_path.as_ref().unwrap_or(&spec.path)).metadata()?)
                .context("it is not a device")?
        };
        for (key, value) in [("fileMode", spec.file_mode), ("uid", spec.uid), ("gid", spec.gid)] {
            value.iter().for_each(|value| node[key] = json!(value));
        }
        self.add(node, &clean(&spec.path), spec.permissions.as_deref().unwrap_or_default())
    }

    fn add(&mut self, mut node: Value, inside: &Path, access: &str) -> Result<()> {
        require!(
            access == "none" || access.chars().all(|letter| "rwm".contains(letter)),
            InvalidArgument,
            "the permissions {access:?} are not among r, w and m"
        );
        if node["type"] != "p" && access != "none" {
            let access = if access.is_empty() { "rwm" } else { access };
            self.rules.push(json!({"allow": true, "type": node["type"], "major": node["major"], "minor": node["minor"], "access": access}));
        }
        node["path"] = json!(inside.to_string_lossy());
        self.nodes.retain(|earlier| earlier["path"] != node["path"]);
        self.nodes.push(node);
        Ok(())
    }
}

fn describe(metadata: &Metadata) -> Option<Value> {
    let kind = metadata.file_type();
    let kind = if kind.is_block_device() { "b" } else { kind.is_char_device().then_some("c")? };
    let (major, minor) = (rustix::fs::major(metadata.rdev()), rustix::fs::minor(metadata.rdev()));
    Some(
        json!({"type": kind, "major": major, "minor": minor, "fileMode": metadata.mode() & 0o777, "uid": metadata.uid(), "gid": metadata.gid()}),
    )
}
