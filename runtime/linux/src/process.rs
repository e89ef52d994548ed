//! Processes held by pidfd, and found again without mistaking a reused pid for them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions, WaitStatus};

use crate::signal::Signal;

/// One process, for as long as this value lives. Its descriptor turns readable at exit.
#[derive(Debug)]
pub struct Process {
    pid: Pid,
    pidfd: OwnedFd,
}

impl Process {
    /// Takes hold of a process whose pid cannot have been reused, such as an unreaped child.
    pub fn open(pid: i32) -> io::Result<Self> {
        let pid = Some(pid).filter(|pid| *pid > 0).and_then(Pid::from_raw).ok_or(Errno::SRCH)?;
        Ok(Self { pid, pidfd: rustix::process::pidfd_open(pid, PidfdFlags::empty())? })
    }

    /// Finds a process by its pid and [`Self::start_time`], unless it has exited.
    pub fn find(pid: i32, start_time: u64) -> io::Result<Option<Self>> {
        let open = Self::open(pid).and_then(|process| Ok((process.start_time()?, process)));
        match open {
            Ok((time, process)) => {
                Ok((time == start_time && !process.has_exited()).then_some(process))
            }
            // The last is for a pid that has gone to a thread.
            Err(error)
                if matches!(
                    Errno::from_io_error(&error),
                    Some(Errno::SRCH | Errno::NOENT | Errno::INVAL)
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Its pid in our namespace.
    pub fn pid(&self) -> i32 {
        self.pid.as_raw_nonzero().get()
    }

    /// Clock ticks from boot to its start. With the pid, that names it for the rest of this boot.
    pub fn start_time(&self) -> io::Result<u64> {
        let stat = std::fs::read(format!("/proc/{}/stat", self.pid()))?;
        // The command name stands in brackets, and may itself hold brackets and spaces.
        let fields = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
        let time = String::from_utf8_lossy(fields).split_whitespace().nth(19).map(str::parse);
        time.and_then(Result::ok).ok_or_else(|| io::Error::other("no start time in /proc"))
    }

    /// Sends a signal.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        signal.send(self)
    }

    /// Whether it has exited, reaped or not.
    pub fn has_exited(&self) -> bool {
        self.exits_within(Duration::ZERO)
    }

    /// Waits for its exit, and says whether that came in time.
    pub fn exits_within(&self, patience: Duration) -> bool {
        poll_until(self.as_fd(), PollFlags::IN, Instant::now() + patience).unwrap_or(false)
    }

    /// Resolves at its exit.
    #[cfg(feature = "async")]
    pub async fn exited(&self) {
        // A pidfd turns readable as a pipe does, and this is tokio's safe way to wait for that.
        let watch = async || {
            let copy = self.pidfd.try_clone()?;
            tokio::net::unix::pipe::Receiver::from_owned_fd_unchecked(copy)?.readable().await
        };
        // Running out of descriptors must not pass for a death.
        while watch().await.is_err() && !self.has_exited() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// How a child has ended, if it has. It is left to be reaped.
    pub fn ending(&self) -> io::Result<Option<Ending>> {
        let flags = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = rustix::process::waitid(WaitId::PidFd(self.as_fd()), flags)?;
        Ok(status.map(|status| match status.exit_status() {
            Some(code) => Ending::Exited(code),
            None => Ending::Killed(status.terminating_signal().unwrap_or(0)),
        }))
    }

    /// Waits for a child and returns its exit code, as [`exit_code`] gives it.
    pub fn reap(&self) -> io::Result<i32> {
        let wait = || rustix::process::waitid(WaitId::PidFd(self.as_fd()), WaitIdOptions::EXITED);
        let status = rustix::io::retry_on_intr(wait)?.ok_or(Errno::CHILD)?;
        Ok(status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or(0)))
    }
}

/// How a process has ended. It reads as the end of a sentence about that process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// With this code.
    Exited(i32),
    /// By this signal.
    Killed(i32),
}

impl Ending {
    /// Whether it exited with 0.
    pub fn is_success(self) -> bool {
        self == Self::Exited(0)
    }
}

impl std::fmt::Display for Ending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Exited(code) => write!(f, "exited with code {code}"),
            Self::Killed(signal) => write!(f, "was killed by signal {signal}"),
        }
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl AsRawFd for Process {
    fn as_raw_fd(&self) -> RawFd {
        self.pidfd.as_raw_fd()
    }
}

/// An exit code as shells report it: 128 plus the signal for a process that was killed.
pub fn exit_code(status: WaitStatus) -> i32 {
    status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or(0))
}

/// Waits for an event on a descriptor, and says whether it came before the deadline.
pub fn poll_until(fd: BorrowedFd<'_>, events: PollFlags, deadline: Instant) -> io::Result<bool> {
    let ready = rustix::io::retry_on_intr(|| {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
        rustix::event::poll(&mut [PollFd::new(&fd, events)], left.ok().as_ref())
    })?;
    Ok(ready > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_found_only_while_it_is_the_same_and_alive() {
        let mut child = std::process::Command::new("sleep").arg("100").spawn().unwrap();
        let process = Process::open(child.id().try_into().unwrap()).unwrap();
        let (pid, start) = (process.pid(), process.start_time().unwrap());
        assert!(Process::find(pid, start).unwrap().is_some());
        assert!(Process::find(pid, start + 1).unwrap().is_none());

        process.signal("RTMIN+1".parse().unwrap()).unwrap();
        assert!(process.exits_within(Duration::from_secs(60)));
        assert!(Process::find(pid, start).unwrap().is_none(), "a zombie counts as gone");
        assert_eq!(process.reap().unwrap(), 128 + 35);
        child.wait().unwrap_err();
    }
}
