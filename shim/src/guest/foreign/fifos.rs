//! The standard streams of a process under a foreign shim, which copies them to and from FIFOs.
//!
//! Output is read straight from those. Input and a terminal's size come through pipes, since the
//! shim must be told of the input's end and of each size by a call.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use davit_proto::shim::Streams;
use davit_proto::shim::session::Descriptors;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinSet;

use super::connection::Remote;

/// Dropping it removes the files and ends the copying.
pub struct Fifos {
    /// Of standard input, output and error.
    paths: [Option<PathBuf>; 3],
    is_terminal: bool,
    copiers: JoinSet<Result<()>>,
}

impl Fifos {
    /// Their names are `stem` with an extension. Also returns our ends of the output.
    pub fn make(stem: &Path, streams: Streams) -> Result<(Self, Descriptors)> {
        let Streams { stdin, stdout, stderr, terminal } = streams;
        let wanted = [("in", stdin), ("out", stdout || terminal), ("err", stderr && !terminal)];
        let paths = wanted.map(|(name, wanted)| wanted.then(|| stem.with_extension(name)));
        let fifos = Self { paths, is_terminal: terminal, copiers: JoinSet::new() };
        let make = |stream: usize| fifos.paths[stream].as_deref().map(make_fifo).transpose();
        let (_, stdout, stderr) = (make(0)?, make(1)?, make(2)?);
        Ok((fifos, Descriptors { stdout, stderr, ..Descriptors::default() }))
    }

    /// As the shim is told them.
    pub fn paths(&self) -> [String; 3] {
        self.paths.clone().map(|path| path.unwrap_or_default().to_string_lossy().into_owned())
    }

    /// Adds our ends of the input and of the terminal, once the process has started.
    pub fn connect(&mut self, process: &Remote, ours: &mut Descriptors) -> Result<()> {
        if let Some(path) = self.paths[0].clone() {
            let (source, end) = new_pipe()?;
            self.copiers.spawn(copy_input(source, path, process.clone()));
            ours.stdin = Some(end);
        }
        if self.is_terminal {
            let (source, end) = new_pipe()?;
            self.copiers.spawn(copy_sizes(source, process.clone()));
            ours.terminal = Some(end);
        }
        Ok(())
    }
}

impl Drop for Fifos {
    fn drop(&mut self) {
        self.paths.iter().flatten().for_each(|path| _ = std::fs::remove_file(path));
    }
}

/// Returns an end for reading. That polls as ready only once a writer has come, so the time before
/// is not taken for the end.
pub fn make_fifo(path: &Path) -> Result<OwnedFd> {
    let make = || {
        rustix::fs::mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR)?;
        rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
    };
    make().with_context(|| format!("create the FIFO {}", path.display()))
}

fn new_pipe() -> Result<(pipe::Receiver, OwnedFd)> {
    let (read, write) = pipe_with(PipeFlags::CLOEXEC).context("create a pipe")?;
    Ok((pipe::Receiver::from_owned_fd(read)?, write))
}

async fn copy_input(mut source: pipe::Receiver, path: PathBuf, process: Remote) -> Result<()> {
    let copied = tokio::io::copy(&mut source, &mut open_for_writing(&path).await?).await;
    process.close_input().await?;
    Ok(copied.map(drop)?)
}

/// A shim may open its end a moment after the start, and would wait for ever if we had closed ours
/// by then. No event tells of a FIFO's first reader.
async fn open_for_writing(path: &Path) -> io::Result<pipe::Sender> {
    let mut pause = Duration::from_millis(1);
    loop {
        match pipe::OpenOptions::new().open_sender(path) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NXIO) => {}
            opened => return opened,
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}

async fn copy_sizes(mut source: pipe::Receiver, process: Remote) -> Result<()> {
    loop {
        let (width, height) = (source.read_u16().await?, source.read_u16().await?);
        let _ = process.resize(width, height).await;
    }
}
