//! What a CDI file wants done to a container, and how that becomes edits of its spec.

use std::collections::HashSet;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::host::{self, devices};
use crate::request::clean;
use crate::spec;
use crate::text::text;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Edits {
    env: Vec<String>,
    device_nodes: Vec<DeviceNode>,
    mounts: Vec<Mount>,
    additional_gids: Vec<u32>,
    hooks: Vec<Hook>,
    intel_rdt: Option<spec::IntelRdt>,
    net_devices: Vec<NetDevice>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NetDevice {
    host_interface_name: String,
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeviceNode {
    path: String,
    host_path: Option<String>,
    #[serde(rename = "type")]
    kind: String,
    major: i64,
    minor: i64,
    file_mode: Option<u32>,
    permissions: String,
    uid: Option<u32>,
    gid: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    container_path: String,
    host_path: String,
    #[serde(rename = "type")]
    kind: String,
    options: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Hook {
    hook_name: spec::Stage,
    path: String,
    args: Option<Vec<String>>,
    env: Option<Vec<String>>,
    timeout: Option<i64>,
}

impl Edits {
    pub fn is_empty(&self) -> bool {
        self.env.is_empty()
            && self.device_nodes.is_empty()
            && self.mounts.is_empty()
            && self.additional_gids.is_empty()
            && self.hooks.is_empty()
            && self.intel_rdt.is_none()
            && self.net_devices.is_empty()
    }

    pub fn check(&self) -> Result<()> {
        let of_hooks = self.hooks.iter().flat_map(|hook| hook.env.iter().flatten());
        for variable in self.env.iter().chain(of_hooks) {
            let is_named = variable.find('=').is_some_and(|end| end > 0);
            ensure!(is_named, "the variable {variable:?} is not NAME=value");
        }
        for DeviceNode { path, kind, permissions, .. } in &self.device_nodes {
            ensure!(!path.is_empty(), "a device node has no path");
            let is_known = ["", "b", "c", "u", "p"].contains(&kind.as_str());
            ensure!(is_known, "{path} has the type {kind:?}, not b, c, u or p");
            devices::Device::new(Default::default(), permissions)?;
        }
        ensure!(self.hooks.iter().all(|hook| !hook.path.is_empty()), "a hook has no path");
        for Mount { container_path, host_path, .. } in &self.mounts {
            let is_whole = !container_path.is_empty() && !host_path.is_empty();
            ensure!(is_whole, "a mount lacks its hostPath or its containerPath");
        }
        let (mut outer, mut inner) = (HashSet::new(), HashSet::new());
        for NetDevice { host_interface_name: host, name } in &self.net_devices {
            ensure!(
                !host.is_empty() && !name.is_empty(),
                "a netDevice lacks its hostInterfaceName or its name"
            );
            ensure!(
                outer.insert(host) && inner.insert(name),
                "the netDevice {host:?} repeats another's name"
            );
        }
        if let Some(id) = self.intel_rdt.as_ref().map(|rdt| &*rdt.clos_id) {
            let is_name = !matches!(id, "." | "..") && !id.contains(['/', '\n']);
            ensure!(is_name || id == "/", "the closID {id:?} is not the name of a directory");
        }
        Ok(())
    }

    pub fn add_to(&self, all: &mut spec::Edits, user: (u32, u32)) -> Result<()> {
        if self.intel_rdt.is_some() {
            host::require_rdt().context("a CDI device")?;
            all.rdt.clone_from(&self.intel_rdt);
        }
        let names = |one: &NetDevice| (one.host_interface_name.clone(), one.name.clone());
        all.net_devices.extend(self.net_devices.iter().map(names));
        all.env.extend(self.env.clone());
        all.groups.extend(self.additional_gids.iter().filter(|gid| **gid != 0));
        for node in &self.device_nodes {
            let device = node.resolve(user);
            all.devices
                .push(device.with_context(|| format!("the CDI device node {:?}", node.path))?);
        }
        all.mounts.extend(self.mounts.iter().map(Mount::resolve));
        for Hook { hook_name, path, args, env, timeout } in &self.hooks {
            let (path, args, env) = (path.clone(), args.clone(), env.clone());
            all.hooks.push((*hook_name, spec::Hook { path, args, env, timeout: *timeout }));
        }
        Ok(())
    }
}

impl Mount {
    /// One that has no type is a bind mount, whether or not its options say so.
    fn resolve(&self) -> spec::Mount {
        let binds = self.options.iter().flatten().any(|one| one == "bind" || one == "rbind");
        let kind = if self.kind.is_empty() && !binds { "bind" } else { &self.kind };
        let mount =
            spec::Mount::new(&clean(&self.container_path), kind, self.host_path.as_ref(), "");
        spec::Mount { options: self.options.clone(), ..mount }
    }
}

impl DeviceNode {
    /// What the file leaves out is taken from the host's node, except for the owner, who is the
    /// container's user.
    fn resolve(&self, (uid, gid): (u32, u32)) -> Result<devices::Device> {
        let is_complete = self.kind == "p" || (!self.kind.is_empty() && self.major != 0);
        let mut node = match self.on_host() {
            hosts if is_complete => devices::DeviceNode {
                kind: self.kind.clone(),
                file_mode: hosts.ok().and_then(|hosts| hosts.file_mode),
                ..Default::default()
            },
            hosts => hosts?,
        };
        let (given, found) = (&self.kind, &node.kind);
        ensure!(
            given.is_empty() || given == found,
            "its type is {given}, but the host's is {found}"
        );
        if self.major != 0 {
            (node.major, node.minor) = (self.major, self.minor);
        }
        node.path = text(&clean(&self.path));
        node.file_mode = self.file_mode.or(node.file_mode);
        node.uid = self.uid.or((uid != 0).then_some(uid));
        node.gid = self.gid.or((gid != 0).then_some(gid));
        // The device filter has no word for an unbuffered device, which gets no rule.
        let permissions = if node.kind == "u" { "none" } else { &self.permissions };
        devices::Device::new(node, permissions)
    }

    fn on_host(&self) -> Result<devices::DeviceNode> {
        let path = Path::new(self.host_path.as_ref().unwrap_or(&self.path));
        let metadata = path.metadata().with_context(|| format!("examine the host's {path:?}"))?;
        let fifo = || devices::DeviceNode { kind: "p".into(), ..Default::default() };
        let node = devices::describe(&metadata, path)
            .or_else(|| metadata.file_type().is_fifo().then(fifo))
            .with_context(|| format!("the host's {path:?} is not a device"))?;
        Ok(devices::DeviceNode { file_mode: Some(metadata.mode() & 0o7777), ..node })
    }
}
