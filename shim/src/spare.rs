//! A few descriptors that are held back, so that a shim which has run out can still stop its
//! containers, record their exits, and tell the daemon what it lacks.
//!
//! Only the main thread opens descriptors in this table, so nobody else can take those it lets go.

use std::cell::Cell;
use std::future::poll_fn;
use std::os::fd::{AsFd, OwnedFd};
use std::task::Poll;
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};

/// The most that one piece of work has open at once.
const FOR_WORK: usize = 2;
const FOR_CONNECTIONS: usize = 2;

thread_local! {
    /// `None` while they are in use.
    static HELD: Cell<Option<Vec<OwnedFd>>> = const { Cell::new(Some(Vec::new())) };
}

/// Lets the spare descriptors go while `work` runs, and then takes back as many as there are.
pub fn with<T>(work: impl FnOnce() -> T) -> T {
    if HELD.take().is_none() {
        return work();
    }
    let result = work();
    let copies = std::iter::from_fn(|| std::io::stderr().as_fd().try_clone_to_owned().ok());
    HELD.set(Some(copies.take(FOR_WORK + FOR_CONNECTIONS).collect()));
    result
}

/// Takes as many as there are, and returns how many that is.
pub fn refill() -> usize {
    with(|| ());
    let held = HELD.take();
    let count = held.as_ref().map_or(0, Vec::len);
    HELD.set(held);
    count
}

/// The next connection, which gets a spare descriptor if there is no other.
pub async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        let accepted = poll_fn(|cx| match listener.poll_accept(cx) {
            Poll::Ready(Err(_)) if refill() > FOR_WORK => with(|| listener.poll_accept(cx)),
            other => other,
        });
        match accepted.await {
            Ok((connection, _)) => return connection,
            // Exiting would abandon the pod, and no event says when there will be more.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}
