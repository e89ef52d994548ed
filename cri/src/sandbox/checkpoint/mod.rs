//! Dumping a container's processes, and starting one from such a dump. The runtime drives CRIU.

mod criu;
mod dumpers;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use davit_linux::cgroup::Cgroup;
use davit_linux::error::found;
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use futures_util::future::join_all;
use tokio::time::timeout;

use self::dumpers::Dumpers;
use super::Task;
use crate::fault::report;
use crate::request::Cancel;
use crate::text::text;
use crate::{layout, task};

/// How long a dump that is no longer wanted has to end by itself. CRIU borrows the processes that it
/// dumps, and if it is killed at the wrong instant, they crash.
const GRACE: Duration = Duration::from_secs(60);

/// A pod's connections cannot follow it to another address. So the original keeps them, and a
/// restored process finds them closed. runc has no such flag.
const CONNECTIONS: [&str; 2] = ["--tcp-close", "--tcp-skip-in-flight"];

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

    /// Those of its processes that another container or the pod's reaper has adopted. CRIU saves only
    /// the descendants of the first. Blocks.
    pub fn strays(&self) -> Result<Vec<i32>> {
        let pids =
            Cgroup::open(self.cgroup.as_ref().context("the container has no cgroup")?)?.pids()?;
        let namespace = |pid| std::fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        // The parent of the first process, and of an exec, is outside the namespace.
        let is_stray = |pid: &i32| {
            let parent = dumpers::relative_of(*pid, "PPid:").filter(|it| !pids.contains(it));
            parent.is_some_and(|parent| namespace(parent) == namespace(*pid))
        };
        Ok(pids.iter().copied().filter(is_stray).collect())
    }

    /// Where CRIU writes its log and figures. It is not beside the images, or the log could not tell
    /// that their disk is full. After a failure the log stays there, until the next dump.
    pub fn work_dir(&self) -> PathBuf {
        self.bundle.join("criu")
    }

    /// Writes the images of a frozen container into `images`. The container stays frozen.
    pub async fn dump(&self, images: &Path, cancel: &Cancel) -> Result<()> {
        let work = self.work_dir();
        let call = self.call_checkpoint(images, &work, cancel);
        let Err(error) = self.trace.step("dump the processes", call).await else { return Ok(()) };
        // CRIU outlives a runtime that is killed.
        report(&self.id, "end the dump", self.end_dump().await);
        if self.handler()?.own {
            return Err(error);
        }
        task::blocking(move || Err(errors_in(&work.join("dump.log")).unwrap_or(error))).await
    }

    /// Moves CRIU's log and figures into `dir`, after a dump. Blocks.
    pub fn keep_dump_log(&self, dir: &Path) -> Result<()> {
        let keep = |report: PathBuf| {
            std::fs::copy(&report, dir.join(report.file_name().unwrap_or_default())).map(drop)
        };
        layout::entries(&self.work_dir()).try_for_each(keep).context("keep CRIU's log")?;
        layout::remove(&self.work_dir())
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
            // Without its directory, CRIU gives up in good order at the next file. That disk may hang.
            let images = images.to_owned();
            let withdraw = task::blocking(move || layout::remove(&images));
            // The runtime may not have started yet.
            let end = async {
                loop {
                    report(&self.id, "end the dump", self.end_dump().await);
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            };
            tokio::join!(withdraw, end).1
        };
        tokio::select! {
            called = call => cancel.check().and(called.map(drop)),
            never = interrupt => never,
        }
    }

    /// Ends any dump of it, even an earlier daemon's. Until then CRIU may freeze the container again.
    pub async fn end_dump(&self) -> Result<()> {
        let (id, cgroup) = (self.id.clone(), self.cgroup.clone());
        let find = move || Ok(Dumpers::find(&id, cgroup.as_deref()));
        let Dumpers { runtime, others } = task::blocking(find).await?;
        // Ours then has CRIU let go. Another would just exit.
        if let Some(runtime) = runtime.as_ref().filter(|_| self.handler().is_ok_and(|it| it.own)) {
            let _ = runtime.signal(Signal::TERM);
        }
        let all = || others.iter().chain(&runtime);
        let end = || timeout(GRACE, join_all(all().map(Process::exited)));
        if end().await.is_err() {
            all().for_each(|process| drop(process.signal(Signal::KILL)));
            end().await.context("wait for CRIU to die")?;
        }
        Ok(())
    }
}

/// runc only names CRIU's log. Blocks.
fn errors_in(log: &Path) -> Option<anyhow::Error> {
    let lines = BufReader::new(File::open(log).ok()?).lines().map_while(Result::ok);
    let words = |line: String| Some(line.split_once("Error (")?.1.split_once("): ")?.1.to_owned());
    let errors = Vec::from_iter(lines.filter_map(words).take(8));
    (!errors.is_empty()).then(|| anyhow!("CRIU failed: {}", errors.join("; ")))
}

/// The flags of the runtime's `restore`. Under `--confine` the bundle decides what the container may do.
pub(super) fn restore_flags(images: &Path) -> Vec<String> {
    ["--confine", "--file-locks", "--tcp-close", "--image-path", &text(images)]
        .map(String::from)
        .into()
}
