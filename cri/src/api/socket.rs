//! Listening on a Unix socket.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Result, ensure};
use davit_linux::error::found;
use davit_linux::socket;
use tokio::net::UnixListener;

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
    Ok(UnixListener::from_std(listener)?)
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
