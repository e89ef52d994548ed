//! The runtime's side of starting a process, the same for `create`, `run` and `exec`: it serves
//! the child's requests until the child has run its program or waits for `start`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use davit_linux::{executable, oom, socket, spawn};
use rustix::fs::{FileType, Uid};
use rustix::process::{DumpableBehavior, Pid, Rlimit};
use rustix::thread::CpuSet;

use crate::channel::Request;
use crate::foreground::Foreground;
use crate::fork::Child;
use crate::plan::process::Process;
use crate::procfs::Proc;
use crate::seccomp::Filter;
use crate::service::Readiness;
use crate::state::{Container, OCI_VERSION, Status};
use crate::{log, sys};

/// The flags that `create`, `run` and `exec` share.
#[derive(Default)]
pub struct Options {
    pub console_socket: Option<PathBuf>,
    /// The Unix socket that receives a pidfd of the process.
    pub pidfd_socket: Option<PathBuf>,
    pub pid_file: Option<PathBuf>,
    /// The hidden `--log-pid`. Unlike a pid file, the log need not be in a directory.
    pub log_pid: bool,
    /// How many descriptors after standard error the process inherits.
    pub preserve_fds: u32,
    pub detach: bool,
}

impl Options {
    /// A gap among the preserved descriptors would be filled by one of ours, which leads to the host.
    pub fn check_descriptors(&self) -> Result<()> {
        match (3..self.preserve_fds.saturating_add(3)).find(|fd| !sys::is_inherited(*fd)) {
            Some(fd) => bail!("--preserve-fds {}: descriptor {fd} is not open", self.preserve_fds),
            None => Ok(()),
        }
    }
}

/// Makes sure that a container cannot write to this program, by running it again if need be.
pub fn protect_runtime() -> Result<()> {
    if let Some(program) = executable::protect_self().context("protect the runtime's binary")? {
        let args = spawn::c_strings(&std::env::args_os().collect::<Vec<_>>())?;
        let env = spawn::c_strings(&spawn::own_environment())?;
        let Err(error) = nix::unistd::fexecve(program, &args, &env);
        return Err(std::io::Error::from(error)).context("run the runtime's protected copy");
    }
    rustix::thread::set_name(c"davit-runtime")?;
    // A user could then no longer write a child's id mappings. That child hides once it has them.
    if rustix::process::geteuid().is_root() { hide() } else { Ok(()) }
}

/// Closes the `/proc` entries of this process, and of its children until they exec.
pub fn hide() -> Result<()> {
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Binds a process to these CPUs. 0 means this one.
pub fn set_cpus(pid: i32, cpus: impl IntoIterator<Item = usize>) -> rustix::io::Result<()> {
    let mut set = CpuSet::new();
    cpus.into_iter().for_each(|cpu| set.set(cpu));
    rustix::thread::sched_setaffinity(Pid::from_raw(pid), &set)
}

/// Frees a process from the CPUs to which our caller is bound. Its cpuset still holds.
pub fn allow_all_cpus(pid: i32) {
    // If it has died, the channel will tell why.
    let _ = set_cpus(pid, 0..CpuSet::MAX_CPU);
}

pub struct Launch<'a> {
    options: &'a Options,
    process: &'a Process,
    filter: Option<&'a Filter>,
    pub proc: Proc,
    foreground: Option<Foreground>,
    /// Whether the process is to stop short of its program.
    pub parks: bool,
}

impl<'a> Launch<'a> {
    /// Does what must come before the fork.
    pub fn prepare(
        options: &'a Options,
        process: &'a Process,
        filter: Option<&'a Filter>,
    ) -> Result<Self> {
        match (process.terminal && options.detach, options.console_socket.is_some()) {
            (true, false) => bail!(
                "cannot allocate tty if the runtime will detach without setting console socket"
            ),
            (false, true) => {
                bail!("cannot use console socket if the runtime will not detach or allocate tty")
            }
            _ => {}
        }
        // The child lowers its own limits, but in a user namespace it could not raise one.
        for (resource, wanted) in &process.rlimits {
            let present = rustix::process::getrlimit(*resource);
            if present.maximum.is_some_and(|maximum| wanted.maximum > Some(maximum)) {
                let raised = rustix::process::setrlimit(
                    *resource,
                    Rlimit { maximum: wanted.maximum, ..present },
                );
                raised.with_context(|| format!("raise the hard rlimit {resource:?}"))?;
            }
        }
        let proc = Proc::open()?;
        if let Some(score) = process.oom_score_adj {
            proc.write("self/oom_score_adj", &score.to_string())?;
        }
        let foreground = (!options.detach).then(Foreground::new).transpose()?;
        Ok(Self { options, process, filter, proc, foreground, parks: false })
    }

    /// Serves the child, and returns whether it waits for `start`. `other` answers the requests
    /// that only a container's first process makes.
    pub fn serve(
        &mut self,
        child: &Child,
        container: &Container,
        mut other: impl FnMut(&Proc, Request, Option<OwnedFd>) -> Result<Option<OwnedFd>>,
    ) -> Result<bool> {
        let mut ready = false;
        while let Some((request, fd)) = child.channel.next()? {
            let answer = match (request, fd) {
                (Request::Parked, _) => return Ok(true),
                (Request::Released, _) => {
                    ready = true;
                    continue;
                }
                (Request::Console, Some(master)) => self.hand_over_console(master).map(|()| None),
                (Request::Listener, Some(listener)) => {
                    self.hand_over_listener(&listener, child, container).map(|()| None)
                }
                (Request::Ready, _) => {
                    ready = true;
                    log::step(if self.parks {
                        "drop privileges"
                    } else {
                        "drop privileges and run the program"
                    });
                    self.finish_from_outside(child.pid).map(|()| None)
                }
                (request, fd) => other(&self.proc, request, fd),
            };
            child.channel.answer(answer?)?;
        }
        if !ready {
            let kills = container.cgroup().ok().and_then(|cgroup| oom::kills_in(cgroup.path()));
            let starved = kills.is_some_and(|kills| kills > 0);
            ensure!(!starved, "container init was OOM-killed (memory limit too low?)");
            bail!("the process was killed while it was being set up");
        }
        Ok(false)
    }

    /// Publishes the pid. In the foreground, also stays with the process and returns its exit code.
    pub fn finish(self, child: Child, readiness: Option<Readiness>) -> Result<u8> {
        self.publish(child.pid, child.pidfd()?)?;
        self.attend(&child.release()?, readiness)
    }

    pub fn publish(&self, pid: i32, pidfd: BorrowedFd<'_>) -> Result<()> {
        if let Some(path) = &self.options.pidfd_socket {
            send_to(path, b"pidfd", pidfd).context("send the pidfd to its socket")?;
        }
        if let Some(path) = &self.options.pid_file {
            let written = davit_linux::file::replace(path, pid.to_string().as_bytes(), 0o644);
            written.with_context(|| format!("write the pid file {}", path.display()))?;
        }
        if self.options.log_pid {
            log::started(pid)?;
        }
        Ok(())
    }

    pub fn attend(
        self,
        process: &davit_linux::process::Process,
        readiness: Option<Readiness>,
    ) -> Result<u8> {
        match (self.foreground, readiness) {
            (Some(foreground), readiness) => foreground.attend(process, readiness),
            (None, Some(readiness)) => readiness.wait_for(process).map(|()| 0),
            (None, None) => Ok(0),
        }
    }

    fn finish_from_outside(&self, pid: i32) -> Result<()> {
        if let Some(scheduler) = self.process.scheduler {
            sys::set_scheduler(pid, scheduler).map_err(|error| {
                let deadline = scheduler.policy == libc::SCHED_DEADLINE.cast_unsigned();
                let refused = error.raw_os_error() == Some(libc::EPERM);
                anyhow::Error::from(error).context(if deadline && refused {
                    "a deadline process scheduler can't be used together with AllowedCPUs, or without CAP_SYS_NICE"
                } else {
                    "set process.scheduler"
                })
            })?;
        }
        self.give_pipes_to_user(pid)
    }

    /// Opening `/dev/stdout` opens the pipe anew, which only its owner may do.
    pub fn give_pipes_to_user(&self, pid: i32) -> Result<()> {
        let uid = self.proc.outside_uid(pid, self.process.uid)?;
        for fd in [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()] {
            let stat = rustix::fs::fstat(fd)?;
            if FileType::from_raw_mode(stat.st_mode) == FileType::Fifo && stat.st_uid != uid {
                // Without the right to do so, the process still has the descriptor itself.
                let _ = rustix::fs::fchown(fd, Some(Uid::from_raw(uid)), None);
            }
        }
        Ok(())
    }

    pub fn hand_over_console(&mut self, master: OwnedFd) -> Result<()> {
        match (&mut self.foreground, &self.options.console_socket) {
            (Some(foreground), _) => foreground.adopt_terminal(master),
            (None, Some(path)) => send_to(path, b"/dev/ptmx", master.as_fd())
                .context("send the terminal to the console socket"),
            (None, None) => bail!("nobody takes the terminal"),
        }
    }

    fn hand_over_listener(
        &self,
        listener: &OwnedFd,
        child: &Child,
        container: &Container,
    ) -> Result<()> {
        let (path, metadata) = self
            .filter
            .and_then(|filter| filter.options.listener.as_ref())
            .context("no listenerPath")?;
        let first = container.record.init.is_some_and(|(pid, _)| pid == child.pid);
        let message = serde_json::json!({
            "ociVersion": OCI_VERSION, "fds": ["seccompFd"], "pid": child.pid, "metadata": metadata,
            "state": container.state(if first { Status::Creating } else { Status::Running }),
        });
        send_to(path, message.to_string().as_bytes(), listener.as_fd())
            .context("failed to connect with seccomp agent")
    }
}

fn send_to(path: &Path, message: &[u8], fd: BorrowedFd<'_>) -> Result<()> {
    let mut stream =
        socket::connect(path).with_context(|| format!("connect to {}", path.display()))?;
    stream.set_nonblocking(false)?;
    let sent = socket::send(&stream, message, &[fd])?;
    Ok(std::io::Write::write_all(&mut stream, &message[sent..])?)
}
