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

/// The ranges that are fetched ahead, each with its start, and where they end.
#[derive(Default)]
struct Ahead {
    ranges: VecDeque<(u64, Fetching)>,
    end: u64,
}

/// It yields nothing if the endpoint has ignored the range.
type Fetching = AbortOnDropHandle<Result<Option<Bytes>>>;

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
        let mut ahead = Ahead::default();
        let first = self.stream(&mut ahead, if size < LARGE { size } else { RANGE }).await?;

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
        let fed = self.feed(first, ahead, sender).await;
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
    async fn feed<'a>(
        &'a self,
        mut head: Download<'a>,
        mut ahead: Ahead,
        sender: mpsc::Sender<Bytes>,
    ) -> Result<()> {
        loop {
            self.top_up(&mut ahead);
            let chunk = if let Some(chunk) = head.chunk().await? {
                chunk
            } else if let Some((start, range)) = ahead.ranges.pop_front() {
                let Some(chunk) = range.await?? else {
                    ahead = Ahead { ranges: VecDeque::new(), end: start };
                    head = self.stream(&mut ahead, self.blob.size).await?;
                    continue;
                };
                chunk
            } else if ahead.end < self.blob.size {
                head = self.stream(&mut ahead, STRETCH).await?;
                continue;
            } else {
                return Ok(());
            };
            if sender.send(chunk).await.is_err() {
                return Ok(());
            }
        }
    }

    /// Begins the next so many bytes, or all the rest if the endpoint sends that anyway.
    async fn stream(&self, ahead: &mut Ahead, length: u64) -> Result<Download<'_>> {
        let range = self.claim(ahead, length);
        let mut download = Download::new(self.session, self.blob, range, self.is_last);
        download.begin().await?;
        if !download.is_partial {
            (download.left.end, ahead.end) = (self.blob.size, self.blob.size);
        }
        Ok(download)
    }

    fn top_up(&self, ahead: &mut Ahead) {
        while ahead.end < self.blob.size
            && ahead.ranges.len() < MAX_AHEAD
            && let Some(place) = (self.spare_place)()
        {
            let (session, blob, is_last) = (self.session.clone(), self.blob.clone(), self.is_last);
            let range = self.claim(ahead, RANGE);
            let start = range.start;
            let fetch = async move {
                let mut download = Download::new(&session, &blob, range, is_last);
                download.begin().await?;
                if !download.is_partial {
                    return Ok(None);
                }
                let mut bytes = Vec::with_capacity(RANGE.try_into().unwrap_or(0));
                while let Some(chunk) = download.chunk().await? {
                    bytes.extend_from_slice(&chunk);
                }
                Ok(Some(Bytes::from_owner(Held(bytes, place))))
            };
            ahead.ranges.push_back((start, AbortOnDropHandle::new(tokio::spawn(fetch))));
        }
    }

    /// The next range that nobody fetches yet.
    fn claim(&self, ahead: &mut Ahead, length: u64) -> Range<u64> {
        let end = self.blob.size.min(ahead.end.saturating_add(length));
        std::mem::replace(&mut ahead.end, end)..end
    }
}
