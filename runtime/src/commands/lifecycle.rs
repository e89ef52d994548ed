//! `start`, `kill`, `pause`, `resume` and `delete`.

use anyhow::{Context, Result, bail, ensure};
use davit_linux::cgroup::Cgroup;
use davit_linux::error::found;
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use rustix::event::{PollFd, PollFlags};

use crate::cli::Global;
use crate::hooks::Stage;
use crate::service::Readiness;
use crate::state::{Container, Id, Status};
use crate::sys;

pub fn start(container: &Container) -> Result<()> {
    let fifo = match (container.status()?, container.start_fifo()?) {
        (Status::Created, Some(fifo)) => fifo,
        (Status::Stopped, _) => bail!("cannot start a container that has stopped"),
        (Status::Created | Status::Running, _) => {
            bail!("cannot start an already running container")
        }
        (status, _) => bail!("cannot start a container in the {status} state"),
    };
    let readiness = Readiness::listen(&container.dir)?;
    rustix::io::write(&fifo, b".").context("wake the container's process")?;
    // The FIFO reports an error once its reader has closed it, at execve or exit.
    rustix::io::retry_on_intr(|| {
        rustix::event::poll(&mut [PollFd::new(&fifo, PollFlags::ERR)], None)
    })?;
    container
        .run_hooks(Stage::Poststart, Status::Running)
        .inspect_err(|_| drop(container.destroy()))?;
    let Some(readiness) = readiness else { return Ok(()) };
    container.init()?.map_or(Ok(()), |init| readiness.wait_for(&init))
}

pub fn kill(container: &Container, signal: Signal, all: bool) -> Result<()> {
    let init = container.init()?;
    ensure!(
        all || init.is_some()
            || (signal == Signal::KILL && container.cgroup().is_ok_and(|c| c.is_populated())),
        "container not running"
    );
    match (container.cgroup(), init) {
        // In a shared PID namespace the other processes would outlive the first.
        (Ok(cgroup), init) if signal == Signal::KILL => {
            let killed = cgroup.kill();
            // The first may have left the cgroup.
            init.map(|init| init.signal(signal));
            killed
        }
        (Ok(cgroup), _) if all => {
            // So many at a time, as each takes a descriptor.
            cgroup.pids()?.chunks(256).try_for_each(|pids| signal_members(&cgroup, pids, signal))
        }
        (_, Some(init)) => init.signal(signal).context("signal the container"),
        (_, None) => Ok(()),
    }
}

fn signal_members(cgroup: &Cgroup, pids: &[i32], signal: Signal) -> Result<()> {
    let mut processes = Vec::new();
    for pid in pids {
        match Process::open(*pid) {
            Err(error) if !sys::is_shortage(&error) => {}
            opened => processes.push(opened.with_context(|| format!("signal process {pid}"))?),
        }
    }
    // Listed again, since a pid may have gone to a stranger before we took hold of it.
    let members = cgroup.pids()?;
    processes.retain(|process| members.binary_search(&process.pid()).is_ok());
    processes.iter().for_each(|process| drop(process.signal(signal)));
    Ok(())
}

pub fn pause(container: &Container) -> Result<()> {
    let status = container.status()?;
    ensure!(
        matches!(status, Status::Running | Status::Created),
        "container not running: it is {status}"
    );
    container.cgroup()?.set_frozen(true)
}

pub fn resume(container: &Container) -> Result<()> {
    ensure!(container.status()? == Status::Paused, "container not paused");
    container.cgroup()?.set_frozen(false)
}

pub fn delete(global: &Global, id: &Id, force: bool) -> Result<()> {
    let Some(container) = Container::find(&global.root, id)? else {
        // A `create` that was killed early leaves a directory without a record.
        found(std::fs::remove_dir_all(global.root.join(&**id)))?;
        ensure!(force, "container does not exist: {}", &**id);
        return Ok(());
    };
    let status = container.status()?;
    ensure!(
        force || matches!(status, Status::Stopped | Status::Created),
        "cannot delete container {} that is not stopped: {status}",
        &**id
    );
    container.destroy()
}
