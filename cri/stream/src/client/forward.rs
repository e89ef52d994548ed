//! The client's side of port-forward.

use std::collections::HashMap;
use std::io;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncWriteExt, DuplexStream, WriteHalf, duplex};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::{collect, connect};
use crate::handshake::PORT_FORWARD;
use crate::limits;
use crate::link::{self, Link, gone};
use crate::wire::{Frame, Headers, Role, StreamId};

/// A port-forward session. Dropping it cuts all its connections.
pub struct PortForward {
    requests: mpsc::Sender<Request>,
    _session: AbortOnDropHandle<io::Result<()>>,
}

/// One connection to a port in the pod.
pub struct Forwarded {
    /// Its bytes. Shutting it down is a half-close. Unread data holds the whole session up.
    pub stream: DuplexStream,
    /// Resolves when both directions have ended: to an error if it was refused, reset or cut.
    pub outcome: BoxFuture<'static, Result<(), String>>,
}

struct Request {
    port: u16,
    pipe: DuplexStream,
    outcome: oneshot::Sender<Result<(), String>>,
}

impl PortForward {
    /// Joins the port-forward session at `url`.
    pub async fn connect(url: &str) -> io::Result<Self> {
        let wire = connect(url, PORT_FORWARD).await?;
        let (requests, queued) = mpsc::channel(1);
        let session =
            tokio::spawn(link::run(wire, &davit_budget::UNLIMITED, |link| converse(link, queued)));
        Ok(Self { requests, _session: AbortOnDropHandle::new(session) })
    }

    /// Opens a connection to `port`. Whether the pod accepts it shows in its outcome.
    pub async fn open(&self, port: u16) -> io::Result<Forwarded> {
        let (stream, pipe) = duplex(2 * limits::CHUNK);
        let (outcome, ended) = oneshot::channel();
        self.requests.send(Request { port, pipe, outcome }).await.map_err(|_| gone())?;
        let outcome = async { ended.await.unwrap_or_else(|_| Err("the session was cut".into())) };
        Ok(Forwarded { stream, outcome: Box::pin(outcome) })
    }
}

struct Connection {
    download: WriteHalf<DuplexStream>,
    _upload: AbortOnDropHandle<io::Result<()>>,
    said: Vec<u8>,
    reset: bool,
    outcome: oneshot::Sender<Result<(), String>>,
}

/// Connection `n` has the error stream `4n + 1` and the data stream `4n + 3`.
fn streams(number: u32) -> (StreamId, StreamId) {
    (4 * number + 1, 4 * number + 3)
}

async fn converse(mut link: Link, mut requests: mpsc::Receiver<Request>) -> io::Result<()> {
    let mut connections = HashMap::new();
    let mut numbers = 0..1 << 29;
    loop {
        let frame = tokio::select! {
            frame = link.next() => frame?,
            Some(request) = requests.recv() => {
                let number = numbers.next().ok_or_else(|| io::Error::other("out of stream ids"))?;
                connections.insert(number, Connection::open(&mut link, number, request).await?);
                continue;
            }
        };
        let (Frame::Data(id, _) | Frame::End(id) | Frame::Reset(id)) = frame else { continue };
        let number = id / 4;
        let Some(connection) = connections.get_mut(&number) else { continue };
        connection.reset |= frame == Frame::Reset(id);
        match (frame, id == streams(number).0) {
            (Frame::Data(_, data), true) => collect(&mut connection.said, &data),
            (Frame::Data(_, data), false) => {
                let unwanted = connection.download.write_all(&data).await.is_err();
                if unwanted && !std::mem::replace(&mut connection.reset, true) {
                    link.outbox.send(Frame::Reset(id)).await?;
                }
            }
            (_, false) => connection.download.shutdown().await?,
            (_, true) => connections.remove(&number).map_or((), Connection::finish),
        }
    }
}

impl Connection {
    async fn open(link: &mut Link, number: u32, request: Request) -> io::Result<Self> {
        let outbox = link.outbox.clone();
        let (errors, data) = streams(number);
        for (id, role) in [(errors, Role::Error), (data, Role::Data)] {
            let (port, request) = (Some(request.port), Some(number.to_string()));
            outbox.send(Frame::Open(id, Headers { role: Some(role), port, request })).await?;
        }
        let (source, download) = tokio::io::split(request.pipe);
        let _upload = AbortOnDropHandle::new(tokio::spawn(async move {
            outbox.copy(source, data).await?;
            outbox.send(Frame::End(data)).await
        }));
        Ok(Self { download, _upload, said: Vec::new(), reset: false, outcome: request.outcome })
    }

    fn finish(self) {
        let _ = self.outcome.send(match (self.said.as_slice(), self.reset) {
            ([], false) => Ok(()),
            ([], true) => Err("the connection was reset".to_owned()),
            (said, _) => Err(String::from_utf8_lossy(said).into_owned()),
        });
    }
}
