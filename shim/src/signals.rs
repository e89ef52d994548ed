//! Waiting for a signal. tokio's own way keeps a channel for every signal that there is, which is a
//! tenth of a shim's memory.

use std::io;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tokio::net::unix::pipe;

/// The arrivals of one signal.
pub struct Arrivals(pipe::Receiver);

impl Arrivals {
    /// Call it before any thread starts, so that each inherits the signal blocked.
    pub fn of(signal: Signal) -> io::Result<Self> {
        let set = SigSet::from(signal);
        set.thread_block()?;
        let fd = SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        pipe::Receiver::from_owned_fd_unchecked(fd.into()).map(Self)
    }

    /// Several that come together count as one.
    pub async fn next(&self) -> io::Result<()> {
        let mut record = [0; size_of::<libc::signalfd_siginfo>()];
        loop {
            self.0.readable().await?;
            match self.0.try_read(&mut record) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read.map(drop),
            }
        }
    }
}
