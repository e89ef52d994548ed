//! Where the root's file system has project quotas, what a container writes is a project of its own.
//! The kernel then keeps its size, and can cap it.
//!
//! Nothing is recorded. A project's id is read from a directory that no container can reach.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result, bail};
use davit_linux::error::found;
use davit_linux::quota::{self, Account, Support};
use davit_rootdir::Usage;

use crate::config::DiskLimit;
use crate::fault::{fault, require};
use crate::id;
use crate::layout::WRITTEN;
use crate::task::lock;

/// Operators count up from 1 in `/etc/projid`, and the kubelet's ids begin just after these.
const IDS: std::ops::Range<u32> = 1 << 16..1 << 20;

/// Files without content take no space, and would let a container use up the disk's inodes.
const BYTES_PER_INODE: u64 = 4096;

/// The project quotas of the file system that holds the root.
pub struct Quotas {
    root: File,
    /// Held from the choice of an id until that is in use.
    choosing: Mutex<()>,
}

#[derive(Clone, Copy)]
pub struct Project(u32);

impl Quotas {
    /// The error says why there are none to use. Blocks.
    pub fn open(root: &Path) -> Result<Self> {
        let dir = File::open(root).with_context(|| format!("open {root:?}"))?;
        if quota::support(&dir) == Support::None {
            bail!("{root:?} has no project quotas, which need XFS or ext4 mounted with prjquota");
        }
        let device = |dir: &Path| dir.metadata().ok().map(|dir| dir.dev());
        for part in WRITTEN.map(|name| root.join(name)) {
            if part.exists() && device(&part) != device(root) {
                bail!("{part:?} is on another file system than the rest of the root");
            }
        }
        // A file has one project, so ours would take the containers out from under its limit.
        match quota::project_of(&dir).with_context(|| format!("examine {root:?}"))? {
            0 => Ok(Self { root: dir, choosing: Mutex::default() }),
            other => bail!("{root:?} belongs to project {other}, and projects do not nest"),
        }
    }

    /// It can change at any time. Blocks.
    pub fn require_enforcement(&self) -> Result<()> {
        require!(
            quota::support(&self.root) == Support::Enforces,
            FailedPrecondition,
            "the root's file system counts projects but does not enforce their limits; mount it with prjquota"
        );
        Ok(())
    }

    /// Makes a new project of an empty directory, which from then on stands for it. Blocks.
    pub fn begin(&self, dir: &Path, limit: Option<DiskLimit>) -> Result<Project> {
        let choosing = lock(&self.choosing);
        let project = self.unused().context("choose a project for the disk quota")?;
        project.add(dir)?;
        drop(choosing);
        if let Some(bytes) = limit.map(DiskLimit::bytes) {
            self.require_enforcement()?;
            quota::limit(&self.root, project.0, Usage { bytes, inodes: bytes / BYTES_PER_INODE })
                .context("set the disk quota")?;
        }
        Ok(project)
    }

    /// Other programs may use any id, and the kernel knows which they do.
    fn unused(&self) -> Result<Project> {
        for _ in 0..100 {
            let id = IDS.start + id::random_below(IDS.end - IDS.start)?;
            if quota::account(&self.root, id)? == Account::default() {
                return Ok(Project(id));
            }
        }
        Err(fault!(ResourceExhausted, "nearly all of the ids in {IDS:?} are in use"))
    }

    /// What the project of this directory holds, if it stands for one. Blocks.
    pub fn usage(&self, dir: &Path) -> std::io::Result<Option<Usage>> {
        let account = project_of(dir)?.map(|id| quota::account(&self.root, id));
        Ok(account.transpose()?.map(|account| account.used))
    }

    /// Takes away the limits, which would outlast the project's files. Blocks.
    pub fn end(&self, dir: &Path) -> Result<()> {
        let lift = || match project_of(dir)? {
            Some(id) if quota::account(&self.root, id)?.limit != Usage::default() => {
                quota::limit(&self.root, id, Usage::default())
            }
            _ => Ok(()),
        };
        lift().context("lift the disk quota")
    }
}

impl Project {
    /// Makes an empty directory a part of it. Blocks.
    pub fn add(self, dir: &Path) -> Result<()> {
        let assigned = File::open(dir).and_then(|dir| quota::assign(dir, self.0));
        assigned.with_context(|| format!("put {dir:?} under the disk quota"))
    }
}

/// One that the directory has only inherited is somebody else's.
fn project_of(dir: &Path) -> std::io::Result<Option<u32>> {
    let of = |dir| found(File::open(dir))?.map(quota::project_of).transpose();
    let (own, above) = (of(dir)?, of(dir.parent().unwrap_or(dir))?);
    Ok(own.filter(|id| IDS.contains(id) && own != above))
}
