//! One plugin's adjustment of a new container, as edits of its spec.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use davit_proto::nri::{self, ContainerAdjustment, LinuxContainerAdjustment};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::owners::removed;
use crate::config::rlimits;
use crate::fault::{fault, require};
use crate::host::Host;
use crate::host::devices::{Device, DeviceNode};
use crate::host::rlimits::Rlimit;
use crate::request::clean;
use crate::spec::{self, Edits, IntelRdt, NamespaceKind, Spec};
use crate::text::text;

/// Writes each path in its one form, so that two plugins cannot both own it.
pub fn clean_paths(all: &mut ContainerAdjustment) -> Result<()> {
    let devices = all.linux.iter_mut().flat_map(|linux| &mut linux.devices);
    let mounts = all.mounts.iter_mut().map(|mount| &mut mount.destination);
    for path in mounts.chain(devices.map(|device| &mut device.path)) {
        let (mark, bare) = removed(path).map_or(("", &**path), |bare| ("-", bare));
        require!(!bare.is_empty(), InvalidArgument, "a mount or a device has no path");
        *path = format!("{mark}{}", text(&clean(bare)));
    }
    Ok(())
}

/// All but its limits and its CDI devices.
pub fn edits(all: ContainerAdjustment, spec: &Spec, host: &Host) -> Result<Edits> {
    let mut edits = Edits::default();
    (edits.without.annotations, edits.annotations) = split_map(all.annotations);
    let (gone, variables) = split(all.env, |variable| &variable.key);
    for nri::KeyValue { key, value } in variables {
        require!(!key.contains('='), InvalidArgument, "invalid environment variable name {key:?}");
        edits.env.push(format!("{key}={value}"));
    }
    edits.without.env = gone;
    edits.args = args(&all.args);
    edits.rlimits = all.rlimits.iter().map(rlimit).collect::<Result<_>>()?;
    add_mounts(all.mounts, &mut edits)?;

    let hooks: BTreeMap<spec::Stage, Vec<spec::Hook>> =
        as_oci("hooks", &all.hooks.unwrap_or_default())?;
    for (stage, hooks) in hooks {
        edits.hooks.extend(hooks.into_iter().map(|hook| (stage, hook)));
    }
    if let Some(linux) = all.linux {
        tune_process(&linux, host, &mut edits)?;
        add_rdt(&linux, spec, &mut edits);
        add_linux(linux, spec, &mut edits)?;
    }
    Ok(edits)
}

/// Without the empty first one that takes them over.
pub fn args(all: &[String]) -> Vec<String> {
    all.strip_prefix(&[String::new()]).unwrap_or(all).into()
}

/// A mount takes the place of any other at its path.
fn add_mounts(mounts: Vec<nri::Mount>, edits: &mut Edits) -> Result<()> {
    let (gone, mounts) = split(mounts, |mount| &mount.destination);
    let replaced = mounts.iter().map(|mount| mount.destination.clone());
    edits.without.mounts = replaced.chain::<Vec<_>>(gone).map(Into::into).collect();
    edits.mounts = as_oci("mounts", &mounts)?;
    edits.root_propagation = edits.mounts.iter().map(spec::Mount::propagation).collect();
    Ok(())
}

fn add_linux(linux: LinuxContainerAdjustment, spec: &Spec, edits: &mut Edits) -> Result<()> {
    let cgroup = &linux.cgroups_path;
    require!(
        cgroup.is_empty() || spec.cgroup() == cgroup.as_str(),
        Unimplemented,
        "cgroups_path {cgroup:?} is refused: a container's cgroup lies directly under its pod's"
    );
    (edits.without.sysctls, edits.sysctls) = split_map(linux.sysctl);
    let (gone, interfaces) = split_map(linux.net_devices);
    edits.without.net_devices = gone;
    edits.net_devices = interfaces.into_iter().map(|(host, own)| (host, own.name)).collect();
    edits.seccomp = linux.seccomp_policy.map(|own| as_oci("seccomp_policy", &own)).transpose()?;

    let (gone, devices) = split(linux.devices, |device| &device.path);
    edits.without.devices =
        devices.iter().map(|one| one.path.clone()).chain::<Vec<_>>(gone).collect();
    edits.devices = devices.iter().map(device).collect::<Result<_>>()?;
    edits.device_rules = as_oci("resources.devices", &linux.resources.unwrap_or_default().devices)?;

    let (gone, namespaces): (Vec<_>, _) = split(linux.namespaces, |one| &one.r#type);
    edits.without.namespaces = as_oci("namespaces", &gone)?;
    edits.namespaces = as_oci("namespaces", &namespaces)?;
    let kinds = edits.namespaces.iter().map(|one| &one.kind).chain(&edits.without.namespaces);
    let mut names = kinds.filter_map(|kind| match kind {
        NamespaceKind::User => Some("user"),
        NamespaceKind::Mount => Some("mount"),
        _ => None,
    });
    names.next().map_or(Ok(()), |name| {
        Err(fault!(Unimplemented, "the {name} namespace cannot change: the root is made for it"))
    })
}

fn tune_process(linux: &LinuxContainerAdjustment, host: &Host, edits: &mut Edits) -> Result<()> {
    if let Some(nri::OptionalInt64 { value }) = linux.oom_score_adj {
        let lowest = host.lowest_oom_score;
        require!(
            (lowest..=1000).contains(&value),
            InvalidArgument,
            "oom_score_adj {value} is not within {lowest} to 1000, which is all that this host allows"
        );
        edits.oom_score_adj = Some(value);
    }
    // A container has no class and no policy to begin with, so zero leaves nothing to do.
    if let Some(own) = linux.io_priority.filter(|own| own.class != 0) {
        let class = name("io_priority.class", own.class, nri::IoPrioClass::as_str_name)?;
        edits.io_priority = Some(spec::IoPriority { class, priority: own.priority });
    }
    if let Some(own) = linux.scheduler.as_ref().filter(|own| **own != Default::default()) {
        require!(own.policy != 0, InvalidArgument, "the scheduler has no policy");
        let flag =
            |flag: &i32| name("scheduler.flags", *flag, nri::LinuxSchedulerFlag::as_str_name);
        let nri::LinuxScheduler { nice, priority, runtime, deadline, period, .. } = *own;
        let policy = name("scheduler.policy", own.policy, nri::LinuxSchedulerPolicy::as_str_name)?;
        let flags = own.flags.iter().map(flag).collect::<Result<_>>()?;
        edits.scheduler =
            Some(spec::Scheduler { policy, nice, priority, flags, runtime, deadline, period });
    }
    if let Some(own) = &linux.memory_policy {
        let flag = |flag: &i32| name("memory_policy.flags", *flag, nri::MpolFlag::as_str_name);
        edits.memory_policy = Some(spec::MemoryPolicy {
            mode: name("memory_policy.mode", own.mode, nri::MpolMode::as_str_name)?,
            nodes: own.nodes.clone(),
            flags: own.flags.iter().map(flag).collect::<Result<_>>()?,
        });
    }
    Ok(())
}

/// A class stands for a whole setting, on which the single fields then act.
fn add_rdt(linux: &LinuxContainerAdjustment, spec: &Spec, edits: &mut Edits) {
    let class = linux.resources.as_ref().and_then(|all| all.rdt_class.clone()).map(|own| own.value);
    let wanted = linux.rdt.clone().unwrap_or_default();
    if class.is_none() && wanted == Default::default() {
        return;
    }
    let of_class =
        |clos_id: String| (!clos_id.is_empty()).then(|| IntelRdt { clos_id, ..Default::default() });
    let mut rdt = class.map_or_else(|| spec.rdt().cloned(), of_class).filter(|_| !wanted.remove);
    if let Some(id) = wanted.clos_id {
        rdt.get_or_insert_default().clos_id = id.value;
    }
    if let Some(lines) = wanted.schemata {
        rdt.get_or_insert_default().schemata = lines.value;
    }
    if let Some(flag) = wanted.enable_monitoring {
        rdt.get_or_insert_default().enable_monitoring = flag.value;
    }
    (edits.without.rdt, edits.rdt) = (true, rdt);
}

fn device(own: &nri::LinuxDevice) -> Result<Device> {
    let mut node: DeviceNode = as_oci("devices", own)?;
    // Go's file modes have the type in their high bits.
    node.file_mode = node.file_mode.map(|mode| mode & 0o7777);
    let access = match &*node.kind {
        "b" => "rwm",
        "c" => "rw",
        "u" | "p" => "none",
        other => {
            Err(fault!(InvalidArgument, "{} has the type {other:?}, not b, c, u or p", node.path))?
        }
    };
    Device::new(node, access)
}

fn rlimit(own: &nri::PosixRlimit) -> Result<Rlimit> {
    let (kind, soft, hard) = (own.r#type.clone(), own.soft, own.hard);
    let name = kind.strip_prefix("RLIMIT_").filter(|name| *name == name.to_uppercase());
    let is_known = name.is_some_and(|name| rlimits::resource(&name.to_lowercase()).is_ok());
    require!(is_known, InvalidArgument, "the rlimit {kind:?} is unknown");
    require!(soft <= hard, InvalidArgument, "the soft limit of {kind} is above its hard one");
    Ok(Rlimit { kind, soft, hard })
}

/// The keys that are removed, and the entries that are set.
fn split<T, K: FromIterator<String>>(mut all: Vec<T>, key: fn(&T) -> &String) -> (K, Vec<T>) {
    let gone = all.iter().filter_map(|one| removed(key(one))).map(Into::into).collect();
    all.retain(|one| removed(key(one)).is_none());
    (gone, all)
}

fn split_map<T, K: FromIterator<String>>(all: BTreeMap<String, T>) -> (K, BTreeMap<String, T>) {
    let (gone, kept) = split(all.into_iter().collect(), |(key, _)| key);
    (gone, kept.into_iter().collect())
}

/// The spec's form of a message that mirrors it.
fn as_oci<T: DeserializeOwned>(field: &str, message: &impl Serialize) -> Result<T> {
    serde_json::from_value(spec::to_value(message)?).with_context(|| format!("invalid {field}"))
}

/// NRI's enums have the OCI's names.
fn name<E: TryFrom<i32>>(field: &str, number: i32, name: fn(&E) -> &'static str) -> Result<String> {
    let known = E::try_from(number).ok().map(|known| name(&known).into());
    known.ok_or_else(|| fault!(InvalidArgument, "{field} has the unknown value {number}"))
}
