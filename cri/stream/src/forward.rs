//! A port-forward session: carries TCP connections into a pod, each on a data stream with an error
//! stream beside it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use davit_budget::{Exhausted, Need, Share};
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};

use crate::inlet::{self, Hangup, Inlet, Input};
use crate::limits;
use crate::link::{Link, Outbox};
use crate::wire::{Frame, Headers, Role, StreamId};

/// What the daemon asked for.
pub struct Forward {
    /// For WebSocket channels. SPDY clients name a port with each connection.
    pub ports: Vec<u16>,
    pub dial: Dial,
    /// The server's allowance of forwarded connections.
    pub slots: Arc<Semaphore>,
}

pub type Dial = Box<dyn Fn(u16) -> BoxFuture<'static, io::Result<Socket>> + Send + Sync>;

/// A connection to a port in a pod.
pub type Socket = Box<dyn Connection>;

/// A TCP connection that holds back no small write, as a forwarded one must not.
pub fn promptly(stream: TcpStream) -> io::Result<Socket> {
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}

/// What can carry a [`Socket`]'s bytes.
pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

impl Forward {
    /// Carries the connections that a SPDY client opens, until it leaves.
    pub async fn serve_spdy(self, link: Link) -> io::Result<()> {
        let mut session = Session::new(self, link, Transport::Spdy);
        let reason = loop {
            let frame = session.link.next().await;
            if let Err(reason) = async { session.take(frame?).await }.await {
                break reason;
            }
        };
        session.abandon(reason).await
    }

    /// Carries one connection for each requested port, until all have ended.
    pub async fn serve_channels(self, link: Link) -> io::Result<()> {
        let ports = self.ports.clone();
        let mut session = Session::new(self, link, Transport::Channels);
        for (port, data) in ports.into_iter().zip((0..).step_by(2)) {
            for id in [data, data + 1] {
                session.link.outbox.data(id, port.to_le_bytes().to_vec()).await?;
            }
            let stream = session.data_stream(data, port, session.room().map_err(io::Error::other)?);
            session.spawn(stream, data + 1);
        }
        loop {
            let frame = tokio::select! {
                frame = session.link.next() => frame,
                ended = session.tasks.join_next() => match ended {
                    Some(_) => continue,
                    None => break,
                },
            };
            if let Err(reason) = async { session.take(frame?).await }.await {
                return session.abandon(reason).await;
            }
        }
        session.link.close(async { Ok(()) }).await
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transport {
    Spdy,
    Channels,
}

/// The reader of the connection, and the owner of the forwarded ones.
struct Session {
    link: Link,
    carrier: Arc<Carrier>,
    /// Streams that wait for their partner, by request id.
    unpaired: HashMap<String, (Half, Instant)>,
    inlets: HashMap<StreamId, Inlet>,
    last_opened: StreamId,
    /// Each returns the id of its data stream.
    tasks: JoinSet<StreamId>,
}

enum Half {
    Error { id: StreamId, _share: Share },
    Data(DataStream),
}

struct DataStream {
    id: StreamId,
    port: u16,
    input: Input,
    hangup: Hangup,
    _share: Share,
}

impl Half {
    fn id(&self) -> StreamId {
        match self {
            Self::Error { id, .. } | Self::Data(DataStream { id, .. }) => *id,
        }
    }
}

impl Session {
    fn new(forward: Forward, link: Link, transport: Transport) -> Self {
        let slots = Arc::new(Semaphore::new(limits::FORWARDS_PER_SESSION));
        Self {
            carrier: Arc::new(Carrier { forward, outbox: link.outbox.clone(), transport, slots }),
            link,
            unpaired: HashMap::new(),
            inlets: HashMap::new(),
            last_opened: 0,
            tasks: JoinSet::new(),
        }
    }

    async fn take(&mut self, frame: Frame) -> io::Result<()> {
        match frame {
            Frame::Open(id, headers) => self.open(id, headers).await?,
            Frame::Data(id, data) => self.deliver(id, Some(data)).await?,
            Frame::End(id) => self.deliver(id, None).await?,
            Frame::Reset(id) => self.forget(id),
            _ => {}
        }
        Ok(())
    }

    /// Queues data, or a half-close, for the connection of stream `id`.
    async fn deliver(&mut self, id: StreamId, data: Option<Bytes>) -> io::Result<()> {
        let Some(inlet) = self.inlets.get(&id) else { return Ok(()) };
        let delivery = self.link.hold(async {
            match data {
                Some(data) => inlet.data(data).await,
                None => inlet.end().await,
            }
        });
        // Nothing empties the queue of an unpaired stream, and its partner is behind this frame.
        match self.unpaired.values().find(|(half, _)| half.id() == id) {
            Some((_, since)) => timeout_at(*since + limits::SETUP, delivery).await?,
            None => delivery.await,
        }
    }

    async fn open(&mut self, id: StreamId, headers: Headers) -> io::Result<()> {
        self.sweep().await?;
        let fresh = id > self.last_opened;
        self.last_opened = self.last_opened.max(id);
        // Clients from before request ids open the data stream right after the error stream.
        let error_id = if headers.role == Some(Role::Data) { id.wrapping_sub(2) } else { id };
        let request = headers.request.unwrap_or_else(|| error_id.to_string());
        let room = match self.unpaired.get(&request) {
            Some((Half::Error { .. }, _)) => headers.role == Some(Role::Data),
            Some((Half::Data(_), _)) => headers.role == Some(Role::Error),
            None => self.unpaired.len() + self.tasks.len() < limits::FORWARDS_PER_SESSION,
        };
        let share =
            self.room().inspect_err(|error| tracing::warn!(%error, "cannot forward a connection"));
        let half = match (share.ok().filter(|_| fresh && room), headers.role, headers.port) {
            (Some(_share), Some(Role::Error), _) => Half::Error { id, _share },
            (Some(share), Some(Role::Data), Some(port @ 1..)) => {
                Half::Data(self.data_stream(id, port, share))
            }
            _ => return self.link.outbox.send(Frame::Reset(id)).await,
        };
        self.link.outbox.send(Frame::Accept(id)).await?;
        match (self.unpaired.remove(&request), half) {
            (Some((Half::Error { id: error, .. }, _)), Half::Data(data))
            | (Some((Half::Data(data), _)), Half::Error { id: error, .. }) => {
                self.spawn(data, error)
            }
            (_, half) => drop(self.unpaired.insert(request, (half, Instant::now()))),
        }
        Ok(())
    }

    /// Makes room: forgets connections that have ended, and resets streams left unpaired.
    async fn sweep(&mut self) -> io::Result<()> {
        while let Some(ended) = self.tasks.try_join_next() {
            self.inlets.remove(&ended?);
        }
        let late = self.unpaired.values().filter(|(_, since)| since.elapsed() >= limits::SETUP);
        for id in late.map(|(half, _)| half.id()).collect::<Vec<_>>() {
            self.forget(id);
            self.link.outbox.send(Frame::Reset(id)).await?;
        }
        Ok(())
    }

    fn forget(&mut self, id: StreamId) {
        self.inlets.remove(&id);
        self.unpaired.retain(|_, (half, _)| half.id() != id);
    }

    fn room(&self) -> Result<Share, Exhausted> {
        self.link.outbox.memory.take(Need::Stream, limits::FORWARD_MEMORY)
    }

    fn data_stream(&mut self, id: StreamId, port: u16, _share: Share) -> DataStream {
        let (inlet, input, hangup) = inlet::new(self.link.outbox.memory);
        self.inlets.insert(id, inlet);
        DataStream { id, port, input, hangup, _share }
    }

    fn spawn(&mut self, stream: DataStream, error: StreamId) {
        let carrier = self.carrier.clone();
        self.tasks.spawn(async move {
            let id = stream.id;
            // If the client cannot be told, it has gone, and the session will notice.
            let _ = carrier.serve(stream, error).await;
            id
        });
    }

    /// Hangs up every connection, letting each deliver what it has already received.
    async fn abandon(mut self, reason: io::Error) -> io::Result<()> {
        self.inlets.clear();
        let all = async { while self.tasks.join_next().await.is_some() {} };
        let _ = timeout(limits::LAST_INPUT, all).await;
        Err(reason)
    }
}

/// What the connections of one session share.
struct Carrier {
    forward: Forward,
    outbox: Outbox,
    transport: Transport,
    slots: Arc<Semaphore>,
}

enum Failure {
    Dial(io::Error),
    Transfer(io::Error),
}

impl Carrier {
    /// Carries one connection and closes its streams.
    async fn serve(&self, stream: DataStream, errors: StreamId) -> io::Result<()> {
        let DataStream { id, port, input, hangup, _share } = stream;
        let carried = tokio::select! {
            biased;
            () = hangup.wait() => Ok(()),
            carried = self.carry(id, port, input) => carried,
        };
        if let Err(failure) = carried {
            let (Failure::Dial(error) | Failure::Transfer(error)) = &failure;
            let message = format!("cannot forward to port {port}: {error}");
            tracing::debug!("{message}");
            if self.may_explain(&failure) {
                self.outbox.data(errors, message).await?;
            }
            self.outbox.send(Frame::Reset(id)).await?;
        }
        self.outbox.send(Frame::End(errors)).await
    }

    /// Go's client ends its whole session at any text on an error stream. That is worth it only
    /// when a port cannot be reached and no other connection would be lost.
    fn may_explain(&self, failure: &Failure) -> bool {
        let alone = self.slots.available_permits() == limits::FORWARDS_PER_SESSION;
        self.transport == Transport::Channels || (alone && matches!(failure, Failure::Dial(_)))
    }

    async fn carry(&self, id: StreamId, port: u16, input: Input) -> Result<(), Failure> {
        let (socket, _slots) = self.dial(port).await.map_err(Failure::Dial)?;
        let (from_pod, to_pod) = tokio::io::split(socket);
        let upload = input.copy_to(to_pod);
        let download = async {
            self.outbox.copy(from_pod, id).await?;
            let _ = self.outbox.send(Frame::End(id)).await;
            Ok(())
        };
        tokio::pin!(upload, download);
        let carried = tokio::select! {
            // A pod that stops reading may have answered first, and the answer is still due.
            uploaded = &mut upload => download.await.and(uploaded),
            downloaded = &mut download => match (downloaded, self.transport) {
                (Ok(()), Transport::Spdy) => upload.await,
                // Channels have no half-close.
                (downloaded, _) => downloaded,
            },
        };
        carried.map_err(Failure::Transfer)
    }

    async fn dial(&self, port: u16) -> io::Result<(Socket, [OwnedSemaphorePermit; 2])> {
        let take = |slots: &Arc<Semaphore>| {
            let slot = slots.clone().try_acquire_owned();
            slot.map_err(|_| io::Error::other("too many connections are being forwarded"))
        };
        let slots = [take(&self.slots)?, take(&self.forward.slots)?];
        let socket = timeout(limits::SETUP, (self.forward.dial)(port)).await??;
        Ok((socket, slots))
    }
}
