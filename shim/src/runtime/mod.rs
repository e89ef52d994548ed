//! Calling the OCI runtime, through runc's command line, with the new process's streams set up.
//!
//! Any runtime but ours gets the command lines that containerd's shim would give it. Wrappers look
//! for them: NVIDIA's edits the bundle when it sees `create`, and passes all else on.
//!
//! A call that fails or is dropped leaves no process: the runtime, its hooks and what it was
//! starting are all killed.

mod files;
mod held;
mod own;
pub mod runsc;
mod streams;

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, anyhow, bail};
use davit_linux::spawn::{Spawn, own_environment};
use davit_proto::shim::report::Report;
use davit_proto::shim::session::Descriptors;
use davit_proto::shim::{StartRequest, Streams};
use rustix::io::Errno;

use self::files::Files;
pub use self::files::{new_in_memory, path_for_others, start_of};
use self::own::Own;
use self::streams::{Console, last_words, pipes};
use crate::hold::Hold;
use crate::reaper::{Child, Reaper, Watch};

pub struct Runtime {
    own: Own,
    /// Where runtimes run, so that their hooks see the host's interfaces. `None` if we are there.
    host_network: Option<OwnedFd>,
    reaper: Reaper,
    calls: AtomicU64,
}

/// One start or exec. However it ends, `report` gets what the runtime has logged.
struct Launch<'a> {
    container: &'a StartRequest,
    /// What the runtime gets before its command, besides the usual.
    flags: &'a [String],
    files: Files,
    report: &'a mut Report,
    /// Until the new process has been claimed.
    watch: Option<Watch>,
}

impl Drop for Launch<'_> {
    fn drop(&mut self) {
        // A runtime that was given up on may have just finished, and left us the process.
        if let Some((watch, Ok(pid))) =
            self.watch.take().map(|watch| (watch, self.files.read_pid()))
        {
            watch.kill_unclaimed(pid);
        }
        *self.report = self.files.report();
    }
}

impl Runtime {
    pub fn new(own: OwnedFd, host_network: Option<OwnedFd>, reaper: Reaper) -> Self {
        Self { own: Own::inherited(own), host_network, reaper, calls: AtomicU64::new(0) }
    }

    /// See [`Own::replace`].
    pub async fn replace_own(&self, offered: OwnedFd) -> Result<Option<String>> {
        self.own.replace(offered, &self.reaper).await
    }

    /// Starts the container's first process. By the time this returns the runtime has exited, and
    /// the process is our child. With a hold, its program runs only once that lets it.
    pub async fn start(
        &self,
        container: &StartRequest,
        streams: Streams,
        hold: Option<&Hold>,
        report: &mut Report,
    ) -> Result<(Child, Descriptors)> {
        let (mut launch, bundle) = (self.prepare(container, report)?, &*container.bundle);
        let run = ["--debug", "run", "--bundle", bundle, "--detach"];
        let create = ["--debug", "create", "--bundle", bundle];
        match (container.runtime.is_empty(), hold) {
            _ if !container.restore.is_empty() => {
                let mut restore = vec!["restore", "--bundle", bundle, "--detach"];
                restore.extend(container.restore.iter().map(String::as_str));
                self.launch(&mut launch, &restore, streams, None).await
            }
            (true, None) => self.launch(&mut launch, &run, streams, None).await,
            (true, Some(hold)) if self.own.holds() => {
                // It outlives the call, or the runtime could be killed halfway through giving up.
                let (mut line, theirs) = held::Line::open()?;
                let run = [&run[..], &[held::FLAG]].concat();
                tokio::select! {
                    launched = self.launch(&mut launch, &run, streams, Some(theirs)) => launched,
                    never = line.relay(hold) => match never {},
                }
            }
            (true, Some(_)) => self.create_and_start(&mut launch, &create, streams, hold).await,
            (false, _) => {
                launch.files.log = Path::new(bundle).join("log.json");
                launch.files.pid = Some(Path::new(bundle).join("init.pid"));
                self.create_and_start(&mut launch, &create[1..], streams, hold).await
            }
        }
    }

    async fn create_and_start(
        &self,
        launch: &mut Launch<'_>,
        create: &[&str],
        streams: Streams,
        hold: Option<&Hold>,
    ) -> Result<(Child, Descriptors)> {
        let (mut child, descriptors) = self.launch(launch, create, streams, None).await?;
        if let Some(hold) = hold {
            let pid = child.handle.pid;
            tokio::select! {
                biased;
                _ = child.exit() => bail!("the process was killed while its start was held"),
                () = hold.keep(pid) => {}
            }
        }
        let (theirs, ours) = pipes(Streams { stderr: true, ..Streams::default() })?;
        let start = vec!["start".into(), launch.container.id.clone().into()];
        if let Err(error) = self.call(launch, start, theirs.into(), &ours).await {
            child.kill().await;
            return Err(error);
        }
        Ok((child, descriptors))
    }

    /// As [`Self::start`], for a further process, given as JSON.
    pub async fn exec(
        &self,
        container: &StartRequest,
        process: Vec<u8>,
        streams: Streams,
        report: &mut Report,
    ) -> Result<(Child, Descriptors)> {
        let mut launch = self.prepare(container, report)?;
        let path = launch.files.write_process(&process)?;
        drop(process);
        let exec = ["exec", "--process", &path.to_string_lossy(), "--detach"];
        self.launch(&mut launch, &exec, streams, None).await
    }

    fn prepare<'a>(
        &self,
        container: &'a StartRequest,
        report: &'a mut Report,
    ) -> Result<Launch<'a>> {
        let call = self.calls.fetch_add(1, Ordering::Relaxed);
        let scratch = Path::new(&container.bundle).join(format!("call-{call}"));
        let files = if container.runtime.is_empty() && self.own.logs_pids() {
            Files::in_memory(scratch)?
        } else {
            Files::in_bundle(scratch)
        };
        Ok(Launch { container, flags: &[], files, report, watch: None })
    }

    /// Runs a command that leaves a process behind. `extra` is its descriptor 3.
    async fn launch(
        &self,
        launch: &mut Launch<'_>,
        command: &[&str],
        streams: Streams,
        extra: Option<OwnedFd>,
    ) -> Result<(Child, Descriptors)> {
        let console =
            streams.terminal.then(|| Console::listen(&launch.files.console())).transpose()?;
        let mut command: Vec<OsString> = command.iter().map(Into::into).collect();
        match &launch.files.pid {
            Some(path) => command.extend(["--pid-file".into(), path.into()]),
            None => command.push("--log-pid".into()),
        }
        command.extend(console.iter().flat_map(Console::flag));
        command.push(launch.container.id.clone().into());

        let (theirs, ours) = pipes(if streams.terminal { Streams::default() } else { streams })?;
        launch.watch = Some(self.reaper.watch());
        self.call(launch, command, theirs.into_iter().chain(extra).collect(), &ours).await?;
        let watch = launch.watch.take().context("the process was claimed twice")?;
        let child = watch.claim(launch.files.read_pid()?)?;
        Ok((child, console.map_or(Ok(ours), |console| console.accept(streams))?))
    }

    /// Runs the runtime to its end, on `streams`, of which `ours` are the other ends.
    async fn call(
        &self,
        Launch { container, flags, files, .. }: &Launch<'_>,
        command: Vec<OsString>,
        streams: Vec<OwnedFd>,
        ours: &Descriptors,
    ) -> Result<()> {
        let name = Some(&*container.runtime).filter(|name| !name.is_empty()).unwrap_or(own::NAME);
        let (program, mut args) = self.command_line(container, &files.log);
        args.extend(flags.iter().map(Into::into).chain(command));
        let spawned = self.spawn(&program, args, own_environment(), streams);
        let code = spawned.with_context(|| format!("run {name}"))?.exit().await.code;
        if code == 0 {
            return Ok(());
        }
        let words = ours.stderr.as_ref().and_then(last_words);
        let failure = match (files.report().error, words) {
            (Some(logged), _) => logged,
            (None, Some(words)) => format!("{name} exited with code {code}: {words}"),
            (None, None) => format!("{name} exited with code {code}"),
        };
        if files.may_lack_space() {
            return Err(Errno::NOSPC).context(format!("{failure}; the state directory is full"));
        }
        Err(anyhow!(failure))
    }

    /// It takes all that the program is given, so that none of that is kept while it runs.
    pub fn spawn(
        &self,
        program: &Path,
        args: Vec<OsString>,
        env: Vec<OsString>,
        streams: Vec<OwnedFd>,
    ) -> Result<Child> {
        let (watch, fds) = (self.reaper.watch(), Vec::from_iter(streams.iter().map(AsFd::as_fd)));
        let pid = Spawn { program, args: &args, env: &env, fds: &fds }.start()?;
        watch.claim(pid)
    }

    /// The program, and its arguments up to the command.
    fn command_line(&self, container: &StartRequest, log: &Path) -> (PathBuf, Vec<OsString>) {
        let log: [OsString; 4] = ["--log".into(), log.into(), "--log-format".into(), "json".into()];
        let (program, mut args) = self.on_host(&container.runtime, &log);
        args.extend(["--root".into(), container.runtime_root.clone().into()]);
        args.extend(log.into_iter().chain(container.scope.then(|| "--systemd-cgroup".into())));
        (program, args)
    }

    /// How a program, or for none our own runtime, is run in the host's network. `log` has the flags
    /// that say where a failure to get there is logged.
    ///
    /// We never enter the host's network ourselves, even for an instant: monitoring reads the pod's
    /// counters through our pid. Our own runtime enters it, and may then become another.
    pub fn on_host(&self, other: &str, log: &[OsString]) -> (PathBuf, Vec<OsString>) {
        let (mut program, mut args) = (self.own.path(), vec![own::NAME.into()]);
        if let Some(network) = &self.host_network {
            args.extend(["--network".into(), path_for_others(network).into()]);
        }
        match (other, &self.host_network) {
            ("", _) => {}
            (other, None) => (program, args) = (other.into(), vec![other.into()]),
            (other, Some(_)) => {
                args.extend(log.iter().cloned().chain(["become".into(), other.into()]))
            }
        }
        (program, args)
    }
}
