//! The conversation between a forked child and the runtime outside. The child asks, one thing at
//! a time, and the runtime answers. The socket closes at `execve`, which is how success shows.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, bail, ensure};
use davit_linux::socket;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::sys;

/// Room for the longest failure message, escaped.
const MAX_MESSAGE: usize = 16 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Give me my scope, my id mappings and my network devices.
    Begin,
    /// Open the source of the mount with this index, which I may have no right to reach.
    Source(usize),
    /// Here is the mount with this index. Map its ids, which only the host's root may do.
    MapIds(usize),
    /// Here is a file system whose root belongs to the host's root. Give it the SELinux mount label.
    Label,
    /// The mounts are made: run the hooks that belong outside.
    Hooks,
    /// Here is my terminal's master.
    Console,
    /// Here is my seccomp listener.
    Listener,
    /// I am about to give up my privileges: do whatever else is needed from outside.
    Ready,
    /// I am waiting: for `start`, or as a confined reaper for the end of my pod. Not answered.
    Parked,
    /// I was held, and have lived to be let go. Not answered.
    Released,
    /// The process that I forked for you has this pid. Not answered.
    Forked(i32),
    /// I am giving up, for this reason. Not answered.
    Failed(String),
}

pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> Result<(Self, Self)> {
        let pair = rustix::net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        );
        let (one, other) = pair.context("create a socket pair")?;
        Ok((Self(one), Self(other)))
    }

    /// Sends a request and waits for the answer, which may carry a descriptor.
    pub fn ask(&self, request: &Request, fd: Option<BorrowedFd<'_>>) -> Result<Option<OwnedFd>> {
        socket::send(self, &serde_json::to_vec(request)?, fd.as_slice())?;
        let (length, mut fds) = socket::receive(self, &mut [0])?;
        ensure!(length > 0, "the runtime has gone");
        Ok(fds.pop())
    }

    /// Sends a request that has no answer. It uses plain `write`, which seccomp profiles allow.
    pub fn tell(&self, request: &Request) -> Result<()> {
        rustix::io::write(self, &serde_json::to_vec(request)?)?;
        Ok(())
    }

    /// Reports the error and ends the child.
    pub fn fail(&self, error: &anyhow::Error) -> ! {
        let message: String =
            davit_linux::error::describe(error).chars().take(MAX_MESSAGE / 8).collect();
        // After `create` has returned, only the container's own standard error is left to tell.
        if self.tell(&Request::Failed(message.clone())).is_err() {
            let _ = rustix::io::write(std::io::stderr(), format!("{message}\n").as_bytes());
        }
        sys::exit(1)
    }

    /// The child's next request, or `None` once it has run its program or died.
    pub fn next(&self) -> Result<Option<(Request, Option<OwnedFd>)>> {
        let mut buffer = vec![0; MAX_MESSAGE];
        let (length, mut fds) = match socket::receive(self, &mut buffer) {
            Ok((0, _)) => return Ok(None),
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => return Ok(None),
            result => result?,
        };
        match serde_json::from_slice(&buffer[..length])? {
            Request::Failed(message) => bail!(message),
            request => Ok(Some((request, fds.pop()))),
        }
    }

    /// Lets the child go on. If it has died meanwhile, [`Self::next`] will show that.
    pub fn answer(&self, fd: Option<OwnedFd>) -> Result<()> {
        match socket::send(self, b".", fd.as_ref().map(AsFd::as_fd).as_slice()) {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0
    }
}
