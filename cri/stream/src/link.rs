//! One connection as a session sees it. The link queues output, answers pings, notices a peer that
//! has gone or fallen silent, and closes without losing a byte.

use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use davit_budget::{Budget, Need};
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::limits;
use crate::wire::{Frame, Incoming, Outgoing, StreamId, Wire};

/// Runs `session` on `wire`. The connection is cut when it returns or has been idle too long.
pub async fn run<T, F>(
    wire: Wire,
    memory: &'static Budget,
    session: impl FnOnce(Link) -> F,
) -> io::Result<T>
where
    F: Future<Output = io::Result<T>>,
{
    let (queue, queued) = mpsc::channel(limits::FRAMES_OUT);
    let outbox = Outbox { queue, chunks: Arc::new(Semaphore::new(limits::CHUNKS_OUT)), memory };
    let activity = Activity(Arc::new(Mutex::new(Instant::now())));
    let link = Link { incoming: wire.incoming, outbox, activity: activity.clone() };
    let writer = async {
        // A failed write does not end the session, which may have input left to deliver.
        if let Err(error) = write(wire.outgoing, queued, &activity).await {
            tracing::debug!(%error, "cannot write to a streaming peer");
        }
        std::future::pending().await
    };
    tokio::select! {
        result = session(link) => result,
        never = writer => never,
        () = activity.lapse() => Err(io::Error::new(io::ErrorKind::TimedOut, "the session is idle")),
    }
}

/// The reading side of a connection.
pub struct Link {
    incoming: Incoming,
    pub outbox: Outbox,
    activity: Activity,
}

impl Link {
    /// The next frame that concerns a stream, or an error once the peer has left.
    pub async fn next(&mut self) -> io::Result<Frame> {
        loop {
            let frame = self.incoming.next().await.ok_or_else(gone)??;
            self.activity.note();
            match frame {
                // Odd ids are the client's own; even ones would be answers.
                Frame::Ping(id) if id % 2 == 1 => self.outbox.offer(frame),
                Frame::Ping(_) => {}
                Frame::Goodbye => return Err(gone()),
                _ => return Ok(frame),
            }
        }
    }

    /// Leaves the connection unread until `delivery` completes.
    ///
    /// The FIN of a peer that leaves meanwhile is stuck behind its unread input. Only writing to
    /// it, which draws a reset, shows that it has gone.
    pub async fn hold<T>(&mut self, delivery: impl Future<Output = T>) -> io::Result<T> {
        let mut delivery = pin!(delivery);
        loop {
            match timeout(limits::PROBE, &mut delivery).await {
                Ok(delivered) => return Ok(delivered),
                Err(_) if self.outbox.queue.is_closed() => return Err(gone()),
                Err(_) => self.outbox.offer(Frame::Probe),
            }
        }
    }

    /// Says goodbye once `last_words` are sent, and reads on until the peer closes. Were we to close
    /// first, its next ping would draw a reset, which destroys the output that it has yet to read.
    pub async fn close(
        mut self,
        last_words: impl Future<Output = io::Result<()>>,
    ) -> io::Result<()> {
        let outbox = self.outbox.clone();
        let mut drain = pin!(async { while self.next().await.is_ok() {} });
        tokio::select! {
            said = async { last_words.await.and(outbox.send(Frame::Goodbye).await) } => said?,
            () = &mut drain => return Err(gone()),
        }
        drain.await;
        Ok(())
    }
}

/// The error for a peer that has left.
pub fn gone() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the peer has left")
}

type Queued = (Frame, Option<OwnedSemaphorePermit>);

/// The writing side of a connection. Frames leave in the order they were sent.
#[derive(Clone)]
pub struct Outbox {
    queue: mpsc::Sender<Queued>,
    /// Keeps data from filling the queue, so that the reader has room for its answers.
    chunks: Arc<Semaphore>,
    pub memory: &'static Budget,
}

impl Outbox {
    /// Queues `frame` when there is room. Fails once the connection cannot be written.
    pub async fn send(&self, frame: Frame) -> io::Result<()> {
        let permit = match frame {
            Frame::Data(..) => self.chunks.clone().acquire_owned().await.ok(),
            _ => None,
        };
        self.queue.send((frame, permit)).await.map_err(|_| gone())
    }

    pub async fn data(&self, id: StreamId, data: impl Into<Bytes>) -> io::Result<()> {
        self.send(Frame::Data(id, data.into())).await
    }

    /// Sends all of `source` on a stream. An error is the source's: if the peer goes, this just
    /// stops, and leaves the reader to end the session.
    pub async fn copy(&self, mut source: impl AsyncRead + Unpin, id: StreamId) -> io::Result<()> {
        let mut flows = false;
        loop {
            let piece = self.read(&mut source, flows).await?;
            flows = piece.len() >= limits::SIP;
            if piece.is_empty() || self.data(id, piece).await.is_err() {
                return Ok(());
            }
        }
    }

    /// Only a source that flows gets a whole chunk, so that idle ones take little memory.
    async fn read(&self, source: &mut (impl AsyncRead + Unpin), flows: bool) -> io::Result<Bytes> {
        let mut read = async |size| {
            let mut buffer = Vec::with_capacity(size);
            source.read_buf(&mut buffer).await.map(|_| buffer)
        };
        if flows
            && let Ok(share) = self.memory.take(Need::Bulk, limits::CHUNK)
            && let Ok(chunk) = timeout(limits::LULL, read(limits::CHUNK)).await
        {
            return Ok(share.tie_to(chunk?));
        }
        read(limits::SIP).await.map(Bytes::from)
    }

    /// Queues `frame` unless the peer is too far behind to need it.
    fn offer(&self, frame: Frame) {
        let _ = self.queue.try_send((frame, None));
    }
}

async fn write(
    mut outgoing: Outgoing,
    mut queued: mpsc::Receiver<Queued>,
    activity: &Activity,
) -> io::Result<()> {
    while let Some((frame, _permit)) = queued.recv().await {
        let last = frame == Frame::Goodbye;
        outgoing.feed(frame).await?;
        if last || queued.is_empty() {
            outgoing.flush().await?;
        }
        activity.note();
        if last {
            break;
        }
    }
    drop(queued);
    // The kubelet's proxy answers a FIN by closing both its connections, with the same risk to
    // unread output as if we had.
    sleep(limits::LINGER).await;
    outgoing.close().await
}

/// When a frame last passed.
#[derive(Clone)]
struct Activity(Arc<Mutex<Instant>>);

impl Activity {
    fn note(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }

    async fn lapse(&self) {
        let deadline = || *self.0.lock().unwrap_or_else(PoisonError::into_inner) + limits::IDLE;
        while Instant::now() < deadline() {
            sleep_until(deadline()).await;
        }
    }
}
