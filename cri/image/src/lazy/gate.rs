//! The gate: a FUSE file system of directories only. The look-up of a file's path waits until the
//! file is on disk, and then answers that it is not here, which sends overlayfs on to find it.
//!
//! Each container has a *view*, which is a directory of its own at the top. The kernel lets only
//! one look-up of a name through at a time, and a process that queued behind another container's
//! could not be killed. The gate has no network, and no state but its waiters.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, UNIX_EPOCH};

use davit_linux::mount;
use fuser::{Errno, FileAttr, FileHandle, FileType, Filesystem, Generation, INodeNo, InitFlags};
use fuser::{KernelConfig, ReplyAttr, ReplyEntry, Request, Session, SessionACL};
use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::fetcher::{PROGRESS, THERE};
use super::helper::{self, PAUSE};
use super::{Site, Wait};
use crate::error::{Error, Result};
use crate::store::lock;
use crate::work::on_own_thread;

/// The view in which every look-up fails.
pub(super) const FAIL: &str = "fail";
/// How often a waiter is checked for having been killed. A wait that is shorter is only counted.
const TICK: Duration = Duration::from_millis(50);
/// The longest wait of a process outside any container. The daemon reads a new container's users and
/// volumes, and its pod cannot be stopped meanwhile.
const OF_THE_HOST: Duration = Duration::from_secs(20);
/// A report names so many waits.
const LISTED: usize = 64;
/// No directory ever changes.
const FOR_EVER: Duration = Duration::from_secs(1 << 30);

#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    pub patience: Duration,
    /// The pid of the daemon whose probe it serves. Such a gate has no container to outlive it for.
    pub probe_of: Option<u32>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Report {
    pub listed: BTreeMap<u64, Wait>,
    pub begun: u64,
    pub ended: u64,
    pub failed: u64,
    pub waited: Duration,
}

impl Report {
    pub fn waiting(&self) -> u64 {
        self.begun.saturating_sub(self.ended)
    }
}

/// Puts a new file system in the place of any earlier one, and returns the device to serve it on.
pub(super) fn mount(site: &Site) -> Result<OwnedFd> {
    let mount = || {
        mount::detach(&site.gate()).map_err(io::Error::other)?;
        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        let options =
            format!("fd={},rootmode=40000,user_id=0,group_id=0,allow_other", device.as_raw_fd());
        let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
        let options = std::ffi::CString::new(options)?;
        rustix::mount::mount("davit", site.gate(), "fuse.davit-gate", flags, &*options)?;
        Ok(device.into())
    };
    mount().map_err(|error: io::Error| Error::storage("mount /dev/fuse on", &site.gate(), error))
}

pub(super) async fn run(
    site: Site,
    orders: Orders,
    device: OwnedFd,
    reports: UnixListener,
) -> Result<()> {
    rustix::thread::set_name(orders.probe_of.map_or(c"davit-gate", |_| c"davit-trial"))?;
    if let Some(daemon) = orders.probe_of {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        if std::os::unix::process::parent_id() != daemon {
            return Ok(());
        }
    }
    let (report, listener) = watch::channel(Report::default());
    let waiters = Arc::new(Waiters { site, patience: orders.patience, report });
    let gate = Gate { waiters, executor: Handle::current(), directories: Mutex::default() };
    let serve =
        move || Ok(Session::from_fd(gate, device, SessionACL::All, Default::default())?.run()?);
    tokio::select! {
        ended = on_own_thread("gate", serve) => ended,
        never = helper::report(reports, listener) => match never {},
    }
}

struct Gate {
    waiters: Arc<Waiters>,
    executor: Handle,
    directories: Mutex<Directories>,
}

/// Those that the kernel holds. Each answer gives a new number, so one `forget` ends it.
#[derive(Default)]
struct Directories {
    paths: HashMap<INodeNo, PathBuf>,
    count: u64,
}

impl Filesystem for Gate {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let added = config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS);
        added.map_err(|_| io::Error::other("FUSE has no parallel look-ups"))
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let whole =
            lock(&self.directories).paths.get(&parent).cloned().unwrap_or_default().join(name);
        let mut names = whole.iter();
        let (view, path) = (names.next().unwrap_or_default(), names.as_path());
        if view == FAIL && parent != INodeNo::ROOT {
            return reply.error(Errno::EIO);
        }
        match self.waiters.site.meta().join(path).symlink_metadata() {
            Ok(found) if found.is_dir() => {
                let mut directories = lock(&self.directories);
                directories.count += 1;
                let number = INodeNo(INodeNo::ROOT.0 + directories.count);
                directories.paths.insert(number, whole);
                reply.entry(&FOR_EVER, &directory(number), Generation(0));
            }
            Ok(found) if found.is_file() && !self.waiters.site.has(path) => {
                let (waiters, thread) = (self.waiters.clone(), request.pid());
                let (view, path) = (view.to_string_lossy().into_owned(), path.to_owned());
                self.executor.spawn(async move {
                    waiters.wait(view, &path, thread).await;
                    reply.error(Errno::ENOENT);
                });
            }
            _ => reply.error(Errno::ENOENT),
        }
    }

    fn forget(&self, _: &Request, number: INodeNo, _: u64) {
        lock(&self.directories).paths.remove(&number);
    }

    fn getattr(&self, _: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&FOR_EVER, &directory(number));
    }
}

fn directory(ino: INodeNo) -> FileAttr {
    let [atime, mtime, ctime, crtime] = [UNIX_EPOCH; 4];
    let (size, blocks, uid, gid, rdev, flags) = Default::default();
    let (kind, perm, nlink, blksize) = (FileType::Directory, 0o500, 2, 4096);
    FileAttr {
        ino,
        size,
        blocks,
        atime,
        mtime,
        ctime,
        crtime,
        kind,
        perm,
        nlink,
        uid,
        gid,
        rdev,
        blksize,
        flags,
    }
}

struct Waiters {
    site: Site,
    patience: Duration,
    report: watch::Sender<Report>,
}

impl Waiters {
    /// Returns when the file is there, the thread has been killed, or patience has run out. Any
    /// other signal must not end the wait, as that would fail the open.
    async fn wait(&self, view: String, path: &Path, thread: u32) {
        let (began, mut id) = (Instant::now(), 0);
        self.report.send_modify(|report| (id, report.begun) = (report.begun, report.begun + 1));
        let in_image = Path::new("/").join(path.iter().skip(1).collect::<PathBuf>());
        let wait = Wait {
            view,
            path: in_image.to_string_lossy().into(),
            began: davit_linux::clock::now(),
        };
        let watch = async {
            sleep(TICK).await;
            while !self.site.has(path) && !is_killed(thread) {
                self.report.send_if_modified(|report| {
                    report.listed.len() < LISTED && report.listed.insert(id, wait.clone()).is_none()
                });
                sleep(TICK).await;
            }
        };
        let has_given_up = tokio::select! {
            () = watch => false,
            () = sleep(OF_THE_HOST), if is_of_the_host(thread) => true,
            is_there = self.ask_until_answered(path) => !is_there,
        };
        self.report.send_modify(|report| {
            report.listed.remove(&id);
            report.ended += 1;
            report.failed += u64::from(has_given_up);
            report.waited += began.elapsed();
        });
    }

    /// A fetcher that has been started again is asked again.
    async fn ask_until_answered(&self, path: &Path) -> bool {
        let progress = tokio::sync::Notify::new();
        let ask = async || {
            let mut fetcher = helper::connect(&self.site.wants())?;
            fetcher.write_all(&[path.as_os_str().as_bytes(), b"\0"].concat()).await?;
            loop {
                match fetcher.read_u8().await? {
                    PROGRESS => progress.notify_one(),
                    THERE => return Ok(()),
                    _ => return Err(io::Error::from(io::ErrorKind::InvalidData)),
                }
            }
        };
        tokio::select! {
            () = async { while ask().await.is_err() { sleep(PAUSE).await } } => true,
            () = async { while timeout(self.patience, progress.notified()).await.is_ok() {} } => false,
        }
    }
}

fn is_of_the_host(thread: u32) -> bool {
    let mounts = |task: &str| std::fs::read_link(format!("/proc/{task}/ns/mnt")).ok();
    mounts(&thread.to_string()) == mounts("self")
}

/// The kernel makes even a killed thread wait for the answer to a request that we have read.
fn is_killed(thread: u32) -> bool {
    const KILL: u64 = 1 << (rustix::process::Signal::KILL.as_raw() - 1);
    let status = std::fs::read(format!("/proc/{thread}/status")).unwrap_or_default();
    String::from_utf8_lossy(&status).lines().any(|line| {
        let pending = line.strip_prefix("SigPnd:").or(line.strip_prefix("ShdPnd:"));
        pending
            .and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
            .is_some_and(|mask| mask & KILL != 0)
    })
}
