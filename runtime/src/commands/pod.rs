//! `pod`, a hidden command: makes namespaces that outlive any one container, and starts the
//! program that will look after them.
//!
//! It does what a pause container does elsewhere. No process has to live in the namespaces, except
//! in a shared PID namespace, which dies with its first. Each is pinned at a path: by a bind mount,
//! or if it is among [`KEPT`] by a link to a descriptor of the keeper.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use davit_linux::cgroup::{Cgroup, Tree};
use davit_linux::spawn::{c_strings, own_environment};
use nix::sched::CloneFlags;
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};

use crate::channel::{Channel, Request};
use crate::cli::INTERFACE;
use crate::fork::{Child, Joins};
use crate::netlink::Netlink;
use crate::plan::namespaces::{IdMaps, KINDS};
use crate::plan::sysctl::Sysctl;
use crate::procfs::Proc;
use crate::{init, launch, sys};

/// The daemon kills a run that takes 60 s. This ends one whose daemon has gone, and with it the
/// children that still wait for an answer.
const DEADLINE_SECONDS: u32 = 70;

/// Every mount in the host's table slows the start of every container. These namespaces do without
/// one, as only the runtimes that the keeper starts enter them, so no link is used once it has gone.
const KEPT: CloneFlags = CloneFlags::CLONE_NEWIPC.union(CloneFlags::CLONE_NEWUTS);

/// Above the descriptors to which the keeper gives a meaning by their numbers.
const FIRST_KEPT_FD: i32 = 16;

/// The namespaces that the keeper must keep open, each with the path of its link.
type Kept<'a> = Vec<(&'a Path, OwnedFd)>;

#[derive(Default)]
pub struct Options {
    /// The namespaces to make, and the file at which to pin each.
    pub pins: Vec<(CloneFlags, PathBuf)>,
    /// A network namespace to use, in place of a new one.
    pub network: Option<PathBuf>,
    pub ids: IdMaps,
    pub hostname: Option<String>,
    pub sysctls: Vec<(String, String)>,
    /// The reaper's SELinux label, and that of its root.
    pub labels: Option<(String, String)>,
    /// Where the keeper and the reaper are born. Without it they stay in the caller's cgroup.
    pub cgroup: Option<PathBuf>,
    /// The keeper's path and arguments. It runs on the host, but in the pod's network namespace,
    /// and inherits our descriptors from 2 on. The reaper lives as long as it keeps descriptor 0 open.
    /// It gets more arguments, which tell it the version of our interface and what it must keep open.
    pub keeper: Vec<OsString>,
}

/// Prints the pid and start time of the keeper, and of the reaper if there is one, a line each.
/// Both are children of our caller.
pub fn pod(options: &Options) -> Result<()> {
    launch::protect_runtime()?;
    nix::unistd::alarm::set(DEADLINE_SECONDS);
    let new: CloneFlags = options.pins.iter().map(|(kind, _)| *kind).collect();
    let mut kinds = new;
    if let Some(path) = &options.network {
        super::host::join_network(path)?;
        kinds |= CloneFlags::CLONE_NEWNET;
    }
    let sysctls = options.sysctls.iter().map(|(key, value)| Sysctl::new(key, value, kinds));
    let sysctls: Vec<Sysctl> = sysctls.collect::<Result<_>>()?;
    let cgroup = options.cgroup.as_ref().map(|name| Tree::find()?.create(name)).transpose()?;
    let proc = Proc::open()?;
    let (lifeline, held_end) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;

    let furnish = || furnish(&proc, options, kinds, &sysctls);
    let (kept, reaper) = if KEPT.contains(new) {
        (make_in_passing(options, new, furnish)?, None)
    } else {
        make_around_holder(options, new, &proc, cgroup.as_ref(), &lifeline, furnish)?
    };
    let keeper = start_keeper(options, cgroup.as_ref(), &held_end, &kept)?;
    for (path, namespace) in &kept {
        let target = format!("/proc/{}/fd/{}", keeper.pid, namespace.as_raw_fd());
        std::os::unix::fs::symlink(target, path)
            .with_context(|| format!("create the link {}", path.display()))?;
    }
    let children: Vec<Child> = [keeper].into_iter().chain(reaper).collect();
    // They live on only if our caller can learn of them. Until the keeper is let go it stays in our
    // process group, so a caller that gives up can always find it.
    for Child { pid, .. } in &children {
        super::print(format_args!(
            "{pid} {}",
            davit_linux::process::Process::open(*pid)?.start_time()?
        ))?;
    }
    let keeper = &children[0].channel;
    keeper.next()?.context("killed before it could start the pod's keeper")?;
    keeper.answer(None)?;
    keeper.next()?;
    children.into_iter().try_for_each(|child| child.release().map(drop))
}

/// Most pods need only namespaces that we can enter and leave again, which spares a fork.
fn make_in_passing(
    options: &Options,
    new: CloneFlags,
    furnish: impl FnOnce() -> Result<()>,
) -> Result<Kept<'_>> {
    let left = KINDS.into_iter().filter(|(kind, _)| new.contains(*kind));
    let open = |(kind, name)| Ok((File::open(format!("/proc/self/ns/{name}"))?, kind));
    let homes: Vec<_> = left.map(open).collect::<Result<_>>()?;
    nix::sched::unshare(new).map_err(io::Error::from).context("create the pod's namespaces")?;
    furnish()?;
    let kept = pin("self", options)?;
    let returned = homes.into_iter().try_for_each(|(home, kind)| nix::sched::setns(home, kind));
    returned.map(|()| kept).context("leave the pod's namespaces")
}

/// The others are made with a first process. In a PID namespace it stays, and is returned.
fn make_around_holder<'a>(
    options: &'a Options,
    new: CloneFlags,
    proc: &Proc,
    cgroup: Option<&Cgroup>,
    lifeline: &OwnedFd,
    furnish: impl FnOnce() -> Result<()>,
) -> Result<(Kept<'a>, Option<Child>)> {
    let reaps = new.contains(CloneFlags::CLONE_NEWPID);
    let (flags, home) = if reaps { (new | CloneFlags::CLONE_PARENT, cgroup) } else { (new, None) };
    let holder = Child::start(&Joins::default(), flags, home.map(AsFd::as_fd), |channel| {
        rustix::stdio::dup2_stdin(lifeline)?;
        hold(channel, options, new, furnish)
    })?;
    loop {
        match holder.channel.next()?.context("killed while making the namespaces")?.0 {
            Request::Begin => crate::rootless::map_ids(proc, holder.pid, &options.ids)?,
            Request::Ready => break,
            other => bail!("unexpected request {other:?}"),
        }
        holder.channel.answer(None)?;
    }
    let kept = pin(holder.pid, options)?;
    if reaps {
        become_reaper(&holder)?;
    }
    Ok((kept, reaps.then_some(holder)))
}

/// Sets up the namespaces that this process is in, of which `kinds` are the pod's.
fn furnish(proc: &Proc, options: &Options, kinds: CloneFlags, sysctls: &[Sysctl]) -> Result<()> {
    if kinds.contains(CloneFlags::CLONE_NEWNET) {
        Netlink::open()?.raise_loopback()?;
    }
    if let Some(name) =
        options.hostname.as_ref().filter(|_| kinds.contains(CloneFlags::CLONE_NEWUTS))
    {
        rustix::system::sethostname(name.as_bytes())
            .with_context(|| format!("set the hostname {name:?}"))?;
    }
    proc.set_sysctls(sysctls)
}

/// The first process in the new namespaces.
fn hold(
    channel: &Channel,
    options: &Options,
    new: CloneFlags,
    furnish: impl FnOnce() -> Result<()>,
) -> Result<Infallible> {
    let program = File::open("/proc/self/exe")?;
    if new.contains(CloneFlags::CLONE_NEWUSER) {
        channel.ask(&Request::Begin, None)?;
        init::become_root()?;
    }
    furnish()?;
    channel.ask(&Request::Ready, None)?;

    // Only a reaper gets an answer. A fresh start rids it of arguments that describe the host.
    rustix::stdio::dup2_stderr(channel)?;
    let labels = options.labels.iter().flat_map(|(process, root)| [&**process, root]);
    let args = ["davit-runtime", "reaper"].into_iter().chain(labels).map(OsString::from);
    let Err(error) = nix::unistd::fexecve(program, &c_strings(&Vec::from_iter(args))?, &[c""; 0]);
    Err(error).context("start the reaper")
}

/// Lets the holder go on, and waits until it is confined and has hung up. Silence is no success:
/// a seccomp filter that the node runs under may kill it without a word.
fn become_reaper(holder: &Child) -> Result<()> {
    holder.channel.answer(None)?;
    let confined = matches!(holder.channel.next()?, Some((Request::Parked, _)));
    ensure!(confined, "the pod's reaper was killed before it could confine itself");
    holder.channel.next().map(drop)
}

/// `process` is a pid or `self`.
fn pin(process: impl Display, options: &Options) -> Result<Kept<'_>> {
    let mut kept = Vec::new();
    for (kind, name) in KINDS {
        for (_, path) in options.pins.iter().filter(|(pinned, _)| *pinned == kind) {
            let namespace = format!("/proc/{process}/ns/{name}");
            let mut pin = || -> io::Result<()> {
                if KEPT.contains(kind) {
                    let open = fcntl_dupfd_cloexec(File::open(&namespace)?, FIRST_KEPT_FD)?;
                    kept.push((path.as_path(), open));
                    return Ok(());
                }
                File::create(path)?;
                Ok(rustix::mount::mount_bind(&namespace, path)?)
            };
            pin().with_context(|| format!("pin the {name} namespace at {}", path.display()))?;
        }
    }
    Ok(kept)
}

/// It waits for an answer before it runs its program.
fn start_keeper(
    options: &Options,
    cgroup: Option<&Cgroup>,
    lifeline: &OwnedFd,
    kept: &Kept<'_>,
) -> Result<Child> {
    ensure!(!options.keeper.is_empty(), "no program was given");
    let mut args = options.keeper.clone();
    args.push(format!("--runtime-interface={INTERFACE}").into());
    args.extend(kept.iter().map(|(_, fd)| format!("--keep={}", fd.as_raw_fd()).into()));
    let args = c_strings(&args)?;
    let env = c_strings(&own_environment())?;
    let program = &args[0];
    let network = options.pins.iter().find(|(kind, _)| *kind == CloneFlags::CLONE_NEWNET);
    Child::start(&Joins::default(), CloneFlags::CLONE_PARENT, cgroup.map(AsFd::as_fd), |channel| {
        if let Some((kind, path)) = network {
            nix::sched::setns(File::open(path)?, *kind)?;
        }
        rustix::process::chdir("/")?;
        rustix::stdio::dup2_stdin(lifeline)?;
        rustix::stdio::dup2_stdout(io::stderr())?;
        kept.iter().try_for_each(|(_, fd)| fcntl_setfd(fd, FdFlags::empty()))?;
        sys::reset_signals()?;
        channel.ask(&Request::Ready, None)?;
        let Err(error) = nix::unistd::execve(program, &args, &env);
        Err(io::Error::from(error)).with_context(|| format!("run {program:?}"))
    })
}
