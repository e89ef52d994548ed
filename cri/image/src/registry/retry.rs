//! Which failures are worth another try, and how long to wait before it.

use std::time::{Duration, SystemTime};

use reqwest::header::{HeaderMap, RETRY_AFTER};

use crate::error::{Error, Result};

pub(super) enum Fault {
    Final(Error),
    /// It may pass, perhaps after the time that the server has asked for.
    Passing(Error, Option<Duration>),
}

impl Fault {
    pub fn passing(message: impl std::fmt::Display) -> Self {
        Self::Passing(Error::unavailable(message), None)
    }

    pub fn during(self, what: impl std::fmt::Display) -> Self {
        match self {
            Self::Final(error) => Self::Final(error.during(what)),
            Self::Passing(error, wait) => Self::Passing(error.during(what), wait),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let until_date =
        || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().map(Duration::from_secs).or_else(until_date)
}

pub(super) struct Backoff {
    first_delay: Duration,
    retries: u32,
    longest_wait: Duration,
    used: u32,
}

impl Backoff {
    /// An endpoint with another behind it gets little patience.
    pub fn new(first_delay: Duration, is_last_endpoint: bool) -> Self {
        let (retries, seconds) = if is_last_endpoint { (5, 60) } else { (1, 2) };
        Self { first_delay, retries, longest_wait: Duration::from_secs(seconds), used: 0 }
    }

    /// Forgives the failures so far, since the work has moved on.
    pub fn reset(&mut self) {
        self.used = 0;
    }

    /// Waits for the next try, or fails if there is to be none.
    pub async fn wait(&mut self, fault: Fault) -> Result<()> {
        let asked = match fault {
            Fault::Final(error) => return Err(error),
            Fault::Passing(error, Some(asked)) if asked > self.longest_wait => {
                return Err(error.during(format!("told to come back in {} s", asked.as_secs())));
            }
            Fault::Passing(error, _) if self.used == self.retries => {
                return Err(error.during(format!("tried {} times", self.used + 1)));
            }
            Fault::Passing(error, asked) => {
                tracing::debug!(%error, "trying again");
                asked.unwrap_or_default()
            }
        };
        let delay = self.first_delay.saturating_mul(1 << self.used).min(self.longest_wait);
        self.used += 1;
        tokio::time::sleep(delay.max(asked)).await;
        Ok(())
    }

    pub async fn run<T, F>(mut self, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        loop {
            let fault = match attempt().await {
                Ok(outcome) => return Ok(outcome),
                Err(fault) => fault,
            };
            self.wait(fault).await?;
        }
    }
}
