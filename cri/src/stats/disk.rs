//! How much a container has written. Walking a tree can take long, so a request gets the latest
//! figure, and starts a new walk in the background if that is old.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use davit_linux::clock;
use davit_rootdir::{Usage, measure_tree};
use tokio::sync::Semaphore;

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
