//! Exec and attach. Each is one connection from the daemon, which gets the streams' descriptors.
//! An exec's bytes never pass through the shim.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, bail};
use davit_proto::shim::report::Report;
use davit_proto::shim::session::{self, Descriptors};
use davit_proto::shim::session_event::Event;
use davit_proto::shim::{Exec, SessionEvent, SessionRequest, Streams};
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use crate::command::{self, Command};
use crate::container::Container;
use crate::output::{Chunk, Sources};
use crate::pod::Pod;
use crate::{lock, spare};

pub async fn serve(
    listener: std::os::unix::net::UnixListener,
    pod: &Arc<Pod>,
) -> Result<Infallible> {
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    loop {
        let (mut connection, pod) = (spare::accept(&listener).await, pod.clone());
        tokio::spawn(async move {
            let mut left = Left::default();
            let event = Some(match run(&pod, &mut connection, &mut left).await {
                Ok(code) => Event::Exited(code),
                Err(error) => Event::Failed(davit_linux::error::describe(&error)),
            });
            let Left { warnings, outputs, command } = left;
            let _ = session::send(&mut connection, &SessionEvent { event, warnings }).await;
            if command.is_some() {
                hangup(&mut connection).await;
                drop((connection, pod, command));
                if let Ok(mut sources) = Sources::new(outputs) {
                    sources.copy(&Mutex::default()).await;
                }
            }
        });
    }
}

/// What a session leaves, however it ends.
#[derive(Default)]
struct Left {
    warnings: Vec<String>,
    /// Our copies of the pipes of an exec that has exited. Its children may still write to them,
    /// and would be killed for it if nobody read.
    outputs: [Option<OwnedFd>; 2],
    /// An exec that has exited. A guest may cut its output short once it is dropped.
    command: Option<Box<dyn Command>>,
}

async fn run(pod: &Pod, connection: &mut UnixStream, left: &mut Left) -> Result<i32> {
    let (request, mut fds) =
        session::receive::<SessionRequest>(connection).await.context("read the request")?;
    if request.new_runtime {
        let offered = fds.pop().context("no runtime came with the request")?;
        left.warnings.extend(pod.runtime.replace_own(offered).await?);
        return Ok(0);
    }
    let container = pod.find(&request.bundle).context("container not running")?;
    let streams = request.streams.unwrap_or_default();
    match request.exec {
        Some(request) => exec(pod, &container, request, streams, connection, left).await,
        None => attach(&container, streams, connection).await.map(|()| 0),
    }
}

/// The daemon sends nothing after its request, so any read that returns is the end.
async fn hangup(connection: &mut UnixStream) {
    let _ = connection.read(&mut [0]).await;
}

async fn exec(
    pod: &Pod,
    container: &Container,
    request: Exec,
    streams: Streams,
    connection: &mut UnixStream,
    left: &mut Left,
) -> Result<i32> {
    container.while_running(|_| Ok(()))?;
    let Exec { process, kill_on_hangup, spare_children } = request;
    // Until the client has its streams, returning kills whatever has been started.
    let mut report = Report::default();
    let started = tokio::select! {
        biased;
        () = hangup(connection) => Err(anyhow!("the client hung up while the command was starting")),
        started = command::start(pod, &container.request, process, streams, &mut report) => started,
    };
    left.warnings = container.news_among(report.warnings);
    let (mut child, descriptors) = started?;
    descriptors.send(connection).await.context("hand over the command's streams")?;
    let outputs = outputs_of(descriptors).map(|pipe| pipe.filter(|_| spare_children));
    tokio::select! {
        biased;
        code = child.exit() => {
            (left.outputs, left.command) = (outputs, Some(child));
            return code;
        }
        () = hangup(connection) => {}
    }
    if !kill_on_hangup {
        child.release();
        bail!("the client hung up");
    }
    child.kill().await.context("the command was killed, but does not die")
}

/// Closes the rest: while we hold a process's input, the client cannot end it.
fn outputs_of(descriptors: Descriptors) -> [Option<OwnedFd>; 2] {
    [descriptors.stdout, descriptors.stderr]
}

async fn attach(
    container: &Container,
    streams: Streams,
    connection: &mut UnixStream,
) -> Result<()> {
    let (stdout, to_stdout) = client_pipe(streams.stdout)?.unzip();
    let (stderr, to_stderr) = client_pipe(streams.stderr)?.unzip();
    let (descriptors, chunks) = container.while_running(|running| {
        let copy = |fd: &Option<OwnedFd>| fd.as_ref().map(OwnedFd::try_clone).transpose();
        let stdin =
            match (streams.stdin, container.request.stdin_once && !container.request.terminal) {
                (false, _) => None,
                // The client's copy is then the last, and closing it ends the container's input.
                (true, true) => running.stdin.take(),
                (true, false) => copy(&running.stdin)?,
            };
        let chunks = lock(&container.output).subscribe().context("container not running")?;
        let (stdout, stderr) =
            running.unclaimed.take().map_or((stdout, stderr), |own| (own.stdout, own.stderr));
        Ok((Descriptors { stdin, stdout, stderr, terminal: copy(&running.terminal)? }, chunks))
    })?;
    descriptors.send(connection).await?;
    drop(descriptors);
    tokio::select! {
        result = relay(chunks, [to_stdout, to_stderr]) => result,
        () = hangup(connection) => Ok(()),
    }
}

fn client_pipe(wanted: bool) -> Result<Option<(OwnedFd, pipe::Sender)>> {
    if !wanted {
        return Ok(None);
    }
    let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
    // The larger the pipe, the longer the burst that a client can follow.
    let _ = fcntl_setpipe_size(&write, 1 << 20);
    Ok(Some((read, pipe::Sender::from_owned_fd(write)?)))
}

async fn relay(mut chunks: Receiver<Chunk>, mut pipes: [Option<pipe::Sender>; 2]) -> Result<()> {
    loop {
        match chunks.recv().await {
            Ok((stream, bytes)) => {
                if let Some(pipe) = &mut pipes[stream as usize] {
                    pipe.write_all(&bytes).await?;
                }
            }
            Err(RecvError::Closed) => return Ok(()),
            Err(RecvError::Lagged(_)) => {
                bail!("detached: the client fell too far behind the container's output")
            }
        }
    }
}
