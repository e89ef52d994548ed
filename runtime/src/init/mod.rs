//! What a forked child does on its way to `execve`. The order of the steps is the design: each
//! needs a privilege that a later one gives up.

pub mod console;
pub mod devices;
mod identity;
pub mod labels;
mod mounts;
mod program;
pub mod root;

use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};
use davit_rootdir::RootDir;
use nix::sched::CloneFlags;
use rustix::fs::Mode;

pub use identity::{become_root, take_ids};

use crate::channel::{Channel, Request};
use crate::checkpoint::Checkpoint;
use crate::hooks::Stage;
use crate::netlink::Netlink;
use crate::plan::Plan;
use crate::plan::namespaces::CLONE_NEWTIME;
use crate::plan::process::Process;
use crate::procfs::Proc;
use crate::seccomp::Filter;
use crate::state::{Container, State, Status};
use crate::sys;
use labels::Labels;

/// One process that is being started in a container.
pub struct Init<'a> {
    pub container: &'a Container,
    pub process: &'a Process,
    pub filter: Option<&'a Filter>,
    pub preserve_fds: u32,
    /// The host's `/proc`.
    pub proc: &'a Proc,
    /// Whether it is in a user namespace other than the runtime's.
    pub user_namespace: bool,
    /// Whether the runtime can reach sources that the child cannot.
    pub privileged_parent: bool,
    /// Whether the runtime stays while it waits for its start.
    pub held: bool,
}

/// What a container is built for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// For the process that builds it, which has this pid on the host.
    Start(i32),
    /// For the processes of a checkpoint, which bring their own terminal.
    Restore(&'a Checkpoint),
}

impl Init<'_> {
    /// Builds the container around its first process. With a FIFO, it then waits for `start`.
    pub fn first(
        &self,
        channel: &Channel,
        plan: &Plan,
        no_pivot: bool,
        fifo: Option<&OwnedFd>,
    ) -> Result<Infallible> {
        let labels = Labels::open(self.proc, self.process)?;
        let host_pid = self.pid_on_host()?;
        self.build(channel, plan, no_pivot, Purpose::Start(host_pid))
            .context("error during container init")?;
        self.run_program(channel, labels, Some((host_pid, fifo)))
    }

    /// From fresh namespaces to a process inside the finished root.
    pub fn build(
        &self,
        channel: &Channel,
        plan: &Plan,
        no_pivot: bool,
        purpose: Purpose<'_>,
    ) -> Result<()> {
        let new = plan.namespaces.new;
        rustix::process::umask(Mode::empty());

        let root = root::Root::isolate(&plan.root, plan.namespaces.has(CloneFlags::CLONE_NEWNS))?;
        let scoped = self.container.record.cgroup.scope.is_some();
        if scoped || plan.namespaces.ids.is_some() || !plan.net_devices.is_empty() {
            let netlink = (!plan.net_devices.is_empty()).then(Netlink::open).transpose()?;
            channel.ask(&Request::Begin, netlink.as_ref().map(AsFd::as_fd))?;
        }
        if scoped && new.contains(CloneFlags::CLONE_NEWCGROUP) {
            nix::sched::unshare(CloneFlags::CLONE_NEWCGROUP)
                .context("create a cgroup namespace")?;
        }
        if new.contains(CLONE_NEWTIME) {
            enter_time_namespace(self.proc, &plan.namespaces.time_offsets)?;
        }
        if self.user_namespace {
            become_root()?;
        }
        if new.contains(CloneFlags::CLONE_NEWNET) {
            Netlink::open()?.raise_loopback()?;
        }
        set_names(plan)?;
        self.proc.set_sysctls(&plan.sysctls)?;

        let mounter = mounts::Mounter {
            privileged_parent: self.privileged_parent,
            root: &root.dir,
            channel,
            namespaces: &plan.namespaces,
            user_namespace: self.user_namespace,
            purpose,
            is_labelled: plan.root.label.is_some(),
        };
        let unfinished = mounter.mount_all(&plan.root.mounts)?;
        devices::create(&root.dir, &plan.root.devices, self.user_namespace)?;
        if let Purpose::Start(host_pid) = purpose {
            self.run_create_hooks(channel, &root.dir, host_pid)?;
        }
        if self.process.terminal {
            match purpose {
                Purpose::Start(_) => {
                    console::bind(&root.dir, &console::create(&root.dir, self.process, channel)?)?
                }
                Purpose::Restore(_) => drop(console::mount_point(&root.dir)?),
            }
        }
        root.dir
            .ensure_dir(&self.process.cwd)
            .with_context(|| format!("create the working directory {:?}", self.process.cwd))?;
        unfinished.make_read_only()?;
        root.restrict()?;
        root.enter(no_pivot)
    }

    /// Runs a further process in a container whose namespaces it has already joined.
    pub fn additional(&self, channel: &Channel) -> Result<Infallible> {
        let labels = Labels::open(self.proc, self.process)?;
        if self.user_namespace {
            become_root()?;
        }
        if self.process.terminal {
            console::create(&RootDir::open("/")?, self.process, channel)?;
        }
        self.run_program(channel, labels, None)
    }

    /// From a privileged process inside the container's root to the workload.
    fn run_program(
        &self,
        channel: &Channel,
        labels: Labels,
        first: Option<(i32, Option<&OwnedFd>)>,
    ) -> Result<Infallible> {
        let (process, fifo) = (self.process, first.and_then(|(_, fifo)| fifo));
        // A filter needs no_new_privs or CAP_SYS_ADMIN, and a listener needs our parent. When
        // neither forces it earlier it comes last, so that it need allow little more than execve.
        let early_filter = self
            .filter
            .filter(|filter| !process.no_new_privileges || filter.options.listener.is_some());

        let root = RootDir::open("/")?;
        self.detach_from_caller(&root)?;
        let env = program::environment(&root, process)?;
        // Either root or the user may be the only one who can enter the directory.
        let entered = program::enter_directory(&root, process);
        channel.ask(&Request::Ready, None)?;
        labels.apply()?;
        identity::become_user(process, early_filter.is_some())?;
        entered.or_else(|_| program::enter_directory(&root, process))?;
        let program = program::find(process, &env)?;
        drop(root);

        // No descriptor of the host is left to reach through /proc, even by the program's path.
        let keep: Vec<_> = [channel.as_fd()].into_iter().chain(fifo.map(AsFd::as_fd)).collect();
        sys::close_from(self.preserve_fds.saturating_add(3), &keep).context("close descriptors")?;
        identity::set_rlimits(process)?;
        sys::reset_signals()?;
        if fifo.is_some() {
            sys::exit_when_told()?;
        }
        if let Some(filter) = early_filter {
            load_filter(filter, channel)?;
            identity::set_capabilities(&process.capabilities, false)?;
        }
        if let Some(fifo) = fifo {
            channel.tell(&Request::Parked)?;
            rustix::io::retry_on_intr(|| rustix::io::read(fifo, &mut [0]))?;
            if self.held {
                // Otherwise a death during the wait would close the channel just as `execve` does.
                channel.tell(&Request::Released)?;
            }
        }
        if let Some(filter) = self.filter.filter(|_| early_filter.is_none()) {
            load_filter(filter, channel)?;
        }
        // These hooks are programs of the image, so they too run under the filter.
        let hooked = !Stage::StartContainer.of(&self.container.record.hooks).is_empty();
        if let Some((pid, _)) = first.filter(|_| hooked) {
            let env: Vec<_> =
                env.iter().map(|entry| OsStr::from_bytes(entry.as_bytes()).into()).collect();
            self.run_hooks(Stage::StartContainer, Status::Created, pid, &env)?;
        }
        let program = program.context("the configuration has no \"process\" section")?;
        program::run(&program, &process.args, &env)
    }

    /// Replaces what a process would otherwise inherit from whoever ran the runtime.
    fn detach_from_caller(&self, root: &RootDir) -> Result<()> {
        let record = &self.container.record;
        if !self.process.terminal {
            rustix::process::setsid().context("start a session")?;
            devices::reopen_null_stdio(root)?;
        }
        rustix::process::umask(Mode::from(
            self.process.umask.or(record.inherited.umask).unwrap_or(0o022),
        ));
        record
            .inherited
            .personality
            .map(sys::set_personality)
            .transpose()
            .context("set linux.personality")?;
        self.set_heritage()
    }

    /// The settings that all of a container's processes inherit, and that no checkpoint holds.
    pub fn set_heritage(&self) -> Result<()> {
        let record = &self.container.record;
        if record.new_keyring {
            match sys::join_keyring(&CString::new(format!("_ses.{}", &*record.id))?) {
                Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {}
                result => result.context("create a session keyring")?,
            }
        }
        if let Some((mode, nodes)) = &record.inherited.memory_policy {
            sys::set_memory_policy(*mode, nodes).context("set linux.memoryPolicy")?;
        }
        self.process
            .io_priority
            .map(sys::set_io_priority)
            .transpose()
            .context("set process.ioPriority")?;
        Ok(())
    }

    fn run_create_hooks(&self, channel: &Channel, root: &RootDir, pid: i32) -> Result<()> {
        let hooks = &self.container.record.hooks;
        if [Stage::Prestart, Stage::CreateRuntime].iter().any(|stage| !stage.of(hooks).is_empty()) {
            channel.ask(&Request::Hooks, None)?;
        }
        if !Stage::CreateContainer.of(hooks).is_empty() {
            // These hooks expect to start in the container's root, as they do with runc.
            rustix::process::fchdir(root)?;
            self.run_hooks(
                Stage::CreateContainer,
                Status::Created,
                pid,
                &davit_linux::spawn::own_environment(),
            )?;
        }
        Ok(())
    }

    fn run_hooks(&self, stage: Stage, status: Status, pid: i32, env: &[OsString]) -> Result<()> {
        stage.run(&self.container.record.hooks, &State { pid, ..self.container.state(status) }, env)
    }

    fn pid_on_host(&self) -> Result<i32> {
        Ok(rustix::fs::readlinkat(self.proc, "self", Vec::new())?.to_str()?.parse()?)
    }
}

fn enter_time_namespace(proc: &Proc, offsets: &str) -> Result<()> {
    nix::sched::unshare(CLONE_NEWTIME).context("create a time namespace")?;
    if !offsets.is_empty() {
        proc.write("self/timens_offsets", offsets)?;
    }
    let namespace = std::fs::File::open("/proc/self/ns/time_for_children")?;
    nix::sched::setns(namespace, CLONE_NEWTIME).context("enter the time namespace")
}

fn set_names(plan: &Plan) -> Result<()> {
    if let Some(name) = &plan.hostname {
        rustix::system::sethostname(name.as_bytes())
            .with_context(|| format!("set the hostname {name:?}"))?;
    }
    if let Some(name) = &plan.domainname {
        rustix::system::setdomainname(name.as_bytes())
            .with_context(|| format!("set the domain name {name:?}"))?;
    }
    Ok(())
}

fn load_filter(filter: &Filter, channel: &Channel) -> Result<()> {
    let listener = sys::load_seccomp(&filter.program, filter.options.flags)
        .context("load the seccomp filter")?;
    if let Some(listener) = listener {
        channel.ask(&Request::Listener, Some(listener.as_fd()))?;
    }
    Ok(())
}
