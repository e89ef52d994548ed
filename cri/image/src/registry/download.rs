//! Streams a layer's blob into the unpacker, picking up where it left off if the connection fails.

use bytes::{Buf, Bytes};
use reqwest::header::CONTENT_RANGE;
use reqwest::{Method, Response, StatusCode};
use tokio::sync::mpsc;

use super::retry::{Backoff, Fault};
use super::session::Session;
use super::transport::{Body, STRIDE};
use super::wanted::Wanted;
use crate::error::{Error, ErrorKind, Result};
use crate::layer::stream::Chunks;
use crate::layer::{Draft, Job};
use crate::manifest::Descriptor;

/// Downloads a layer from one endpoint and unpacks it as it comes.
pub(super) async fn unpack(
    session: &Session,
    blob: &Descriptor,
    job: Job,
    backoff: Backoff,
) -> Result<Draft> {
    job.budget.bytes.foresee(blob.size)?;
    let mut download =
        Download { session, blob, backoff, body: None, skip: 0, offset: 0, gained: 0 };
    let mut next = download.chunk().await?;

    let (sender, mut receiver) = mpsc::channel(2);
    let chunks = std::iter::from_fn(move || receiver.blocking_recv().map(Ok));
    let unpacking = job.start(Chunks::new(chunks));

    let mut digest = blob.digest.verifier();
    let mut feed = async || {
        while let Some(chunk) = next.take() {
            digest.update(&chunk);
            let is_wanted = sender.send(chunk).await.is_ok();
            if !is_wanted && blob.size - download.offset > WORTH_CHECKING {
                return Ok(false);
            }
            next = download.chunk().await?;
        }
        Ok(true)
    };
    let is_whole: Result<bool> = feed().await;
    drop(sender);
    let draft = unpacking.await;

    // A broken download is the cause of whatever the unpacker then stumbled over.
    let verdict = is_whole.and_then(|is_whole| if is_whole { digest.finish() } else { Ok(()) });
    match (draft, verdict) {
        (draft, Ok(())) => draft,
        (Err(error), _) if error.kind() == ErrorKind::Storage => Err(error),
        (draft, Err(error)) => {
            draft.iter().for_each(Draft::refund);
            Err(error)
        }
    }
}

/// When unpacking fails, so much more of a blob is still fetched, to tell whether it was the right
/// one.
const WORTH_CHECKING: u64 = 16 << 20;

struct Download<'a> {
    session: &'a Session,
    blob: &'a Descriptor,
    backoff: Backoff,
    body: Option<Body>,
    /// How many bytes at the front of the body we have had already.
    skip: u64,
    offset: u64,
    /// How many new bytes have come since the retries were last forgiven.
    gained: u64,
}

impl Download<'_> {
    async fn chunk(&mut self) -> Result<Option<Bytes>> {
        while self.offset < self.blob.size {
            match self.try_chunk().await {
                Ok(chunk) => return Ok(Some(chunk)),
                Err(fault) => {
                    self.body = None;
                    self.backoff.wait(fault).await?;
                }
            }
        }
        Ok(None)
    }

    async fn try_chunk(&mut self) -> Result<Bytes, Fault> {
        let body = match self.body.take() {
            Some(body) => body,
            None => self.connect().await?,
        };
        let body = self.body.insert(body);
        let mut chunk = Bytes::new();
        while chunk.is_empty() {
            let ended = || Fault::passing(format!("the download ended at byte {}", self.offset));
            chunk = body.chunk().await?.ok_or_else(ended)?;
            let seen = usize::try_from(self.skip).unwrap_or(usize::MAX).min(chunk.len());
            chunk.advance(seen);
            self.skip -= seen as u64;
        }
        self.offset += chunk.len() as u64;
        if self.offset > self.blob.size {
            return Err(self.wrong_size("more").into());
        }
        self.gained += chunk.len() as u64;
        if self.gained >= STRIDE {
            self.gained = 0;
            self.backoff.reset();
        }
        Ok(chunk)
    }

    async fn connect(&mut self) -> Result<Body, Fault> {
        let wanted = Wanted::blob(self.blob);
        let response = match self.session.request(Method::GET, &wanted, self.offset).await {
            // A registry that was there a moment ago may be restarting.
            Err(Fault::Final(error))
                if self.offset > 0 && error.kind() == ErrorKind::Unavailable =>
            {
                return Err(Fault::Passing(error, None));
            }
            result => result?,
        };
        // A server may ignore the range, or start earlier than it was asked to.
        let start = match (response.status(), response.content_length()) {
            (StatusCode::PARTIAL_CONTENT, _) => range_start(&response),
            (_, Some(size)) if size != self.blob.size => return Err(self.wrong_size(size).into()),
            _ => Some(0),
        };
        let skip = start.and_then(|start| self.offset.checked_sub(start));
        self.skip = skip.ok_or_else(|| Fault::passing("the server sent the wrong range"))?;
        Ok(self.session.transport.body(response))
    }

    fn wrong_size(&self, size: impl std::fmt::Display) -> Error {
        Error::corrupt(format!("wrong size: got {size} bytes, not {}", self.blob.size))
    }
}

fn range_start(response: &Response) -> Option<u64> {
    let range = response.headers().get(CONTENT_RANGE)?.to_str().ok()?;
    range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}
