//! A pod's network namespace, which a bind mount keeps alive.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};
use rustix::mount::{MountFlags, MountPropagationFlags as Propagation};
use tokio::net::{TcpSocket, TcpStream};

use crate::{layout, task};

pub fn create(pin: &Path) -> Result<()> {
    let create = || {
        unshare(CloneFlags::CLONE_NEWNET)?;
        File::create(pin)?;
        Ok(rustix::mount::mount_bind("/proc/thread-self/ns/net", pin)?)
    };
    task::on_own_thread(create).with_context(|| format!("create the namespace {}", pin.display()))
}

pub fn remove(pin: &Path) -> Result<()> {
    davit_linux::mount::detach(pin)?;
    layout::remove_file(pin)
}

/// Plugins pass the path on to agents in containers, which mount the host's `/var/run/netns` there,
/// and in whose images `/run/netns` is another place.
pub fn as_plugins_know_it(pin: &Path) -> PathBuf {
    let is_link = std::fs::canonicalize("/var/run").is_ok_and(|target| target == Path::new("/run"));
    match pin.strip_prefix("/run") {
        Ok(rest) if is_link => Path::new("/var/run").join(rest),
        _ => pin.into(),
    }
}

/// Makes the directory of network namespaces a shared mount, as `ip netns` does on first use.
/// If `ip` did so later, its recursive bind would hide our pins beneath copies of them.
///
/// A bind is a peer of `/run`, where each pin then shows a second time and slows every container's
/// start. So a directory that has nothing to hide gets a file system of its own.
pub fn prepare_directory(pin: &Path) -> Result<()> {
    static ONCE: std::sync::Mutex<bool> = std::sync::Mutex::new(false);
    let mut prepared = task::lock(&ONCE);
    let Some(dir) = pin.parent().filter(|_| !*prepared) else { return Ok(()) };
    std::fs::create_dir_all(dir)?;
    let share = || rustix::mount::mount_change(dir, Propagation::SHARED | Propagation::REC);
    let mount = || match layout::entries(dir).next() {
        Some(_) => rustix::mount::mount_bind_recursive(dir, dir),
        None => {
            let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            rustix::mount::mount("netns", dir, "tmpfs", flags, c"mode=755")
        }
    };
    share()
        .or_else(|_| mount().and_then(|()| share()))
        .with_context(|| format!("share {}", dir.display()))?;
    *prepared = true;
    Ok(())
}

/// Dials the loopback of a namespace, or of the host, over IPv4 and then IPv6.
pub async fn dial(pin: Option<&Path>, port: u16) -> io::Result<TcpStream> {
    // A socket stays in the namespace in which it was made, whichever thread then uses it.
    let pin = pin.map(Path::to_owned);
    let make = || {
        if let Some(pin) = pin {
            setns(File::open(pin)?, CloneFlags::CLONE_NEWNET)?;
        }
        Ok((TcpSocket::new_v4()?, TcpSocket::new_v6()))
    };
    let (v4, v6) = task::blocking(|| task::on_own_thread(make))
        .await
        .map_err(|error| io::Error::other(format!("enter the pod's network: {error:#}")))?;
    match v4.connect((Ipv4Addr::LOCALHOST, port).into()).await {
        Ok(stream) => Ok(stream),
        Err(error) => {
            async { v6?.connect((Ipv6Addr::LOCALHOST, port).into()).await }.await.map_err(|_| error)
        }
    }
}
