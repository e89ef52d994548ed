//! Long work on threads of its own, and stopping it when its caller has gone.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{SetOnce, oneshot};

use crate::error::{Error, ErrorKind, Result};

/// Tells blocking work that the future which wanted it has gone.
#[derive(Clone, Default)]
pub(crate) struct Cancel(Arc<SetOnce<()>>);

impl Cancel {
    pub fn check(&self) -> Result<()> {
        if self.0.initialized() { Err(Error::unavailable("cancelled")) } else { Ok(()) }
    }

    pub async fn raised(&self) -> Error {
        self.0.wait().await;
        Error::unavailable("cancelled")
    }

    /// Makes every read of `source` a point at which the work stops.
    pub fn reader<R: Read>(&self, source: R) -> impl Read + use<R> {
        Cancellable(source, self.clone())
    }
}

/// Raises its [`Cancel`] when dropped.
#[derive(Default)]
pub(crate) struct CancelOnDrop(pub Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.0.set(()).ok();
    }
}

struct Cancellable<R>(R, Cancel);

impl<R: Read> Read for Cancellable<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.check().map_err(io::Error::other)?;
        self.0.read(buffer)
    }
}

/// Starts work at once that may take minutes, or wait for other work. It must not occupy the pool
/// that the rest of the process relies on, which cannot grow when the node has no pids left.
pub(crate) fn on_own_thread<T: Send + 'static, F: FnOnce() -> Result<T> + Send + 'static>(
    name: &'static str,
    work: F,
) -> impl Future<Output = Result<T>> + use<T, F> {
    let (sender, outcome) = oneshot::channel();
    let thread = std::thread::Builder::new().name(name.into());
    let started = thread.spawn(move || drop(sender.send(work()))).map_err(no_thread);
    async move {
        started?;
        outcome.await.map_err(|_| Error::new(ErrorKind::Storage, format!("{name} has crashed")))?
    }
}

/// The pauses between tries at what must not be given up. Each doubles the one before.
pub(crate) struct Pauses {
    next: Duration,
    longest: Duration,
}

impl Pauses {
    const FIRST: Duration = Duration::from_millis(100);

    pub fn up_to(longest: Duration) -> Self {
        Self { next: Self::FIRST, longest }
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next).await;
        self.next = self.longest.min(self.next * 2);
    }

    pub fn reset(&mut self) {
        self.next = Self::FIRST;
    }
}

pub(crate) fn no_thread(cause: io::Error) -> Error {
    Error::from(cause).during("cannot start a thread")
}
