//! Exec and attach. The shim hands over the streams' descriptors, and later the exit code.

use std::io;
use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context as TaskContext, Poll, ready};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use davit_proto::shim::session::{self, Descriptors, MAX_MESSAGE};
use davit_proto::shim::session_event::Event;
use davit_proto::shim::{Exec, SessionEvent, SessionRequest};
use davit_stream::{Process, Size, Streams};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use prost::Message;
use rustix::io::Errno;
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

use super::Task;
use super::bundle::read_spec;
use super::call::log_warnings;
use crate::config::HandlerKind;
use crate::fault::require;
use crate::id::ContainerId;
use crate::memory::{Need, Share};
use crate::spec::Overrides;
use crate::text::text;
use crate::{spec, task};

/// How long output may go on after the exit, unless a client streams it from pipes. A child left
/// in the background can hold it for ever.
const LINGER: Duration = Duration::from_millis(200);

/// As [`LINGER`], where the output is still on its way through another shim at the exit.
const RELAYED_LINGER: Duration = Duration::from_secs(2);

type Exit = Shared<BoxFuture<'static, Result<i32, String>>>;

/// When a process's output ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    SoonAfterExit,
    LastWriter,
}

/// A connection to the shim, on which a request has been sent.
pub(super) struct Session {
    stream: UnixStream,
    container: ContainerId,
    linger: Duration,
}

impl AsFd for Session {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

/// A bundle's `config.json`, without the cost of building the rest.
#[derive(serde::Deserialize)]
struct ProcessOnly {
    process: spec::Process,
}

impl Task {
    pub async fn exec(
        &self,
        command: Vec<String>,
        overrides: Overrides,
        streams: Streams,
        size: Option<Size>,
    ) -> Result<Process> {
        self.sandbox.offer_runtime().await;
        let (process, share) = self.exec_process(command, overrides, streams.tty, size).await?;
        let exec = Exec { process, kill_on_hangup: false, spare_children: !streams.tty };
        // As on containerd, a terminal ends with its process, and pipes with their last writer.
        let end = if streams.tty { End::SoonAfterExit } else { End::LastWriter };
        let session = self.request_session(streams, Some(exec)).await?;
        drop(share);
        // Not every sandboxed runtime reads the size from the process.
        join(session, size.filter(|_| self.sandbox.has_guest()), end).await
    }

    pub async fn attach(&self, streams: Streams, size: Option<Size>) -> Result<Process> {
        join(self.request_session(streams, None).await?, size, End::SoonAfterExit).await
    }

    /// The container's own process, with another command, and the memory that it takes.
    pub(super) async fn exec_process(
        &self,
        command: Vec<String>,
        overrides: Overrides,
        terminal: bool,
        size: Option<Size>,
    ) -> Result<(Vec<u8>, Share)> {
        let (bundle, size) = (self.bundle.clone(), size.map(|size| (size.height, size.width)));
        task::blocking(move || {
            let (ProcessOnly { process }, share) = read_spec(&bundle, Need::Work)?;
            Ok((spec::to_json(&process.for_exec(command, terminal, size).with(overrides)?)?, share))
        })
        .await
    }

    pub(super) async fn request_session(
        &self,
        streams: Streams,
        exec: Option<Exec>,
    ) -> Result<Session> {
        let Streams { stdin, stdout, stderr, tty: terminal } = streams;
        let streams = Some(davit_proto::shim::Streams { stdin, stdout, stderr, terminal });
        let request =
            SessionRequest { bundle: text(&self.bundle), streams, exec, new_runtime: false };
        require!(
            request.encoded_len() <= MAX_MESSAGE,
            ResourceExhausted,
            "the command and its environment are over the limit of {} MiB",
            MAX_MESSAGE >> 20
        );
        let mut stream = self.shim()?.open_session().await?;
        session::send(&mut stream, &request).await.context("ask the pod's shim")?;
        let is_relayed = self.sandbox.handler_kind() == HandlerKind::ShimV2;
        let linger = if is_relayed { RELAYED_LINGER } else { LINGER };
        Ok(Session { stream, container: self.id.clone(), linger })
    }
}

async fn next_event(connection: &mut Session) -> Result<(Event, Vec<OwnedFd>)> {
    let (event, fds) = match session::receive::<SessionEvent>(&mut connection.stream).await {
        Err(error) if matches!(error.kind(), UnexpectedEof | ConnectionReset) => {
            return Err(error).context("the pod's shim hung up");
        }
        received => received.context("hear from the pod's shim")?,
    };
    log_warnings(&connection.container, &event.warnings);
    match event.event.context("the pod's shim sent an unknown event")? {
        Event::Failed(message) => bail!(message),
        event => Ok((event, fds)),
    }
}

/// Takes over the streams. Dropping the result closes the connection, which is the hangup.
pub(super) async fn join(mut connection: Session, size: Option<Size>, end: End) -> Result<Process> {
    let (Event::Opened(streams), fds) = next_event(&mut connection).await? else {
        bail!("the session ended before it began")
    };
    let Descriptors { stdin, stdout, stderr, terminal } = Descriptors::received(streams, fds)?;
    // The shim takes over the output at the hangup, so that must wait until we have done with it.
    let (session, linger) = (Arc::new(connection.as_fd().try_clone_to_owned()?), connection.linger);
    let exit = async move {
        match next_event(&mut connection).await {
            Ok((Event::Exited(code), _)) => Ok(code),
            Ok(_) => Err("the session was opened twice".into()),
            Err(error) => Err(davit_linux::error::describe(&error)),
        }
    };
    let exit: Exit = exit.boxed().shared();
    let output = |fd: Option<OwnedFd>| {
        let open = |fd| Output::new(fd, exit.clone(), end, linger, session.clone());
        fd.map(|fd| anyhow::Ok(Box::new(open(fd)?) as _)).transpose()
    };
    let input = |fd: OwnedFd| {
        rustix::io::ioctl_fionbio(&fd, true)?;
        anyhow::Ok(Box::new(pipe::Sender::from_owned_fd_unchecked(fd)?) as _)
    };
    let resize = terminal.map(|terminal| move |size| resize(&terminal, size));
    resize.iter().zip(size).for_each(|(resize, size)| resize(size));
    Ok(Process {
        stdin: stdin.map(input).transpose()?,
        stdout: output(stdout)?,
        stderr: output(stderr)?,
        resize: resize.map(|resize| Box::new(resize) as _),
        exit: exit.boxed(),
    })
}

/// Under another runtime's shim the terminal is out of reach, and a pipe takes its sizes.
fn resize(terminal: &OwnedFd, Size { width, height }: Size) {
    let size = Winsize { ws_row: height, ws_col: width, ws_xpixel: 0, ws_ypixel: 0 };
    if tcsetwinsize(terminal, size) == Err(Errno::NOTTY) {
        let size = [width.to_be_bytes(), height.to_be_bytes()];
        let _ = rustix::io::ioctl_fionbio(terminal, true)
            .and_then(|()| rustix::io::write(terminal, size.as_flattened()));
    }
}

/// A pipe or terminal that ends, at the latest, with what it holds at its cutoff.
struct Output {
    source: pipe::Receiver,
    cutoff: BoxFuture<'static, ()>,
    /// After the cutoff: how much more may be read.
    left: Option<usize>,
    _session: Arc<OwnedFd>,
}

impl Output {
    fn new(
        fd: OwnedFd,
        exit: Exit,
        end: End,
        linger: Duration,
        _session: Arc<OwnedFd>,
    ) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        let cutoff = async move {
            if exit.await.is_ok() && end == End::LastWriter {
                std::future::pending::<()>().await;
            }
            tokio::time::sleep(linger).await;
        };
        let source = pipe::Receiver::from_owned_fd_unchecked(fd)?;
        Ok(Self { source, cutoff: cutoff.boxed(), left: None, _session })
    }
}

impl AsyncRead for Output {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut TaskContext<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.left.is_none() && self.cutoff.poll_unpin(cx).is_ready() {
            // A terminal holds up to this much more than it admits to.
            const UNREPORTED: usize = 128 << 10;
            self.left = Some(
                usize::try_from(rustix::io::ioctl_fionread(&self.source).unwrap_or(0)).unwrap_or(0)
                    + UNREPORTED,
            );
        }
        loop {
            let read = match self.left {
                Some(0) => Ok(0),
                Some(_) => {
                    Ok(rustix::io::read(&self.source, buffer.initialize_unfilled()).unwrap_or(0))
                }
                None => ready!(self.source.poll_read_ready(cx))
                    .and_then(|()| self.source.try_read(buffer.initialize_unfilled())),
            };
            match read {
                Ok(length) => {
                    buffer.advance(length);
                    self.left = self.left.map(|left| left.saturating_sub(length));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                // A terminal's way of ending.
                Err(error) if error.raw_os_error() == Some(libc::EIO) => {}
                Err(error) => return Poll::Ready(Err(error)),
            }
            return Poll::Ready(Ok(()));
        }
    }
}
