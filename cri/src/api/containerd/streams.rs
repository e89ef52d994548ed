//! The streams that a client opens ahead of a transfer, and that the transfer then claims by their
//! ids. One carries the archive, and another the progress.
//!
//! An archive's sender may send only what the receiver has granted. A piece is read only when it
//! can be passed on, so a client that sends more is held up by HTTP/2, and costs nothing.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use davit_proto::containerd::{self as api, Any, kind};
use futures_util::{StreamExt, stream};
use prost::Message;
use tokio::sync::mpsc;

use super::wire::{self, Caller, Replies};
use crate::fault::{fault, require};
use crate::memory::{CLIENTS, Need, Share};
use crate::task::lock;

const MAX_STREAMS: usize = 64;
const MAX_ID: usize = 256;

/// How long a client may leave an archive at a standstill. `docker save` is silent for minutes
/// before a large image.
const PATIENCE: Duration = Duration::from_secs(600);

/// The largest piece that containerd's clients expect.
pub const PIECE: usize = 32 << 10;

/// The bytes of an archive that may be on their way, in either direction.
const IN_FLIGHT: usize = 8 * PIECE;

/// The reports of progress that may wait for a slow client. It misses any more.
const BACKLOG: usize = 512;

/// What ctr grants at a time. It grants again whenever less than this is left.
const CTR_WINDOW: usize = 64 << 10;

/// Each open stream. It is `None` once a transfer has it.
static OPEN: Mutex<BTreeMap<String, Option<Channel>>> = Mutex::new(BTreeMap::new());

/// Both directions of a stream. It ends when this is dropped.
pub struct Channel {
    caller: Caller,
    outgoing: mpsc::Sender<Bytes>,
}

/// A stream's place in [`OPEN`], which lasts as long as its call.
struct Place {
    id: String,
    _memory: Share,
}

impl Drop for Place {
    fn drop(&mut self) {
        let _outside_the_lock = lock(&OPEN).remove(&self.id);
    }
}

pub async fn open(mut caller: Caller) -> Result<Replies> {
    let id = unpack::<api::Key>(&caller.request().await?, kind::STREAM_INIT)?.key;
    require!(id.len() <= MAX_ID, InvalidArgument, "a stream's id is longer than {MAX_ID} bytes");
    let _memory = CLIENTS.take(Need::Stream, 2 * IN_FLIGHT)?;
    let (outgoing, mut queued) = mpsc::channel(BACKLOG);
    let channel = Channel { caller, outgoing };
    channel.offer(&Any::pack("google.protobuf.Empty", &()));

    let mut all = lock(&OPEN);
    require!(!all.contains_key(&id), AlreadyExists, "the stream {id:?} is open already");
    require!(
        all.len() < MAX_STREAMS,
        ResourceExhausted,
        "the open streams are over the limit of {MAX_STREAMS}"
    );
    all.insert(id.clone(), Some(channel));
    let place = Place { id, _memory };
    let replies = stream::poll_fn(move |context| {
        let _until_the_end = &place;
        queued.poll_recv(context)
    });
    Ok(replies.map(Ok).boxed())
}

pub fn unpack<M: Message + Default>(any: &Any, kind: &str) -> Result<M> {
    require!(any.kind() == kind, InvalidArgument, "expected {kind}, and got {:?}", any.type_url);
    wire::decode(&any.value)
}

impl Channel {
    pub fn claim(id: &str) -> Result<Self> {
        let channel = lock(&OPEN).get_mut(id).and_then(Option::take);
        channel.ok_or_else(|| fault!(NotFound, "no stream {id:?} is waiting for a transfer"))
    }

    /// Sends a message, unless the client is far behind or gone. It never waits.
    pub fn offer(&self, message: &Any) {
        let _ = self.outgoing.try_send(message.encode_to_vec().into());
    }

    /// Passes the client's archive on, to its end.
    pub async fn receive(mut self, pieces: &mpsc::Sender<Vec<u8>>) -> Result<()> {
        let mut window = 0;
        loop {
            if window <= IN_FLIGHT / 2 {
                let update = i32::try_from(IN_FLIGHT - window)?;
                self.send(&Any::pack(kind::WINDOW_UPDATE, &api::WindowUpdate { update })).await?;
                window = IN_FLIGHT;
            }
            let Some(api::Data { data }) = patiently(self.next(kind::DATA)).await? else {
                return Ok(());
            };
            window = window.saturating_sub(data.len());
            // A reader that has left has its own story to tell.
            if !data.is_empty() && pieces.send(data).await.is_err() {
                return Ok(());
            }
        }
    }

    async fn next<M: Message + Default>(&mut self, kind: &str) -> Result<Option<M>> {
        let message = self.caller.next().await?;
        message.map(|bytes| unpack(&wire::decode(&bytes)?, kind)).transpose()
    }

    /// Waits until only a few messages are queued, as these may be large.
    async fn send(&self, message: &Any) -> Result<()> {
        let room = self.outgoing.reserve_many(BACKLOG - IN_FLIGHT / PIECE);
        let mut room = patiently(async { room.await.map_err(|_| hung_up()) }).await?;
        room.next().into_iter().for_each(|place| place.send(message.encode_to_vec().into()));
        Ok(())
    }
}

/// An archive on its way to the client.
pub struct Outflow {
    channel: Channel,
    sent: usize,
    granted: usize,
    is_for_ctr: bool,
}

impl Outflow {
    pub fn new(channel: Channel) -> Self {
        Self { channel, sent: 0, granted: 0, is_for_ctr: false }
    }

    pub async fn send(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            self.await_window(1).await?;
            let piece;
            (piece, bytes) = bytes.split_at(bytes.len().min(PIECE).min(self.granted - self.sent));
            self.channel.send(&Any::pack(kind::DATA, &api::Data { data: piece.into() })).await?;
            self.sent += piece.len();
        }
        Ok(())
    }

    /// ctr closes its file as soon as the transfer is answered, even if it has not written all that
    /// it was sent. Only its grants tell how far it has come. So zeros, which may follow any tar,
    /// are added until another grant is due, and that is awaited.
    pub async fn finish(mut self) -> Result<()> {
        const TAR_BLOCK: usize = 512;
        if self.is_for_ctr {
            self.send(&vec![0; self.sent.next_multiple_of(CTR_WINDOW) - self.sent]).await?;
            self.send(&[0; TAR_BLOCK]).await?;
            self.await_window(CTR_WINDOW).await?;
        }
        Ok(())
    }

    async fn await_window(&mut self, size: usize) -> Result<()> {
        patiently(async {
            while self.granted - self.sent < size {
                let grant = self.channel.next(kind::WINDOW_UPDATE).await?;
                let api::WindowUpdate { update } = grant.ok_or_else(hung_up)?;
                let more = usize::try_from(update);
                let more =
                    more.map_err(|_| fault!(InvalidArgument, "a window of {update} bytes"))?;
                self.is_for_ctr = more == CTR_WINDOW && (self.is_for_ctr || self.granted == 0);
                self.granted = self.granted.saturating_add(more);
            }
            Ok(())
        })
        .await
    }
}

fn hung_up() -> anyhow::Error {
    fault!(Cancelled, "the client has closed the archive's stream")
}

async fn patiently<T>(wait: impl Future<Output = Result<T>>) -> Result<T> {
    let stalled = |_| fault!(DeadlineExceeded, "the archive's stream stood still for {PATIENCE:?}");
    tokio::time::timeout(PATIENCE, wait).await.map_err(stalled)?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_standstill_ends_after_ten_minutes() {
        let began = tokio::time::Instant::now();
        let error = patiently::<()>(std::future::pending()).await.unwrap_err();
        assert_eq!(error.to_string(), "the archive's stream stood still for 600s");
        assert_eq!(began.elapsed().as_secs(), 600);
    }
}
