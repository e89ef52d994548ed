//! A terminal from the container's own `/dev/pts`.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use davit_linux::mount;
use davit_rootdir::RootDir;
use rustix::fs::{self, FileType, OFlags, Uid};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};

use super::devices::is_device;
use crate::channel::{Channel, Request};
use crate::plan::process::Process;

const MULTIPLEXER: &str = "/dev/pts/ptmx";

/// Opens a terminal, sends its master to the runtime, and makes the other end our controlling
/// terminal and standard streams. Returns that end.
pub fn create(root: &RootDir, process: &Process, channel: &Channel) -> Result<OwnedFd> {
    let master = open_master(root).with_context(|| format!("open {MULTIPLEXER}"))?;
    pty::unlockpt(&master)?;
    let terminal = peer(&master)?;
    if let Some((ws_row, ws_col)) = process.console_size {
        tcsetwinsize(&master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?;
    }
    fs::fchown(&terminal, Some(Uid::from_raw(process.uid)), None)
        .context("give the terminal to the user")?;
    channel.ask(&Request::Console, Some(master.as_fd()))?;

    rustix::process::setsid()?;
    rustix::process::ioctl_tiocsctty(&terminal).context("set the controlling terminal")?;
    rustix::stdio::dup2_stdin(&terminal)?;
    rustix::stdio::dup2_stdout(&terminal)?;
    rustix::stdio::dup2_stderr(&terminal)?;
    Ok(terminal)
}

/// Makes the terminal the container's `/dev/console`.
pub fn bind(root: &RootDir, terminal: &OwnedFd) -> Result<()> {
    let point = mount_point(root)?;
    let bind = || mount::attach(mount::clone_tree(terminal, false)?, point);
    bind().context("bind the terminal to /dev/console")
}

pub fn mount_point(root: &RootDir) -> Result<OwnedFd> {
    root.ensure_file("/dev/console").context("create /dev/console")
}

/// Asking the master for its peer involves no path that the container could have replaced.
pub fn peer(master: &OwnedFd) -> Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    Ok(pty::ioctl_tiocgptpeer(master, flags)?)
}

fn open_master(root: &RootDir) -> Result<OwnedFd> {
    let checked = |fd: OwnedFd| {
        let real = fs::fstatfs(&fd)?.f_type == libc::DEVPTS_SUPER_MAGIC
            && is_device(&fs::fstat(&fd)?, FileType::CharacterDevice, fs::makedev(5, 2));
        ensure!(real, "it is not the terminal multiplexer");
        Ok(fd)
    };
    checked(root.resolve(MULTIPLEXER)?)?;
    checked(root.open_with(MULTIPLEXER, OFlags::RDWR | OFlags::NOCTTY)?)
}
