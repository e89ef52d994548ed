//! Running CRIU, and the conversation with it: one request, then a notice at each stage of its
//! work, then the verdict.

mod log;
pub mod rpc;
pub mod socket_options;

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use davit_linux::process::Process;
use davit_linux::{file, socket, spawn};
use prost::Message;
use rustix::io::FdFlags;

use crate::channel::Channel;
use crate::cli::Global;
use crate::sys;
pub use log::Log;

/// The first release that restores all of a process's credentials.
const OLDEST: (i32, i32) = (4, 1);

/// CRIU reads this after its own `default.conf`. Engines tell their users to write it.
const CONFIG_FILE: &str = "/etc/criu/runc.conf";

/// No reply of CRIU's comes near this.
const MAX_REPLY: usize = 64 << 10;

/// What the command line says to both `checkpoint` and `restore`.
#[derive(Default)]
pub struct Options {
    pub images: Option<PathBuf>,
    pub work: Option<PathBuf>,
    /// Whether cgroups beneath the container's may be lost.
    pub ignore_cgroups: bool,
    /// The flags that go to CRIU as they are.
    pub request: rpc::Options,
}

impl Options {
    pub fn images(&self) -> &Path {
        self.images.as_deref().unwrap_or(Path::new("checkpoint"))
    }

    pub fn open_log(&self, name: &'static str) -> Result<Log> {
        Log::new(self.work.as_deref().unwrap_or(self.images()), name)
    }

    /// The part of a request that is the same for a dump and a restore. Cgroups and the network's
    /// devices are for the runtime and its caller to set up.
    pub fn request(&self, images: &File, log: &Log) -> rpc::Options {
        rpc::Options {
            images_fd: images.as_raw_fd(),
            work_fd: Some(log.dir.as_raw_fd()),
            log_file: log.name.into(),
            log_level: 4,
            notify: true,
            orphan_terminal: true,
            cgroups_mode: Some(rpc::IGNORE_CGROUPS),
            empty_namespaces: libc::CLONE_NEWNET,
            config_file: Some(CONFIG_FILE.into()),
            ..self.request.clone()
        }
    }
}

/// Opens a directory for CRIU to write in, making it if need be.
pub fn open_dir(path: &Path) -> Result<File> {
    let dir = file::create_private_dir(path).and_then(|()| File::open(path));
    dir.with_context(|| format!("create {}", path.display()))
}

/// CRIU, before it runs.
pub struct Program {
    path: PathBuf,
    ours: OwnedFd,
    theirs: OwnedFd,
}

impl Program {
    pub fn find(global: &Global) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "CRIU needs root");
        let path = match &global.criu {
            Some(path) if path.components().count() > 1 => path.is_file().then(|| path.clone()),
            Some(name) => spawn::find_program(&name.to_string_lossy()),
            None => spawn::find_program("criu"),
        };
        let path = path.with_context(|| match &global.criu {
            Some(path) => format!("CRIU is missing: there is no program {}", path.display()),
            None => "CRIU is missing: install criu, or put it on PATH".into(),
        })?;
        let (ours, theirs) = Channel::pair()?;
        Ok(Self { path, ours: ours.into(), theirs: theirs.into() })
    }

    /// In a forked child, becomes CRIU with these descriptors besides the standard ones.
    pub fn exec(&self, channel: &Channel, inherited: &[BorrowedFd<'_>]) -> Result<Infallible> {
        // A signal to the runtime's group must not end CRIU while it has code in the container.
        rustix::process::setsid()?;
        let passed = [inherited, &[self.theirs.as_fd()]].concat();
        passed.iter().try_for_each(|fd| rustix::io::fcntl_setfd(fd, FdFlags::empty()))?;
        sys::close_from(3, &[&passed[..], &[channel.as_fd()]].concat())?;
        sys::reset_signals()?;
        sys::survive_file_size_limit();

        let args = ["criu", "swrk", &self.theirs.as_raw_fd().to_string()].map(OsString::from);
        let path = spawn::c_strings(&[&self.path])?;
        let Err(errno) =
            nix::unistd::execve(&path[0], &spawn::c_strings(&args)?, &spawn::c_strings(&env())?);
        Err(std::io::Error::from(errno))
            .with_context(|| format!("CRIU is unfit: run {}", self.path.display()))
    }

    /// Takes over the child that has run [`Self::exec`], and makes sure of its version.
    pub fn greet(self, process: Process) -> Result<Criu> {
        drop(self.theirs);
        let criu = Criu { process, socket: self.ours };
        let path = self.path.display();
        let asked = rpc::Request { kind: rpc::VERSION, keep_open: true, ..Default::default() };
        let reply = criu.send(&asked).and_then(|()| criu.receive());
        let version = reply.and_then(|(reply, _)| reply.version.context("it names none"));
        let rpc::Version { major, minor } =
            version.with_context(|| format!("CRIU is unfit: ask {path} for its version"))?;
        ensure!(
            (major, minor) >= OLDEST,
            "CRIU is too old: {path} is {major}.{minor}, and {}.{} is needed",
            OLDEST.0,
            OLDEST.1
        );
        Ok(criu)
    }
}

/// CRIU runs `tar` and `iptables`, which the PATH of a service may lack.
fn env() -> Vec<OsString> {
    let mut path = OsString::from("PATH=");
    if let Some(own) = std::env::var_os("PATH").filter(|own| !own.is_empty()) {
        path.extend([own, ":".into()]);
    }
    path.push("/usr/sbin:/usr/bin:/sbin:/bin");
    let mut env = spawn::own_environment();
    env.retain(|entry| !entry.as_encoded_bytes().starts_with(b"PATH="));
    env.push(path);
    env
}

/// A running CRIU. Dropping it hangs up, at which CRIU undoes its work, and waits for that.
pub struct Criu {
    pub process: Process,
    socket: OwnedFd,
}

impl Criu {
    pub fn ask(&self, kind: i32, options: rpc::Options) -> Result<()> {
        let track_memory = kind == rpc::PRE_DUMP || options.track_memory;
        self.require(rpc::Features { track_memory, lazy_pages: options.lazy_pages })?;
        self.send(&rpc::Request { kind, options: Some(options), ..Default::default() })
    }

    /// CRIU would find out too late, and crash with its code in the container.
    fn require(&self, wanted: rpc::Features) -> Result<()> {
        if wanted == rpc::Features::default() {
            return Ok(());
        }
        let features = Some(wanted.clone());
        self.send(&rpc::Request {
            kind: rpc::FEATURES,
            keep_open: true,
            features,
            ..Default::default()
        })?;
        let has = self.receive()?.0.features.unwrap_or_default();
        ensure!(
            has.track_memory || !wanted.track_memory,
            "CRIU cannot track changes to memory on this kernel, as --pre-dump and --parent-path need"
        );
        ensure!(has.lazy_pages || !wanted.lazy_pages, "CRIU cannot do --lazy-pages on this kernel");
        Ok(())
    }

    /// The next stage at which CRIU waits for [`Self::proceed`], or `None` once it has succeeded.
    pub fn next(&self, log: &Log) -> Result<Option<(rpc::Notice, Option<OwnedFd>)>> {
        let (reply, fd) = self.receive().map_err(|error| log.explain(&format!("{error:#}")))?;
        match (reply.success, reply.kind) {
            (false, _) => Err(log.explain(reply.error.trim())),
            (true, rpc::NOTIFY) => Ok(Some((reply.notice.unwrap_or_default(), fd))),
            (true, _) => Ok(None),
        }
    }

    pub fn proceed(&self) -> Result<()> {
        self.send(&rpc::Request { kind: rpc::NOTIFY, notify_success: true, ..Default::default() })
    }

    fn send(&self, request: &rpc::Request) -> Result<()> {
        socket::send(self, &request.encode_to_vec(), &[]).map(drop).context("write to CRIU")
    }

    fn receive(&self) -> Result<(rpc::Reply, Option<OwnedFd>)> {
        let mut buffer = vec![0; MAX_REPLY];
        let (length, mut fds) = socket::receive(self, &mut buffer).context("read from CRIU")?;
        if length == 0 {
            bail!("it ended without an answer");
        }
        let reply = rpc::Reply::decode(&buffer[..length]);
        Ok((reply.map_err(|error| anyhow!("its answer makes no sense: {error}"))?, fds.pop()))
    }
}

/// It turns readable when [`Criu::next`] will not wait.
impl AsFd for Criu {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Criu {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
        let _ = self.process.reap();
    }
}
