//! `davit serve`: from start-up to the signal that ends it. Pods keep running after that.

use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use davit_linux::error::found;
use davit_linux::socket;
use rustix::fs::Mode;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;

use crate::config::{Config, LogLevel};
use crate::node::Node;

/// The daemon mostly waits. More threads would only cost memory on a large node.
const WORKERS: usize = 2;

pub fn serve(config: Config) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "davit serve must run as root");
    rustix::process::umask(Mode::from(0o022));
    start_logging(config.log_level);
    let executor =
        tokio::runtime::Builder::new_multi_thread().worker_threads(WORKERS).enable_all().build()?;
    let result = executor.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let node = Node::open(config).await?;
        let path = &node.config.listen;
        let listener = listen(path).with_context(|| format!("listen on {}", path.display()))?;
        // Before the first CRI call is answered, since cAdvisor looks for its socket only once.
        crate::cadvisor::start(&node);
        crate::fault::report("systemd", "report readiness", crate::notify::ready());
        tracing::info!(version = env!("CARGO_PKG_VERSION"), socket = ?path, "serving");
        tokio::select! {
            () = crate::grpc::serve(tokio::net::UnixListener::from_std(listener)?, &node) => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping; pods keep running");
        crate::layout::remove_file(path)
    });
    // Work in flight is safe to abandon at any point: the next start finishes or undoes it.
    std::mem::forget(executor);
    result
}

fn start_logging(level: LogLevel) {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    use tracing_subscriber::prelude::*;
    let ours = tracing_subscriber::filter::Targets::new().with_target("davit", level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(ours).init();
}

/// Binds a socket that only root can use, in place of a dead daemon's.
pub fn listen(path: &Path) -> Result<UnixListener> {
    path.parent().map(std::fs::create_dir_all).transpose()?;
    if let Some(existing) = found(path.symlink_metadata())? {
        ensure!(existing.file_type().is_socket(), "it exists and is not a socket");
        ensure!(!is_served(path), "another daemon is listening there");
        std::fs::remove_file(path)?;
    }
    let listener = socket::listen(path)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// A killed daemon's socket stays open for an instant in any child that it was just starting.
fn is_served(path: &Path) -> bool {
    let Ok(stream) = socket::connect(path) else { return false };
    let listener =
        nix::sys::socket::getsockopt(&stream, nix::sys::socket::sockopt::PeerCredentials);
    // Pid 0 is a process that our PID namespace cannot see.
    listener.is_ok_and(|peer| {
        peer.pid() == 0
            || davit_linux::process::Process::open(peer.pid())
                .is_ok_and(|process| !process.has_exited())
    })
}
