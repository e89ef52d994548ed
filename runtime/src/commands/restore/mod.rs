//! `restore`: a new container, built from `config.json`, in which CRIU resumes a checkpoint.

mod stages;

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, bail, ensure};
use nix::sched::CloneFlags;

use super::create;
use crate::channel::{Channel, Request};
use crate::checkpoint::confine::Confinement;
use crate::checkpoint::stage::Namespaces;
use crate::checkpoint::{Checkpoint, SHARED_PIDS};
use crate::cli::Global;
use crate::config::Config;
use crate::criu::{self, Criu, Program, rpc};
use crate::fork::{Child, Joins};
use crate::init::{Init, labels};
use crate::launch::{self, Launch};
use crate::plan::Plan;
use crate::plan::namespaces::CLONE_NEWTIME;
use crate::procfs::Proc;
use crate::seccomp::Filter;
use crate::state::{Container, Id};
use crate::streams;
use stages::{Doors, Stages};

#[derive(Default)]
pub struct Options {
    pub create: create::Options,
    pub criu: criu::Options,
    /// In place of `linux.mountLabel`.
    pub mount_label: Option<String>,
    /// The hidden `--confine`: the images are not to be trusted.
    pub confine: bool,
}

/// All that is settled before anything runs.
struct Restore<'a> {
    options: &'a Options,
    checkpoint: &'a Checkpoint,
    plan: &'a Plan,
    joins: &'a Joins,
    filter: Option<&'a Filter>,
    confinement: Option<Confinement<'a>>,
}

pub fn restore(global: &Global, id: Id, options: &Options) -> Result<u8> {
    launch::protect_runtime()?;
    let program = Program::find(global)?;
    let images = options.criu.images();
    let mut checkpoint = Checkpoint::read(images)
        .with_context(|| format!("read the checkpoint {}", images.display()))?;
    streams::shield_null(&checkpoint.streams).context("shield /dev/null")?;
    let bundle = create::find_bundle(&options.create.bundle)?;
    let mut config = Config::load(&bundle)?;
    if let Some((linux, label)) = config.linux.as_mut().zip(options.mount_label.clone()) {
        ensure!(davit_linux::selinux::is_enabled(), "--lsm-mount-context needs SELinux");
        linux.set_mount_label(Some(label));
    }
    let plan = &Plan::new(config, &bundle)?;
    let (uid, gid) = (plan.process.uid, plan.process.gid);
    checkpoint.sole_user = (options.confine && uid != 0).then_some((uid, gid));
    let checkpoint = &checkpoint;

    let (mut container, joins, filter) = create::claim(global, id, bundle, plan, &options.create)?;
    let filter = filter.as_ref();
    let confinement = options.confine.then(|| Confinement::new(&plan.process, filter));
    let restore = Restore { options, checkpoint, plan, joins: &joins, filter, confinement };
    let result = restore.check().and_then(|()| restore.run(program, &mut container));
    create::conclude(&container, &options.create, result)
}

impl Restore<'_> {
    fn namespaces(&self) -> Namespaces {
        Namespaces { new: self.plan.namespaces.new, joined: self.joins.kinds() }
    }

    /// Refuses what CRIU cannot do, and what the images may not.
    fn check(&self) -> Result<()> {
        let namespaces = self.namespaces();
        ensure!(
            !namespaces.has(CloneFlags::CLONE_NEWUSER),
            "a container with a user namespace cannot be restored"
        );
        ensure!(
            namespaces.new.contains(CloneFlags::CLONE_NEWNS),
            "a restored container needs a new mount namespace"
        );
        ensure!(
            !namespaces.joined.intersects(CloneFlags::CLONE_NEWCGROUP | CLONE_NEWTIME),
            "a restored container cannot join a cgroup or time namespace"
        );
        ensure!(
            self.filter.is_none_or(|filter| filter.options.listener.is_none()),
            "a container with a seccomp listener cannot be restored"
        );
        self.confinement.iter().try_for_each(|it| it.check_images(self.checkpoint))
    }

    fn run(&self, program: Program, container: &mut Container) -> Result<u8> {
        let mut log = self.options.criu.open_log("restore.log")?;
        log.is_kept = !self.options.confine;
        let staging = container.dir.join("images");
        let staged = criu::open_dir(&staging)?;
        self.checkpoint
            .stage(&staging, self.namespaces(), self.options.confine)
            .context("the checkpoint does not fit")?;
        let mut launch = Launch::prepare(&self.options.create.launch, &self.plan.process, None)?;
        self.filter.map(|filter| filter.save(&container.dir)).transpose()?;

        let doors = Doors::reserve()?;
        let criu = self.start_criu(program, container, &launch.proc)?;
        let request = rpc::Options {
            as_sibling: true,
            joins: doors.paths(),
            inherited: self.inherited(),
            lsm_profile: self.label(),
            ..self.options.criu.request(&staged, &log)
        };
        criu.ask(rpc::RESTORE, request)?;
        let stages = Stages::new(self, container, &mut launch, doors, staged)?;
        let first = stages.follow(criu, &log)?;

        std::fs::remove_dir_all(&staging).context("remove the staged images")?;
        launch.publish(first.pid(), first.as_fd())?;
        launch.attend(&first, None)
    }

    /// CRIU runs in the container's cgroup, and in its cgroup and network namespaces, all of which
    /// the processes inherit. So the device filter holds for what it opens, and their memory counts
    /// from the start.
    fn start_criu(&self, program: Program, container: &mut Container, proc: &Proc) -> Result<Criu> {
        let cgroup = create::create_groups(container, self.plan)?;
        let pids = self.joins.file(CloneFlags::CLONE_NEWPID).map(AsFd::as_fd);
        let body = |channel: &Channel| {
            channel.ask(&Request::Begin, None)?;
            let late = CloneFlags::CLONE_NEWCGROUP | CloneFlags::CLONE_NEWNET;
            nix::sched::unshare(self.plan.namespaces.new & late).context("create namespaces")?;
            self.joins.enter(CloneFlags::CLONE_NEWNET)?;
            self.init(container, proc).set_heritage()?;
            program.exec(channel, pids.as_slice())
        };
        let birthplace = cgroup.as_ref().map(AsFd::as_fd);
        let child = Child::start(&Joins::default(), CloneFlags::empty(), birthplace, body)?;
        container.record.cgroup.confine(child.pid, self.plan)?;
        container.record.rdt.iter().try_for_each(|groups| groups.join(child.pid))?;
        launch::allow_all_cpus(child.pid);
        container.save()?;
        while let Some((request, _)) = child.channel.next()? {
            let Request::Begin = request else { bail!("unexpected request {request:?}") };
            child.channel.answer(None)?;
        }
        program.greet(child.release()?)
    }

    fn init<'a>(&'a self, container: &'a Container, proc: &'a Proc) -> Init<'a> {
        Init {
            container,
            process: &self.plan.process,
            filter: None,
            preserve_fds: 0,
            proc,
            user_namespace: false,
            privileged_parent: true,
            held: false,
        }
    }

    /// Our own streams stand in for those that the container had.
    fn inherited(&self) -> Vec<rpc::Inherited> {
        let streams = self.checkpoint.streams.iter().map(String::as_str).zip(0..);
        let streams = streams.filter(|(name, _)| streams::is_external(name));
        let pids = self.joins.file(CloneFlags::CLONE_NEWPID);
        let all = streams.chain(pids.map(|file| (SHARED_PIDS, file.as_raw_fd())));
        all.map(|(name, fd)| rpc::Inherited { name: name.into(), fd }).collect()
    }

    /// The label for every process, whichever they had.
    fn label(&self) -> Option<String> {
        let process = &self.plan.process;
        let apparmor = process.apparmor_profile.as_ref().filter(|_| labels::apparmor_enabled());
        (self.options.criu.request.lsm_profile.clone())
            .or(apparmor.map(|profile| format!("apparmor:{profile}")))
            .or(process.selinux_label.as_ref().map(|label| format!("selinux:{label}")))
    }
}
