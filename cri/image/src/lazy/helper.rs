//! The two processes of an arriving image: starting them, finding them again, hearing from them and
//! ending them.
//!
//! A helper gets its orders on standard input, and only once its pid is on record. So there is none
//! that a later daemon could not find.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use davit_linux::cgroup::{self, Cgroup, Tree};
use davit_linux::clock::boot_id;
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use davit_linux::spawn::{self, Spawn};
use davit_linux::systemd::{self, Manager};
use davit_linux::{file, socket};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

use super::{HelperCgroups, Site, fetcher, gate};
use crate::Store;
use crate::error::{Error, ErrorKind, Result};
use crate::store::Janitor;

/// A helper's reports go to whoever connects to this descriptor. The next one is its work.
const REPORTS: i32 = 3;
/// The least time between two reports.
const PACE: Duration = Duration::from_millis(20);
/// The pause before a socket that has failed is tried again.
pub(super) const PAUSE: Duration = Duration::from_millis(100);

/// What a helper does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It holds an open back until the file is there.
    Gate,
    /// It downloads, and alone has the credentials.
    Fetcher,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Gate { "gate" } else { "fetcher" })
    }
}

/// All of a helper's life. It must be called before any thread is started.
pub fn run_helper(role: Role, dir: &Path) -> Result<(), Error> {
    let (reports, work) = (spawn::inherit(REPORTS)?, spawn::inherit(REPORTS + 1)?);
    let orders = io::read_to_string(io::stdin())?;
    let site = Site::at(dir.into());
    if role == Role::Gate {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).map_err(io::Error::from)?;
    } else {
        rustix::thread::set_name(c"davit-fetcher")?;
        // An image decides how much memory it takes, and it can be started again.
        fs::write("/proc/self/oom_score_adj", "0")?;
    }
    let executor = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = executor.block_on(async {
        let reports = listener(reports)?;
        match role {
            Role::Gate => gate::run(site, parse(&orders)?, work, reports).await,
            Role::Fetcher => fetcher::run(site, parse(&orders)?, listener(work)?, reports).await,
        }
    });
    executor.shutdown_background();
    outcome
}

/// The error quotes nothing, as orders hold secrets.
fn parse<T: DeserializeOwned>(orders: &str) -> Result<T> {
    serde_json::from_str(orders).map_err(|_| Error::corrupt("the helper has no orders"))
}

pub(super) fn listener(socket: OwnedFd) -> io::Result<UnixListener> {
    let listener = std::os::unix::net::UnixListener::from(socket);
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// A helper's side: a line for each change, of which a slow reader misses all but the latest.
pub(super) async fn report<T>(listener: UnixListener, state: watch::Receiver<T>) -> Infallible
where
    T: Serialize + Send + Sync + 'static,
{
    serve(listener, |mut reader| {
        let mut state = state.clone();
        async move {
            loop {
                let line = serde_json::to_string(&*state.borrow_and_update())? + "\n";
                reader.write_all(line.as_bytes()).await?;
                tokio::time::sleep(PACE).await;
                state.changed().await.map_err(io::Error::other)?;
            }
        }
    })
    .await
}

pub(super) async fn serve<F>(listener: UnixListener, talk: impl Fn(UnixStream) -> F) -> Infallible
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(talk(stream))),
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
}

pub(super) fn listen(path: &Path) -> io::Result<OwnedFd> {
    davit_linux::error::found(fs::remove_file(path))?;
    Ok(socket::listen(path)?.into())
}

pub(super) fn connect(path: &Path) -> io::Result<UnixStream> {
    UnixStream::from_std(socket::connect(path)?)
}

/// One helper of one image, as the daemon sees it. All methods but [`Self::hear`] block.
#[derive(Clone, Copy)]
pub(super) struct Helper<'a>(pub &'a Site, pub Role);

impl Helper<'_> {
    fn path(self, kind: &str) -> PathBuf {
        self.0.dir.join(format!("{}.{kind}", self.1))
    }

    pub fn start(self, program: &Path, work: OwnedFd, orders: &impl Serialize) -> Result<Process> {
        let start = || {
            let (reports, (input, mut pipe)) = (listen(&self.path("sock"))?, io::pipe()?);
            let null = File::options().write(true).open("/dev/null")?;
            let args: [OsString; 4] =
                ["davit".into(), "helper".into(), self.1.to_string().into(), (&self.0.dir).into()];
            let fds = [input.as_fd(), null.as_fd(), null.as_fd(), reports.as_fd(), work.as_fd()];
            // It needs the daemon's proxies and authorities.
            let pid = Spawn { program, args: &args, env: &spawn::own_environment(), fds: &fds }
                .start()?;
            drop(input);
            let process = Process::open(pid)?;
            let ordered = process.start_time().and_then(|time| {
                file::replace(
                    &self.path("pid"),
                    &serde_json::to_vec(&(boot_id()?, pid, time))?,
                    0o600,
                )?;
                pipe.write_all(&serde_json::to_vec(orders)?)
            });
            ordered.inspect_err(|_| end(&process))?;
            Ok(process)
        };
        start().map_err(|error| self.error("start", error))
    }

    /// One that has exited is reaped.
    pub fn find(self) -> Result<Option<Process>> {
        let find = || {
            let text = davit_linux::error::found(fs::read(self.path("pid")))?.unwrap_or_default();
            match serde_json::from_slice::<(String, _, _)>(&text) {
                Ok((boot, pid, time)) if boot == boot_id()? => {
                    let found = Process::open(pid)
                        .ok()
                        .filter(|it| it.start_time().is_ok_and(|it| it == time));
                    found.filter(Process::has_exited).iter().for_each(end);
                    Process::find(pid, time)
                }
                _ => Ok(None),
            }
        };
        find().map_err(|error| self.error("find", error))
    }

    /// Takes it out of the daemon's cgroup, which may be killed as a whole.
    pub fn move_out(self, process: &Process, cgroups: HelperCgroups) {
        let (name, pid) = (cgroup_name(self.0), process.pid());
        let moved = match cgroups {
            HelperCgroups::Inherited => Ok(()),
            _ if cgroup::name_of(pid).is_ok_and(|it| it.to_string_lossy().contains(&name)) => {
                Ok(())
            }
            HelperCgroups::Cgroupfs => Tree::find().and_then(|tree| {
                tree.create(name.as_ref())?.write("cgroup.procs", &pid.to_string())
            }),
            HelperCgroups::Systemd => Manager::system().and_then(|mut manager| {
                let description = format!("davit {}", self.1);
                let properties = systemd::container_scope(&description, "system.slice", &[pid]);
                manager.start_scope(&format!("{name}-{pid}.scope"), &properties)
            }),
        };
        if let Err(error) = moved {
            tracing::warn!(%error, helper = %self.1, "a helper stays in the daemon's cgroup");
        }
    }

    /// Hands on its reports until it ends or cannot be reached.
    pub async fn hear<T: DeserializeOwned>(self, mut heard: impl FnMut(T)) -> io::Result<()> {
        let path = self.path("sock");
        let stream = tokio::task::spawn_blocking(move || socket::connect(&path)).await??;
        let mut lines = BufReader::new(UnixStream::from_std(stream)?).lines();
        while let Some(line) = lines.next_line().await? {
            heard(serde_json::from_str(&line)?);
        }
        Ok(())
    }

    fn error(self, verb: &str, cause: io::Error) -> Error {
        Error::new(ErrorKind::Storage, format!("cannot {verb} the {}: {cause}", self.1))
    }
}

/// Kills a helper, and reaps it if it is our child. Blocks.
pub(super) fn end(process: &Process) {
    process.signal(Signal::KILL).ok();
    if process.exits_within(Duration::from_secs(10)) {
        process.reap().ok();
    }
}

/// A site in use. Dropping this has it dismantled.
pub(super) struct Claim {
    pub site: Site,
    janitor: Janitor,
}

impl Claim {
    pub fn new(site: Site, store: &Store) -> Self {
        Self { site, janitor: store.janitor().clone() }
    }

    /// Blocks.
    pub fn create(store: &Store) -> Result<Self> {
        Ok(Self::new(Site::create(&store.blob_root())?, store))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.janitor.dismantle(self.site.clone());
    }
}

/// Ends whatever helpers a site still has, and removes their cgroup and the site. Blocks.
pub(crate) fn dismantle(site: &Site) -> Result<()> {
    for role in [Role::Fetcher, Role::Gate] {
        Helper(site, role).find()?.iter().for_each(end);
    }
    let cgroup = Tree::find().and_then(|tree| tree.path(cgroup_name(site).as_ref()));
    if let Ok(cgroup) = cgroup {
        Cgroup::destroy(&cgroup).map_err(|error| Error::storage("remove", &cgroup, error))?;
    }
    site.clear()
}

fn cgroup_name(site: &Site) -> String {
    format!("davit-lazy-{}", site.key)
}
