//! What plugins want done to the resources of containers that already exist.

use anyhow::Result;
use davit_proto::nri::{ContainerEviction, ContainerUpdate, LinuxResources, OwningPlugins};

use super::owners::Claims;
use crate::fault::{report, require};

/// Those of one event, in the order in which they are to be applied.
#[derive(Default)]
pub struct Updates {
    pub all: Vec<Update>,
    pub(super) owners: OwningPlugins,
}

pub struct Update {
    pub plugin: String,
    pub wire: ContainerUpdate,
}

impl Updates {
    /// Those of a single plugin, which can be at odds with nobody.
    pub(super) fn unchecked(plugin: &str, updates: Vec<ContainerUpdate>) -> Self {
        let all = updates.into_iter().map(|wire| Update { plugin: plugin.into(), wire });
        Self { all: all.collect(), ..Self::default() }
    }

    /// Adds a plugin's, unless they set what another has. Returns what they change.
    pub(super) fn add(
        &mut self,
        plugin: &str,
        updates: Vec<ContainerUpdate>,
    ) -> Result<Vec<String>> {
        let mut changed = Vec::new();
        for update in Self::unchecked(plugin, updates).all {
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
