//! A start that stops before the container's program, until the daemon gives its verdict.

use std::future::pending;

use tokio::sync::watch;

#[derive(Default)]
pub struct Hold(watch::Sender<Progress>);

#[derive(Default)]
struct Progress {
    /// That of the first process, once it waits.
    pid: Option<i32>,
    /// When it was let go, which is its container's starting time.
    released_at: Option<i64>,
    /// An error is a refusal.
    verdict: Option<Result<(), String>>,
}

impl Hold {
    /// Only the first verdict counts. It may come before the process waits.
    pub fn decide(&self, verdict: Result<(), String>) {
        self.0.send_modify(|progress| _ = progress.verdict.get_or_insert(verdict));
    }

    /// Announces the process, and resolves if it may run.
    pub async fn keep(&self, pid: i32) {
        self.0.send_modify(|progress| progress.pid = Some(pid));
        self.until(|progress| progress.verdict.as_ref()?.as_ref().ok().copied()).await;
        self.0.send_modify(|progress| progress.released_at = Some(davit_linux::clock::now()));
    }

    /// Resolves to the pid while the process waits for a verdict.
    pub async fn waiting(&self) -> i32 {
        self.until(|progress| progress.pid.filter(|_| progress.verdict.is_none())).await
    }

    /// Resolves to the reason, if the start is refused.
    pub async fn refused(&self) -> String {
        self.until(|progress| progress.verdict.clone()?.err()).await
    }

    pub fn released_at(&self) -> Option<i64> {
        self.0.borrow().released_at
    }

    async fn until<T>(&self, pick: fn(&Progress) -> Option<T>) -> T {
        let mut updates = self.0.subscribe();
        let picked = updates.wait_for(|now| pick(now).is_some()).await.map(|now| pick(&now));
        let Ok(Some(picked)) = picked else { return pending().await };
        picked
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_first_verdict_stands() {
        let refused = Hold::default();
        assert_eq!(
            (refused.keep(7).now_or_never(), refused.waiting().now_or_never()),
            (None, Some(7))
        );
        refused.decide(Err("no".into()));
        refused.decide(Ok(()));
        assert_eq!(
            (refused.keep(7).now_or_never(), refused.waiting().now_or_never()),
            (None, None)
        );
        assert_eq!(refused.refused().now_or_never().as_deref(), Some("no"));

        let allowed = Hold::default();
        allowed.decide(Ok(()));
        allowed.decide(Err("too late".into()));
        assert_eq!(allowed.keep(7).now_or_never(), Some(()));
        assert!(allowed.refused().now_or_never().is_none() && allowed.released_at().is_some());
    }
}
