//! From `config.json` to a plan: plain data that says exactly what will be done.
//!
//! Planning needs no privileges and changes nothing. Whatever cannot be enforced is refused here,
//! by name, before anything exists that would need cleaning up.

pub mod devices;
pub mod limits;
pub mod mounts;
pub mod namespaces;
pub mod process;
pub mod rdt;
pub mod sysctl;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sched::CloneFlags;
use oci_spec::runtime::{
    Hooks, Linux, LinuxMemoryPolicy, LinuxPersonality, LinuxPersonalityDomain, LinuxResources,
    MemoryPolicyFlagType, MemoryPolicyModeType,
};
use serde::{Deserialize, Serialize};

use crate::config::Config;

/// Everything about one container.
#[derive(Debug)]
pub struct Plan {
    pub namespaces: namespaces::Namespaces,
    pub hostname: Option<String>,
    pub domainname: Option<String>,
    pub sysctls: Vec<sysctl::Sysctl>,
    /// Host interfaces to move in, with their new names.
    pub net_devices: Vec<(String, String)>,
    pub root: Root,
    pub cgroup: Option<PathBuf>,
    pub limits: Vec<limits::Setting>,
    /// Whether it is meant to manage cgroups: it has a namespace for them, and a writable mount.
    pub manages_cgroups: bool,
    pub device_rules: Vec<devices::Rule>,
    pub rdt: Option<rdt::Rdt>,
    pub process: process::Process,
    pub inherited: Inherited,
    pub seccomp: Option<serde_json::Value>,
    pub hooks: Hooks,
    pub annotations: BTreeMap<String, String>,
}

/// The container's file system.
#[derive(Debug)]
pub struct Root {
    pub path: PathBuf,
    pub read_only: bool,
    /// `MS_*` flags from `rootfsPropagation`.
    pub propagation: Option<u64>,
    pub mounts: Vec<mounts::Mount>,
    /// Empty when the bundle binds a `/dev` of its own.
    pub devices: Vec<devices::Node>,
    pub masked_paths: Vec<PathBuf>,
    pub read_only_paths: Vec<PathBuf>,
    /// The SELinux label of the file systems that are made for the container.
    pub label: Option<String>,
}

/// Settings of the container that every process in it gets, those of `exec` too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inherited {
    /// The execution domain: `PER_LINUX` or `PER_LINUX32`.
    pub personality: Option<u32>,
    /// The `MPOL_*` mode with its flags, and the nodes.
    pub memory_policy: Option<(u32, Vec<usize>)>,
    /// The first process's umask.
    pub umask: Option<u32>,
    /// Fields of the first process, for an `exec` that leaves them unsaid.
    #[serde(default)]
    pub exec_defaults: serde_json::Map<String, serde_json::Value>,
}

impl Plan {
    /// Plans the bundle at the absolute path `bundle`.
    pub fn new(mut config: Config, bundle: &Path) -> Result<Self> {
        let linux = &config.linux.take().context("the configuration has no \"linux\" section")?;
        let namespaces = namespaces::Namespaces::new(linux)?;
        for (field, value) in [("hostname", &config.hostname), ("domainname", &config.domainname)] {
            ensure!(
                value.is_none() || namespaces.has(CloneFlags::CLONE_NEWUTS),
                "unable to set {field} without a private UTS namespace"
            );
        }
        let root = Root::new(&config, linux, bundle, &namespaces)?;
        let process =
            config.process.map_or_else(process::Process::absent, process::Process::new)?;
        let no_resources = LinuxResources::default();
        let resources = linux.resources().as_ref().unwrap_or(&no_resources);
        let sysctls = linux.sysctl().iter().flatten();
        Ok(Self {
            hostname: config.hostname,
            domainname: config.domainname,
            sysctls: sysctls
                .map(|(key, value)| sysctl::Sysctl::new(key, value, namespaces.all()))
                .collect::<Result<_>>()?,
            net_devices: net_devices(linux, &namespaces)?,
            cgroup: linux.cgroups_path().clone(),
            limits: limits::settings(resources)?,
            manages_cgroups: namespaces.new.contains(CloneFlags::CLONE_NEWCGROUP)
                && root.mounts.iter().any(mounts::Mount::is_writable_cgroup_tree),
            device_rules: devices::rules(resources)?,
            rdt: linux.intel_rdt().as_ref().map(rdt::Rdt::new).transpose()?,
            inherited: Inherited {
                personality: linux.personality().as_ref().map(personality).transpose()?,
                memory_policy: linux.memory_policy().as_ref().map(memory_policy).transpose()?,
                umask: process.umask,
                exec_defaults: config.exec_defaults,
            },
            seccomp: config.seccomp,
            hooks: crate::hooks::checked(config.hooks)?,
            annotations: config.annotations,
            root,
            process,
            namespaces,
        })
    }
}

impl Root {
    fn new(
        config: &Config,
        linux: &Linux,
        bundle: &Path,
        namespaces: &namespaces::Namespaces,
    ) -> Result<Self> {
        let root = config.root.as_ref().filter(|root| !root.path().as_os_str().is_empty());
        let root = root.context("the configuration has no root.path")?;
        let path = bundle.join(root.path());
        let label = linux
            .mount_label()
            .as_deref()
            .filter(|label| !label.is_empty() && davit_linux::selinux::is_enabled());
        let mounts = config.mounts.iter().map(|mount| {
            let planned = mounts::Mount::new(mount, bundle, &path, label, namespaces);
            planned.with_context(|| format!("mount {:?}", mount.destination()))
        });
        let mounts: Vec<_> = mounts.collect::<Result<_>>()?;
        let binds_dev = mounts.iter().any(|mount| {
            mount.destination == Path::new("/dev")
                && matches!(mount.source, mounts::Source::Bind { .. })
        });
        let propagation = linux.rootfs_propagation().as_deref().map(|name| {
            mounts::propagation(name).with_context(|| format!("unknown rootfsPropagation {name:?}"))
        });
        let paths = |list: &Option<Vec<String>>| list.iter().flatten().map(PathBuf::from).collect();
        Ok(Self {
            path,
            read_only: root.readonly().unwrap_or(false),
            propagation: propagation.transpose()?,
            mounts,
            devices: if binds_dev { Vec::new() } else { devices::nodes(linux)? },
            masked_paths: paths(linux.masked_paths()),
            read_only_paths: paths(linux.readonly_paths()),
            label: label.map(Into::into),
        })
    }
}

fn personality(spec: &LinuxPersonality) -> Result<u32> {
    ensure!(
        spec.flags().iter().flatten().next().is_none(),
        "linux.personality.flags are not supported"
    );
    Ok(match spec.domain() {
        LinuxPersonalityDomain::PerLinux => 0,
        LinuxPersonalityDomain::PerLinux32 => 8,
    })
}

fn memory_policy(spec: &LinuxMemoryPolicy) -> Result<(u32, Vec<usize>)> {
    let nodes = number_list(spec.nodes().as_deref().unwrap_or_default());
    let nodes = nodes.context("invalid memory policy node")?;
    let (mode, needs_nodes) = match spec.mode() {
        MemoryPolicyModeType::MpolDefault => (0, Some(false)),
        MemoryPolicyModeType::MpolPreferred => (1, None),
        MemoryPolicyModeType::MpolBind => (2, Some(true)),
        MemoryPolicyModeType::MpolInterleave => (3, Some(true)),
        MemoryPolicyModeType::MpolLocal => (4, Some(false)),
        MemoryPolicyModeType::MpolPreferredMany => (5, Some(true)),
        MemoryPolicyModeType::MpolWeightedInterleave => (6, Some(true)),
    };
    match (needs_nodes, nodes.len()) {
        (Some(true), 0) => bail!("invalid memory policy: its mode requires at least one node"),
        (Some(false), count @ 1..) => {
            bail!("invalid memory policy: its mode requires 0 nodes but got {count}")
        }
        _ => {}
    }
    let flags = spec.flags().iter().flatten().map(|flag| match flag {
        MemoryPolicyFlagType::MpolFNumaBalancing => 1 << 13,
        MemoryPolicyFlagType::MpolFRelativeNodes => 1 << 14,
        MemoryPolicyFlagType::MpolFStaticNodes => 1 << 15,
    });
    Ok((flags.fold(mode, |all, flag| all | flag), nodes))
}

fn net_devices(
    linux: &Linux,
    namespaces: &namespaces::Namespaces,
) -> Result<Vec<(String, String)>> {
    let mut devices = Vec::new();
    for (host, device) in linux.net_devices().iter().flatten() {
        ensure!(
            namespaces.has(CloneFlags::CLONE_NEWNET),
            "unable to move network devices without a NET namespace"
        );
        let inside = device.name().as_ref().unwrap_or(host);
        for name in [host, inside] {
            let odd = |c: char| c.is_whitespace() || "/:\0".contains(c);
            ensure!(
                (1..16).contains(&name.len()) && !name.contains(odd),
                "invalid network device name {name:?}"
            );
        }
        devices.push((host.clone(), inside.clone()));
    }
    Ok(devices)
}

/// Expands a list of CPUs or memory nodes such as `0-2,7`.
pub fn number_list(list: &str) -> Result<Vec<usize>> {
    const LIMIT: usize = 1024;
    let mut numbers = Vec::new();
    for range in list.split(',').map(str::trim).filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        match (first.parse::<usize>(), last.parse::<usize>()) {
            (Ok(first), Ok(last)) if first <= last && last < LIMIT => numbers.extend(first..=last),
            _ => bail!("{range:?} is not a number or range below {LIMIT}"),
        }
    }
    Ok(numbers)
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Plans a minimal bundle after `change` has edited it.
    pub fn plan(change: impl FnOnce(&mut Value)) -> Result<Plan> {
        let mut json = json!({
            "root": {"path": "rootfs"},
            "process": {"cwd": "/", "args": ["sh"]},
            "linux": {"namespaces": [{"type": "mount"}]},
        });
        change(&mut json);
        Plan::new(Config::from_json(json)?, Path::new("/bundle"))
    }

    /// The message with which such a bundle is refused.
    pub fn refusal(change: impl FnOnce(&mut Value)) -> String {
        format!("{:#}", plan(change).unwrap_err())
    }

    #[test]
    fn the_root_is_relative_to_the_bundle() {
        assert_eq!(plan(|_| {}).unwrap().root.path, Path::new("/bundle/rootfs"));
    }

    #[test]
    fn what_would_change_the_host_or_go_unenforced_is_refused() {
        assert!(refusal(|c| c["hostname"] = json!("x")).contains("UTS namespace"));
        assert!(
            refusal(|c| c["linux"]["netDevices"] = json!({"eth0": {}})).contains("NET namespace")
        );
    }

    #[test]
    fn lists_of_numbers_expand() {
        assert_eq!(number_list("0-2, 7").unwrap(), [0, 1, 2, 7]);
        assert!(number_list("0-99999999999").is_err());
    }
}
