//! Running `davit-runtime pod`, which makes a pod's namespaces and starts its shim, and the files
//! that this leaves in the pod's directory.

use std::ffi::OsString;
use std::fs::{File, TryLockError};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use davit_linux::error::found;
use davit_linux::process::Process;
use davit_linux::socket;
use davit_linux::spawn::Spawn;
use rustix::process::{Pid, Signal, WaitOptions};
use rustix::process::{kill_process, kill_process_group, waitpgid, waitpid};
use tokio::time::{sleep, timeout};

use crate::fault::fault;
use crate::{layout, task};

pub const CONTROL: &str = "control.sock";
pub const SESSIONS: &str = "sessions.sock";
/// The pids and start times of the shim and the reaper, written by the program that starts them.
const PIDS: &str = "pids";
const LOG: &str = "shim.log";

/// How long `davit-runtime pod` may take. If its daemon has gone, it ends itself soon after.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// How long what has been killed may take to die.
const DYING: Duration = Duration::from_secs(10);

/// How much of the log's end is shown.
const TAIL: usize = 2048;

/// The shim, then the reaper if the pod has one. Each is `None` if it has gone.
pub type Listed = Vec<Option<Process>>;

/// One run of `davit-runtime pod`.
pub struct Run {
    pub dir: PathBuf,
    pub own_network: bool,
}

impl Run {
    /// After an error, all that it started has been killed. The sockets listen from before the
    /// shim starts, so there is no readiness to wait for.
    ///
    /// `command` gives the program and all its arguments, and may block.
    pub async fn finish(
        self,
        command: impl FnOnce() -> Result<(PathBuf, Vec<OsString>)> + Send + 'static,
    ) -> Result<Listed> {
        let dir = self.dir.clone();
        let spawn = move || command().and_then(|(program, args)| self.spawn(&program, &args));
        let (pid, pids) = task::blocking(spawn).await?;
        let pids = Arc::new(pids);
        let outcome = outcome(pid, pids.clone(), dir).await;
        if outcome.is_err() {
            // What is stuck in the kernel is reaped whenever it does die.
            let _ = timeout(DYING, tokio::spawn(kill_and_reap(pid, pids))).await;
        }
        outcome
    }

    /// Returns its pid, and the file to which it writes. Blocks.
    fn spawn(&self, program: &Path, args: &[OsString]) -> Result<(i32, File)> {
        layout::create(&self.dir)?;
        let named = |name| format!("create {}", self.dir.join(name).display());
        let listen = |name| socket::listen(&self.dir.join(name)).with_context(|| named(name));
        let create = |name| {
            let mut options = File::options();
            options.read(true).append(true).create(true);
            options.open(self.dir.join(name)).with_context(|| named(name))
        };
        let (control, sessions) = (listen(CONTROL)?, listen(SESSIONS)?);
        let (null, pids, log) = (File::open("/dev/null")?, create(PIDS)?, create(LOG)?);
        // It inherits this lock, so a later daemon can wait for one that is still at work.
        pids.lock()?;
        let runtime = File::open(program)?;
        let host_network = self.own_network.then(|| File::open("/proc/self/ns/net")).transpose()?;
        let mut fds = vec![
            null.as_fd(),
            pids.as_fd(),
            log.as_fd(),
            control.as_fd(),
            sessions.as_fd(),
            runtime.as_fd(),
        ];
        fds.extend(host_network.as_ref().map(AsFd::as_fd));
        let env = &task::environment();
        let pid = Spawn { program, args, env, fds: &fds }.start().context("run davit-runtime")?;
        Ok((pid, pids))
    }
}

/// It is reaped only if all went well. Otherwise its pid must go on naming its process group.
async fn outcome(pid: i32, pids: Arc<File>, dir: PathBuf) -> Result<Listed> {
    let run = Process::open(pid).context("wait for davit-runtime")?;
    timeout(DEADLINE, run.exited()).await.map_err(|_| {
        fault!(DeadlineExceeded, "davit-runtime did not finish within {DEADLINE:?}, and was killed")
    })?;
    task::blocking(move || {
        let ending = run.ending()?.context("davit-runtime has not exited")?;
        if !ending.is_success() {
            return Err(explain(&dir, format!("davit-runtime {ending}")));
        }
        let listed = find_listed(&pids)?;
        if !listed.first().is_some_and(Option::is_some) {
            return Err(explain(&dir, "the shim has exited".into()));
        }
        Ok(run.reap().map(|_| listed)?)
    })
    .await
}

/// The words in the log, or else why there are none. Blocks.
fn explain(dir: &Path, failure: String) -> anyhow::Error {
    let path = dir.join(LOG);
    let try_writing = || File::options().append(true).open(&path)?.write_all(b"\n");
    match log_tail(dir) {
        Ok(words) if !words.is_empty() => anyhow!(words.replace("davit-runtime: ", "")),
        Ok(_) => match try_writing().with_context(|| format!("write {}", path.display())) {
            Ok(()) => anyhow!(failure),
            Err(error) => error.context(format!("{failure}, and could not log why")),
        },
        Err(error) => error.context(failure),
    }
}

/// What it has started is our child, and is either listed or still in its process group. This needs
/// no descriptor, since the lack of one may be the failure.
async fn kill_and_reap(pid: i32, pids: Arc<File>) {
    let Some(group) = Pid::from_raw(pid) else { return };
    let _ = kill_process_group(group, Signal::KILL);
    let listed = task::blocking(move || read_listed(&pids)).await.unwrap_or_default();
    let mut listed: Vec<_> = listed.into_iter().filter_map(|(pid, _)| Pid::from_raw(pid)).collect();
    listed.retain(|pid| kill_process(*pid, Signal::KILL).is_ok());
    let mut pause = Duration::from_millis(1);
    loop {
        listed.retain(|pid| matches!(waitpid(Some(*pid), WaitOptions::NOHANG), Ok(None)));
        match listed.is_empty().then(|| waitpgid(group, WaitOptions::NOHANG)) {
            Some(Err(_)) => return,
            Some(Ok(Some(_))) => continue,
            _ => sleep(pause).await,
        }
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}

fn read_listed(pids: &File) -> Result<Vec<(i32, u64)>> {
    let mut text = [0; 128];
    let length = pids.read_at(&mut text, 0).context("read the shim's pid")?;
    let numbers = |line: &str| {
        let (pid, time) = line.split_once(' ')?;
        Some((pid.parse().ok().filter(|pid| *pid > 0)?, time.parse().ok()?))
    };
    Ok(String::from_utf8_lossy(&text[..length]).lines().map_while(numbers).collect())
}

fn find_listed(pids: &File) -> Result<Listed> {
    let find = |(pid, start_time)| Process::find(pid, start_time).context("find the pod's shim");
    read_listed(pids)?.into_iter().map(find).collect()
}

fn open_pids(dir: &Path) -> Result<Option<File>> {
    let path = dir.join(PIDS);
    found(File::open(&path)).with_context(|| format!("open {}", path.display()))
}

/// What was started in `dir`. Blocks.
pub fn find(dir: &Path) -> Result<Listed> {
    open_pids(dir)?.map_or(Ok(Vec::new()), |pids| find_listed(&pids))
}

/// As [`find`], after waiting for a run in flight, which may be an earlier daemon's.
pub async fn find_settled(dir: &Path, patience: Duration) -> Result<Listed> {
    let (began, mut pause) = (std::time::Instant::now(), Duration::from_millis(1));
    loop {
        let dir = dir.to_owned();
        // A wait for the lock could not be given up, and would keep its thread.
        let look = move || match open_pids(&dir)?.map(|pids| (pids.try_lock_shared(), pids)) {
            None => Ok(Some(Vec::new())),
            Some((Err(TryLockError::WouldBlock), _)) => Ok(None),
            Some((locked, pids)) => locked.map(|()| find_listed(&pids))?.map(Some),
        };
        if let Some(listed) = task::blocking(look).await? {
            return Ok(listed);
        }
        ensure!(
            began.elapsed() < patience,
            "davit-runtime is still making the pod after {patience:?}"
        );
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

/// The end of what the shim, and the runtime before it, have said. Blocks.
pub fn log_tail(dir: &Path) -> Result<String> {
    let read = || {
        let log = File::open(dir.join(LOG))?;
        let mut tail = vec![0; TAIL];
        let length = log.read_at(&mut tail, log.metadata()?.len().saturating_sub(TAIL as u64))?;
        Ok::<_, std::io::Error>(String::from_utf8_lossy(&tail[..length]).trim().to_owned())
    };
    Ok(found(read()).context("read the shim's log")?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The process that it starts leaves the group, as the shim does.
    #[tokio::test]
    async fn a_run_that_hangs_is_not_waited_for_for_ever_and_is_killed_with_what_it_started() {
        let dir = tempfile::tempdir().unwrap();
        let script = "setsid sh -c 'echo $$ 1; exec sleep 1000' & echo $$ >&2; kill -STOP $$";
        let args = ["sh", "-c", script].map(Into::into).into();
        let path = dir.path().to_owned();
        let run = Run { dir: path.clone(), own_network: false };
        let running = tokio::spawn(run.finish(|| Ok(("/bin/sh".into(), args))));
        let listed =
            || open_pids(&path).unwrap().and_then(|pids| read_listed(&pids).unwrap().pop());
        while listed().is_none() || log_tail(&path).unwrap().is_empty() {
            sleep(Duration::from_millis(1)).await;
        }
        let pids = [listed().unwrap().0, log_tail(&path).unwrap().parse().unwrap()];
        let processes = pids.map(|pid| Process::open(pid).unwrap());

        let waited = find_settled(&path, Duration::ZERO).await.unwrap_err();
        assert!(waited.to_string().contains("still making the pod"), "{waited}");
        // The clock now leaps to each timer.
        tokio::time::pause();
        let error = running.await.unwrap().unwrap_err();
        assert!(error.to_string().contains("did not finish within 60s"), "{error}");
        assert!(processes.iter().all(|process| process.exits_within(DEADLINE)));
    }
}
