//! Where everything lives on disk. `docs/architecture.md` has the picture.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use davit_linux::{file, mount};
use rustix::fs::FlockOperation;
use rustix::io::Errno;

use crate::id::{ContainerId, Id, PodId};

pub struct Layout {
    /// Kept across boots.
    pub root: PathBuf,
    /// Gone at boot.
    pub state: PathBuf,
    _locks: [File; 2],
}

/// The directories of the root that hold what containers write.
pub const WRITTEN: [&str; 2] = ["containers", "etc"];

impl Layout {
    /// Makes the directories, closed to other users, and claims them for this daemon.
    pub fn open(root: &Path, state: &Path) -> Result<Self> {
        let claim = |dir: &Path| {
            create(dir)?;
            // A POSIX lock ends with its process. A flock would live on in a child that a killed
            // daemon was just starting, and turn the next daemon away.
            let open = File::options().create(true).append(true).mode(0o600).open(dir.join("lock"));
            let lock = open.with_context(|| format!("lock {}", dir.display()))?;
            match rustix::fs::fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::AGAIN | Errno::ACCESS) => {
                    bail!("another davit is already using {}", dir.display())
                }
                result => result.with_context(|| format!("lock {}", dir.display()))?,
            }
            Ok((std::fs::canonicalize(dir)?, lock))
        };
        let ((root, root_lock), (state, state_lock)) = (claim(root)?, claim(state)?);
        anyhow::ensure!(root != state, "root and state must be different directories");
        ["pods", "networks", "etc", "containers", "images"]
            .iter()
            .try_for_each(|name| create(&root.join(name)))?;
        ["pods", "containers", "runtimes"].iter().try_for_each(|name| create(&state.join(name)))?;
        Ok(Self { root, state, _locks: [root_lock, state_lock] })
    }

    pub fn images(&self) -> PathBuf {
        self.root.join("images")
    }

    pub fn pod_record(&self, id: &PodId) -> PathBuf {
        self.root.join("pods").join(&**id)
    }

    /// Exists from before CNI's ADD until after its DEL.
    pub fn network_record(&self, id: &PodId) -> PathBuf {
        self.network_records().join(&**id)
    }

    /// A pod's files of `/etc`. Its containers can write to them, so they are not under the state,
    /// which is small and which every pod needs.
    pub fn etc_dir(&self, id: &PodId) -> PathBuf {
        self.root.join("etc").join(&**id)
    }

    /// The logs of a pod that no kubelet looks after. They go just before its record.
    pub fn log_dir(&self, id: &PodId) -> PathBuf {
        self.root.join("logs").join(&**id)
    }

    /// A pod's sockets, namespace pins and shared memory.
    pub fn pod_dir(&self, id: &PodId) -> PathBuf {
        self.state.join("pods").join(&**id)
    }

    /// Where CNI plugins and `ip netns` expect a network namespace.
    pub fn network_namespace(&self, id: &PodId) -> PathBuf {
        format!("/run/netns/davit-{id}").into()
    }

    /// A container's record, writable layer and anonymous volumes.
    pub fn container_dir(&self, id: &ContainerId) -> PathBuf {
        self.root.join("containers").join(&**id)
    }

    pub fn container_record(&self, id: &ContainerId) -> PathBuf {
        self.container_dir(id).join("record")
    }

    pub fn bundle(&self, id: &ContainerId) -> PathBuf {
        self.state.join("containers").join(&**id)
    }

    /// A runtime's `--root`.
    pub fn runtime_root(&self, handler: &str) -> PathBuf {
        self.state.join("runtimes").join(handler)
    }

    pub fn network_records(&self) -> PathBuf {
        self.root.join("networks")
    }

    /// The directories in which a pod can have an entry.
    pub fn pod_places(&self) -> [PathBuf; 4] {
        let root = &self.root;
        [root.join("pods"), self.network_records(), root.join("etc"), self.state.join("pods")]
    }

    /// The directories in which a container can have an entry.
    pub fn container_places(&self) -> [PathBuf; 2] {
        [self.root.join("containers"), self.state.join("containers")]
    }
}

/// The ids that have an entry in any of the directories.
pub fn ids<const KIND: char>(dirs: &[PathBuf]) -> Result<BTreeSet<Id<KIND>>> {
    let mut ids = BTreeSet::new();
    for dir in dirs {
        let entries = std::fs::read_dir(dir).with_context(|| format!("list {}", dir.display()))?;
        ids.extend(entries.flatten().filter_map(|entry| Id::parse(entry.file_name().to_str()?)));
    }
    Ok(ids)
}

/// A directory's entries, or none if it cannot be listed.
pub fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn create(dir: &Path) -> Result<()> {
    file::create_private_dir(dir).with_context(|| format!("create {}", dir.display()))
}

/// Unmounts whatever is mounted on a directory's entries, which is where all our mounts are.
pub fn unmount_entries(dir: &Path) -> Result<()> {
    let entries = davit_linux::error::found(std::fs::read_dir(dir))?;
    entries.into_iter().flatten().try_for_each(|entry| mount::detach(&entry?.path()))
}

/// Unmounts and deletes a directory, if it is there. It never deletes through a mount.
pub fn remove(dir: &Path) -> Result<()> {
    unmount_entries(dir)?;
    davit_rootdir::remove_tree(dir).with_context(|| format!("remove {}", dir.display()))
}

/// Deletes a file, if it is there.
pub fn remove_file(path: &Path) -> Result<()> {
    davit_linux::error::found(std::fs::remove_file(path))
        .map(drop)
        .with_context(|| format!("remove {}", path.display()))
}
