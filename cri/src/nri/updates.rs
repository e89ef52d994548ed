//! What plugins want done to the resources of containers that already exist.

use anyhow::Result;
use davit_proto::cri::LinuxContainerResources;
use davit_proto::nri::{self, ContainerEviction, ContainerUpdate, LinuxResources, OwningPlugins};

use super::owners::Claims;
use super::resources;
use crate::fault::{fault, report, require};

/// In one message. Every pod waits while they are looked at.
const MAX_UPDATES: usize = 4096;

/// Those of one event, in the order in which they are to be applied.
#[derive(Default)]
pub struct Updates {
    pub all: Vec<Update>,
    pub(super) owners: OwningPlugins,
}

pub struct Update {
    pub plugin: String,
    pub wire: ContainerUpdate,
    /// Whether a part of it had to be left out.
    pub is_partial: bool,
}

impl Updates {
    /// Those of a single plugin, which can be at odds with nobody.
    pub(super) fn unchecked(plugin: &str, updates: Vec<ContainerUpdate>) -> Result<Self> {
        let count = updates.len();
        require!(
            count <= MAX_UPDATES,
            ResourceExhausted,
            "{count} updates are over the limit of {MAX_UPDATES}"
        );
        let all = updates.into_iter().map(|wire| Update {
            plugin: plugin.into(),
            wire,
            is_partial: false,
        });
        Ok(Self { all: all.collect(), ..Self::default() })
    }

    /// Adds a plugin's, unless they set what another has. Returns what they change.
    pub(super) fn add(
        &mut self,
        plugin: &str,
        updates: Vec<ContainerUpdate>,
    ) -> Result<Vec<String>> {
        let mut changed = Vec::new();
        for update in Self::unchecked(plugin, updates)?.all {
            let id = &update.wire.container_id;
            let mut owners = self.owners.owners.get(id).cloned().unwrap_or_default();
            let mut claims = Claims::new(&mut owners, plugin);
            match claims.resources(&update.resources()) {
                failed @ Err(_) if update.wire.ignore_failure => update.report(failed),
                claimed => {
                    claimed?;
                    changed.push(format!("{} of {id:.12}", claims.changed.join(" and ")));
                    self.owners.owners.insert(id.clone(), owners);
                    self.all.push(update);
                }
            }
        }
        Ok(changed)
    }

    /// Takes out those of one container. Their owners stay.
    pub(super) fn remove(&mut self, id: &str) -> Vec<Update> {
        self.all.extract_if(.., |update| update.wire.container_id == id).collect()
    }
}

impl Update {
    pub fn resources(&self) -> LinuxResources {
        self.wire.linux.clone().and_then(|linux| linux.resources).unwrap_or_default()
    }

    pub(super) fn for_validators(&self) -> ContainerUpdate {
        let resources = Some(resources::filled(self.resources()));
        ContainerUpdate {
            linux: Some(nri::LinuxContainerUpdate { resources }),
            ..self.wire.clone()
        }
    }

    /// Whether [`Self::change`] will look at the container's spec.
    pub fn names_what_is_fixed(&self) -> bool {
        let wanted = self.resources();
        !wanted.devices.is_empty() || wanted.rdt_class.is_some()
    }

    /// What it comes to for a container. What was fixed at the creation may only be repeated. Yet
    /// resource policies send an RDT class with every cpuset, so another class fails by itself.
    pub fn change(&mut self, container: &nri::Container) -> Result<LinuxContainerResources> {
        let (wanted, linux) = (self.resources(), container.linux.as_ref());
        let rules = linux.and_then(|linux| Some(&linux.resources.as_ref()?.devices));
        let same_rules = wanted.devices.is_empty() || Some(&wanted.devices) == rules;
        require!(
            same_rules,
            Unimplemented,
            "the rules on devices cannot change after the creation"
        );
        let class = linux.and_then(|linux| linux.rdt.as_ref()?.clos_id.clone()).unwrap_or_default();
        self.is_partial = wanted.rdt_class.as_ref().is_some_and(|wanted| *wanted != class);
        if self.is_partial {
            self.report::<()>(Err(fault!(
                Unimplemented,
                "rdt_class cannot change after the creation"
            )));
        }
        resources::as_change(wanted)
    }

    /// Logs its failure.
    pub fn report<T>(&self, outcome: Result<T>) {
        let id = format!("{:.64}", self.wire.container_id);
        report(&id, &format!("apply an update from NRI plugin {}", self.plugin), outcome);
    }
}

pub fn refuse_evictions(evictions: &[ContainerEviction]) -> Result<()> {
    require!(evictions.is_empty(), Unimplemented, "evict is refused: evictions are the kubelet's");
    Ok(())
}
