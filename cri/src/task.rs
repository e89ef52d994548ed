//! Where work runs.

use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use davit_linux::process::Process;
use tokio::net::unix::pipe;

/// Runs a mutation to its end even if the caller hangs up, which drops the handler.
pub async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await?
}

/// Runs work that touches a disk or a mount, which may hang, away from the threads that serve.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Runs work that changes its thread, as entering a namespace does, on a thread that then ends.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| anyhow::anyhow!("the thread panicked"))?
    })
}

/// Waits for a process to exit.
pub async fn exited(process: &Process) {
    // A pidfd turns readable as a pipe does, and this is tokio's safe way to wait for that.
    let watch = async || {
        pipe::Receiver::from_owned_fd_unchecked(process.as_fd().try_clone_to_owned()?)?
            .readable()
            .await
    };
    // Running out of descriptors must not pass for a death.
    while watch().await.is_err() && !process.has_exited() {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
}

/// Waits for a child of ours, and returns its exit code.
pub async fn reap(process: &Process) -> Result<i32> {
    exited(process).await;
    Ok(process.reap()?)
}

/// Locks guard short updates that cannot be left half done, so poison means nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
