//! The bounded queue from one of the peer's streams to the process or socket that consumes it.

use std::io;

use bytes::Bytes;
use davit_budget::{Budget, Need};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::limits;

/// Makes the three parts of a queue.
pub fn new(memory: &'static Budget) -> (Inlet, Input, Hangup) {
    let (queue, queued) = mpsc::channel(limits::CHUNKS_IN);
    let (_held, released) = oneshot::channel();
    let (_busy, delivered) = oneshot::channel();
    (Inlet { queue, memory, _held }, Input { queued, _busy }, Hangup { released, delivered })
}

/// Where the reader of the connection puts data. Dropping it hangs up.
pub struct Inlet {
    /// `None` marks the orderly end of the input.
    queue: mpsc::Sender<Option<Bytes>>,
    memory: &'static Budget,
    _held: oneshot::Sender<()>,
}

impl Inlet {
    /// Waits for room. Data that nobody takes any more is discarded.
    pub async fn data(&self, data: Bytes) {
        let mut rest = &data[..];
        while !rest.is_empty()
            && let Ok(place) = self.queue.reserve().await
        {
            // Copied, since a slice would keep all that was read with it in memory.
            let size = rest.len().min(limits::CHUNK);
            let piece = match self.memory.take(Need::Bulk, size) {
                Ok(share) => share.tie_to(rest[..size].to_vec()),
                Err(_) => Bytes::copy_from_slice(&rest[..size.min(limits::SIP)]),
            };
            rest = &rest[piece.len()..];
            place.send(Some(piece));
        }
    }

    /// Passes on a half-close.
    pub async fn end(&self) {
        let _ = self.queue.send(None).await;
    }
}

/// The consumer's end.
pub struct Input {
    queued: mpsc::Receiver<Option<Bytes>>,
    _busy: oneshot::Sender<()>,
}

impl Input {
    /// Writes all input to `sink`, which is shut down after a half-close but not after a hang-up.
    pub async fn copy_to(mut self, mut sink: impl AsyncWrite + Unpin) -> io::Result<()> {
        while let Some(next) = self.queued.recv().await {
            let Some(data) = next else { return sink.shutdown().await };
            sink.write_all(&data).await?;
            sink.flush().await?;
        }
        Ok(())
    }
}

/// Tells the consumer when to give up.
pub struct Hangup {
    released: oneshot::Receiver<()>,
    delivered: oneshot::Receiver<()>,
}

impl Hangup {
    /// Completes once the inlet is dropped and what it queued has had its chance to be delivered.
    /// Clients that cannot half-close end their input by leaving, and its tail must not be lost.
    pub async fn wait(self) {
        let _ = self.released.await;
        let _ = timeout(limits::LAST_INPUT, self.delivered).await;
    }
}
