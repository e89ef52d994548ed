//! The bounded queue from one of the peer's streams to the process or socket that consumes it.

use std::io;

use bytes::Bytes;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::limits;

/// Makes the three parts of a queue.
pub fn new() -> (Inlet, Input, Hangup) {
    let (queue, queued) = mpsc::channel(limits::CHUNKS_IN);
    let (_held, released) = oneshot::channel();
    let (_busy, delivered) = oneshot::channel();
    (Inlet { queue, _held }, Input { queued, _busy }, Hangup { released, delivered })
}

/// Where the reader of the connection puts data. Dropping it hangs up.
pub struct Inlet {
    /// `None` marks the orderly end of the input.
    queue: mpsc::Sender<Option<Bytes>>,
    _held: oneshot::Sender<()>,
}

impl Inlet {
    /// Waits for room. Data that nobody takes any more is discarded.
    pub async fn data(&self, data: Bytes) {
        if data.len() <= limits::CHUNK {
            let _ = self.queue.send(Some(data)).await;
            return;
        }
        // Copied, since a slice would keep the whole of a long message in memory.
        for chunk in data.chunks(limits::CHUNK) {
            let _ = self.queue.send(Some(Bytes::copy_from_slice(chunk))).await;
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
