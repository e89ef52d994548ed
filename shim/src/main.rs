//! `davit-shim`: the parent of one pod's containers.
//!
//! It owns what must outlive the daemon: the containers' standard streams, their logs and their
//! exit statuses. It has one place where children are reaped, and one thread, apart from those that
//! only write a log. The daemon ends it, once the pod's containers have gone, by killing its cgroup.

mod command;
mod container;
mod family;
mod first;
mod guest;
mod heap;
mod hold;
mod log;
mod oom;
mod output;
mod pod;
mod reaper;
mod runtime;
mod service;
mod session;
mod signals;
mod spare;

use std::os::unix::net::UnixListener;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use davit_linux::spawn::{inherit, path_of};
use davit_proto::shim::{CONTROL_FD, HOST_NETWORK_FD, RUNTIME_FD, SESSIONS_FD};
use davit_proto::shim::{HOLD, PROCEED, RESTORE, SERVICE, START_IN_SCOPE, START_SANDBOX};
use nix::sys::signal::Signal;

const ABOUT: &str =
    "davit-shim holds one pod's containers. `davit serve` starts it; it is not run by hand.";

fn main() -> ExitCode {
    // Otherwise the first argument is the pod's id, which is there only to be seen in `ps`.
    match std::env::args_os().nth(1).unwrap_or("--help".into()).to_str() {
        Some("--version") => {
            println!(
                "davit-shim {}\nprotocols: {SERVICE} {START_IN_SCOPE} {HOLD} {PROCEED} {RESTORE} \
                 {START_SANDBOX}",
                env!("CARGO_PKG_VERSION")
            )
        }
        Some("--help" | "-h") => println!("{ABOUT}"),
        _ => {
            if let Err(error) = serve() {
                eprintln!("davit-shim: {}", davit_linux::error::describe(&error));
                return ExitCode::FAILURE;
            }
        }
    }
    ExitCode::SUCCESS
}

fn serve() -> Result<()> {
    let (control, sessions) = (inherit(CONTROL_FD).context(ABOUT)?, inherit(SESSIONS_FD)?);
    let own_runtime = inherit(RUNTIME_FD)?;
    // An older daemon sends none, but may have inherited something else under that number.
    let host_network = inherit(HOST_NETWORK_FD).ok().filter(|fd| {
        rustix::fs::readlink(path_of(fd), []).is_ok_and(|link| link.as_bytes().starts_with(b"net:"))
    });
    // Namespaces of the pod, which its containers reach through our entries in `/proc`.
    let _namespaces = told("--keep=").map(inherit).collect::<Result<Vec<_>, _>>()?;
    // Out of the daemon's process group, so that what ends the daemon does not end pods.
    rustix::process::setsid().context("start a session")?;

    heap::tune();
    let executor = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_io_events_per_tick(32)
        .build()?;
    log::note_lasting_descriptors()?;
    executor.block_on(async {
        // At shutdown systemd sends SIGTERM to the whole pod. Ending at once would have the
        // containers killed in the middle of their own shutdown.
        let terminate = signals::Arrivals::of(Signal::SIGTERM)?;
        spare::refill();
        let runtime = runtime::Runtime::new(own_runtime, host_network, reaper::Reaper::start()?);
        let pod = Arc::new(pod::Pod::new(runtime));
        let _server = service::serve(UnixListener::from(control), &pod).await?;
        let ending = async {
            terminate.next().await?;
            pod.all_exited().await;
            Ok(())
        };
        tokio::select! {
            Err(error) = session::serve(UnixListener::from(sessions), &pod) => Err(error),
            ended = ending => ended,
        }
    })
}

/// The values that the runtime which started us has put in our arguments, after this prefix.
fn told<T: std::str::FromStr>(prefix: &str) -> impl Iterator<Item = T> {
    std::env::args_os().filter_map(move |arg| arg.to_str()?.strip_prefix(prefix)?.parse().ok())
}

/// Panics abort, so a lock is never poisoned. Only a log's is shared by two threads. The others
/// exist because ttrpc wants its handlers to be `Sync`.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
