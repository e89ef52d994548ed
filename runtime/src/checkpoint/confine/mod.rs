//! `restore --confine`: the images may grant nothing that `config.json` does not.
//!
//! Mounts, devices, namespaces and cgroups need no check, as they never come from the images. What
//! is left is who the threads are, and what CRIU opens for them with root's rights. Each is checked
//! twice: in the images before CRIU acts on it, and in the kernel before the processes run.

mod files;
mod live;
mod paths;
mod threads;

use anyhow::{Context, Result, ensure};
use rustix::thread::CapabilitySet;

use super::Checkpoint;
use crate::plan::process::Process;
use crate::seccomp::Filter;

/// What a container's processes may have.
pub struct Confinement<'a> {
    process: &'a Process,
    filter: Option<&'a Filter>,
    /// The capabilities that they can have come by.
    reachable: CapabilitySet,
}

impl<'a> Confinement<'a> {
    pub fn new(process: &'a Process, filter: Option<&'a Filter>) -> Self {
        let sets = &process.capabilities;
        let reachable = match (process.uid, process.no_new_privileges) {
            (0, false) => sets.permitted | sets.bounding,
            (0, true) => sets.permitted,
            // A user keeps these only from a program that is marked for them. With the first two
            // that user could be anyone, which a checkpoint must not decide.
            _ => (sets.permitted - CapabilitySet::SETUID - CapabilitySet::SETGID) | sets.ambient,
        };
        Self { process, filter, reachable }
    }

    /// The checks that need no container.
    pub fn check_images(&self, checkpoint: &Checkpoint) -> Result<()> {
        let check = || {
            checkpoint.check_names()?;
            ensure!(checkpoint.files.links.is_empty(), "it was made with --link-remap");
            self.check_threads(checkpoint)
        };
        check().context(REFUSAL)
    }
}

const REFUSAL: &str = "the checkpoint is refused";
