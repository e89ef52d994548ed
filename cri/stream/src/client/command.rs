//! The client's side of exec and attach.

use std::collections::HashMap;
use std::io;

use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{collect, connect};
use crate::handshake::COMMAND_V4;
use crate::link::{self, Link, Outbox};
use crate::process::{Process, Size, Streams};
use crate::wire::{Frame, Headers, Role, StreamId};
use crate::{limits, status};

/// Joins the exec or attach session at `url`, for which `streams` were requested.
///
/// Read the outputs while awaiting `exit`, or before: unread output holds the session up. Shutting
/// down or dropping `stdin` ends the input, and dropping `exit` hangs up. A cut connection ends the
/// outputs and makes `exit` an error.
pub async fn command(url: &str, streams: Streams) -> io::Result<Process> {
    let wire = connect(url, COMMAND_V4).await?;
    let ids: HashMap<_, _> = streams.roles(true).into_iter().zip((1..).step_by(2)).collect();
    let mut pipes = HashMap::new();
    let [stdin, stdout, stderr] = [Role::Stdin, Role::Stdout, Role::Stderr].map(|role| {
        let (ours, theirs) = duplex(2 * limits::CHUNK);
        pipes.insert(*ids.get(&role)?, ours);
        Some(Box::new(theirs))
    });
    let (size, sizes) = watch::channel(Size::default());
    let resize = Box::new(move |new| _ = size.send_replace(new));
    let session =
        link::run(wire, &davit_budget::UNLIMITED, move |link| converse(link, ids, pipes, sizes));
    let session = AbortOnDropHandle::new(tokio::spawn(session));
    Ok(Process {
        stdin: stdin.map(|pipe| pipe as _),
        stdout: stdout.map(|pipe| pipe as _),
        stderr: stderr.map(|pipe| pipe as _),
        resize: streams.tty.then_some(resize as _),
        exit: Box::pin(async move {
            match session.await.map_err(io::Error::other).flatten() {
                Ok(status) => status::parse(&status),
                Err(error) => Err(format!("the session was cut before the command ended: {error}")),
            }
        }),
    })
}

/// Returns the content of the error stream.
async fn converse(
    mut link: Link,
    ids: HashMap<Role, StreamId>,
    mut pipes: HashMap<StreamId, DuplexStream>,
    sizes: watch::Receiver<Size>,
) -> io::Result<Vec<u8>> {
    let outbox = link.outbox.clone();
    let mut opening: Vec<_> = ids.iter().map(|(role, id)| (*id, *role)).collect();
    opening.sort_unstable_by_key(|(id, _)| *id);
    for (id, role) in opening {
        outbox.send(Frame::Open(id, Headers { role: Some(role), ..Headers::default() })).await?;
    }
    let stdin = ids.get(&Role::Stdin).and_then(|id| pipes.remove_entry(id));
    let input = async {
        let (id, pipe) = stdin?;
        outbox.copy(pipe, id).await.ok()?;
        outbox.send(Frame::End(id)).await.ok()
    };
    let resizing = async { send_sizes(&outbox, *ids.get(&Role::Resize)?, sizes).await };
    let sending = async {
        tokio::join!(biased; resizing, input);
        std::future::pending().await
    };
    tokio::select! {
        never = sending => never,
        status = receive(&mut link, ids.get(&Role::Error).copied(), pipes) => status,
    }
}

async fn send_sizes(outbox: &Outbox, id: StreamId, mut sizes: watch::Receiver<Size>) -> Option<()> {
    loop {
        sizes.changed().await.ok()?;
        let size = serde_json::to_vec(&*sizes.borrow_and_update()).ok()?;
        outbox.data(id, size).await.ok()?;
    }
}

async fn receive(
    link: &mut Link,
    mut errors: Option<StreamId>,
    mut outputs: HashMap<StreamId, DuplexStream>,
) -> io::Result<Vec<u8>> {
    let mut status = Vec::new();
    while errors.is_some() || !outputs.is_empty() {
        match link.next().await? {
            Frame::Data(id, data) if Some(id) == errors => collect(&mut status, &data),
            Frame::Data(id, data) if let Some(output) = outputs.get_mut(&id) => {
                // The caller may drop an output that it does not want.
                let _ = output.write_all(&data).await;
            }
            Frame::End(id) | Frame::Reset(id) => {
                errors.take_if(|errors| *errors == id);
                outputs.remove(&id);
            }
            _ => {}
        }
    }
    Ok(status)
}
