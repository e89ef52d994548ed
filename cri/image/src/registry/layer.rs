//! Streams a layer's blob into the unpacker. Of a large one, ranges further on are fetched at the
//! same time, as far as the memory for layers has places to spare.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::download::Download;
use super::session::Session;
use crate::error::{ErrorKind, Result};
use crate::layer::stream::Chunks;
use crate::layer::{Draft, Job};
use crate::manifest::Descriptor;
use crate::memory::Place;
use crate::work::on_own_thread;

/// A smaller blob is fetched in one request.
const LARGE: u64 = 32 << 20;
/// What a place holds, beside its connection's buffer.
const RANGE: u64 = 4 << 20;
/// So many ranges are fetched beside the one that is being read.
const MAX_AHEAD: usize = 3;
/// With no place to spare, so much is streamed before one is looked for again.
const STRETCH: u64 = 8 * RANGE;
/// When unpacking fails, so much more of a blob is still fetched, to tell whether it was the right
/// one.
const WORTH_CHECKING: u64 = 16 << 20;

/// One layer's blob at one endpoint.
pub(super) struct Layer<'a> {
    pub session: &'a Arc<Session>,
    pub blob: &'a Descriptor,
    pub is_last: bool,
    pub spare_place: &'a (dyn Fn() -> Option<Place> + Sync),
}

/// The ranges that are fetched ahead, in order, and where they end.
struct Ahead {
    ranges: VecDeque<AbortOnDropHandle<Result<Bytes>>>,
    end: u64,
}

/// A range in memory, which keeps its place until the unpacker has read it.
struct Held(Vec<u8>, #[expect(dead_code)] Place);

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Layer<'_> {
    /// Downloads it and unpacks it as it comes.
    pub async fn unpack(self, job: Job) -> Result<Draft> {
        let size = self.blob.size;
        job.budget.bytes.foresee(size)?;
        let mut first = self.download(0..if size < LARGE { size } else { RANGE });
        first.begin().await?;
        if !first.is_partial {
            first.left.end = size;
        }

        let (sender, mut receiver) = mpsc::channel::<Bytes>(1);
        let (hashed, chunks) = sync_channel(0);
        let (mut digest, mut left) = (self.blob.digest.verifier(), size);
        let hashing = on_own_thread("image-hash", move || {
            while let Some(chunk) = receiver.blocking_recv() {
                digest.update(&chunk);
                left -= chunk.len() as u64;
                if hashed.send(Ok(chunk)).is_err() && left > WORTH_CHECKING {
                    return Ok(());
                }
            }
            digest.finish()
        });
        let unpacking = job.start(Chunks::new(chunks.into_iter()));
        let fed = self.feed(first, sender).await;
        let (hashed, draft) = (hashing.await, unpacking.await);

        // A broken download is the cause of whatever the unpacker then stumbled over.
        match (draft, fed.and(hashed)) {
            (draft, Ok(())) => draft,
            (Err(error), _) if error.kind() == ErrorKind::Storage => Err(error),
            (draft, Err(error)) => {
                draft.iter().for_each(Draft::refund);
                Err(error)
            }
        }
    }

    /// Sends the blob in order, until it ends or is no longer wanted.
    async fn feed(&self, mut head: Download<'_>, sender: mpsc::Sender<Bytes>) -> Result<()> {
        let mut ahead = Ahead { ranges: VecDeque::new(), end: head.left.end };
        loop {
            self.top_up(&mut ahead);
            let chunk = if let Some(chunk) = head.chunk().await? {
                chunk
            } else if let Some(range) = ahead.ranges.pop_front() {
                range.await??
            } else if ahead.end < self.blob.size {
                head = self.download(self.claim(&mut ahead, STRETCH));
                continue;
            } else {
                return Ok(());
            };
            if sender.send(chunk).await.is_err() {
                return Ok(());
            }
        }
    }

    fn top_up(&self, ahead: &mut Ahead) {
        while ahead.end < self.blob.size
            && ahead.ranges.len() < MAX_AHEAD
            && let Some(place) = (self.spare_place)()
        {
            let (session, blob, is_last) = (self.session.clone(), self.blob.clone(), self.is_last);
            let range = self.claim(ahead, RANGE);
            ahead.ranges.push_back(AbortOnDropHandle::new(tokio::spawn(async move {
                let mut bytes = Vec::with_capacity(RANGE.try_into().unwrap_or(0));
                let mut download = Download::new(&session, &blob, range, is_last);
                while let Some(chunk) = download.chunk().await? {
                    bytes.extend_from_slice(&chunk);
                }
                Ok(Bytes::from_owner(Held(bytes, place)))
            })));
        }
    }

    /// The next range that nobody fetches yet.
    fn claim(&self, ahead: &mut Ahead, length: u64) -> Range<u64> {
        let end = self.blob.size.min(ahead.end + length);
        std::mem::replace(&mut ahead.end, end)..end
    }

    fn download(&self, range: Range<u64>) -> Download<'_> {
        Download::new(self.session, self.blob, range, self.is_last)
    }
}
