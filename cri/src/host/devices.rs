//! The host's devices that a container gets.

use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::config::{Config, HandlerSettings};
use crate::fault::{Code, WithCode, require};
use crate::request::{ContainerRequest, clean};
use crate::text::text;

/// What each container has of its own, and directories that hold no devices.
const NOT_SHARED: [&str; 6] =
    ["/dev/console", "/dev/ptmx", "/dev/pts", "/dev/shm", "/dev/mqueue", "/dev/hugepages"];

/// A node to make in a container, as an OCI configuration lists it.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceNode {
    pub path: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub major: i64,
    pub minor: i64,
    pub file_mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

#[derive(Clone)]
pub struct Device {
    pub node: DeviceNode,
    /// Some of `r`, `w` and `m`, or `None` if the node may not be used.
    pub access: Option<String>,
}

impl Device {
    /// No permissions at all mean all of them.
    pub fn new(node: DeviceNode, permissions: &str) -> Result<Self> {
        require!(
            permissions == "none" || permissions.chars().all(|letter| "rwm".contains(letter)),
            InvalidArgument,
            "the permissions {permissions:?} are not among r, w and m"
        );
        let access = if permissions.is_empty() { "rwm" } else { permissions };
        Ok(Self { node, access: (access != "none").then(|| access.into()) })
    }
}

/// Those that the request names, after all of the host's if it is privileged.
pub fn find(
    request: &ContainerRequest,
    handler: &HandlerSettings,
    config: &Config,
) -> Result<Vec<Device>> {
    let (mut devices, security) = (Vec::new(), &request.security);
    if security.privileged && !handler.privileged_without_host_devices {
        let all = add_tree(&mut devices, "/dev".as_ref(), "/dev".as_ref(), "rwm");
        all.context("list the host's devices")?;
    }
    let first_named = devices.len();
    for asked in &request.config.devices {
        let (host, inside) = (&asked.host_path, &asked.container_path);
        let inside = clean(if inside.is_empty() { host } else { inside });
        let added = add(&mut devices, host.as_ref(), &inside, &asked.permissions);
        added.with_context(|| format!("the device {host:?}")).code(Code::InvalidArgument)?;
    }
    if config.device_ownership_from_security_context {
        let [uid, gid] = [security.run_as_user, security.run_as_group]
            .map(|id| u32::try_from(id?.value).ok().filter(|id| *id != 0));
        for Device { node, .. } in &mut devices[first_named..] {
            (node.uid, node.gid) = (uid.or(node.uid), gid.or(node.gid));
        }
    }
    Ok(devices)
}

fn add(devices: &mut Vec<Device>, host: &Path, inside: &Path, access: &str) -> Result<()> {
    let metadata = host.metadata()?;
    if metadata.is_dir() {
        return add_tree(devices, host, inside, access);
    }
    devices.push(Device::new(describe(&metadata, inside).context("it is not a device")?, access)?);
    Ok(())
}

/// Links are not followed, so each device appears once.
fn add_tree(devices: &mut Vec<Device>, host: &Path, inside: &Path, access: &str) -> Result<()> {
    for entry in std::fs::read_dir(host)?.flatten() {
        let inside = inside.join(entry.file_name());
        // Devices come and go while we look.
        let Ok(metadata) = entry.metadata() else { continue };
        if NOT_SHARED.iter().any(|path| entry.path() == Path::new(path)) {
        } else if metadata.is_dir() {
            add_tree(devices, &entry.path(), &inside, access)
                .or_else(|error| if entry.path().exists() { Err(error) } else { Ok(()) })?;
        } else if let Some(node) = describe(&metadata, &inside) {
            devices.push(Device::new(node, access)?);
        }
    }
    Ok(())
}

/// A node at `path` that is like the host's.
pub fn describe(metadata: &Metadata, path: &Path) -> Option<DeviceNode> {
    let kind = metadata.file_type();
    let kind = if kind.is_block_device() { "b" } else { kind.is_char_device().then_some("c")? };
    Some(DeviceNode {
        path: text(path),
        kind: kind.into(),
        major: rustix::fs::major(metadata.rdev()).into(),
        minor: rustix::fs::minor(metadata.rdev()).into(),
        file_mode: Some(metadata.mode() & 0o777),
        uid: Some(metadata.uid()),
        gid: Some(metadata.gid()),
    })
}
