//! Dumping a container's processes, and starting one from such a dump. The runtime drives CRIU.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use davit_linux::cgroup::Cgroup;
use davit_linux::error::{describe, found};
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use davit_linux::spawn::find_program;
use davit_proto::shim::RESTORE;
use futures_util::future::join_all;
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
const GRACE: Duration = Duration::from_secs(60);

/// A pod's connections cannot follow it to another address. So the original keeps them, and a
/// restored process finds them closed. runc has no such flag.
const CONNECTIONS: [&str; 2] = ["--tcp-close", "--tcp-skip-in-flight"];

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

    /// Writes the images of a frozen container into `images`, and CRIU's log and figures into the
    /// directory above. The container stays frozen.
    pub async fn dump(&self, images: &Path, cancel: &Cancel) -> Result<()> {
        // Not beside the images, or the log could not tell that their disk is full.
        let work = self.bundle.join("criu");
        let dumped = self
            .trace
            .step("dump the processes", self.call_checkpoint(images, &work, cancel))
            .await;
        let (above, is_own) = (images.with_file_name(""), self.handler()?.own);
        task::blocking(move || {
            let keep = |report: PathBuf| {
                std::fs::copy(&report, above.join(report.file_name().unwrap_or_default())).map(drop)
            };
            let outcome = match dumped {
                Ok(()) => layout::entries(&work).try_for_each(keep).context("keep CRIU's log"),
                Err(error) if is_own => Err(error),
                Err(error) => Err(errors_in(&work.join("dump.log")).unwrap_or(error)),
            };
            outcome.and(layout::remove(&work))
        })
        .await
    }

    async fn call_checkpoint(&self, images: &Path, work: &Path, cancel: &Cancel) -> Result<()> {
        let (handler, [images_text, work]) = (self.handler()?, [images, work].map(text));
        let scope = self.sandbox.placement().has_scopes().then_some("--systemd-cgroup");
        let mut args = Vec::from_iter(scope);
        args.extend(["checkpoint", "--leave-running", "--file-locks"]);
        args.extend(if handler.own { &CONNECTIONS[..] } else { &[] });
        args.extend(["--image-path", &images_text, "--work-path", &work, &self.id]);
        let call = handler.call_within(Duration::MAX, Some((&self.id, &self.bundle)), &args, b"");
        let interrupt = async {
            cancel.raised().await;
            // Without its directory, CRIU gives up in good order at the next file.
            let images = images.to_owned();
            let _ = task::blocking(move || layout::remove(&images)).await;
            // The runtime may not have started yet.
            loop {
                report(&self.id, "end the dump", self.end_dump().await);
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            called = call => cancel.check().and(called.map(drop)),
            never = interrupt => never,
        }
    }

    /// Ends any dump of it, even an earlier daemon's. Until then CRIU may freeze the container again.
    pub async fn end_dump(&self) -> Result<()> {
        let id = self.id.clone();
        let Some((runtime, children)) = task::blocking(move || dumpers_of(&id)).await? else {
            return Ok(());
        };
        // Ours then has CRIU let go. Another would just exit.
        if self.handler()?.own {
            let _ = runtime.signal(Signal::TERM);
        }
        let all = || children.iter().chain([&runtime]);
        let end = || timeout(GRACE, join_all(all().map(Process::exited)));
        if end().await.is_err() {
            all().for_each(|process| drop(process.signal(Signal::KILL)));
            end().await.context("wait for CRIU to die")?;
        }
        Ok(())
    }
}

/// runc only names CRIU's log, which is about to be deleted. Blocks.
fn errors_in(log: &Path) -> Option<anyhow::Error> {
    let lines = BufReader::new(File::open(log).ok()?).lines().map_while(Result::ok);
    let words = |line: String| Some(line.split_once("Error (")?.1.split_once("): ")?.1.to_owned());
    let errors = Vec::from_iter(lines.filter_map(words).take(8));
    (!errors.is_empty()).then(|| anyhow!("CRIU failed: {}", errors.join("; ")))
}

/// The runtime that is dumping this container, and its children. Blocks.
fn dumpers_of(id: &str) -> Result<Option<(Process, Vec<Process>)>> {
    let ours = std::fs::read_link("/proc/self/ns/mnt")?;
    let is_runtime = |dir: &PathBuf| {
        // No container is in this namespace, whatever it calls its processes.
        let is_the_hosts = dir.join("ns/mnt").read_link().is_ok_and(|theirs| theirs == ours);
        let line = is_the_hosts.then(|| std::fs::read(dir.join("cmdline")).ok()).flatten();
        let has = |word: &str| {
            line.iter()
                .flat_map(|line| line.split(|byte| *byte == 0))
                .any(|arg| arg == word.as_bytes())
        };
        ["checkpoint", "--image-path", id].into_iter().all(has)
    };
    let open = |pid: &str| Process::open(pid.parse().ok()?).ok();
    Ok(layout::entries("/proc".as_ref()).filter(is_runtime).find_map(|dir| {
        let runtime = open(dir.file_name()?.to_str()?)?;
        let lists = layout::entries(&dir.join("task")).map(|thread| thread.join("children"));
        let children: String =
            lists.filter_map(|list| std::fs::read_to_string(list).ok()).collect();
        Some((runtime, children.split_whitespace().filter_map(open).collect()))
    }))
}

/// The flags of the runtime's `restore`. Under `--confine` the bundle decides what the container may do.
pub(super) fn restore_flags(images: &Path) -> Vec<String> {
    ["--confine", "--file-locks", "--tcp-close", "--image-path", &text(images)]
        .map(String::from)
        .into()
}
