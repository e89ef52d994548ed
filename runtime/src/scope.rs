//! A container's own systemd scope, for `--systemd-cgroup`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use davit_linux::cgroup::Cgroup;
use davit_linux::systemd::{self, Manager, Property, Value};
use serde::{Deserialize, Serialize};

use crate::plan::limits::{self, Setting};
use crate::plan::mounts::Mount;
use crate::plan::{Plan, number_list};
use crate::rootless;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    pub unit: String,
    slice: String,
    /// Whether it belongs to the user's manager rather than the system's.
    pub of_user: bool,
}

impl Scope {
    pub fn parse(path: &str, of_user: bool) -> Result<Self> {
        let [slice, prefix, name] = path.split(':').collect::<Vec<_>>()[..] else {
            bail!(
                "expected cgroupsPath to be of format \"slice:prefix:name\" for systemd cgroups, got {path:?} instead"
            )
        };
        ensure!(
            !name.is_empty() && !name.ends_with(".slice") && !path.contains('/'),
            "linux.cgroupsPath {path:?} does not name a scope"
        );
        let slice = if !slice.is_empty() {
            slice
        } else if of_user {
            "user.slice"
        } else {
            "system.slice"
        };
        systemd::slice_path(slice)?;
        Ok(Self {
            unit: format!("{prefix}{}{name}.scope", if prefix.is_empty() { "" } else { "-" }),
            slice: slice.into(),
            of_user,
        })
    }

    fn manager(&self) -> Result<Manager> {
        if !self.of_user {
            return Manager::system();
        }
        Manager::connect(
            &rootless::runtime_dir()
                .context("XDG_RUNTIME_DIR must be set to reach the user's systemd")?
                .join("systemd/private"),
        )
    }

    pub fn start(&self, pid: i32, plan: &Plan) -> Result<()> {
        let mut all = systemd::container_scope("davit-runtime container", &self.slice, &[pid]);
        all.extend(properties(&plan.limits, None)?);
        let mut manager = self.manager()?;
        if dies_whole(plan) {
            let policy = [("OOMPolicy", Value::Text("kill".into()))];
            match manager.start_scope(&self.unit, &[&all[..], &policy].concat()) {
                // The scopes of an older systemd have no such property.
                Err(error) if format!("{error:#}").contains("OOMPolicy") => {}
                result => return result,
            }
        }
        manager.start_scope(&self.unit, &all)
    }

    pub fn update(&self, settings: &[Setting], cgroup: &Cgroup) -> Result<()> {
        self.manager()?.set_properties(&self.unit, &properties(settings, Some(cgroup))?)?;
        // To systemd a weight ends idleness, but it may not have told the kernel yet.
        let weighs = settings.iter().any(|setting| setting.file == "cpu.weight");
        if weighs && cgroup.number("cpu.idle") == Some(1) {
            cgroup.write("cpu.idle", "0")?;
        }
        Self::write_limits(settings, cgroup)
    }

    /// systemd has no property for some limits, and passes over those that it cannot set. A CPU
    /// quota is written as systemd will write it, so that a reload changes nothing.
    pub fn write_limits(settings: &[Setting], cgroup: &Cgroup) -> Result<()> {
        let mut settings = settings.to_vec();
        for setting in settings.iter_mut().filter(|setting| setting.file == "cpu.max") {
            if let (Some(per_second), period) = cpu_quota(&setting.value, Some(cgroup))? {
                setting.value =
                    format!("{} {period}", per_second.saturating_mul(period) / 1_000_000);
            }
        }
        limits::apply(&settings, cgroup)
    }

    pub fn stop(&self) {
        // It fails if systemd has already noticed that the scope is empty.
        let _ = self.manager().and_then(|mut manager| manager.stop(&self.unit));
    }

    /// Has systemd move a process in, which a user may not do from a login session's cgroup.
    pub fn attach(&self, pid: i32, below: &Path) -> Result<()> {
        self.manager()?.attach(&self.unit, &Path::new("/").join(below).to_string_lossy(), pid)
    }
}

/// Whether to tell systemd that an OOM kill takes all of the container's processes, without which
/// it clears `memory.oom.group` at a reload. It would then also kill them for an OOM in a cgroup
/// beneath theirs, so a container that can make cgroups is left out.
fn dies_whole(plan: &Plan) -> bool {
    let asks =
        |setting: &Setting| setting.file == "memory.oom.group" && setting.value.trim() == "1";
    plan.limits.iter().any(asks) && !plan.root.mounts.iter().any(Mount::is_writable_cgroup_tree)
}

/// The same limits in systemd's terms. It rewrites these files whenever it reloads.
fn properties(settings: &[Setting], present: Option<&Cgroup>) -> Result<Vec<Property>> {
    let mut all = Vec::new();
    for Setting { file, value, .. } in settings {
        let mut first = value.trim();
        let name = match file.as_str() {
            "memory.max" => "MemoryMax",
            "memory.high" => "MemoryHigh",
            "memory.low" => "MemoryLow",
            "memory.min" => "MemoryMin",
            "memory.swap.max" => "MemorySwapMax",
            "pids.max" => "TasksMax",
            "cpu.weight" => "CPUWeight",
            "io.weight" if !first.contains(':') => {
                first = first.trim_start_matches("default ");
                "IOWeight"
            }
            "cpu.idle" if first == "1" => {
                all.push(("CPUWeight", Value::Number(0)));
                continue;
            }
            // To systemd "idle" is a weight, which must be unset or it comes back at a reload.
            "cpu.idle"
                if first == "0" && present.and_then(|cgroup| cgroup.number(file)) == Some(1) =>
            {
                first = "max";
                "CPUWeight"
            }
            "cpu.max" => {
                let (per_second, period) = cpu_quota(value, present)?;
                all.extend([
                    ("CPUQuotaPeriodUSec", Value::Number(period)),
                    ("CPUQuotaPerSecUSec", Value::Number(per_second.unwrap_or(u64::MAX))),
                ]);
                continue;
            }
            "cpuset.cpus" | "cpuset.mems" => {
                let mut mask = vec![0u8; 128];
                number_list(value)?.iter().for_each(|bit| mask[bit / 8] |= 1 << (bit % 8));
                all.push((
                    if file == "cpuset.cpus" { "AllowedCPUs" } else { "AllowedMemoryNodes" },
                    Value::Bytes(mask),
                ));
                continue;
            }
            _ => continue,
        };
        all.push((name, Value::Number(number(first).with_context(|| file.clone())?)));
    }
    Ok(all)
}

/// A value of `cpu.max` as microseconds per second, if it is a limit, and its period.
fn cpu_quota(value: &str, present: Option<&Cgroup>) -> Result<(Option<u64>, u64)> {
    let kept = present.and_then(|cgroup| cgroup.read("cpu.max").ok()).unwrap_or_default();
    let mut words = value.split_whitespace();
    let quota = number(words.next().unwrap_or_default()).context("cpu.max")?;
    let period = words.next().or(kept.split_whitespace().nth(1)).unwrap_or("100000");
    let period = number(period).context("cpu.max")?.max(1);
    // systemd stores whole percents. Rounding down would starve the container.
    let rounded = |quota: u64| quota.div_ceil(period).checked_next_multiple_of(10_000);
    Ok((quota.checked_mul(1_000_000).and_then(rounded), period))
}

fn number(text: &str) -> Result<u64> {
    if text == "max" {
        Ok(u64::MAX)
    } else {
        text.parse().with_context(|| format!("{text:?} is not a number"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_names_a_scope_and_nothing_else() {
        let scope = Scope::parse(":crio:abc", false).unwrap();
        assert_eq!((&*scope.slice, &*scope.unit), ("system.slice", "crio-abc.scope"));
        for path in ["/a/b", "a:b:c", "a.slice:b:c.slice", "a.slice:../b:c"] {
            assert!(Scope::parse(path, false).is_err(), "{path}");
        }
    }

    #[test]
    fn a_quota_is_rounded_up_to_a_percent() {
        let quota = |value: &str| {
            properties(
                &[Setting { file: "cpu.max".into(), value: value.into(), optional: false }],
                None,
            )
            .unwrap()
            .remove(1)
            .1
        };
        assert_eq!(
            [quota("12345"), quota("500 1000"), quota("max 1000")],
            [130_000, 500_000, u64::MAX].map(Value::Number)
        );
    }
}
