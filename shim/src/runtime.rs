//! Calling the OCI runtime, through runc's command line, with the new process's streams set up.
//!
//! Any runtime but ours gets the command lines that containerd's shim would give it. Wrappers look
//! for them: NVIDIA's edits the bundle when it sees `create`, and passes all else on.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, anyhow};
use davit_linux::signal::Signal;
use davit_linux::socket;
use davit_linux::spawn::{Spawn, own_environment, path_of};
use davit_proto::shim::session::Descriptors;
use davit_proto::shim::{StartRequest, Step, Streams};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::reaper::{Child, Reaper};

const OWN: &str = "davit-runtime";

pub struct Runtime {
    /// A protected view of `davit-runtime`.
    own: OwnedFd,
    /// Where runtimes run, so that their hooks see the host's interfaces. `None` if we are there.
    host_network: Option<OwnedFd>,
    reaper: Reaper,
    calls: AtomicU64,
}

/// The files of one call, in the bundle. Those named after `scratch` are removed when it ends.
struct Files {
    scratch: PathBuf,
    log: PathBuf,
    pid: PathBuf,
}

impl Drop for Files {
    fn drop(&mut self) {
        for extension in ["log", "pid", "json", "tty"] {
            let _ = std::fs::remove_file(self.scratch.with_extension(extension));
        }
    }
}

impl Runtime {
    pub fn new(own: OwnedFd, host_network: Option<OwnedFd>, reaper: Reaper) -> Self {
        Self { own, host_network, reaper, calls: AtomicU64::new(0) }
    }

    /// Starts the container's first process. By the time this returns the runtime has exited, and
    /// the process is our child. `steps` gets those of our own runtime, also if it fails.
    pub async fn start(
        &self,
        container: &StartRequest,
        streams: Streams,
        steps: &mut Vec<Step>,
    ) -> Result<(Child, Descriptors)> {
        let (mut files, bundle) = (self.files(container), &*container.bundle);
        if container.runtime.is_empty() {
            let run = ["--debug", "run", "--bundle", bundle, "--detach"];
            let launched = self.launch(container, &files, &run, streams).await;
            let step = |line: Line| Some(Step { began_at: line.step?, name: line.msg });
            steps.extend(read_log(&files.log).into_iter().filter_map(step));
            return launched;
        }

        [files.log, files.pid] = ["log.json", "init.pid"].map(|name| Path::new(bundle).join(name));
        let (mut child, descriptors) =
            self.launch(container, &files, &["create", "--bundle", bundle], streams).await?;
        let unheard = pipes(Streams::default())?.0;
        if let Err(error) = self.call(container, &files, vec!["start".into()], unheard, None).await
        {
            child.process.as_ref().map(|process| process.signal(Signal::KILL));
            child.exit().await;
            return Err(error);
        }
        Ok((child, descriptors))
    }

    /// As [`Self::start`], for a further process, given as JSON.
    pub async fn exec(
        &self,
        container: &StartRequest,
        process: &[u8],
        streams: Streams,
    ) -> Result<(Child, Descriptors)> {
        let files = self.files(container);
        let path = files.scratch.with_extension("json");
        std::fs::write(&path, process).context("write the process")?;
        let exec = ["exec", "--process", &path.to_string_lossy(), "--detach"];
        self.launch(container, &files, &exec, streams).await
    }

    fn files(&self, container: &StartRequest) -> Files {
        let call = self.calls.fetch_add(1, Ordering::Relaxed);
        let scratch = Path::new(&container.bundle).join(format!("call-{call}"));
        Files { log: scratch.with_extension("log"), pid: scratch.with_extension("pid"), scratch }
    }

    /// Runs a command that leaves a process behind.
    async fn launch(
        &self,
        container: &StartRequest,
        files: &Files,
        command: &[&str],
        streams: Streams,
    ) -> Result<(Child, Descriptors)> {
        let listen = || Console::listen(&files.scratch.with_extension("tty"));
        let console = streams.terminal.then(listen).transpose()?;
        let mut command: Vec<OsString> = command.iter().map(Into::into).collect();
        command.extend(["--pid-file".into(), files.pid.clone().into()]);
        if let Some(console) = &console {
            command.extend(["--console-socket".into(), console.address.clone().into()]);
        }

        let (theirs, ours) = pipes(if streams.terminal { Streams::default() } else { streams })?;
        let watch = self.reaper.watch();
        self.call(container, files, command, theirs, ours.stderr.as_ref()).await?;
        let pid = std::fs::read_to_string(&files.pid).context("read the pid file")?;
        let child = watch.claim(pid.trim().parse().context("the pid file holds no number")?)?;
        Ok((child, console.map_or(Ok(ours), |console| console.accept(streams))?))
    }

    /// Runs the runtime to its end. `errors` is our end of its standard error.
    async fn call(
        &self,
        container: &StartRequest,
        files: &Files,
        command: Vec<OsString>,
        streams: [OwnedFd; 3],
        errors: Option<&OwnedFd>,
    ) -> Result<()> {
        let name = Some(&*container.runtime).filter(|name| !name.is_empty()).unwrap_or(OWN);
        let (program, mut args) = self.command_line(container, &files.log);
        args.extend(command.into_iter().chain([container.id.clone().into()]));
        let (watch, env) = (self.reaper.watch(), own_environment());
        let fds = streams.each_ref().map(AsFd::as_fd);
        let spawned = Spawn { program: &program, args: &args, env: &env, fds: &fds }.start();
        drop((streams, args, env));
        let code = watch.claim(spawned.with_context(|| format!("run {name}"))?)?.exit().await.code;
        if code == 0 {
            return Ok(());
        }
        let logged = read_log(&files.log).into_iter().rfind(|line| line.level == "error");
        // A wrapper may know nothing of the log.
        Err(match (logged, errors.and_then(last_words)) {
            (Some(line), _) => anyhow!(line.msg),
            (None, Some(words)) => anyhow!("{name} exited with code {code}: {words}"),
            (None, None) => anyhow!("{name} exited with code {code}"),
        })
    }

    /// The program, and its arguments up to the command.
    ///
    /// We never enter the host's network ourselves, even for an instant: monitoring reads the pod's
    /// counters through our pid. Our own runtime enters it, and may then become another.
    fn command_line(&self, container: &StartRequest, log: &Path) -> (PathBuf, Vec<OsString>) {
        let log: [OsString; 4] = ["--log".into(), log.into(), "--log-format".into(), "json".into()];
        let (mut program, mut args) = (path_of(&self.own), vec![OWN.into()]);
        if let Some(network) = &self.host_network {
            args.extend(["--network".into(), path_for_others(network).into()]);
        }
        match (&*container.runtime, &self.host_network) {
            ("", _) => {}
            (other, None) => (program, args) = (other.into(), vec![other.into()]),
            (other, Some(_)) => {
                args.extend(log.iter().cloned().chain(["become".into(), other.into()]))
            }
        }
        args.extend(["--root".into(), container.runtime_root.clone().into()]);
        args.extend(log.into_iter().chain(container.scope.then(|| "--systemd-cgroup".into())));
        (program, args)
    }
}

/// A path by which another process reaches what one of our descriptors refers to.
fn path_for_others(fd: &impl AsRawFd) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), fd.as_raw_fd()).into()
}

/// The start of what is waiting in a pipe.
fn last_words(pipe: &OwnedFd) -> Option<String> {
    let mut buffer = vec![0; 1024];
    rustix::io::ioctl_fionbio(pipe, true).ok()?;
    let length = rustix::io::read(pipe, &mut buffer).ok().filter(|length| *length > 0)?;
    Some(String::from_utf8_lossy(&buffer[..length]).trim().into())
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
        Ok(Self {
            listener,
            address: path_for_others(&bundle).join(path.file_name().unwrap_or_default()),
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
