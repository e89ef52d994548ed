//! Forking a child into its namespaces and its cgroup.

use std::convert::Infallible;
use std::fs::{File, Metadata};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use rustix::process::{Pid, WaitOptions, kill_process, waitpid};

use crate::channel::{Channel, Request};
use crate::plan::namespaces::{CLONE_NEWTIME, IdMaps, KINDS};
use crate::procfs::Proc;
use crate::rootless::{self, is_rootless};
use crate::sys;

/// Existing namespaces to enter. Each is reached by its own file, or by the pidfd of a member.
#[derive(Default)]
pub struct Joins(Vec<(CloneFlags, &'static str, OwnedFd)>);

impl Joins {
    /// Those that the runtime is in already are left out.
    pub fn open(paths: &[(CloneFlags, impl AsRef<Path>)]) -> Result<Self> {
        let mut joins = Vec::new();
        for (kind, name) in KINDS {
            let Some((_, path)) = paths.iter().find(|(listed, _)| *listed == kind) else {
                continue;
            };
            let path = path.as_ref();
            let file = File::open(path)
                .with_context(|| format!("open the {name} namespace {}", path.display()))?;
            if !is_ours(&file.metadata()?, name)? {
                joins.push((kind, name, file.into()));
            }
        }
        Ok(Self(joins))
    }

    /// All namespaces of a running process.
    pub fn of(process: &Process) -> Result<Self> {
        let path = |name| format!("/proc/{}/ns/{name}", process.pid());
        // The kernel may have been built without time namespaces.
        let kinds = KINDS.into_iter().filter(|(kind, _)| {
            *kind != CLONE_NEWTIME || std::fs::symlink_metadata("/proc/self/ns/time").is_ok()
        });
        let same_user = || std::fs::metadata(path("user")).and_then(|user| is_ours(&user, "user"));
        // While it stays the host's root it may enter even its own again, so none need be opened.
        let joins = if !is_rootless() && same_user().unwrap_or(false) {
            let join = |(kind, name)| Ok((kind, name, process.as_fd().try_clone_to_owned()?));
            let others = kinds.filter(|(kind, _)| *kind != CloneFlags::CLONE_NEWUSER);
            others.map(join).collect::<Result<_>>().map(Self)
        } else {
            Self::open(&kinds.map(|(kind, name)| (kind, path(name))).collect::<Vec<_>>())
        };
        ensure!(!process.has_exited(), "container not running");
        joins
    }

    pub fn file(&self, kind: CloneFlags) -> Option<&OwnedFd> {
        self.0.iter().find(|(joined, ..)| *joined == kind).map(|(.., file)| file)
    }

    pub fn kinds(&self) -> CloneFlags {
        self.0.iter().map(|(kind, ..)| *kind).collect()
    }

    /// Root can enter any namespace until it has entered a user namespace. Anyone else can enter
    /// none until then. So each is tried first, and again afterwards if it was refused.
    pub fn enter(&self, kinds: CloneFlags) -> Result<()> {
        let mut later = Vec::new();
        for join @ (kind, name, file) in self.0.iter().filter(|(kind, ..)| kinds.contains(*kind)) {
            match if *kind == CloneFlags::CLONE_NEWUSER {
                Err(Errno::EPERM)
            } else {
                setns(file, *kind)
            } {
                Err(Errno::EPERM) => later.push(join),
                result => result
                    .map_err(std::io::Error::from)
                    .with_context(|| format!("join the {name} namespace"))?,
            }
        }
        later.into_iter().try_for_each(|(kind, name, file)| {
            setns(file, *kind)
                .map_err(std::io::Error::from)
                .with_context(|| format!("join the {name} namespace"))
        })
    }
}

fn is_ours(namespace: &Metadata, name: &str) -> std::io::Result<bool> {
    let ours = std::fs::metadata(format!("/proc/self/ns/{name}"))?;
    Ok((namespace.dev(), namespace.ino()) == (ours.dev(), ours.ino()))
}

/// A child that is killed when dropped, unless it is released first.
pub struct Child {
    process: Option<Process>,
    pub pid: i32,
    pub channel: Channel,
}

impl Child {
    /// Forks. The child runs `body`, which must end in `execve`, and reports its failure.
    pub fn start(
        joins: &Joins,
        new: CloneFlags,
        cgroup: Option<BorrowedFd<'_>>,
        body: impl FnOnce(&Channel) -> Result<Infallible>,
    ) -> Result<Self> {
        let (outside, inside) = Channel::pair()?;
        // A time namespace takes its offsets only while empty, so the child makes that one itself.
        let new = new - CLONE_NEWTIME;
        let late = entered_after_birth(joins.kinds(), new);
        let forked = if late.contains(joins.kinds()) {
            clone(new, cgroup)?
        } else {
            clone_through(|| joins.enter(joins.kinds() - late), new, cgroup)?
        };
        let Some(pid) = forked else {
            drop(outside);
            let Err(error) = joins.enter(late).and_then(|()| body(&inside));
            inside.fail(&error)
        };
        // This frees the descriptor that the pidfd needs.
        drop(inside);
        let process = Process::open(pid).context("hold the new process").inspect_err(|_| {
            Pid::from_raw(pid).map(|pid| kill_process(pid, rustix::process::Signal::KILL));
        })?;
        Ok(Self { process: Some(process), pid, channel: outside })
    }

    pub fn pidfd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.process.as_ref().context("the child was released")?.as_fd())
    }

    /// Lets it live on.
    pub fn release(mut self) -> Result<Process> {
        self.process.take().context("the child was released twice")
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(process) = &self.process {
            let _ = process.signal(Signal::KILL).and_then(|()| process.reap());
        }
    }
}

/// The namespaces from which a child could not be placed in its cgroup. In a cgroup namespace the
/// cgroup that we come from is out of sight. In a user namespace root loses its right to a cgroup
/// that the container owns, so that one comes first only where it must: to own new namespaces, or
/// to let a user enter any.
///
/// Those that a pod usually shares come late as well, if that spares the go-between. They say
/// nothing of who can see the child, which enters them before it does anything else.
fn entered_after_birth(joined: CloneFlags, new: CloneFlags) -> CloneFlags {
    let shared = CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS;
    if is_rootless() {
        CloneFlags::CLONE_NEWCGROUP
    } else if new.is_empty() {
        CloneFlags::CLONE_NEWCGROUP | CloneFlags::CLONE_NEWUSER
    } else if shared.contains(joined) && !new.contains(CloneFlags::CLONE_NEWUSER) {
        shared
    } else {
        CloneFlags::CLONE_NEWCGROUP
    }
}

fn clone(flags: CloneFlags, cgroup: Option<BorrowedFd<'_>>) -> Result<Option<i32>> {
    sys::clone(flags, cgroup).map_err(|error| {
        let step = match error.raw_os_error() {
            // Such a cgroup hands controllers down, or is threaded. The words are runc's.
            Some(libc::EBUSY | libc::EOPNOTSUPP) => {
                "error adding pid of the new process to cgroups"
            }
            _ => "start a process in its namespaces and cgroup",
        };
        anyhow::Error::from(error).context(step)
    })
}

/// Entering a PID namespace affects only later children, and there is no way back out of a user
/// namespace. So a go-between enters them, and forks the real child as its sibling. That child is
/// also inside the mount namespace from the moment that the container can see it.
fn clone_through(
    enter: impl FnOnce() -> Result<()>,
    new: CloneFlags,
    cgroup: Option<BorrowedFd<'_>>,
) -> Result<Option<i32>> {
    let (outside, inside) = Channel::pair()?;
    if let Some(go_between) = clone(CloneFlags::empty(), None)? {
        drop(inside);
        let report = outside.next();
        let wait = || waitpid(Pid::from_raw(go_between), WaitOptions::empty());
        rustix::io::retry_on_intr(wait)?;
        let Some((Request::Forked(pid), _)) = report? else {
            bail!("killed while joining namespaces")
        };
        return Ok(Some(pid));
    }
    match enter().and_then(|()| clone(new | CloneFlags::CLONE_PARENT, cgroup)) {
        Ok(None) => Ok(None),
        Ok(Some(pid)) => sys::exit(inside.tell(&Request::Forked(pid)).is_err().into()),
        Err(error) => inside.fail(&error),
    }
}

/// Does some work in a child that has entered these namespaces, and waits for it.
pub fn visit(
    joins: &Joins,
    cgroup: BorrowedFd<'_>,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let visitor = Child::start(joins, CloneFlags::empty(), Some(cgroup), |channel| {
        work()?;
        sys::exit(channel.tell(&Request::Parked).is_err().into())
    })?;
    visitor.channel.next()?.map(drop).context("a process was killed at its work in the container")
}

/// A user namespace that exists only for its mappings.
pub fn user_namespace(proc: &Proc, maps: &IdMaps) -> Result<OwnedFd> {
    let holder = Child::start(&Joins::default(), CloneFlags::CLONE_NEWUSER, None, |channel| {
        rustix::io::read(channel.as_fd(), &mut [0])?;
        sys::exit(0)
    })?;
    rootless::map_ids(proc, holder.pid, maps)?;
    Ok(File::open(format!("/proc/{}/ns/user", holder.pid))?.into())
}
