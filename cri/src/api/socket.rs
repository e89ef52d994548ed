//! Listening on a Unix socket.

use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use davit_linux::error::found;
use davit_linux::socket;
use rustix::fs::{Mode, OFlags};
use tokio::net::{UnixListener, UnixStream};

use crate::fault::report;
use crate::layout::remove_file;

/// A socket's file, which is removed when this is dropped.
pub struct SocketFile {
    path: PathBuf,
    /// Keeps its inode's number from being used again.
    file: OwnedFd,
}

impl Drop for SocketFile {
    /// A containerd that starts puts its own socket in place of ours, and that one must stay.
    fn drop(&mut self) {
        let identity = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
        if rustix::fs::lstat(&self.path).map(identity)
            == rustix::fs::fstat(&self.file).map(identity)
        {
            report(&self.path.to_string_lossy(), "remove the socket", remove_file(&self.path));
        }
    }
}

/// Binds a socket that only root can use, in place of a dead daemon's.
pub fn listen(path: &Path) -> Result<(UnixListener, SocketFile)> {
    path.parent().map(std::fs::create_dir_all).transpose()?;
    if let Some(existing) = found(path.symlink_metadata())? {
        ensure!(existing.file_type().is_socket(), "it exists and is not a socket");
        ensure!(!is_served(path), "another daemon is listening there");
        std::fs::remove_file(path)?;
    }
    let listener = socket::listen(path)?;
    listener.set_nonblocking(true)?;
    let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    Ok((UnixListener::from_std(listener)?, SocketFile { path: path.into(), file }))
}

pub async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) => tracing::warn!(%error, "cannot accept a connection"),
        }
        // Out of descriptors or memory, and no event says when there will be more.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// A killed daemon's socket stays open for an instant in any child that it was just starting.
fn is_served(path: &Path) -> bool {
    let stream = match socket::connect(path) {
        Ok(stream) => stream,
        // Any other failure may be that of a listener which is alive, but has a full queue.
        Err(error) => return !matches!(error.kind(), ConnectionRefused | NotFound),
    };
    let listener =
        nix::sys::socket::getsockopt(&stream, nix::sys::socket::sockopt::PeerCredentials);
    // Pid 0 is a process that our PID namespace cannot see.
    listener.is_ok_and(|peer| {
        peer.pid() == 0
            || davit_linux::process::Process::open(peer.pid())
                .is_ok_and(|process| !process.has_exited())
    })
}
