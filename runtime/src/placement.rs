//! Which cgroup a container gets, and who makes it: the runtime, systemd, or for an unprivileged
//! user perhaps nobody.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use davit_linux::cgroup::{self, Cgroup, Tree};
use davit_linux::error::found;
use nix::sched::CloneFlags;
use serde::{Deserialize, Serialize};

use crate::plan::Plan;
use crate::plan::limits::{self, Setting};
use crate::scope::Scope;
use crate::{device_filter, log, rootless, sys};

/// It is recorded before anything is made, so that `delete` always finds what there is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Placement {
    /// The cgroup's directory. A scope's is known only once systemd has made it.
    pub dir: Option<PathBuf>,
    pub scope: Option<Scope>,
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
            let dir = dir.display();
            ensure!(
                plan.cgroup.is_none(),
                "unable to apply cgroup configuration: create {dir}: permission denied"
            );
            ensure!(
                plan.limits.iter().all(|setting| setting.optional),
                "rootless needs no limits + no cgrouppath when no permission is granted for cgroups: \
                 create {dir}: permission denied"
            );
            if !plan.namespaces.new.contains(CloneFlags::CLONE_NEWPID) {
                log::warn(
                    "with neither a cgroup nor a PID namespace, only the container's first process \
                     can be killed. Such configuration is strongly discouraged",
                );
            }
            return Ok(Self::default());
        }
        Ok(Self { dir: Some(dir), scope: None })
    }

    /// Deleting a container kills all that is in its cgroup, so that must be the container's alone.
    pub fn check_vacant(&self) -> Result<()> {
        let cgroup = match self.dir.as_deref().map(Cgroup::open) {
            Some(Ok(cgroup)) => cgroup,
            Some(Err(error)) if sys::is_shortage(&error) => {
                return Err(error).context("open the cgroup");
            }
            _ => return Ok(()),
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
            scope.start(pid, plan)?;
            let tree = Tree::find()?;
            let dir = tree.path(&cgroup::name_of(pid)?)?;
            ensure!(
                dir.ends_with(&scope.unit),
                "systemd did not move the process into {}",
                scope.unit
            );
            self.dir = Some(dir);
            let cgroup = self.open()?;
            // systemd delegates only the controllers that it knows, which leaves out hugetlb.
            tree.hand_controllers_down(&cgroup)?;
            Scope::write_limits(&plan.limits, &cgroup)?;
        }
        // An unprivileged user cannot load a filter, and can open no more devices than outside.
        // systemd leaves alone a filter that is not its own, also when it reloads.
        if rootless::is_rootless() {
            Ok(())
        } else {
            device_filter::attach(&plan.device_rules, &self.open()?)
        }
    }

    /// Lets a user make cgroups beneath a scope. Its own limits stay out of that user's reach.
    pub fn delegate(&self, uid: u32) -> Result<()> {
        if self.scope.is_none() || !rustix::process::geteuid().is_root() {
            return Ok(());
        }
        let cgroup = self.open()?;
        let names = std::fs::read_to_string("/sys/kernel/cgroup/delegate");
        for name in names.context("read /sys/kernel/cgroup/delegate")?.lines().chain(["."]) {
            let path = cgroup.path().join(name);
            found(std::os::unix::fs::chown(&path, Some(uid), None))
                .with_context(|| format!("give {} to user {uid}", path.display()))?;
        }
        Ok(())
    }

    /// Whether a process is in the cgroup, or beneath it.
    pub fn holds(&self, pid: i32) -> bool {
        let of_process = || Tree::find()?.path(&cgroup::name_of(pid)?);
        self.dir.as_ref().is_some_and(|dir| of_process().is_ok_and(|path| path.starts_with(dir)))
    }

    pub fn open(&self) -> Result<Cgroup> {
        let dir = self.dir.as_ref().context("the container has no cgroup")?;
        Cgroup::open(dir).with_context(|| format!("open the cgroup {}", dir.display()))
    }

    pub fn update(&self, settings: &[Setting]) -> Result<()> {
        let cgroup = self.open()?;
        match &self.scope {
            Some(scope) => scope.update(settings, &cgroup),
            None => limits::apply(settings, &cgroup),
        }
    }

    pub fn destroy(&self) -> Result<()> {
        // Without a directory the scope may be another container's, whose name we were refused.
        let Some(dir) = &self.dir else { return Ok(()) };
        Cgroup::destroy(dir)?;
        self.scope.iter().for_each(Scope::stop);
        Ok(())
    }
}
