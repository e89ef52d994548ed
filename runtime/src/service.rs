//! Running a container as a systemd service: the sockets that systemd listens on for it, and its
//! word that it is ready. Both work as with runc.

use std::ffi::{CString, OsString};
use std::fs::{File, Permissions};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use davit_linux::process::{Process, poll_until};
use davit_linux::socket;
use davit_linux::spawn::path_of;
use rustix::event::{PollFd, PollFlags};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::plan::Plan;
use crate::plan::mounts::Mount;

/// The directory of the container's socket, in its state and under its `/run`.
const DIRECTORY: &str = "notify";
const SOCKET: &str = "notify.sock";

/// How long systemd gets to take note of the container's pid before we exit.
const PATIENCE: Duration = Duration::from_secs(30);

/// How many descriptors after standard error systemd has passed to this very process.
pub fn listen_fds() -> u32 {
    let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
    number("LISTEN_FDS").filter(|_| number("LISTEN_PID") == Some(std::process::id())).unwrap_or(0)
}

fn systemds_socket() -> Option<OsString> {
    std::env::var_os("NOTIFY_SOCKET").filter(|address| !address.is_empty())
}

/// Tells the container what systemd has told us. `state` will be its directory.
pub fn add_to(plan: &mut Plan, state: &Path) -> Result<()> {
    let mut variables = Vec::new();
    if let count @ 1.. = listen_fds() {
        variables.extend([("LISTEN_FDS=", count.to_string()), ("LISTEN_PID=", "1".into())]);
    }
    if systemds_socket().is_some() {
        let inside = Path::new("/run").join(DIRECTORY);
        variables.push(("NOTIFY_SOCKET=", inside.join(SOCKET).display().to_string()));
        plan.root.mounts.push(Mount::read_only_bind(state.join(DIRECTORY), inside));
    }
    for (key, value) in variables {
        plan.process.env.retain(|entry| !entry.as_bytes().starts_with(key.as_bytes()));
        plan.process.env.push(CString::new(format!("{key}{value}"))?);
    }
    Ok(())
}

/// Makes the source of the mount that [`add_to`] has planned.
pub fn prepare(state: &Path) -> Result<()> {
    let dir = state.join(DIRECTORY);
    let create = |_| {
        std::fs::create_dir(&dir)?;
        std::fs::set_permissions(&dir, Permissions::from_mode(0o755))
    };
    systemds_socket().map_or(Ok(()), create).with_context(|| format!("create {}", dir.display()))
}

/// The socket on which a container says that it is ready. Nothing else that it says reaches systemd.
pub struct Readiness {
    socket: UnixDatagram,
    systemd: OsString,
}

impl Readiness {
    /// `None` unless systemd waits for us, and the container was made with a way to reach us.
    pub fn listen(state: &Path) -> Result<Option<Self>> {
        let dir = state.join(DIRECTORY);
        let Some(systemd) = systemds_socket().filter(|_| dir.exists()) else { return Ok(None) };
        let bind = || {
            // An address holds only 107 bytes.
            let dir = File::open(&dir)?;
            let path = path_of(&dir).join(SOCKET);
            let socket = UnixDatagram::bind(&path)?;
            socket.set_nonblocking(true)?;
            std::fs::set_permissions(path, Permissions::from_mode(0o777)).map(|()| socket)
        };
        Ok(Some(Self { socket: bind().context("create the container's NOTIFY_SOCKET")?, systemd }))
    }

    /// Waits until the process has said that it is ready, or has exited. It becomes the service's
    /// main process, since we are about to exit.
    pub fn wait_for(&self, process: &Process) -> Result<()> {
        loop {
            let exited = process.has_exited();
            if self.relay(process.pid())? || exited {
                return Ok(());
            }
            let mut watched =
                [PollFd::new(process, PollFlags::IN), PollFd::new(self, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
        }
    }

    /// Reads what is waiting, and returns whether the container has said that it is ready.
    pub fn relay(&self, main_pid: i32) -> Result<bool> {
        let mut message = [0; 4096];
        while let Ok(length) = self.socket.recv(&mut message) {
            if message[..length].split(|byte| *byte == b'\n').any(|line| line == b"READY=1") {
                let told = self.tell_systemd(main_pid).map(|()| true);
                return told.with_context(|| format!("notify {}", self.systemd.display()));
            }
        }
        Ok(false)
    }

    fn tell_systemd(&self, main_pid: i32) -> std::io::Result<()> {
        let client = UnixDatagram::unbound()?;
        client.connect_addr(&match self.systemd.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name)?,
            None => SocketAddr::from_pathname(&self.systemd)?,
        })?;
        client.send(b"READY=1\n")?;
        client.send(format!("MAINPID={main_pid}\n").as_bytes())?;
        // systemd closes the pipe once it has read all that came before.
        let (closed, barrier) = pipe_with(PipeFlags::CLOEXEC)?;
        socket::send(&client, b"BARRIER=1", &[barrier.as_fd()])?;
        drop(barrier);
        poll_until(closed.as_fd(), PollFlags::HUP, Instant::now() + PATIENCE).map(drop)
    }
}

impl AsFd for Readiness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
