//! What a container uses that is not on the host, as its runtime reports that.
//!
//! A runtime may be slow or frozen, and lists of stats must not wait for it. So each is asked in the
//! background, all at once, and one that is late is represented by its last report.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use davit_linux::clock;
use davit_linux::error::describe;

use super::{Sample, Task};
use crate::task::{self, lock};

/// How long a report counts as fresh, so that one list asks for it only once.
const FRESH: Duration = Duration::from_millis(500);

/// How long after a question its answer is waited for.
const PATIENCE: Duration = Duration::from_secs(2);

/// How long a report may stand in for a later one.
const STALE: Duration = Duration::from_secs(60);

/// The figures, as the text of the files that a cgroup would have.
pub type Report = Vec<(&'static str, String)>;

#[derive(Default)]
pub struct Reports {
    latest: Mutex<Latest>,
    answered: Condvar,
}

#[derive(Default)]
struct Latest {
    /// When the question was put that is still open.
    asked_at: Option<Instant>,
    /// With its timestamp.
    report: Option<(Report, i64)>,
    answered_at: Option<Instant>,
    /// In a row. One alone is no news, since a container may exit while it is asked.
    failures: u32,
}

impl Task {
    /// Has its runtime asked now for what [`Self::sample`] will need. It does not block.
    pub fn expect_sample(&self) {
        if !self.sandbox.has_guest() {
            return;
        }
        let reports = self.reports.get_or_init(Arc::default).clone();
        {
            let mut latest = lock(&reports.latest);
            if latest.asked_at.is_some()
                || latest.answered_at.is_some_and(|at| at.elapsed() < FRESH)
            {
                return;
            }
            latest.asked_at = Some(Instant::now());
        }
        let own = Arc::new(Self::new(&self.id, self.sandbox.clone(), self.trace.clone()));
        tokio::spawn(async move {
            let answer = own.clone().ask_for_report().await;
            let mut latest = lock(&reports.latest);
            let failures = if answer.is_ok() { 0 } else { latest.failures.saturating_add(1) };
            if let (Err(error), 2) = (&answer, failures) {
                let (container, error) = (&*own.id, describe(error));
                tracing::warn!(container, error, "cannot get the container's figures");
            }
            let report = answer.ok().flatten().map(|it| (it, clock::now()));
            *latest =
                Latest { asked_at: None, report, answered_at: Some(Instant::now()), failures };
            reports.answered.notify_all();
        });
    }

    async fn ask_for_report(self: Arc<Self>) -> Result<Option<Report>> {
        let (kind, own) = (self.sandbox.kind(), self.clone());
        let is_due = move || Ok(own.recorded().running().is_some() && !kind.is_on_host(&own));
        if task::blocking(is_due).await? { kind.report(&self).await.map(Some) } else { Ok(None) }
    }

    /// Blocks.
    pub(super) fn reported_sample(&self) -> Result<Option<Sample>> {
        let Some(Reports { latest, answered }) = self.reports.get().map(|it| &**it) else {
            return Ok(None);
        };
        let latest = lock(latest);
        let left =
            latest.asked_at.map_or(Duration::ZERO, |at| PATIENCE.saturating_sub(at.elapsed()));
        let waited = answered.wait_timeout_while(latest, left, |it| it.asked_at.is_some());
        let (latest, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let is_recent = latest.answered_at.is_some_and(|at| at.elapsed() < STALE);
        let Some((report, timestamp)) = latest.report.clone().filter(|_| is_recent) else {
            return Ok(None);
        };
        drop(latest);
        Sample::reported(&self.bundle, report, timestamp)
    }
}
