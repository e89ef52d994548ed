//! How much a container has written. Walking a tree can take long, so a request gets the latest
//! figure, and starts a new walk in the background if that is old.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use davit_linux::clock;
use davit_rootdir::{Usage, measure_tree};
use tokio::sync::Semaphore;

use crate::layout;
use crate::task::lock;

/// A figure is old after this long, or after ten times as long as it took to measure.
const FRESH: Duration = Duration::from_secs(2);

/// Walks at one time, so that they leave the disk to the pods.
static WALKS: Semaphore = Semaphore::const_new(2);

pub struct DiskUsage(Arc<Inner>);

struct Inner {
    dir: PathBuf,
    latest: Mutex<Latest>,
}

struct Latest {
    timestamp: i64,
    usage: Usage,
    /// `None` while a walk is in flight.
    stale_at: Option<Instant>,
}

impl DiskUsage {
    /// `dir` holds the writable layer and the anonymous volumes. It was empty at `created_at`.
    pub fn new(dir: PathBuf, created_at: i64) -> Self {
        let latest = Latest {
            timestamp: created_at,
            usage: Usage::default(),
            stale_at: Some(Instant::now()),
        };
        Self(Arc::new(Inner { dir, latest: Mutex::new(latest) }))
    }

    /// Takes the first figure, while there is little to walk. Blocks.
    pub fn measure_now(&self) {
        self.0.measure();
        lock(&self.0.latest).stale_at = Some(Instant::now());
    }

    /// The figure, and when it was measured.
    pub fn latest(&self) -> (i64, Usage) {
        let mut latest = lock(&self.0.latest);
        if latest.stale_at.take_if(|time| *time <= Instant::now()).is_some() {
            let inner = self.0.clone();
            tokio::spawn(async move {
                let _turn = WALKS.acquire().await;
                tokio::task::spawn_blocking(move || inner.measure()).await
            });
        }
        (latest.timestamp, latest.usage)
    }
}

impl Inner {
    fn measure(&self) {
        let began = Instant::now();
        let measured = measure_tree(&self.dir);
        let mut latest = lock(&self.latest);
        if let Ok(usage) = measured {
            (latest.timestamp, latest.usage) = (clock::now(), usage);
        }
        latest.stale_at = Some(Instant::now() + FRESH.max(began.elapsed() * 10));
    }
}

/// What has gone meanwhile takes no space.
pub fn bytes_in(dir: &Path) -> u64 {
    let measured = davit_linux::error::found(measure_tree(dir));
    let measured = measured.inspect_err(|error| tracing::warn!(?dir, %error, "cannot measure"));
    measured.ok().flatten().map_or(0, |usage| usage.bytes)
}

/// The entries of a directory whose names start so.
pub fn entries(dir: &Path, prefix: &str) -> Vec<PathBuf> {
    let fits = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix))
    };
    layout::entries(dir).filter(fits).collect()
}

/// A log with the files that the kubelet has rotated it to: `0.log.DATE`, then `0.log.DATE.gz`.
pub fn log_bytes(log: &Path) -> u64 {
    let place = log.parent().zip(log.file_name().and_then(|name| name.to_str()));
    let logs = place.map(|(dir, name)| entries(dir, name)).unwrap_or_default();
    logs.iter().flat_map(|log| log.symlink_metadata()).map(|file| file.len()).sum()
}

/// Those of the volumes that the kubelet made on disk for one pod. Others may be whole disks.
pub fn empty_dir_bytes(sources: &BTreeSet<String>) -> u64 {
    let in_memory =
        |dir: &str| rustix::fs::statfs(dir).is_ok_and(|fs| fs.f_type == libc::TMPFS_MAGIC);
    let own = sources.iter().filter(|path| path.contains("/volumes/kubernetes.io~empty-dir/"));
    own.filter(|dir| !in_memory(dir)).map(|dir| bytes_in(dir.as_ref())).sum()
}
