//! A container's groups in the resctrl file system: the one that sets its share of cache and memory
//! bandwidth, and perhaps one beneath that which counts its use of them.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use davit_linux::error::found;
use davit_linux::resctrl;
use serde::{Deserialize, Serialize};

use crate::plan::rdt::{DEFAULT_CLASS, Rdt, is_group_name};

/// They are recorded before anything is made, so that `delete` always finds what there is.
#[derive(Debug, Serialize, Deserialize)]
pub struct Groups {
    root: PathBuf,
    control: PathBuf,
    /// Whether the control group is made for this container, and so goes with it.
    owned: bool,
    monitor: Option<PathBuf>,
}

impl Groups {
    /// Makes nothing yet, and refuses what this host cannot give.
    pub fn choose(rdt: &Rdt, id: &str) -> Result<Self> {
        let root = resctrl::root()?;
        let control = match rdt.class.as_deref() {
            Some(DEFAULT_CLASS) => root.clone(),
            Some(class) => root.join(class),
            None => {
                ensure!(is_group_name(id), "a group cannot be called {id:?}: set closID");
                root.join(id)
            }
        };
        ensure!(
            rdt.class.is_none() || !rdt.lines().is_empty() || control.is_dir(),
            "the group {} does not exist, and there is no schema to create it with",
            control.display()
        );
        ensure!(
            !rdt.monitoring || root.join("mon_groups").is_dir(),
            "enableMonitoring is set, but the host's resctrl has no monitoring"
        );
        Ok(Self {
            owned: rdt.class.is_none() && !control.exists(),
            monitor: rdt.monitoring.then(|| control.join("mon_groups").join(id)),
            control,
            root,
        })
    }

    pub fn create(&self, rdt: &Rdt) -> Result<()> {
        let _lock = self.lock()?;
        let is_new = match std::fs::create_dir(&self.control) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => false,
            made => self.explain(made, "create", &self.control).map(|()| true)?,
        };
        let lines = rdt.lines();
        if !is_new && rdt.class.is_some() && !lines.is_empty() {
            let path = self.control.join("schemata");
            let present = std::fs::read_to_string(&path)
                .with_context(|| format!("read {}", path.display()))?;
            ensure!(
                rdt.agrees_with(&present),
                "l3CacheSchema or memBwSchema differs from {}, which holds {present:?}",
                path.display()
            );
        }
        self.write_schemata(&lines)?;
        let create = |dir| self.explain(std::fs::create_dir_all(dir), "create", dir);
        self.monitor.as_deref().map_or(Ok(()), create)
    }

    /// Changes the control group, for all who are in it.
    pub fn update(&self, lines: &[String]) -> Result<()> {
        let _lock = self.lock()?;
        self.write_schemata(lines)
    }

    /// Moves a process that has one thread. A monitoring group takes only its parent's members.
    pub fn join(&self, pid: i32) -> Result<()> {
        [&self.control].into_iter().chain(&self.monitor).try_for_each(|group| {
            let path = group.join("tasks");
            let file = File::options().append(true).create(true).open(&path);
            let written = file.and_then(|mut file| file.write_all(format!("{pid}\n").as_bytes()));
            self.explain(written, "add the process to", &path)
        })
    }

    /// The kernel removes a group with its files and its monitoring groups.
    pub fn destroy(&self) -> Result<()> {
        let dir = if self.owned { Some(&self.control) } else { self.monitor.as_ref() };
        let Some(dir) = dir else { return Ok(()) };
        self.explain(found(std::fs::remove_dir(dir)).map(drop), "remove", dir)
    }

    fn write_schemata(&self, lines: &[String]) -> Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        // In one write, which the kernel applies whole or not at all.
        let (path, text) = (self.control.join("schemata"), lines.join("\n") + "\n");
        self.explain(std::fs::write(&path, &text), &format!("write {text:?} to"), &path)
    }

    /// The lock that resctrl's users take by convention. Without it, a container could find a group
    /// that another has made but not yet filled in.
    fn lock(&self) -> Result<File> {
        let locked = File::open(&self.root).and_then(|root| root.lock().map(|()| root));
        locked.with_context(|| format!("lock {}", self.root.display()))
    }

    /// An error number says little here, and the kernel leaves its reason in a file.
    fn explain(&self, result: io::Result<()>, action: &str, path: &Path) -> Result<()> {
        result.with_context(|| {
            let status = std::fs::read_to_string(self.root.join("info/last_cmd_status"));
            match status.as_deref().map(str::trim) {
                Ok("" | "ok") | Err(_) => format!("{action} {}", path.display()),
                Ok(reason) => format!("{action} {} (resctrl says {reason:?})", path.display()),
            }
        })
    }
}
