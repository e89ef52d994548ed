//! `checkpoint`: CRIU saves a container's processes.
//!
//! **To cancel it, send the runtime `SIGTERM` and wait for its exit.** CRIU's writes then fail, so
//! it takes its code out of the container and lets go. Once the runtime has exited, the container
//! runs or is paused as it was before, and the images are gone. A signal that comes after the
//! last image is written has no effect, and the exit code is 0.
//!
//! Never kill CRIU, which is in a session of its own: a process that holds its code would crash.
//! If the runtime is killed, CRIU finishes writing, finds nobody to confirm the dump and lets go
//! all the same. But the images stay, and until then it may still freeze a paused container again.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use davit_linux::{mount, spawn};
use davit_rootdir::RootDir;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Resource, Rlimit};

use crate::cli::Global;
use crate::config::Config;
use crate::criu::{self, Criu, Log, Program, rpc};
use crate::fork::{Child, Joins};
use crate::plan::Plan;
use crate::plan::mounts::Source;
use crate::state::{Container, Status};
use crate::{checkpoint, log, streams};

#[derive(Default)]
pub struct Options {
    pub criu: criu::Options,
    pub pre_dump: bool,
    /// The descriptor that is told when lazy pages can be fetched.
    pub status_fd: Option<i32>,
}

impl Options {
    fn keeps_container(&self) -> bool {
        self.pre_dump || self.criu.request.leave_running
    }
}

pub fn checkpoint(global: &Global, container: &Container, options: &Options) -> Result<()> {
    let status_fd = options.status_fd.map(spawn::inherit).transpose().context("--status-fd")?;
    let pid = check(container, options)?;
    let program = Program::find(global)?;
    let signals = catch_signals()?;
    let dir = options.criu.images();
    let (images, log) = (criu::open_dir(dir)?, options.criu.open_log("dump.log")?);
    check_parent(dir, options.criu.request.parent.as_deref())?;
    let before = names_in(dir)?;

    // A newer CRIU, or a container without such sockets, does without.
    let _answers = criu::socket_options::answer_as_before(&container.cgroup()?)
        .inspect_err(|error| log::warn(format!("cannot {error:#}")));
    let dump = || {
        let mut request = options.criu.request(&images, &log);
        describe(&mut request, container, pid, dir)?;
        let criu = start(program, pid, &request)?;
        criu.ask(if options.pre_dump { rpc::PRE_DUMP } else { rpc::DUMP }, request)?;
        follow(&criu, &log, &signals, status_fd)
    };
    if let Err(error) = dump() {
        for name in names_in(dir)?.difference(&before).filter(|name| *name != log.name) {
            let _ = std::fs::remove_file(dir.join(name));
        }
        return Err(error);
    }
    if options.keeps_container() { Ok(()) } else { container.destroy() }
}

/// Returns the container's pid.
fn check(container: &Container, options: &Options) -> Result<i32> {
    ensure!(
        options.status_fd.is_none() || options.criu.request.lazy_pages,
        "--status-fd needs --lazy-pages"
    );
    let status = container.status()?;
    let started = matches!(status, Status::Running | Status::Paused);
    let init = container.init()?.filter(|_| started);
    let init =
        init.with_context(|| format!("container cannot be checkpointed in {status} state"))?;
    ensure!(container.start_fifo()?.is_none(), "container cannot be checkpointed before its start");
    let cgroup = container.cgroup()?;
    if !options.criu.ignore_cgroups
        && cgroup.read("cgroup.procs")?.lines().count() < cgroup.pids()?.len()
    {
        let loss = "the container has made cgroups, which a restore will not make again";
        ensure!(options.keeps_container(), "{loss}; --manage-cgroups-mode ignore accepts that");
        log::warn(loss);
    }
    if container.record.annotations.contains_key("org.criu.config") {
        log::warn("ignoring the annotation org.criu.config: it could make CRIU run any program");
    }
    Ok(init.pid())
}

fn check_parent(images: &Path, parent: Option<&str>) -> Result<()> {
    let Some(parent) = parent.map(Path::new) else { return Ok(()) };
    ensure!(parent.is_relative(), "--parent-path must be relative to --image-path");
    let path = images.join(parent);
    ensure!(path.is_dir(), "invalid --parent-path: {} is not a directory", path.display());
    Ok(())
}

fn names_in(dir: &Path) -> Result<BTreeSet<OsString>> {
    let list = || std::fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect();
    let names: std::io::Result<_> = list();
    names.with_context(|| format!("list {}", dir.display()))
}

/// Tells CRIU where the container ends.
fn describe(request: &mut rpc::Options, container: &Container, pid: i32, dir: &Path) -> Result<()> {
    let record = &container.record;
    let plan = Plan::new(Config::load(&record.bundle)?, &record.bundle)?;
    request.pid = Some(pid);
    request.freeze_cgroup = Some(container.cgroup()?.path().to_string_lossy().into_owned());
    request.track_memory = request.parent.is_some();
    request.external_mounts = external_mounts(&plan, pid)?;
    if plan.namespaces.joined.iter().any(|(kind, _)| *kind == CloneFlags::CLONE_NEWPID) {
        let inode = std::fs::metadata(format!("/proc/{pid}/ns/pid"))?.ino();
        request.external.push(format!("pid[{inode}]:{}", checkpoint::SHARED_PIDS));
    }

    let names = if record.streams.is_empty() { &streams::pipes_of(pid) } else { &record.streams };
    request.external.extend(names.iter().filter(|name| name.starts_with("file[")).cloned());
    let path = dir.join(streams::FILE);
    std::fs::write(&path, serde_json::to_vec(names)?)
        .with_context(|| format!("write {}", path.display()))
}

/// All mounts but the root and those of the file systems that were made for the container. What
/// was bound is not the container's to save, even if it is a tmpfs.
fn external_mounts(plan: &Plan, pid: i32) -> Result<Vec<rpc::ExternalMount>> {
    let root = RootDir::open(format!("/proc/{pid}/root")).context("open the container's root")?;
    let mut own = BTreeSet::new();
    for mount in &plan.root.mounts {
        let Ok(top) = root.resolve(&mount.destination) else { continue };
        let device = rustix::fs::fstat(top)?.st_dev;
        match &mount.source {
            Source::Remount => {}
            Source::Filesystem { kind, .. } => own.extend([(device, kind.as_str())]),
            _ => own.retain(|(covering, _)| *covering != device),
        }
    }
    own.retain(|(_, kind)| ["proc", "sysfs", "devpts", "mqueue", "tmpfs"].contains(kind));
    let mut mounts = mount::table_of(pid)?;
    mounts.retain(|mount| mount.point != "/" && !own.contains(&(mount.device, &mount.kind)));
    let points: BTreeSet<_> = mounts.into_iter().map(|mount| mount.point).collect();
    Ok(points.into_iter().map(|point| rpc::ExternalMount { name: point.clone(), point }).collect())
}

fn catch_signals() -> Result<SignalFd> {
    let set = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT]);
    set.thread_block()?;
    Ok(SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

/// From inside the container's network namespace, CRIU takes that for given. It then blocks no
/// traffic but that of the connections that it saves, and does not mind a kernel that lacks some
/// protocol. Only a page server needs the host's network.
fn start(program: Program, pid: i32, request: &rpc::Options) -> Result<Criu> {
    let network = [(CloneFlags::CLONE_NEWNET, format!("/proc/{pid}/ns/net"))];
    let joins = Joins::open(if request.page_server.is_some() { &[] } else { &network[..] })?;
    let body = |channel: &_| program.exec(channel, &[]);
    let child = Child::start(&joins, CloneFlags::empty(), None, body)?;
    child.channel.next()?;
    program.greet(child.release()?)
}

/// How far a dump has come, which decides what a signal does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Writing,
    /// CRIU may be killing the container, which then lives only in the images.
    Ending,
    /// For `--lazy-pages`. CRIU has no code in the container any more.
    Serving,
}

/// Lets CRIU pass each stage, until it is done or a signal comes.
fn follow(criu: &Criu, log: &Log, signals: &SignalFd, mut status: Option<OwnedFd>) -> Result<()> {
    let mut phase = Phase::Writing;
    loop {
        if phase != Phase::Ending && is_signalled_first(signals, criu)? {
            interrupt(criu, phase);
            bail!("the checkpoint was cancelled by a signal");
        }
        let Some((notice, _)) = criu.next(log)? else { return Ok(()) };
        match notice.stage.as_str() {
            "post-dump" => phase = Phase::Ending,
            "status-ready" => phase = Phase::Serving,
            _ => {}
        }
        if let Some(fd) = status.take_if(|_| phase == Phase::Serving) {
            rustix::io::write(fd, &[0]).context("write to --status-fd")?;
        }
        criu.proceed()?;
    }
}

/// It fails only if CRIU has ended already.
fn interrupt(criu: &Criu, phase: Phase) {
    if phase == Phase::Serving {
        let _ = criu.process.signal(davit_linux::signal::Signal::KILL);
    } else {
        // CRIU knows no way to be interrupted, but it recovers from a full disk.
        let nothing = Rlimit { current: Some(0), maximum: Some(0) };
        let _ =
            rustix::process::prlimit(Pid::from_raw(criu.process.pid()), Resource::Fsize, nothing);
    }
}

fn is_signalled_first(signals: &SignalFd, criu: &Criu) -> Result<bool> {
    let mut watched = [PollFd::new(signals, PollFlags::IN), PollFd::new(criu, PollFlags::IN)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
    Ok(signals.read_signal()?.is_some())
}
