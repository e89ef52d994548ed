//! Exec and attach. Each is one connection from the daemon, which gets the streams' descriptors.
//! An exec's bytes never pass through the shim.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use davit_proto::shim::session::{self, Descriptors};
use davit_proto::shim::session_event::Event;
use davit_proto::shim::{Exec, SessionEvent, SessionRequest, Streams};
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use rustix::process::{Pid, Signal};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use crate::container::{Container, Pod};
use crate::lock;
use crate::log::{Log, Stream};
use crate::output::{Chunk, Output, pump};

pub async fn serve(
    listener: std::os::unix::net::UnixListener,
    pod: &Arc<Pod>,
) -> Result<Infallible> {
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    loop {
        let Ok((mut connection, _)) = listener.accept().await else {
            // Out of descriptors or memory. Exiting would abandon the pod, and no event says when
            // there will be more.
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            continue;
        };
        let pod = pod.clone();
        tokio::spawn(async move {
            let mut outputs = [None, None];
            let event = match run(&pod, &mut connection, &mut outputs).await {
                Ok(code) => Event::Exited(code),
                Err(error) => Event::Failed(davit_linux::error::describe(&error)),
            };
            let _ = session::send(&mut connection, &SessionEvent { event: Some(event) }).await;
            if outputs.iter().any(Option::is_some) {
                hangup(&mut connection).await;
                drop((connection, pod));
                let [stdout, stderr] = outputs.map(discard);
                tokio::join!(stdout, stderr);
            }
        });
    }
}

/// Our copies of the pipes of an exec that has exited. Its children may still write to them, and
/// would be killed for it if nobody read.
type Outputs = [Option<OwnedFd>; 2];

async fn run(pod: &Pod, connection: &mut UnixStream, outputs: &mut Outputs) -> Result<i32> {
    let (request, _) = session::receive::<SessionRequest>(connection).await?;
    let container = pod.find(&request.bundle).context("container not running")?;
    let streams = request.streams.unwrap_or_default();
    match request.exec {
        Some(command) => exec(pod, &container, command, streams, connection, outputs).await,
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
    command: Exec,
    streams: Streams,
    connection: &mut UnixStream,
    outputs: &mut Outputs,
) -> Result<i32> {
    container.while_running(|_| Ok(()))?;
    let Exec { process, kill_on_hangup, spare_children } = command;
    let (mut child, descriptors) = pod.runtime.exec(&container.request, &process, streams).await?;
    drop(process);
    let copies = [&descriptors.stdout, &descriptors.stderr]
        .map(|pipe| pipe.as_ref().filter(|_| spare_children)?.try_clone().ok());
    // If the daemon has gone, that shows as a hangup below.
    let _ = descriptors.send(connection).await;
    tokio::select! {
        biased;
        exit = child.exit() => {
            *outputs = copies;
            return Ok(exit.code);
        }
        () = hangup(connection) => {}
    }
    anyhow::ensure!(kill_on_hangup, "the client hung up");
    // The process is not yet reaped, so its pid still names the group that it leads.
    if let Some(pid) = Pid::from_raw(child.pid) {
        let _ = rustix::process::kill_process_group(pid, Signal::KILL);
        let _ = rustix::process::kill_process(pid, Signal::KILL);
    }
    Ok(child.exit().await.code)
}

async fn discard(pipe: Option<OwnedFd>) {
    let nowhere = Log::open(None, 0).map(|log| Mutex::new(Output::new(log)));
    if let Ok(nowhere) = nowhere {
        let _ = pump(pipe, Stream::Stdout, &nowhere).await;
    }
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
        let chunks = lock(&running.output).subscribe().context("container not running")?;
        let (stdout, stderr) =
            running.unclaimed.take().map_or((stdout, stderr), |own| (own.stdout, own.stderr));
        Ok((Descriptors { stdin, stdout, stderr, terminal: copy(&running.terminal)? }, chunks))
    })?;
    descriptors.send(connection).await?;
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
