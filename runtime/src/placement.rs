//! Which cgroup a container gets, and who makes it: the runtime, systemd, or for an unprivileged
//! user perhaps nobody.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use davit_linux::cgroup::{self, Cgroup, Tree};
use davit_linux::systemd::{self, Manager, Property, Value};
use nix::sched::CloneFlags;
use serde::{Deserialize, Serialize};

use crate::plan::limits::{self, Setting};
use crate::plan::{Plan, number_list};
use crate::{device_filter, rootless};

/// It is recorded before anything is made, so that `delete` always finds what there is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Placement {
    /// The cgroup's directory. A scope's is known only once systemd has made it.
    pub dir: Option<PathBuf>,
    pub scope: Option<Scope>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    unit: String,
    slice: String,
    /// Whether it belongs to the user's manager rather than the system's.
    pub of_user: bool,
}

impl Placement {
    pub fn choose(plan: &Plan, id: &str, systemd: bool) -> Result<Self> {
        if systemd {
            let path = plan
                .cgroup
                .as_ref()
                .map_or(format!(":davit:{id}"), |path| path.to_string_lossy().into_owned());
            return Ok(Self {
                dir: None,
                scope: Some(Scope::parse(&path, rootless::is_rootless())?),
            });
        }
        // As with runc, a relative or absent path lies beside the caller's own cgroup.
        let path = plan.cgroup.as_deref().unwrap_or(Path::new(id));
        ensure!(
            path.file_name().is_some(),
            "linux.cgroupsPath {path:?} names no cgroup of its own"
        );
        let own = if path.is_absolute() { "/".into() } else { cgroup::name_of("self")? };
        let dir = Tree::find()?.path(&own.parent().unwrap_or(&own).join(path))?;

        let writable = |dir: &Path| rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok();
        if rootless::is_rootless()
            && !dir.ancestors().find(|dir| dir.exists()).is_some_and(writable)
        {
            let asked = plan.limits.iter().any(|setting| !setting.optional);
            ensure!(
                !asked,
                "rootless needs a delegated cgroup for limits, and {} is not one: permission denied",
                dir.display()
            );
            ensure!(
                plan.namespaces.new.contains(CloneFlags::CLONE_NEWPID),
                "without a cgroup, only a new PID namespace lets all of a container be killed"
            );
            return Ok(Self::default());
        }
        Ok(Self { dir: Some(dir), scope: None })
    }

    /// Deleting a container kills all that is in its cgroup, so that must be the container's alone.
    pub fn check_vacant(&self) -> Result<()> {
        let Some(cgroup) = self.dir.as_deref().and_then(|dir| Cgroup::open(dir).ok()) else {
            return Ok(());
        };
        ensure!(
            !cgroup.is_populated(),
            "container's cgroup is not empty: {}",
            cgroup.path().display()
        );
        ensure!(
            !cgroup.is_frozen(),
            "container's cgroup unexpectedly frozen: {}",
            cgroup.path().display()
        );
        Ok(())
    }

    /// Before the fork: the cgroup for the process to be born in, if that is ours to make.
    pub fn create(&self, settings: &[Setting]) -> Result<Option<Cgroup>> {
        let Some(dir) = &self.dir else { return Ok(None) };
        let cgroup = Tree::find()?.create_at(dir)?;
        limits::apply(settings, &cgroup)?;
        Ok(Some(cgroup))
    }

    /// After the fork. systemd makes a scope only around a process that exists.
    pub fn confine(&mut self, pid: i32, plan: &Plan) -> Result<()> {
        if let Some(scope) = &self.scope {
            scope.start(pid, &plan.limits)?;
            let dir = Tree::find()?.path(&cgroup::name_of(pid)?)?;
            ensure!(
                dir.ends_with(&scope.unit),
                "systemd did not move the process into {}",
                scope.unit
            );
            self.dir = Some(dir);
            limits::apply(&plan.limits, &self.open()?)?;
        }
        // An unprivileged user cannot load a filter, and can open no more devices than outside.
        // systemd leaves alone a filter that is not its own, also when it reloads.
        if rootless::is_rootless() {
            Ok(())
        } else {
            device_filter::attach(&plan.device_rules, &self.open()?)
        }
    }

    pub fn open(&self) -> Result<Cgroup> {
        let dir = self.dir.as_ref().context("the container has no cgroup")?;
        Cgroup::open(dir).with_context(|| format!("open the cgroup {}", dir.display()))
    }

    pub fn update(&self, settings: &[Setting]) -> Result<()> {
        let cgroup = self.open()?;
        if let Some(scope) = &self.scope {
            scope.manager()?.set_properties(&scope.unit, &properties(settings, Some(&cgroup))?)?;
        }
        limits::apply(settings, &cgroup)
    }

    pub fn destroy(&self) -> Result<()> {
        // Without a directory the scope may be another container's, whose name we were refused.
        let Some(dir) = &self.dir else { return Ok(()) };
        Cgroup::destroy(dir)?;
        // It fails if systemd has already noticed that the scope is empty.
        self.scope
            .as_ref()
            .map(|scope| scope.manager().and_then(|mut manager| manager.stop(&scope.unit)));
        Ok(())
    }
}

impl Scope {
    fn parse(path: &str, of_user: bool) -> Result<Self> {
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

    fn start(&self, pid: i32, settings: &[Setting]) -> Result<()> {
        let mut all = systemd::delegated_scope("davit-runtime container", &self.slice, &[pid]);
        all.extend(properties(settings, None)?);
        self.manager()?.start_scope(&self.unit, &all)
    }

    /// Has systemd move a process in, which a user may not do from a login session's cgroup.
    pub fn attach(&self, pid: i32, below: &Path) -> Result<()> {
        self.manager()?.attach(&self.unit, &Path::new("/").join(below).to_string_lossy(), pid)
    }
}

/// The same limits in systemd's terms. It rewrites these files whenever it reloads.
fn properties(settings: &[Setting], present: Option<&Cgroup>) -> Result<Vec<Property>> {
    let mut all = Vec::new();
    for Setting { file, value, .. } in settings {
        let number = |text: &str| {
            if text == "max" {
                Ok(u64::MAX)
            } else {
                text.parse().with_context(|| format!("{file} is not a number: {value:?}"))
            }
        };
        let mut words = value.split_whitespace();
        let first = words.next().unwrap_or_default();
        let name = match file.as_str() {
            "memory.max" => "MemoryMax",
            "memory.high" => "MemoryHigh",
            "memory.low" => "MemoryLow",
            "memory.min" => "MemoryMin",
            "memory.swap.max" => "MemorySwapMax",
            "pids.max" => "TasksMax",
            "cpu.weight" => "CPUWeight",
            "io.weight" if !first.contains(':') && first != "default" => "IOWeight",
            "cpu.idle" if first == "1" => {
                all.push(("CPUWeight", Value::Number(0)));
                continue;
            }
            "cpu.max" => {
                let kept =
                    present.and_then(|cgroup| cgroup.read("cpu.max").ok()).unwrap_or_default();
                let period =
                    number(words.next().or(kept.split_whitespace().nth(1)).unwrap_or("100000"))?
                        .max(1);
                // systemd stores whole percents. Rounding down would starve the container after a reload.
                let per_second = number(first)?
                    .checked_mul(1_000_000)
                    .and_then(|quota| quota.div_ceil(period).checked_next_multiple_of(10_000));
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
        all.push((name, Value::Number(number(first)?)));
    }
    Ok(all)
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
