//! Checkpoints: `dump` makes one of a container or of a pod, and `restore` makes a pod from one.
//!
//! A dump holds none of the lifecycle locks, since it can take minutes. A stop cancels it instead.

mod dump;
mod intent;
mod likeness;
mod restore;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use davit_linux::selinux;

pub use self::dump::{checkpoint_container, checkpoint_pod};
pub(super) use self::intent::recover;
pub(super) use self::restore::Origin;
pub use self::restore::{Restore, restore_pod};
use super::Container;
use crate::fault::{fault, report, require};
use crate::layout;
use crate::request::Cancel;
use crate::sandbox::Task;
use crate::task::lock;

/// Whether a container can be dumped.
#[derive(Default)]
pub(super) struct Availability {
    /// What ends the dump that it is part of.
    dump: Option<Cancel>,
    is_stopping: bool,
}

/// Keeps other dumps and execs out of a container, until it is dropped.
struct Claim(Arc<Container>);

impl Claim {
    fn take(container: &Arc<Container>, cancel: &Cancel) -> Result<Self> {
        let (Availability { dump, is_stopping }, id) =
            (&mut *lock(&container.availability), &container.id);
        require!(dump.is_none(), Aborted, "container {id} is being checkpointed already");
        require!(!*is_stopping, Aborted, "container {id} is being stopped");
        *dump = Some(cancel.clone());
        Ok(Self(container.clone()))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.0.availability).dump.take();
    }
}

impl Container {
    /// Its task, if a process can be started in it. The kubelet counts a probe that hangs as
    /// failed, but not one that is refused.
    pub fn task_for_exec(&self) -> Result<&Task> {
        let (is_free, id) = (lock(&self.availability).dump.is_none(), &self.id);
        require!(is_free, Aborted, "container {id} is being checkpointed; try again afterwards");
        self.running_task()
    }

    /// Also keeps later dumps out. A frozen process would sleep through its grace period.
    pub(super) fn cancel_dump(&self) {
        let why = || fault!(Aborted, "container {} was stopped during the checkpoint", self.id);
        let mut availability = lock(&self.availability);
        availability.is_stopping = true;
        availability.dump.iter().for_each(|cancel| cancel.raise(why()));
    }

    /// After its start, whatever came of that.
    pub(super) async fn discard_images(self: &Arc<Self>) {
        if self.record().resumes {
            let deleted = self.blocking(|own| Ok(davit_rootdir::remove_tree(&own.root.images())?));
            report(&self.id, "delete the checkpoint's images", deleted.await);
        }
    }

    /// The code that CRIU puts into the container's processes writes to CRIU's log, which takes its
    /// SELinux type from this directory. Blocks.
    fn prepare_for_criu_log(&self, dir: &Path) -> Result<()> {
        let Some(labels) = &self.pod.request.labels else { return Ok(()) };
        layout::create(dir)?;
        selinux::set(File::open(dir)?, &labels.mount).context("label the directory of CRIU's log")
    }
}
