//! Changing a spec once it is built.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::Hash;
use std::mem::take;
use std::path::{Path, PathBuf};

use anyhow::Result;
use davit_proto::cri::MountPropagation;

use super::oci::{DeviceRule, Hook, IntelRdt, IoPriority, MemoryPolicy, Mount, Namespace};
use super::oci::{NamespaceKind, NetDevice, Resources, Scheduler, Seccomp, Spec, Stage};
use crate::fault::require;
use crate::host::devices::{Device, DeviceNode};
use crate::host::rlimits::Rlimit;

/// What someone other than the request wants of a container. Each takes the place of any earlier
/// value for the same thing, but for mounts, hooks, groups and rules, which add up.
#[derive(Default)]
pub struct Edits {
    /// These go first.
    pub without: Removals,
    pub annotations: BTreeMap<String, String>,
    /// None leaves them as they are.
    pub args: Vec<String>,
    /// Each is `KEY=value`.
    pub env: Vec<String>,
    pub groups: Vec<u32>,
    pub rlimits: Vec<Rlimit>,
    pub oom_score_adj: Option<i64>,
    pub io_priority: Option<IoPriority>,
    pub scheduler: Option<Scheduler>,
    pub devices: Vec<Device>,
    pub device_rules: Vec<DeviceRule>,
    pub mounts: Vec<Mount>,
    /// The root gets the widest of these, unless it has a wider one.
    pub root_propagation: Vec<MountPropagation>,
    pub hooks: Vec<(Stage, Hook)>,
    /// In place of all limits. The rules on devices stay.
    pub resources: Option<Resources>,
    pub namespaces: Vec<Namespace>,
    pub sysctls: BTreeMap<String, String>,
    /// The host's interfaces, and their names in the container. An empty one keeps the name.
    pub net_devices: Vec<(String, String)>,
    pub rdt: Option<IntelRdt>,
    pub memory_policy: Option<MemoryPolicy>,
    pub seccomp: Option<serde_json::Value>,
}

/// By key, name or path. One that is not there is no mistake.
#[derive(Default)]
pub struct Removals {
    pub annotations: BTreeSet<String>,
    pub env: BTreeSet<String>,
    pub devices: BTreeSet<String>,
    pub mounts: BTreeSet<PathBuf>,
    pub namespaces: Vec<NamespaceKind>,
    pub sysctls: BTreeSet<String>,
    pub net_devices: BTreeSet<String>,
    pub rdt: bool,
}

impl Edits {
    /// Leaves only the last of the mounts at each path.
    pub fn drop_covered_mounts(&mut self) {
        keep_last(&mut self.mounts, |mount| mount.destination.clone());
    }
}

fn keep_last<T, K: Eq + Hash>(items: &mut Vec<T>, key: impl Fn(&T) -> K) {
    let mut seen = HashSet::new();
    items.reverse();
    items.retain(|item| seen.insert(key(item)));
    items.reverse();
}

impl Spec {
    /// The only way to change a spec. After an error there is none, and so no half-edited one.
    pub fn apply(mut self, mut edits: Edits) -> Result<Self> {
        self.edit_process(&mut edits)?;
        self.edit_mounts(&mut edits);
        self.edit_devices(&mut edits);
        self.edit_isolation(&mut edits)?;
        let Edits { without, annotations, hooks, resources, rdt, memory_policy, .. } = edits;
        self.annotations.retain(|key, _| !without.annotations.contains(key));
        self.annotations.extend(annotations);
        hooks.into_iter().for_each(|(stage, hook)| self.hooks.entry(stage).or_default().push(hook));
        let linux = &mut self.linux;
        if let Some(limits) = resources {
            linux.resources = Resources { devices: take(&mut linux.resources.devices), ..limits };
        }
        linux.intel_rdt = rdt.or(linux.intel_rdt.take().filter(|_| !without.rdt));
        linux.memory_policy = memory_policy.or(linux.memory_policy.take());
        Ok(self)
    }

    fn edit_process(&mut self, edits: &mut Edits) -> Result<()> {
        let process = &mut self.process;
        if !edits.args.is_empty() {
            process.args = super::process::valid_command(take(&mut edits.args))?;
        }
        if !(edits.env.is_empty() && edits.without.env.is_empty()) {
            process.set_variables(&edits.env, &edits.without.env)?;
        }
        process.rlimits.append(&mut edits.rlimits);
        keep_last(&mut process.rlimits, |limit| limit.kind.clone());
        process.oom_score_adj = edits.oom_score_adj.or(process.oom_score_adj);
        process.io_priority = edits.io_priority.take().or(process.io_priority.take());
        process.scheduler = edits.scheduler.take().or(process.scheduler.take());
        process.user.add_groups(take(&mut edits.groups))
    }

    fn edit_isolation(&mut self, edits: &mut Edits) -> Result<()> {
        let (linux, without) = (&mut self.linux, &edits.without);
        let is_new = |kind| edits.namespaces.iter().any(|one| one.kind == kind);
        linux.namespaces.retain(|one| !without.namespaces.contains(&one.kind) && !is_new(one.kind));
        linux.namespaces.append(&mut edits.namespaces);
        linux.sysctl.retain(|key, _| !without.sysctls.contains(key));
        linux.sysctl.append(&mut edits.sysctls);
        linux.seccomp = edits.seccomp.take().map(Seccomp::Raw).or(linux.seccomp.take());
        linux.net_devices.retain(|name, _| !without.net_devices.contains(name));
        for (name, new_name) in take(&mut edits.net_devices) {
            linux
                .net_devices
                .insert(name, NetDevice { name: Some(new_name).filter(|name| !name.is_empty()) });
        }
        let has_network = linux.namespaces.iter().any(|one| one.kind == NamespaceKind::Network);
        require!(
            has_network || linux.net_devices.is_empty(),
            InvalidArgument,
            "netDevices need a network namespace, and the container is on the host's network"
        );
        Ok(())
    }

    /// A node that goes takes its rule with it, or the container could make the node again.
    fn edit_devices(&mut self, edits: &mut Edits) {
        let (nodes, rules) = (&mut self.linux.devices, &mut self.linux.resources.devices);
        let number =
            |node: &DeviceNode| (Some(node.kind.clone()), Some(node.major), Some(node.minor));
        let gone = nodes.extract_if(.., |node| edits.without.devices.contains(&node.path));
        let mut gone: HashSet<_> = gone.map(|node| number(&node)).collect();
        if !gone.is_empty() {
            nodes.iter().for_each(|node| _ = gone.remove(&number(node)));
            rules.retain(|rule| {
                !(rule.allow && gone.contains(&(rule.kind.clone(), rule.major, rule.minor)))
            });
        }
        for Device { node, access } in take(&mut edits.devices) {
            if access.is_some() && node.kind != "p" && rules.last() != Some(&DeviceRule::all(true))
            {
                let (kind, major, minor) = number(&node);
                rules.push(DeviceRule { allow: true, kind, major, minor, access });
            }
            nodes.push(node);
        }
        keep_last(nodes, |node| node.path.clone());
        rules.append(&mut edits.device_rules);
    }

    /// A kernel file system that replaces a standard one keeps its place, beneath those within it.
    fn edit_mounts(&mut self, edits: &mut Edits) {
        let (new, gone) = (&mut edits.mounts, &edits.without.mounts);
        self.mounts.retain_mut(|old| {
            if !gone.contains(&old.destination) {
                return true;
            }
            let is_heir = |new: &Mount| {
                (&new.destination, &new.kind) == (&old.destination, &old.kind) && old.kind != "bind"
            };
            let heir = if old.is_standard { new.iter().position(is_heir) } else { None };
            heir.map(|place| *old = Mount { is_standard: true, ..new.remove(place) }).is_some()
        });
        if !new.is_empty() {
            self.add_mounts(take(new));
        }
        let root = &mut self.linux.rootfs_propagation;
        *root = super::mounts::root_propagation(root.as_deref(), &edits.root_propagation);
    }

    /// The standard ones stay first: on top of a Bidirectional volume they would spread to the host.
    /// Of the others, parents end up before their children, and of two at one path the later on top.
    fn add_mounts(&mut self, mounts: Vec<Mount>) {
        let covered = |path: &Path| {
            let mut taken = mounts.iter().map(|mount| &mount.destination);
            taken.any(|taken| taken == path || (taken == "/dev" && path.starts_with(taken)))
        };
        self.mounts.retain(|mount| !(mount.is_standard && covered(&mount.destination)));
        self.mounts.extend(mounts);
        self.mounts.sort_by_cached_key(|mount| {
            (!mount.is_standard).then(|| mount.destination.components().count())
        });
    }
}

impl DeviceRule {
    pub(super) fn all(allow: bool) -> Self {
        Self { allow, access: Some("rwm".into()), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_of_each_kind_is_kept_with_one_look_at_each() {
        let (mut items, looks) = (Vec::from_iter(0..1000), std::cell::Cell::new(0));
        keep_last(&mut items, |item| {
            looks.update(|looks| looks + 1);
            item % 500
        });
        assert_eq!((items, looks.get()), (Vec::from_iter(500..1000), 1000));
    }
}
