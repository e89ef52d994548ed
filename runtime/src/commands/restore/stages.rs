//! What the runtime does at each stage of CRIU's restore, while CRIU waits.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use davit_linux::cgroup::Cgroup;
use davit_linux::mount;
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use davit_rootdir::RootDir;
use nix::sched::CloneFlags;
use rustix::io::DupFlags;

use super::Restore;
use crate::channel::{Channel, Request};
use crate::commands::create;
use crate::criu::{Criu, Log, rpc};
use crate::fork::{self, Child, Joins};
use crate::hooks::Stage;
use crate::init::{Purpose, console};
use crate::launch::Launch;
use crate::plan::namespaces::KINDS;
use crate::procfs::Proc;
use crate::state::{Container, Status};
use crate::sys;

/// How far beyond a container's own pids a shared PID namespace hands out new ones, so that those of
/// the containers that are restored after it stay free.
const PID_GAP: u32 = 4096;

/// The namespaces that the restored processes enter. CRIU must be told their paths before they
/// exist, so each is a descriptor of ours that is replaced later.
pub struct Doors(Vec<(&'static str, OwnedFd)>);

impl Doors {
    pub fn reserve() -> Result<Self> {
        let reserve = |name| Ok((name, File::open("/dev/null")?.into()));
        ["ipc", "uts", "mnt"].into_iter().map(reserve).collect::<Result<_>>().map(Self)
    }

    pub fn paths(&self) -> Vec<rpc::Join> {
        let path = |fd: &OwnedFd| format!("/proc/{}/fd/{}", std::process::id(), fd.as_raw_fd());
        self.0.iter().map(|(name, fd)| rpc::Join { kind: (*name).into(), path: path(fd) }).collect()
    }

    fn lead_to(&mut self, pid: i32) -> Result<()> {
        self.0.iter_mut().try_for_each(|(name, door)| {
            let namespace = File::open(format!("/proc/{pid}/ns/{name}"))?;
            Ok(rustix::io::dup3(namespace, door, DupFlags::CLOEXEC)?)
        })
    }
}

pub struct Stages<'a, 'b> {
    restore: &'a Restore<'a>,
    container: &'a mut Container,
    launch: &'a mut Launch<'b>,
    cgroup: Cgroup,
    doors: Doors,
    staged: File,
    /// The first process, which is our child. Until it is restored it runs CRIU's code.
    pid: i32,
    /// The container's mount and network namespaces, and its mounts.
    inside: Joins,
    mounts: Vec<mount::Entry>,
    /// Whether deleted files have names that are ours to remove.
    has_ghosts: bool,
}

impl<'a, 'b> Stages<'a, 'b> {
    pub(super) fn new(
        restore: &'a Restore<'a>,
        container: &'a mut Container,
        launch: &'a mut Launch<'b>,
        doors: Doors,
        staged: File,
    ) -> Result<Self> {
        let (cgroup, inside, mounts) = (container.cgroup()?, Joins::default(), Vec::new());
        Ok(Self {
            restore,
            container,
            launch,
            cgroup,
            doors,
            staged,
            pid: 0,
            inside,
            mounts,
            has_ghosts: false,
        })
    }

    /// Returns the first process, once it runs.
    pub fn follow(mut self, criu: Criu, log: &Log) -> Result<Process> {
        let mut serve = || {
            while let Some((notice, fd)) = criu.next(log)? {
                match notice.stage.as_str() {
                    "setup-namespaces" => self.build(notice.pid)?,
                    "post-setup-namespaces" => self.furnish()?,
                    "orphan-pts-master" => {
                        self.take_terminal(fd.context("CRIU sent no terminal")?)?
                    }
                    "post-restore" => self.remove_ghosts()?,
                    "pre-resume" => self.finish(&criu)?,
                    _ => {}
                }
                criu.proceed()?;
            }
            ensure!(
                self.container.record.init.is_some(),
                "CRIU has skipped a stage of the restore"
            );
            Process::open(self.pid).context("hold the restored process")
        };
        let result = serve();
        if result.is_err() {
            // At its last stage CRIU takes no refusal, and would let the processes run.
            for pid in self.processes(&criu).unwrap_or_default() {
                let _ = Process::open(pid).and_then(|process| process.signal(Signal::KILL));
            }
            let _ = self.remove_ghosts();
        }
        result
    }

    /// The first process has its PID and network namespaces, and waits to enter the others. A child
    /// builds those as it would for `run`, and exits, which frees its pid.
    fn build(&mut self, pid: i32) -> Result<()> {
        self.pid = pid;
        let (restore, plan) = (self.restore, self.restore.plan);
        let ours = CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWNS;
        let theirs =
            CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWCGROUP;
        let mut paths = namespaces_of(pid, theirs);
        paths.extend(
            plan.namespaces.joined.iter().filter(|(kind, _)| ours.contains(*kind)).cloned(),
        );

        let body = |channel: &Channel| {
            let proc = &self.launch.proc;
            let init = restore.init(self.container, proc);
            init.build(channel, plan, false, Purpose::Restore(restore.checkpoint))?;
            restore.checkpoint.fit_to_ipc_namespace(proc, &self.staged)?;
            restore.leave_pids_free(proc);
            channel.ask(&Request::Parked, None)?;
            sys::exit(0)
        };
        let new = plan.namespaces.new & ours;
        let builder = Child::start(&Joins::open(&paths)?, new, Some(self.cgroup.as_fd()), body)?;
        let container = &*self.container;
        let built = self.launch.serve(&builder, container, |proc, request, fd| {
            create::answer(proc, plan, container, builder.pid, request, fd)
        });
        built.context("build the container")?;

        self.doors.lead_to(builder.pid)?;
        let kinds = CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET;
        self.inside = Joins::open(&namespaces_of(builder.pid, kinds))?;
        Ok(())
    }

    /// The first process is inside, and has opened nothing yet.
    fn furnish(&mut self) -> Result<()> {
        let checkpoint = self.restore.checkpoint;
        let record = &self.container.record;
        let state = crate::state::State { pid: self.pid, ..self.container.state(Status::Created) };
        for stage in [Stage::Prestart, Stage::CreateRuntime] {
            stage.run(&record.hooks, &state, &davit_linux::spawn::own_environment())?;
        }
        self.mounts = mount::table_of(self.pid)?;
        checkpoint.check_mounts(&self.mounts)?;
        if let Some(confinement) = &self.restore.confinement {
            self.visit(|_| confinement.check_files(checkpoint))?;
        }
        self.has_ghosts = true;
        self.visit(|root| checkpoint.make_ghosts(root))
    }

    fn take_terminal(&mut self, master: OwnedFd) -> Result<()> {
        ensure!(
            self.restore.plan.process.terminal,
            "the checkpoint has a terminal, and config.json none"
        );
        self.visit(|root| console::bind(root, &console::peer(&master)?))?;
        self.launch.hand_over_console(master)
    }

    fn remove_ghosts(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.has_ghosts) {
            return Ok(());
        }
        self.visit(|root| self.restore.checkpoint.remove_ghosts(root))
    }

    /// The processes are whole, and stopped short of their next instruction.
    fn finish(&mut self, criu: &Criu) -> Result<()> {
        let (pids, proc) = (self.processes(criu)?, &self.launch.proc);
        if let Some(confinement) = &self.restore.confinement {
            confinement.check_processes(&pids, &self.mounts)?;
        }
        // The runtime has taken config.json's score, if that names one.
        if self.restore.confinement.is_some() || self.restore.plan.process.oom_score_adj.is_some() {
            let score = proc.read("self/oom_score_adj")?;
            pids.iter().try_for_each(|pid| proc.write(&format!("{pid}/oom_score_adj"), &score))?;
        }
        self.launch.give_pipes_to_user(self.pid)?;
        self.container.record.init = Some((self.pid, Process::open(self.pid)?.start_time()?));
        self.container.save()
    }

    fn processes(&self, criu: &Criu) -> Result<Vec<i32>> {
        Ok(self.cgroup.pids()?.into_iter().filter(|pid| *pid != criu.process.pid()).collect())
    }

    fn visit(&self, work: impl FnOnce(&RootDir) -> Result<()>) -> Result<()> {
        fork::visit(&self.inside, self.cgroup.as_fd(), || work(&RootDir::open("/")?))
    }
}

impl Restore<'_> {
    /// For a process in the container's PID namespace. It fails only near the highest pid of all.
    fn leave_pids_free(&self, proc: &Proc) {
        const LAST: &str = "sys/kernel/ns_last_pid";
        let beyond = self.checkpoint.highest_pid().saturating_add(PID_GAP);
        if self.joins.kinds().contains(CloneFlags::CLONE_NEWPID) && std::process::id() < beyond {
            let _ = proc.write(LAST, &beyond.to_string());
        }
    }
}

fn namespaces_of(pid: i32, kinds: CloneFlags) -> Vec<(CloneFlags, std::path::PathBuf)> {
    let chosen = KINDS.into_iter().filter(|(kind, _)| kinds.contains(*kind));
    chosen.map(|(kind, name)| (kind, format!("/proc/{pid}/ns/{name}").into())).collect()
}
