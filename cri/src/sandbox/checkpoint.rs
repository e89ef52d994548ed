//! Dumping a container's processes, and starting one from such a dump. The runtime drives CRIU.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use davit_linux::cgroup::Cgroup;
use davit_linux::error::{describe, found};
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use davit_linux::spawn::find_program;
use davit_proto::shim::RESTORE;
use tokio::time::timeout;

use super::{Sandboxes, Task};
use crate::config::HandlerKind;
use crate::fault::{fault, is_shortage, report, require};
use crate::request::{Cancel, PodRequest};
use crate::task::{self, lock};
use crate::text::text;
use crate::{host, layout};

/// How long a dump that is no longer wanted has to end by itself. CRIU borrows the processes that it
/// dumps, and if it is killed at the wrong instant, they crash.
const GRACE: Duration = Duration::from_secs(10);

/// The CRIU that has passed its check, by its inode and the time of that's last change.
static FIT: Mutex<Option<(u64, i64, i64)>> = Mutex::new(None);

impl Sandboxes {
    /// Where CRIU is, if it is installed.
    pub async fn find_criu(&self) -> Result<Option<PathBuf>> {
        task::blocking(|| Ok(find_program("criu"))).await
    }

    /// Refuses a CRIU that is missing, or that cannot work on this kernel. Returns its path.
    pub async fn require_criu(&self) -> Result<PathBuf> {
        let missing = "checkpoints need CRIU, and there is no criu on the daemon's PATH";
        let criu =
            self.find_criu().await?.ok_or_else(|| fault!(FailedPrecondition, "{missing}"))?;
        task::aside(async move {
            let identity = criu.metadata().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()))?;
            if *lock(&FIT) != Some(identity) {
                check(&criu).await?;
                *lock(&FIT) = Some(identity);
            }
            Ok(criu)
        })
        .await
    }

    /// Refuses a pod whose containers could not be started from a checkpoint.
    pub async fn admit_restore(&self, pod: &PodRequest) -> Result<()> {
        let (handler, name) = (self.handlers.get(&pod.handler)?, &pod.handler);
        require!(
            handler.own && handler.settings.kind == HandlerKind::Runc,
            Unimplemented,
            "the runtime handler {name:?} cannot restore a pod: only davit-runtime keeps a \
             checkpoint within what the request allows"
        );
        self.require_criu().await?;
        // An older shim would start the program afresh.
        let shim = task::aside(async {
            let args = ["davit-shim", "--version"].map(OsString::from);
            task::run_program(&host::shim_path()?, &args, b"").await
        });
        let knows =
            String::from_utf8_lossy(&shim.await?).split_whitespace().any(|it| it == RESTORE);
        require!(knows, FailedPrecondition, "the installed davit-shim is too old to restore a pod");
        Ok(())
    }
}

async fn check(criu: &Path) -> Result<()> {
    match task::run_program(criu, &["criu", "check"].map(OsString::from), b"").await {
        Err(error) if !is_shortage(&error) => {
            let why = describe(&error).split_whitespace().collect::<Vec<_>>().join(" ");
            let criu = criu.display();
            Err(fault!(
                FailedPrecondition,
                "the CRIU at {criu} is unfit: `criu check` says: {why:.600}"
            ))
        }
        checked => checked.map(drop),
    }
}

impl Task {
    pub async fn freeze(&self) -> Result<()> {
        let cgroup = self.cgroup.clone().context("the container has no cgroup")?;
        let freeze = move || Cgroup::open(&cgroup)?.set_frozen(true);
        self.trace.blocking_step("freeze the container", freeze).await
    }

    /// A container that has gone needs none.
    pub async fn thaw(&self) -> Result<()> {
        let Some(path) = self.cgroup.clone() else { return Ok(()) };
        let thaw = move || {
            let thawed = found(Cgroup::open(&path))?.map_or(Ok(()), |it| it.set_frozen(false));
            thawed.or_else(|error| if path.exists() { Err(error) } else { Ok(()) })
        };
        self.trace.blocking_step("thaw the container", thaw).await
    }

    /// Writes the images of a frozen container into `images`, and CRIU's log into the directory
    /// above. The container stays frozen.
    pub async fn dump(&self, images: &Path, cancel: &Cancel) -> Result<()> {
        let (handler, work) = (self.handler()?, text(images.parent().unwrap_or(images)));
        let path = text(images);
        let mut args =
            Vec::from_iter(self.sandbox.placement().has_scopes().then_some("--systemd-cgroup"));
        args.extend(["checkpoint", "--leave-running", "--file-locks"]);
        args.extend(["--image-path", &path, "--work-path", &work, &self.id]);
        let dump = async {
            let about = Some((&*self.id, &*self.bundle));
            let mut call = pin!(handler.call_within(Duration::MAX, about, &args, b""));
            let why = tokio::select! {
                called = &mut call => return called.map(drop),
                why = cancel.raised() => why,
            };
            // CRIU gives up in good order at the next file that it cannot create.
            let images = images.to_owned();
            report(
                &self.id,
                "withdraw the images",
                task::blocking(move || layout::remove(&images)).await,
            );
            if timeout(GRACE, &mut call).await.is_err() {
                self.end_dump(Duration::ZERO).await?;
                call.await?;
            }
            Err(why)
        };
        self.trace.step("dump the processes", dump).await
    }

    /// Waits for a dump that an earlier daemon left at work, which would freeze the container again.
    pub async fn outwait_dump(&self) -> Result<()> {
        self.end_dump(GRACE).await
    }

    async fn end_dump(&self, grace: Duration) -> Result<()> {
        let id = self.id.clone();
        for process in task::blocking(move || dumpers_of(&id)).await?.iter().rev() {
            if timeout(grace, process.exited()).await.is_err() {
                let _ = process.signal(Signal::KILL);
                let ended = timeout(GRACE, process.exited()).await;
                ensure!(ended.is_ok(), "process {} of the dump does not die", process.pid());
            }
        }
        Ok(())
    }
}

/// The runtime that is dumping this container, and then its children. Blocks.
fn dumpers_of(id: &str) -> Result<Vec<Process>> {
    let ours = std::fs::read_link("/proc/self/ns/pid")?;
    let is_runtime = |pid: &i32| {
        let line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let has = |word: &str| line.split(|byte| *byte == 0).any(|arg| arg == word.as_bytes());
        let is_the_hosts =
            || std::fs::read_link(format!("/proc/{pid}/ns/pid")).is_ok_and(|it| it == ours);
        has("checkpoint") && has("--image-path") && has(id) && is_the_hosts()
    };
    let pid_of = |path: PathBuf| path.file_name()?.to_str()?.parse().ok();
    let mut pids: Vec<i32> =
        layout::entries("/proc".as_ref()).filter_map(pid_of).filter(is_runtime).collect();
    for pid in pids.clone() {
        for thread in layout::entries(format!("/proc/{pid}/task").as_ref()) {
            let children = std::fs::read_to_string(thread.join("children")).unwrap_or_default();
            pids.extend(children.split_whitespace().filter_map(|child| child.parse::<i32>().ok()));
        }
    }
    Ok(pids.into_iter().filter_map(|pid| Process::open(pid).ok()).collect())
}

/// The flags of the runtime's `restore`. Under `--confine` the bundle decides what the container may do.
pub(super) fn restore_flags(images: &Path) -> Vec<String> {
    ["--confine", "--file-locks", "--image-path", &text(images)].map(String::from).into()
}
