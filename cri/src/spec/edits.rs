//! Changing a spec once it is built.

use std::collections::HashSet;
use std::hash::Hash;
use std::path::Path;

use anyhow::Result;

use super::oci::{DeviceRule, Hook, Mount, Resources, Spec, Stage};
use crate::host::devices::Device;

/// What someone other than the request wants of a container.
#[derive(Default)]
pub struct Edits {
    /// `KEY=value`, each in place of any earlier value.
    pub env: Vec<String>,
    pub groups: Vec<u32>,
    pub devices: Vec<Device>,
    pub mounts: Vec<Mount>,
    pub hooks: Vec<(Stage, Hook)>,
    /// In place of all limits. The rules on devices stay.
    pub resources: Option<Resources>,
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
    pub fn apply(mut self, edits: Edits) -> Result<Self> {
        let Edits { env, groups, devices, mounts, hooks, resources } = edits;
        if !env.is_empty() {
            self.process.set_variables(&env)?;
        }
        self.process.user.add_groups(groups)?;
        devices.into_iter().for_each(|device| self.add_device(device));
        keep_last(&mut self.linux.devices, |node| node.path.clone());
        if !mounts.is_empty() {
            self.add_mounts(mounts);
        }
        hooks.into_iter().for_each(|(stage, hook)| self.hooks.entry(stage).or_default().push(hook));
        if let Some(limits) = resources {
            self.linux.resources = Resources { devices: self.linux.resources.devices, ..limits };
        }
        Ok(self)
    }

    fn add_device(&mut self, Device { node, access }: Device) {
        let rules = &mut self.linux.resources.devices;
        if access.is_some() && node.kind != "p" && rules.last() != Some(&DeviceRule::all(true)) {
            let (kind, major, minor) =
                (Some(node.kind.clone()), Some(node.major), Some(node.minor));
            rules.push(DeviceRule { allow: true, kind, major, minor, access });
        }
        self.linux.devices.push(node);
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
