//! A new process's standard streams: pipes of ours, or a terminal that the runtime makes.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_linux::socket;
use davit_proto::shim::Streams;
use davit_proto::shim::session::Descriptors;
use rustix::pipe::{PipeFlags, pipe_with};

use super::files::path_for_others;

/// The process's standard streams, and our ends. Those that nobody wants are `/dev/null`.
pub fn pipes(streams: Streams) -> Result<([OwnedFd; 3], Descriptors)> {
    let stream = |wanted: bool, input: bool| -> Result<(OwnedFd, Option<OwnedFd>)> {
        if !wanted {
            let null = File::options().read(true).write(true).open("/dev/null");
            return Ok((null.context("open /dev/null")?.into(), None));
        }
        let (read, write) = pipe_with(PipeFlags::CLOEXEC).context("create a pipe")?;
        Ok(if input { (read, Some(write)) } else { (write, Some(read)) })
    };
    let (input, stdin) = stream(streams.stdin, true)?;
    let (output, stdout) = stream(streams.stdout, false)?;
    let (errors, stderr) = stream(streams.stderr, false)?;
    Ok(([input, output, errors], Descriptors { stdin, stdout, stderr, terminal: None }))
}

/// The start of what is waiting in a pipe.
pub fn last_words(pipe: &OwnedFd) -> Option<String> {
    let mut buffer = vec![0; 1024];
    rustix::io::ioctl_fionbio(pipe, true).ok()?;
    let length = rustix::io::read(pipe, &mut buffer).ok().filter(|length| *length > 0)?;
    Some(String::from_utf8_lossy(&buffer[..length]).trim().into())
}

/// The socket over which the runtime sends a terminal's master.
pub struct Console {
    listener: UnixListener,
    /// A path to it that is short enough for any runtime, by way of `_bundle`.
    address: PathBuf,
    _bundle: File,
}

impl Console {
    pub fn listen(path: &Path) -> Result<Self> {
        let listener = socket::listen(path).context("create the console socket")?;
        listener.set_nonblocking(true)?;
        let bundle = File::open(path.parent().context("no bundle")?).context("open the bundle")?;
        Ok(Self {
            listener,
            address: path_for_others(&bundle).join(path.file_name().unwrap_or_default()),
            _bundle: bundle,
        })
    }

    /// How a runtime is told of it.
    pub fn flag(&self) -> [OsString; 2] {
        ["--console-socket".into(), self.address.clone().into()]
    }

    /// The runtime has exited, so its message is already waiting.
    pub fn accept(self, streams: Streams) -> Result<Descriptors> {
        let (connection, _) = self.listener.accept().context("take the runtime's terminal")?;
        connection.set_nonblocking(true)?;
        let (_, mut fds) =
            socket::receive(connection, &mut [0; 4096]).context("take the runtime's terminal")?;
        let master = fds.pop().context("the runtime sent no terminal")?;
        let copy = || master.try_clone().context("copy the terminal's descriptor");
        let (stdin, stdout) = (streams.stdin.then(copy).transpose()?, Some(copy()?));
        Ok(Descriptors { stdin, stdout, stderr: None, terminal: Some(master) })
    }
}
