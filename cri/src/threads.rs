//! The daemon's threads. Two serve, and must never wait for a disk, a mount or a cgroup.
//!
//! Work that may block gets a thread of its own. A node can run out of pids, and the kubelet then
//! needs stats and stops to evict the pod at fault. So a few threads are started ahead, and stay.

use std::cell::Cell;
use std::io;
use std::sync::{Arc, Mutex, RwLock};
use std::time::Duration;

use anyhow::Result;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::{Semaphore, oneshot};

/// The daemon mostly waits. More threads would only cost memory on a large node.
const SERVING: usize = 2;

/// The threads that tokio's pool starts with. It aborts if it has none and can start none.
const STANDING: usize = 4;

/// Libraries, such as that for images, can grow the pool to this.
const MAX_STANDING: usize = 64;

/// The standing threads that are used while others can be had. Work that hangs can take no more,
/// which leaves the rest for a shortage.
static HANDY: Semaphore = Semaphore::const_new(STANDING / 2);

/// Threads that last for one piece of work.
static PASSING: Semaphore = Semaphore::const_new(512);

/// Room for the descriptors of a node with a few hundred pods, within the usual limit.
const DESCRIPTORS: i32 = 1000;

pub fn executor() -> io::Result<Runtime> {
    // Once there are threads, each doubling of their table stalls them for an RCU grace period.
    drop(rustix::io::fcntl_dupfd_cloexec(io::stderr(), DESCRIPTORS));
    let executor = Builder::new_multi_thread()
        .worker_threads(SERVING)
        .max_blocking_threads(MAX_STANDING)
        .thread_keep_alive(Duration::MAX)
        .thread_name("standing")
        .on_thread_park(take_a_servers_name)
        .enable_all()
        .build()?;
    // Each finds the others busy, and so gets a new thread.
    static GATE: RwLock<()> = RwLock::new(());
    let _closed = GATE.write();
    (0..STANDING).for_each(|_| drop(executor.spawn_blocking(|| drop(GATE.read()))));
    Ok(executor)
}

/// Any of tokio's threads may become one that serves, and only those park.
fn take_a_servers_name() {
    thread_local!(static IS_NAMED: Cell<bool> = const { Cell::new(false) });
    if !IS_NAMED.replace(true) {
        let _ = rustix::thread::set_name(c"serving");
    }
}

/// Runs work that touches a disk or a mount, which may hang, away from the threads that serve.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, outcome) = oneshot::channel();
    dispatch(Box::new(move || drop(sender.send(work())))).await;
    outcome.await?
}

async fn dispatch(work: Box<dyn FnOnce() + Send>) {
    let executor = Handle::current();
    if let Ok(place) = HANDY.try_acquire() {
        return drop(executor.spawn_blocking(move || (work(), place)));
    }
    // A thread that cannot be started takes its closure with it.
    let work = Arc::new(Mutex::new(Some((work, PASSING.acquire().await))));
    let run =
        move || work.lock().ok().and_then(|mut work| work.take()).map(|(work, _place)| work());
    let (own, within) = (run.clone(), executor.clone());
    let passing = std::thread::Builder::new().name("passing".into()).spawn(move || {
        let _entered = within.enter();
        own()
    });
    if passing.is_err() {
        executor.spawn_blocking(run);
    }
}
