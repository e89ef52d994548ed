//! `create` and `run`.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use davit_linux::cgroup::Cgroup;
use davit_linux::process::Process;
use davit_linux::{clock, file, mount};
use davit_rootdir::RootDir;
use nix::sched::CloneFlags;

use crate::channel::Request;
use crate::cli::Global;
use crate::config::Config;
use crate::fork::{self, Child, Joins};
use crate::hold::Hold;
use crate::hooks::Stage;
use crate::init::{Init, labels};
use crate::launch::{self, Launch};
use crate::netlink::Netlink;
use crate::placement::Placement;
use crate::plan::Plan;
use crate::plan::mounts::{Mount, Source};
use crate::procfs::Proc;
use crate::rdt::Groups;
use crate::seccomp::Filter;
use crate::service::{self, Readiness};
use crate::state::{Container, Id, Record, Status};
use crate::{log, rootless, streams};

#[derive(Default)]
pub struct Options {
    pub launch: launch::Options,
    pub bundle: PathBuf,
    pub no_pivot: bool,
    pub no_new_keyring: bool,
    /// For `create`: stop short of the program, and wait for `start`.
    pub park: bool,
    /// For `run`: the descriptor of a [`Hold`].
    pub hold: Option<i32>,
    /// For `run` in the foreground: do not delete the container when it exits.
    pub keep: bool,
}

pub fn create(global: &Global, id: Id, options: &Options) -> Result<u8> {
    launch::protect_runtime()?;
    let hold = options.hold.map(Hold::inherit).transpose()?;
    options.launch.check_descriptors()?;
    log::step("read the bundle");
    let bundle = find_bundle(&options.bundle)?;
    let mut plan = Plan::new(Config::load(&bundle)?, &bundle)?;
    service::add_to(&mut plan, &global.root.join(&*id))?;
    let (mut container, joins, filter) = claim(global, id, bundle, &plan, options)?;
    let result = start(&mut container, &plan, &joins, filter.as_ref(), hold, options);
    conclude(&container, options, result)
}

pub fn find_bundle(path: &Path) -> Result<PathBuf> {
    std::fs::canonicalize(Path::new(".").join(path))
        .with_context(|| format!("find the bundle {}", path.display()))
}

/// Checks a plan against the host, and writes the container's first record.
pub fn claim(
    global: &Global,
    id: Id,
    bundle: PathBuf,
    plan: &Plan,
    options: &Options,
) -> Result<(Container, Joins, Option<Filter>)> {
    let joins = Joins::open(&plan.namespaces.joined)?;
    check_against_host(plan, &joins)?;
    let rdt = plan.rdt.as_ref().map(|rdt| Groups::choose(rdt, &id));
    let rdt = rdt.transpose().context("linux.intelRdt")?;
    file::create_private_dir(&global.root)
        .with_context(|| format!("create {}", global.root.display()))?;
    let filter = plan
        .seccomp
        .as_ref()
        .map(|profile| Filter::for_profile(profile, &global.root))
        .transpose()?;

    log::step("create the cgroup");
    let record = Record {
        cgroup: Placement::choose(plan, &id, global.systemd)?,
        id,
        bundle,
        rootfs: plan.root.path.clone(),
        created: clock::now(),
        init: None,
        annotations: plan.annotations.clone(),
        hooks: plan.hooks.clone(),
        inherited: plan.inherited.clone(),
        new_keyring: !options.no_new_keyring,
        rdt,
        streams: if plan.process.terminal { Vec::new() } else { streams::own() },
    };
    if !global.root.join(&*record.id).exists() {
        record.cgroup.check_vacant()?;
    }
    Ok((Container::create(&global.root, record)?, joins, filter))
}

/// Deletes a container that could not start, or that has ended in the foreground.
pub fn conclude(container: &Container, options: &Options, result: Result<u8>) -> Result<u8> {
    if (result.is_err() || !(options.launch.detach || options.keep))
        && let Err(error) = container.destroy()
    {
        log::warn(davit_linux::error::describe(&error));
    }
    result
}

/// Makes the cgroup, if that is not for systemd to do, and the resctrl group.
pub fn create_groups(container: &Container, plan: &Plan) -> Result<Option<Cgroup>> {
    let cgroup = container.record.cgroup.create(&plan.limits)?;
    if let Some((groups, rdt)) = container.record.rdt.as_ref().zip(plan.rdt.as_ref()) {
        groups.create(rdt).context("linux.intelRdt")?;
    }
    Ok(cgroup)
}

fn start(
    container: &mut Container,
    plan: &Plan,
    joins: &Joins,
    filter: Option<&Filter>,
    hold: Option<Hold>,
    options: &Options,
) -> Result<u8> {
    let cgroup = create_groups(container, plan)?;
    let mut launch = Launch::prepare(&options.launch, &plan.process, filter)?;
    launch.parks = options.park || hold.is_some();
    let fifo = launch.parks.then(|| container.create_start_fifo()).transpose()?;
    service::prepare(&container.dir)?;
    let readiness = if options.park { None } else { Readiness::listen(&container.dir)? };
    let init = Init {
        container,
        process: &plan.process,
        filter,
        preserve_fds: options.launch.preserve_fds,
        proc: &launch.proc,
        privileged_parent: rustix::process::geteuid().is_root(),
        held: hold.is_some(),
        user_namespace: (plan.namespaces.new | joins.kinds()).contains(CloneFlags::CLONE_NEWUSER),
    };
    // A cgroup namespace is rooted where it is made, so in a scope the child makes it later.
    let later = if container.record.cgroup.scope.is_some() {
        CloneFlags::CLONE_NEWCGROUP
    } else {
        CloneFlags::empty()
    };
    log::step("enter the namespaces");
    let child = Child::start(
        joins,
        plan.namespaces.new - later,
        cgroup.as_ref().map(AsFd::as_fd),
        |channel| init.first(channel, plan, options.no_pivot, fifo.as_ref()),
    )?;
    let held = hold.zip(fifo);
    log::step("build the root");

    // This runs while the child builds its root. It cannot get past `Ready` until we serve it.
    container.record.cgroup.confine(child.pid, plan)?;
    container.record.rdt.iter().try_for_each(|groups| groups.join(child.pid))?;
    launch::allow_all_cpus(child.pid);
    filter.map(|filter| filter.save(&container.dir)).transpose()?;
    container.record.init = Some((child.pid, Process::open(child.pid)?.start_time()?));
    container.save()?;

    let parked = launch.serve(&child, container, |proc, request, fd| {
        answer(proc, plan, container, child.pid, request, fd)
    });
    ensure!(
        parked.context("unable to start container process")? == launch.parks,
        "the container's process was killed while it was being set up"
    );
    if let Some((hold, fifo)) = held {
        log::step("hold the start");
        hold.wait(child.pid)?;
        log::step("run the program");
        rustix::io::write(fifo, b".").context("wake the container's process")?;
        launch
            .serve(&child, container, |_, request, _| bail!("unexpected request {request:?}"))
            .context("unable to start container process")?;
    }
    if !options.park {
        container.run_hooks(Stage::Poststart, Status::Running)?;
    }
    launch.finish(child, readiness)
}

/// Does what the process that builds the container cannot do from inside.
pub fn answer(
    proc: &Proc,
    plan: &Plan,
    container: &Container,
    pid: i32,
    request: Request,
    fd: Option<OwnedFd>,
) -> Result<Option<OwnedFd>> {
    match request {
        Request::Begin => begin(proc, plan, container, pid, fd.map(Netlink)).map(|()| None),
        Request::Source(index) => {
            let mount = plan.root.mounts.get(index).context("no such mount")?;
            open_source(mount, pid)
                .map(Some)
                .with_context(|| format!("open the source of the mount at {:?}", mount.destination))
        }
        Request::MapIds(index) => {
            let (mount, tree) = plan.root.mounts.get(index).zip(fd).context("no such mount")?;
            map_mount(proc, mount, &tree, pid).map(|()| None).with_context(|| {
                format!(
                    "map the ids of the mount at {:?}, which its file system must support",
                    mount.destination
                )
            })
        }
        Request::Label => {
            let (tree, label) = fd.zip(plan.root.label.as_ref()).context("nothing to label")?;
            davit_linux::selinux::set(tree, label).map(|()| None).context("label a file system")
        }
        // By the specification a container is "creating" only until its environment stands.
        Request::Hooks => {
            log::step("run the hooks and finish the root");
            container.run_hooks(Stage::Prestart, Status::Created)?;
            container.run_hooks(Stage::CreateRuntime, Status::Created).map(|()| None)
        }
        other => bail!("unexpected request {other:?}"),
    }
}

/// The checks that the plan alone cannot make.
fn check_against_host(plan: &Plan, joins: &Joins) -> Result<()> {
    labels::check(&plan.process)?;
    let mapped = plan.namespaces.has(CloneFlags::CLONE_NEWUSER);
    ensure!(
        mapped || rustix::process::geteuid().is_root(),
        "rootless container requires user namespaces"
    );
    ensure!(
        plan.root.path.is_dir(),
        "the root {} does not exist or is not a directory",
        plan.root.path.display()
    );
    // A path may name a namespace that is the host's after all.
    let hosts = plan.namespaces.all() - plan.namespaces.new - joins.kinds();
    if let Some(sysctl) = plan.sysctls.iter().find(|sysctl| hosts.contains(sysctl.namespace)) {
        bail!("sysctl {:?} is not allowed in a namespace of the host", sysctl.path);
    }
    ensure!(
        !hosts.contains(CloneFlags::CLONE_NEWNS),
        "the mount namespace to join is the host's own"
    );
    ensure!(
        plan.net_devices.is_empty() || !hosts.contains(CloneFlags::CLONE_NEWNET),
        "unable to move network devices into the host's own network namespace"
    );
    let named = plan.hostname.is_some() || plan.domainname.is_some();
    ensure!(
        !(named && hosts.contains(CloneFlags::CLONE_NEWUTS)),
        "unable to set hostname in the host's UTS namespace"
    );
    Ok(())
}

fn begin(
    proc: &Proc,
    plan: &Plan,
    container: &Container,
    pid: i32,
    inside: Option<Netlink>,
) -> Result<()> {
    plan.namespaces.ids.iter().try_for_each(|maps| rootless::map_ids(proc, pid, maps))?;
    if plan.manages_cgroups {
        container.record.cgroup.delegate(proc.outside_uid(pid, plan.process.uid)?)?;
    }
    let Some(inside) = inside else { return Ok(()) };
    let outside = Netlink::open()?;
    let joined = !plan.namespaces.new.contains(CloneFlags::CLONE_NEWNET);
    plan.net_devices.iter().try_for_each(|(name, new_name)| {
        outside
            .move_interface(name, new_name, pid, &inside, joined)
            .with_context(|| format!("move the network device {name}"))
    })
}

/// Opens a bind mount's source with the host's rights. The child can bind only what lies in its
/// own mount namespace.
fn open_source(mount: &Mount, pid: i32) -> Result<OwnedFd> {
    let Source::Bind { path, .. } = &mount.source else { bail!("it is not a bind mount") };
    let source = RootDir::open(format!("/proc/{pid}/root"))?.resolve(path);
    source.with_context(|| path.display().to_string())
}

fn map_mount(proc: &Proc, mount: &Mount, tree: &OwnedFd, pid: i32) -> Result<()> {
    let id_map = mount.id_map.as_ref().context("it is not id-mapped")?;
    let namespace = match &id_map.maps {
        Some(maps) => fork::user_namespace(proc, maps)?,
        None => File::open(format!("/proc/{pid}/ns/user"))?.into(),
    };
    let in_memory = || rustix::fs::fstatfs(tree).is_ok_and(|fs| fs.f_type == libc::TMPFS_MAGIC);
    match mount::map_ids(tree, namespace, id_map.recursive) {
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput && in_memory() => {
            Err(error).context("an id-mapped mount of a tmpfs needs Linux 6.3")
        }
        result => Ok(result?),
    }
}
