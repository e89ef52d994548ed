//! Signals by name or number, the real-time ones included.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::str::FromStr;

use anyhow::anyhow;

// The numbers that programs built on glibc mean, whichever C library we are built on.
const RTMIN: i32 = 34;
const RTMAX: i32 = 64;

/// A valid signal number, or 0, which only checks that the process exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal(i32);

impl Signal {
    /// `SIGKILL`.
    pub const KILL: Self = Self(libc::SIGKILL);
    /// `SIGTERM`.
    pub const TERM: Self = Self(libc::SIGTERM);
    /// `SIGHUP`.
    pub const HUP: Self = Self(libc::SIGHUP);

    /// The signal with this number, if there is one.
    pub fn from_number(number: i32) -> Option<Self> {
        (0..=RTMAX).contains(&number).then_some(Self(number))
    }

    /// The kernel's number for it.
    pub fn number(self) -> i32 {
        self.0
    }

    /// Sends it through a pidfd.
    #[allow(unsafe_code)]
    pub(crate) fn send(self, pidfd: impl AsFd) -> io::Result<()> {
        let fd = pidfd.as_fd().as_raw_fd();
        // SAFETY: the only pointer argument is null, which the call allows.
        let result = unsafe { libc::syscall(libc::SYS_pidfd_send_signal, fd, self.0, 0usize, 0) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

impl FromStr for Signal {
    type Err = anyhow::Error;

    /// Accepts `15`, `TERM`, `sigterm`, `SIGRTMIN+3` and `RTMAX-1`.
    fn from_str(text: &str) -> anyhow::Result<Self> {
        let upper = text.trim().to_ascii_uppercase();
        let number =
            upper.parse().ok().or_else(|| named(upper.strip_prefix("SIG").unwrap_or(&upper)));
        number.and_then(Self::from_number).ok_or_else(|| anyhow!("unknown signal {text:?}"))
    }
}

fn named(name: &str) -> Option<i32> {
    let offset = |text: &str| text.parse().ok().filter(|n| (0..=RTMAX - RTMIN).contains(n));
    match (name, name.split_at_checked(6)) {
        ("RTMIN", _) => Some(RTMIN),
        ("RTMAX", _) => Some(RTMAX),
        ("CLD", _) => Some(libc::SIGCHLD),
        ("IOT", _) => Some(libc::SIGABRT),
        ("POLL", _) => Some(libc::SIGIO),
        (_, Some(("RTMIN+", n))) => offset(n).map(|n| RTMIN + n),
        (_, Some(("RTMAX-", n))) => offset(n).map(|n| RTMAX - n),
        _ => format!("SIG{name}").parse::<nix::sys::signal::Signal>().ok().map(|s| s as i32),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_its_number() {
        for (text, number) in [("9", 9), ("term", 15), ("SIGRTMIN+3", 37), ("RTMAX-1", 63)] {
            assert_eq!(text.parse::<Signal>().unwrap().number(), number, "{text}");
        }
        for text in ["", "65", "-1", "SIGNOPE", "RTMIN+31", "RTMIN+-1", "RTMINé"] {
            assert!(text.parse::<Signal>().is_err(), "{text}");
        }
    }
}
