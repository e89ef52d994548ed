//! Which plugin has set what. Within one event, each field of a container has a single owner.

use anyhow::Result;
use davit_proto::nri::{ContainerAdjustment, Field, FieldOwners, LinuxResources};

use crate::fault::require;

/// One plugin's claims on one container.
pub struct Claims<'a> {
    owners: &'a mut FieldOwners,
    plugin: &'a str,
    /// What it has changed, by name alone.
    pub changed: Vec<String>,
}

/// The key of the entry that this one removes, if it removes one.
pub fn removed(key: &str) -> Option<&str> {
    key.strip_prefix('-')
}

impl<'a> Claims<'a> {
    pub fn new(owners: &'a mut FieldOwners, plugin: &'a str) -> Self {
        Self { owners, plugin, changed: Vec::new() }
    }

    pub fn adjustment(&mut self, all: &ContainerAdjustment) -> Result<()> {
        self.entries(Field::Annotations, all.annotations.keys())?;
        self.entries(Field::Env, all.env.iter().map(|variable| &variable.key))?;
        self.entries(Field::Mounts, all.mounts.iter().map(|mount| &mount.destination))?;
        self.entries(Field::Rlimits, all.rlimits.iter().map(|limit| &limit.r#type))?;
        self.entries(Field::CdiDevices, all.cdi_devices.iter().map(|device| &device.name))?;
        if all.args.first().is_some_and(String::is_empty) {
            self.clear(Field::Args);
        }
        self.fields([(Field::Args, !all.args.is_empty())])?;
        if all.hooks.as_ref().is_some_and(|hooks| *hooks != Default::default()) {
            let owners = self.owners.simple.entry(Field::OciHooks.into()).or_default();
            *owners += &format!("{}{}", if owners.is_empty() { "" } else { "," }, self.plugin);
            self.changed.push(Field::OciHooks.as_str_name().into());
        }

        let Some(linux) = &all.linux else { return Ok(()) };
        self.entries(Field::Devices, linux.devices.iter().map(|device| &device.path))?;
        self.entries(Field::Namespace, linux.namespaces.iter().map(|one| &one.r#type))?;
        self.entries(Field::Sysctl, linux.sysctl.keys())?;
        self.entries(Field::LinuxNetDevices, linux.net_devices.keys())?;
        let rdt = linux.rdt.clone().unwrap_or_default();
        let rdt_fields = [
            (Field::RdtClosId, rdt.clos_id.is_some()),
            (Field::RdtSchemata, rdt.schemata.is_some()),
            (Field::RdtEnableMonitoring, rdt.enable_monitoring.is_some()),
        ];
        if rdt.remove {
            rdt_fields.iter().for_each(|(field, _)| self.clear(*field));
            self.changed.push("-Rdt".into());
        }
        self.fields(rdt_fields)?;
        self.fields([
            (Field::CgroupsPath, !linux.cgroups_path.is_empty()),
            (Field::OomScoreAdj, linux.oom_score_adj.is_some()),
            (Field::IoPriority, linux.io_priority.is_some()),
            (Field::SeccompPolicy, linux.seccomp_policy.is_some()),
            (Field::LinuxSched, linux.scheduler.is_some()),
            (Field::MemoryPolicy, linux.memory_policy.is_some()),
        ])?;
        linux.resources.iter().try_for_each(|resources| self.resources(resources))
    }

    pub fn resources(&mut self, all: &LinuxResources) -> Result<()> {
        let (memory, cpu) = (all.memory.unwrap_or_default(), all.cpu.clone().unwrap_or_default());
        self.fields([
            (Field::MemLimit, memory.limit.is_some()),
            (Field::MemReservation, memory.reservation.is_some()),
            (Field::MemSwapLimit, memory.swap.is_some()),
            (Field::MemKernelLimit, memory.kernel.is_some()),
            (Field::MemTcpLimit, memory.kernel_tcp.is_some()),
            (Field::MemSwappiness, memory.swappiness.is_some()),
            (Field::MemDisableOomKiller, memory.disable_oom_killer.is_some()),
            (Field::MemUseHierarchy, memory.use_hierarchy.is_some()),
            (Field::CpuShares, cpu.shares.is_some()),
            (Field::CpuQuota, cpu.quota.is_some()),
            (Field::CpuPeriod, cpu.period.is_some()),
            (Field::CpuRealtimeRuntime, cpu.realtime_runtime.is_some()),
            (Field::CpuRealtimePeriod, cpu.realtime_period.is_some()),
            (Field::CpuSetCpUs, !cpu.cpus.is_empty()),
            (Field::CpuSetMems, !cpu.mems.is_empty()),
            (Field::PidsLimit, all.pids.is_some()),
            (Field::BlockioClass, all.blockio_class.is_some()),
            (Field::RdtClass, all.rdt_class.is_some()),
        ])?;
        self.changed.extend((!all.devices.is_empty()).then(|| "DeviceRules".into()));
        self.entries(Field::HugepageLimits, all.hugepage_limits.iter().map(|one| &one.page_size))?;
        self.entries(Field::CgroupsUnified, all.unified.keys())
    }

    /// Claims those that are set.
    fn fields<const N: usize>(&mut self, fields: [(Field, bool); N]) -> Result<()> {
        for (field, _) in fields.into_iter().filter(|(_, is_set)| *is_set) {
            let earlier = self.owners.simple.insert(field.into(), self.plugin.into());
            self.take_from(earlier, field.as_str_name().into())?;
        }
        Ok(())
    }

    fn clear(&mut self, field: Field) {
        self.owners.simple.insert(field.into(), format!("-{}", self.plugin));
    }

    /// Removals come first. What no plugin owns stays free when it is removed, but for a namespace,
    /// since validators know of its removal only from its owner.
    fn entries<'k>(&mut self, field: Field, keys: impl Iterator<Item = &'k String>) -> Result<()> {
        let (removals, additions): (Vec<_>, Vec<_>) = keys.partition(|key| removed(key).is_some());
        for key in removals.into_iter().chain(additions) {
            let owners = &mut self.owners.compound.entry(field.into()).or_default().owners;
            let what = format!("{} {key}", field.as_str_name());
            let Some(key) = removed(key) else {
                let earlier = owners.insert(key.clone(), self.plugin.into());
                self.take_from(earlier, what)?;
                continue;
            };
            if owners.contains_key(key) || field == Field::Namespace {
                owners.insert(key.into(), format!("-{}", self.plugin));
            }
            self.changed.push(what);
        }
        Ok(())
    }

    /// Only the plugin that has removed something may set it again.
    fn take_from(&mut self, earlier: Option<String>, what: String) -> Result<()> {
        let (plugin, other) = (self.plugin, earlier.as_deref().unwrap_or_default());
        require!(
            earlier.is_none() || removed(other) == Some(plugin),
            FailedPrecondition,
            "plugins {} and {plugin} both tried to set {what}",
            removed(other).unwrap_or(other)
        );
        self.changed.push(what);
        Ok(())
    }
}
