//! Opening a container's files for the operator, whatever its state.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::Container;
use super::container::Remains;
use super::records::ContainerRecord;
use crate::fault::{fault, require};
use crate::request::{Labels, clean};
use crate::spec::{Mount, Spec};
use crate::storage::{Hold, view};

/// Dropping it can block, since it may be the last to keep a removed container's files.
///
/// Once a pod has stopped, the kubelet unmounts its volumes, and their disks may go to another
/// node. So a tree that was opened before must be closed, and a later one has no such volume.
pub struct Files {
    pub tree: OwnedFd,
    /// If not, they are read-only.
    pub is_running: bool,
    /// The places of the volumes that are not in view.
    pub missing: Vec<PathBuf>,
    pub is_of_ready_pod: bool,
    pub(super) hold: Arc<Hold>,
}

#[derive(serde::Deserialize)]
struct MountsOnly {
    mounts: Vec<Mount>,
}

impl Container {
    /// `user_namespace` is that of a container which will be shown them.
    pub async fn files(self: &Arc<Self>, user_namespace: Option<PathBuf>) -> Result<Files> {
        let remains = self.lifecycle.lock().await;
        require!(*remains != Remains::Nothing, NotFound, "container {} has been removed", self.id);
        let (hold, is_of_ready_pod) = (self.root.hold(), self.pod.is_ready());
        // A volume that hangs must not keep the container from being removed.
        drop(remains);
        let opened = self.blocking(move |own| {
            own.task.require_files_on_host(own.state().running().is_some())?;
            let namespace = own.state().running().map(|run| own.task.namespace(run, "mnt"));
            let namespace = namespace.transpose()?.flatten();
            let (tree, missing) = match &namespace {
                Some(namespace) => (view::of_namespace(namespace)?, Vec::new()),
                None => own.remains(is_of_ready_pod, user_namespace.as_deref())?,
            };
            Ok(Files { tree, is_running: namespace.is_some(), missing, is_of_ready_pod, hold })
        });
        opened.await.with_context(|| format!("open the files of container {:.12}", &*self.id))
    }

    /// Its SELinux labels. Blocks.
    pub(super) fn labels(&self) -> Result<Option<Labels>> {
        let has_any = self.pod.request.labels.is_some();
        Ok(has_any.then(|| self.task.spec::<Spec>()).transpose()?.and_then(|spec| spec.labels()))
    }

    fn remains(
        &self,
        is_of_ready_pod: bool,
        user_namespace: Option<&Path>,
    ) -> Result<(OwnedFd, Vec<PathBuf>)> {
        let record = self.record().clone();
        require!(
            record.boot_id == self.pod.node.host.boot_id,
            FailedPrecondition,
            "the node has rebooted since it ran, which deletes what containers have written"
        );
        let MountsOnly { mounts } = self.task.spec()?;
        // Nobody misses the pod's own files, or what lay on the container's `/dev`.
        let asked = record.config.mounts.iter().map(|mount| clean(&mount.container_path));
        let in_memory = mounts.iter().filter(|mount| mount.kind == "tmpfs");
        let mut missed: Vec<_> = asked.chain(in_memory.map(|it| it.destination.clone())).collect();
        missed.retain(|place| !place.starts_with("/dev"));
        let is_on_hand = |mount: &Mount| {
            let is_bind = mount.options.iter().flatten().any(|option| option.ends_with("bind"));
            is_bind && (is_of_ready_pod || !is_or_was_a_mount(&mount.source))
        };
        let (mounts, taken_down): (Vec<_>, Vec<_>) = mounts.into_iter().partition(is_on_hand);
        let label = self.labels()?.map(|labels| labels.mount);
        let (tree, mut missing) =
            self.root.remains(root_layers(&record)?, &mounts, user_namespace, label.as_deref())?;
        missing.extend(taken_down.into_iter().map(|mount| mount.destination));
        missing.retain(|place| missed.contains(place));
        Ok((tree, missing))
    }
}

/// All that an unmount leaves is an empty directory.
fn is_or_was_a_mount(path: &Path) -> bool {
    davit_linux::mount::is_mount_point(rustix::fs::CWD, path).unwrap_or(true)
        || path.read_dir().is_ok_and(|mut entries| entries.next().is_none())
}

pub(super) fn root_layers(record: &ContainerRecord) -> Result<&[String]> {
    let has_no_others = record.config.mounts.iter().all(|mount| mount.image.is_none());
    let count = record.root_layers.map(|count| count as usize);
    let count = count.or(has_no_others.then_some(record.layers.len()));
    count.and_then(|count| record.layers.get(..count)).ok_or_else(|| {
        fault!(FailedPrecondition, "an older davit did not record which layers are its root's")
    })
}
