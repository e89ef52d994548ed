//! Calling the OCI runtime, through runc's command line, with the new process's streams set up.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail};
use davit_linux::socket;
use davit_linux::spawn::{Spawn, own_environment, path_of};
use davit_proto::shim::session::Descriptors;
use davit_proto::shim::{StartRequest, Step, Streams};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::reaper::{Child, Reaper};

pub struct Runtime {
    /// A protected view of `davit-runtime`.
    own: OwnedFd,
    reaper: Reaper,
    calls: AtomicU64,
}

/// The files of one call, in the bundle. They are removed when it ends.
struct Scratch(PathBuf);

impl Scratch {
    fn file(&self, extension: &str) -> PathBuf {
        self.0.with_extension(extension)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        for extension in ["log", "pid", "json", "tty"] {
            let _ = std::fs::remove_file(self.file(extension));
        }
    }
}

impl Runtime {
    pub fn new(own: OwnedFd, reaper: Reaper) -> Self {
        Self { own, reaper, calls: AtomicU64::new(0) }
    }

    /// Starts the container's first process or, given its JSON, a further one. By the time this
    /// returns the runtime has exited, and the process is our child. `steps` gets those of a
    /// first process, also if it fails.
    pub async fn launch(
        &self,
        container: &StartRequest,
        exec: Option<&[u8]>,
        streams: Streams,
        steps: &mut Vec<Step>,
    ) -> Result<(Child, Descriptors)> {
        let call = self.calls.fetch_add(1, Ordering::Relaxed);
        let scratch = Scratch(Path::new(&container.bundle).join(format!("call-{call}")));
        let console =
            streams.terminal.then(|| Console::listen(&scratch.file("tty"))).transpose()?;
        let (program, name) = match container.runtime.as_str() {
            "" => (path_of(&self.own), "davit-runtime"),
            other => (other.into(), other),
        };

        let mut args: Vec<OsString> =
            [name, "--root", &container.runtime_root, "--log-format", "json"]
                .map(Into::into)
                .into();
        args.extend(["--log".into(), scratch.file("log").into()]);
        let tells_steps = exec.is_none() && container.runtime.is_empty();
        args.extend(tells_steps.then(|| "--debug".into()));
        if let Some(process) = exec {
            std::fs::write(scratch.file("json"), process).context("write the process")?;
            args.extend(["exec".into(), "--process".into(), scratch.file("json").into()]);
        } else {
            args.extend(["run", "--bundle", &container.bundle].map(Into::into));
        }
        args.extend(["--detach".into(), "--pid-file".into(), scratch.file("pid").into()]);
        args.extend(
            console
                .iter()
                .flat_map(|console| ["--console-socket".into(), console.address.clone().into()]),
        );
        args.push(container.id.clone().into());

        let (theirs, ours) = pipes(if streams.terminal { Streams::default() } else { streams })?;
        let watch = self.reaper.watch();
        let spawned = Spawn {
            program: &program,
            args: &args,
            env: &own_environment(),
            fds: &theirs.each_ref().map(AsFd::as_fd),
        }
        .start();
        drop(theirs);
        let exit = watch.claim(spawned.with_context(|| format!("run {name}"))?)?.exit().await;
        if tells_steps {
            let step = |line: Line| Some(Step { began_at: line.step?, name: line.msg });
            steps.extend(read_log(&scratch.file("log")).into_iter().filter_map(step));
        }
        if exit.code != 0 {
            match read_log(&scratch.file("log")).into_iter().rfind(|line| line.level == "error") {
                Some(line) => bail!(line.msg),
                None => bail!("{name} exited with code {}", exit.code),
            }
        }

        let pid = std::fs::read_to_string(scratch.file("pid")).context("read the pid file")?;
        let child = watch.claim(pid.trim().parse().context("the pid file holds no number")?)?;
        Ok((child, console.map_or(Ok(ours), |console| console.accept(streams))?))
    }
}

/// The process's standard streams, and our ends. Those that nobody wants are `/dev/null`.
fn pipes(streams: Streams) -> Result<([OwnedFd; 3], Descriptors)> {
    let stream = |wanted: bool, input: bool| -> Result<(OwnedFd, Option<OwnedFd>)> {
        if !wanted {
            return Ok((File::options().read(true).write(true).open("/dev/null")?.into(), None));
        }
        let (read, write) = pipe_with(PipeFlags::CLOEXEC).context("create a pipe")?;
        Ok(if input { (read, Some(write)) } else { (write, Some(read)) })
    };
    let (input, stdin) = stream(streams.stdin, true)?;
    let (output, stdout) = stream(streams.stdout, false)?;
    let (errors, stderr) = stream(streams.stderr, false)?;
    Ok(([input, output, errors], Descriptors { stdin, stdout, stderr, terminal: None }))
}

/// The socket over which the runtime sends a terminal's master.
struct Console {
    listener: UnixListener,
    /// A path to it that is short enough for any runtime, by way of `_bundle`.
    address: PathBuf,
    _bundle: File,
}

impl Console {
    fn listen(path: &Path) -> Result<Self> {
        let listener = socket::listen(path).context("create the console socket")?;
        listener.set_nonblocking(true)?;
        let bundle = File::open(path.parent().context("no bundle")?)?;
        let dir = PathBuf::from(format!("/proc/{}/fd/{}", std::process::id(), bundle.as_raw_fd()));
        Ok(Self {
            listener,
            address: dir.join(path.file_name().unwrap_or_default()),
            _bundle: bundle,
        })
    }

    /// The runtime has exited, so its message is already waiting.
    fn accept(self, streams: Streams) -> Result<Descriptors> {
        let (connection, _) = self.listener.accept().context("the runtime sent no terminal")?;
        connection.set_nonblocking(true)?;
        let master = socket::receive(connection, &mut [0; 4096])?
            .1
            .pop()
            .context("the runtime sent no terminal")?;
        let stdin = streams.stdin.then(|| master.try_clone()).transpose()?;
        Ok(Descriptors {
            stdin,
            stdout: Some(master.try_clone()?),
            stderr: None,
            terminal: Some(master),
        })
    }
}

/// A line of a runtime's JSON log.
#[derive(serde::Deserialize)]
struct Line {
    level: String,
    msg: String,
    /// When the step that `msg` names began.
    step: Option<i64>,
}

fn read_log(log: &Path) -> Vec<Line> {
    let text = std::fs::read_to_string(log).unwrap_or_default();
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}
