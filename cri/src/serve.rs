//! `davit serve`: from start-up to the signal that ends it. Pods keep running after that.

use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use davit_linux::error::found;
use davit_linux::socket;
use rustix::fs::Mode;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Config;
use crate::node::Node;
use crate::{log, metrics, reload};

/// The daemon mostly waits. More threads would only cost memory on a large node.
const WORKERS: usize = 2;

pub fn serve(config: Config) -> Result<()> {
    rustix::process::umask(Mode::from(0o022));
    log::configure(&config);
    let executor =
        tokio::runtime::Builder::new_multi_thread().worker_threads(WORKERS).enable_all().build()?;
    let result = executor.block_on(run(config));
    // Work in flight is safe to abandon at any point: the next start finishes or undoes it.
    std::mem::forget(executor);
    result
}

async fn run(config: Config) -> Result<()> {
    let (mut terminate, mut interrupt, mut hangup) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
        signal(SignalKind::hangup())?,
    );
    let (path, mut metrics) = (config.listen.clone(), metrics::Server::default());
    let node = Node::open(config).await?;
    metrics.move_to(node.config().metrics_address, &node).await?;
    let listener = listen(&path).with_context(|| format!("listen on {}", path.display()))?;
    // Before the first CRI call is answered, since cAdvisor looks for its socket only once.
    crate::cadvisor::start(&node);
    crate::fault::report("systemd", "report readiness", crate::notify::ready());
    tracing::info!(version = env!("CARGO_PKG_VERSION"), socket = ?path, "serving");
    let reloads = async {
        while hangup.recv().await.is_some() {
            reload::reload(&node, &mut metrics).await;
        }
    };
    tokio::select! {
        () = crate::grpc::serve(tokio::net::UnixListener::from_std(listener)?, &node) => {}
        () = reloads => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping; pods keep running");
    crate::layout::remove_file(&path)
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
