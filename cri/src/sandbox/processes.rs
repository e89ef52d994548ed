//! Which processes are a container's or a pod's. Only their cgroups can tell, since pids are reused.

use std::path::PathBuf;

use anyhow::{Context, Result};
use davit_linux::cgroup;
use davit_linux::process::Process;

use super::Run;
use super::{Sandbox, Sandboxes, Task};
use crate::fault::{fault, is_shortage};

/// Where a process was found.
pub struct Whereabouts(PathBuf);

impl Sandboxes {
    /// Of a process or a thread. Blocks.
    pub fn locate(&self, pid: i32) -> Result<Whereabouts> {
        match cgroup::name_of(pid) {
            Err(error) if !is_shortage(&error) => {
                Err(fault!(NotFound, "there is no process {pid}"))
            }
            name => Ok(Whereabouts(self.tree.path(&name?)?)),
        }
    }
}

impl Sandbox {
    /// Whether the process is the pod's own, as its shim, its reaper and its sandbox container are.
    pub fn has(&self, process: &Whereabouts) -> bool {
        let mut own = [self.cgroup_of(&self.id), self.cgroup_of(&self.guest_name())].into_iter();
        own.any(|own| own.is_some_and(|own| process.0.starts_with(own)))
    }
}

impl Task {
    pub fn has(&self, process: &Whereabouts) -> bool {
        self.cgroup.as_ref().is_some_and(|own| process.0.starts_with(own))
    }

    /// Opens a namespace of its first process, by its name under `/proc/PID/ns`. `None` means that
    /// the process has gone. Blocks.
    pub fn namespace(&self, run: Run, kind: &str) -> Result<Option<std::fs::File>> {
        let open = || {
            let process = Process::open(run.pid)?;
            let namespace = std::fs::File::open(format!("/proc/{}/ns/{kind}", run.pid))?;
            let is_own = self.has(&self.sandbox.all.locate(run.pid)?) && !process.has_exited();
            anyhow::Ok(is_own.then_some(namespace))
        };
        match open() {
            Err(error) if !is_shortage(&error) => Ok(None),
            opened => opened.context("find the container's process"),
        }
    }
}
