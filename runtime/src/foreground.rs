//! Staying with a process: passing signals on, and joining its terminal to ours.

use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, OutputModes, Termios};

use crate::service::Readiness;

pub struct Foreground {
    signals: SignalFd,
    terminal: Option<Terminal>,
}

struct Terminal {
    master: OwnedFd,
    /// Our own terminal's settings, put back at the end.
    saved: Option<Termios>,
    /// Input that the process has not taken yet.
    pending: Vec<u8>,
    input_open: bool,
    output_open: bool,
}

impl Foreground {
    /// Starts collecting signals, so that none that comes during set-up is lost.
    pub fn new() -> Result<Self> {
        SigSet::all().thread_block()?;
        let signals =
            SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { signals, terminal: None })
    }

    pub fn adopt_terminal(&mut self, master: OwnedFd) -> Result<()> {
        rustix::io::ioctl_fionbio(&master, true)?;
        let saved = termios::tcgetattr(stdin()).ok();
        // Only a raw terminal needs its lines to end in a carriage return. A file or pipe does not.
        let to_raw_terminal = saved.is_some() && termios::isatty(stdout());
        if !to_raw_terminal {
            let mut inner = termios::tcgetattr(&master)?;
            inner.output_modes -= OutputModes::ONLCR;
            termios::tcsetattr(&master, OptionalActions::Now, &inner)?;
        }
        if let Some(saved) = &saved {
            let mut raw = saved.clone();
            raw.make_raw();
            if !to_raw_terminal {
                raw.output_modes = saved.output_modes;
            }
            termios::tcsetattr(stdin(), OptionalActions::Now, &raw)
                .context("put the terminal in raw mode")?;
        }
        let terminal =
            Terminal { master, saved, pending: Vec::new(), input_open: true, output_open: true };
        self.terminal.insert(terminal).copy_size();
        Ok(())
    }

    /// Returns the process's exit code.
    pub fn attend(mut self, process: &Process, mut readiness: Option<Readiness>) -> Result<u8> {
        let own_pid = std::process::id().cast_signed();
        while !process.has_exited() {
            let mut watched = vec![
                PollFd::new(process, PollFlags::IN),
                PollFd::new(&self.signals, PollFlags::IN),
            ];
            watched.extend(self.terminal.iter().flat_map(Terminal::watched));
            watched.extend(readiness.iter().map(|socket| PollFd::new(socket, PollFlags::IN)));
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
            self.forward_signals(process)?;
            if let Some(Err(error)) = readiness.as_ref().map(|socket| socket.relay(own_pid)) {
                crate::log::warn(davit_linux::error::describe(&error));
                readiness = None;
            }
            if let Some(terminal) = &mut self.terminal {
                terminal.copy_input();
                terminal.copy_output();
            }
        }
        while self.terminal.as_mut().is_some_and(Terminal::copy_output) {}
        Ok(process.reap()?.try_into()?)
    }

    fn forward_signals(&self, process: &Process) -> Result<()> {
        while let Some(info) = self.signals.read_signal()? {
            match (info.ssi_signo.cast_signed(), &self.terminal) {
                (libc::SIGCHLD | libc::SIGPIPE, _) => {}
                (libc::SIGWINCH, Some(terminal)) => terminal.copy_size(),
                // It may have exited this instant.
                (number, _) => {
                    drop(Signal::from_number(number).map(|signal| process.signal(signal)))
                }
            }
        }
        Ok(())
    }
}

impl Terminal {
    fn watched(&self) -> Vec<PollFd<'_>> {
        let mut watched = Vec::new();
        if self.output_open {
            let writable =
                if self.pending.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
            watched.push(PollFd::new(&self.master, PollFlags::IN | writable));
        }
        if self.input_open && self.pending.is_empty() {
            watched.push(PollFd::from_borrowed_fd(stdin(), PollFlags::IN));
        }
        watched
    }

    fn copy_size(&self) {
        let of_stream =
            [stdin(), stdout(), stderr()].into_iter().find_map(|fd| termios::tcgetwinsize(fd).ok());
        let of_session = || termios::tcgetwinsize(std::fs::File::open("/dev/tty").ok()?).ok();
        if let Some(size) = of_stream.or_else(of_session) {
            let _ = termios::tcsetwinsize(&self.master, size);
        }
    }

    fn copy_input(&mut self) {
        let readable =
            || davit_linux::process::poll_until(stdin(), PollFlags::IN, std::time::Instant::now());
        if self.input_open && self.pending.is_empty() && readable().unwrap_or(false) {
            let mut buffer = [0; 4096];
            let length = rustix::io::read(stdin(), &mut buffer).unwrap_or(0);
            self.pending.extend(&buffer[..length]);
            self.input_open = length > 0;
        }
        if let Ok(length) = rustix::io::write(&self.master, &self.pending) {
            self.pending.drain(..length);
        }
    }

    /// Returns whether there was any.
    fn copy_output(&mut self) -> bool {
        let mut buffer = [0; 4096];
        match rustix::io::read(self.master.as_fd(), &mut buffer) {
            Ok(length @ 1..) => {
                let mut out = std::io::stdout();
                let _ = out.write_all(&buffer[..length]).and_then(|()| out.flush());
                return true;
            }
            Err(Errno::AGAIN) => {}
            _ => self.output_open = false,
        }
        false
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if let Some(saved) = &self.saved {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Drain, saved);
        }
    }
}
