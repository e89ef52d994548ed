//! How much a container has written. Walking a tree can take long, so a request gets the latest
//! figure, and starts a new walk in the background if that is old. Under a quota the kernel has the
//! figure, and nothing is walked.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use davit_linux::clock;
use davit_linux::error::found;
use davit_rootdir::{Measurement, Usage, measure_busy_tree, measure_tree};
use tokio::sync::Semaphore;

use super::overlay::WORK;
use super::quota::Quotas;
use crate::task::{blocking, lock};

/// A figure is old after this long, or after ten times as long as it took to measure.
const FRESH: Duration = Duration::from_secs(2);

/// Walks at one time, so that they leave the disk to the pods.
static WALKS: Semaphore = Semaphore::const_new(2);

#[derive(Clone)]
pub struct DiskUsage(Arc<Inner>);

struct Inner {
    dir: PathBuf,
    /// Those in which the directory's writable layer may have a project.
    quotas: Option<&'static Quotas>,
    latest: Mutex<Latest>,
}

struct Latest {
    timestamp: i64,
    usage: Usage,
    /// `None` while a walk is in flight.
    stale_at: Option<Instant>,
    has_failed: bool,
}

impl DiskUsage {
    /// `dir` holds all that is to be counted. It was empty at `created_at`.
    pub fn new(dir: PathBuf, quotas: Option<&'static Quotas>, created_at: i64) -> Self {
        let latest = Latest {
            timestamp: created_at,
            usage: Usage::default(),
            stale_at: Some(Instant::now()),
            has_failed: false,
        };
        Self(Arc::new(Inner { dir, quotas, latest: Mutex::new(latest) }))
    }

    /// Takes the first figure, while there is little to walk. Blocks.
    pub fn measure_now(&self) {
        let measured = self.0.charged().unwrap_or_else(|| measure_tree(&self.0.dir).map(whole));
        self.0.note(measured, Duration::ZERO);
    }

    /// The bytes that its project holds now, if it has one. Blocks.
    pub fn charged_bytes(&self) -> Result<Option<u64>> {
        let charged = self.0.charged().transpose().context("read the disk quota")?;
        Ok(charged.map(|charged| charged.usage.bytes))
    }

    /// The figure, and when it was measured.
    pub fn latest(&self) -> (i64, Usage) {
        let mut latest = lock(&self.0.latest);
        if latest.stale_at.take_if(|time| *time <= Instant::now()).is_some() {
            let inner = self.0.clone();
            tokio::spawn(async move {
                let _turn = WALKS.acquire().await;
                blocking(move || {
                    inner.measure();
                    Ok(())
                })
                .await
            });
        }
        (latest.timestamp, latest.usage)
    }
}

impl Inner {
    fn measure(&self) {
        let began = Instant::now();
        let measured = self.charged().unwrap_or_else(|| measure_busy_tree(&self.dir));
        self.note(measured, FRESH.max(began.elapsed() * 10));
    }

    fn charged(&self) -> Option<io::Result<Measurement>> {
        Some(self.quotas?.usage(&self.dir.join(WORK)).transpose()?.map(whole))
    }

    /// A walk that failed leaves the figure and its time as they were. One that saw only a part of
    /// the tree can raise the figure, but not lower it.
    fn note(&self, measured: io::Result<Measurement>, fresh_for: Duration) {
        let mut latest = lock(&self.latest);
        latest.stale_at = Some(Instant::now() + fresh_for);
        let had_failed = std::mem::replace(&mut latest.has_failed, measured.is_err());
        match found(measured) {
            Ok(Some(seen)) if seen.is_whole || seen.usage.bytes > latest.usage.bytes => {
                (latest.timestamp, latest.usage) = (clock::now(), seen.usage);
            }
            Err(error) if !had_failed => {
                drop(latest);
                tracing::warn!(dir = ?self.dir, %error, "cannot measure; the last figure stands");
            }
            _ => {}
        }
    }
}

fn whole(usage: Usage) -> Measurement {
    Measurement { usage, is_whole: true }
}

/// What has gone meanwhile takes no space.
pub fn bytes_in(dir: &Path) -> Result<u64> {
    let measured = found(measure_busy_tree(dir)).with_context(|| format!("measure {dir:?}"))?;
    Ok(measured.map_or(0, |measured| measured.usage.bytes))
}

/// The entries of a directory whose names start so. A missing one has none.
pub fn entries(dir: &Path, prefix: &str) -> Result<Vec<PathBuf>> {
    let list = || {
        let mut paths = Vec::new();
        for entry in found(std::fs::read_dir(dir))?.into_iter().flatten() {
            let entry = entry?;
            let fits = entry.file_name().to_string_lossy().starts_with(prefix);
            paths.extend(fits.then(|| entry.path()));
        }
        io::Result::Ok(paths)
    };
    list().with_context(|| format!("list {dir:?}"))
}

/// A log with the files that the kubelet has rotated it to: `0.log.DATE`, then `0.log.DATE.gz`.
pub fn log_bytes(log: &Path) -> Result<u64> {
    let place = log.parent().zip(log.file_name().and_then(|name| name.to_str()));
    let logs = place.map(|(dir, name)| entries(dir, name)).transpose()?.unwrap_or_default();
    Ok(logs.iter().flat_map(|log| log.symlink_metadata()).map(|file| file.len()).sum())
}

/// Those of the volumes that the kubelet made on disk for one pod. Others may be whole disks.
pub fn empty_dir_bytes(sources: &BTreeSet<String>) -> Result<u64> {
    let in_memory =
        |dir: &str| rustix::fs::statfs(dir).is_ok_and(|fs| fs.f_type == libc::TMPFS_MAGIC);
    let own = sources.iter().filter(|path| path.contains("/volumes/kubernetes.io~empty-dir/"));
    let dirs = own.filter(|dir| Path::new(dir).is_dir() && !in_memory(dir));
    dirs.map(|dir| bytes_in(dir.as_ref())).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_or_partial_walk_never_reads_as_a_fresh_smaller_figure() {
        let usage = DiskUsage::new(PathBuf::new(), None, 1);
        let after = |measured: io::Result<(u64, bool)>| {
            let measurement =
                |(bytes, is_whole)| Measurement { usage: Usage { bytes, inodes: 1 }, is_whole };
            usage.0.note(measured.map(measurement), FRESH);
            let latest = lock(&usage.0.latest);
            (latest.timestamp, latest.usage.bytes)
        };
        let failure = || Err(io::Error::from_raw_os_error(libc::EMFILE));
        assert_eq!(after(failure()), (1, 0));
        let known = after(Ok((200, false)));
        assert_eq!((known.1, after(failure()), after(Ok((5, false)))), (200, known, known));
        assert_eq!(after(Ok((5, true))).1, 5);
    }
}
