//! A blob, or a range of it, from one endpoint. It picks up where it left off if the connection
//! fails.

use std::ops::Range;

use bytes::{Buf, Bytes};
use reqwest::header::CONTENT_RANGE;
use reqwest::{Response, StatusCode};

use super::retry::{Backoff, Fault};
use super::session::Session;
use super::transport::{Body, STRIDE};
use crate::error::{Error, ErrorKind, Result};
use crate::manifest::Descriptor;

pub(super) struct Download<'a> {
    session: &'a Session,
    blob: &'a Descriptor,
    backoff: Backoff,
    /// What is still to come.
    pub left: Range<u64>,
    /// Whether the last answer was a range, and not the whole blob.
    pub is_partial: bool,
    body: Option<Body>,
    /// How many bytes at the front of the body are not wanted.
    skip: u64,
    /// How many new bytes have come since the retries were last forgiven.
    gained: u64,
}

impl<'a> Download<'a> {
    pub fn new(
        session: &'a Session,
        blob: &'a Descriptor,
        left: Range<u64>,
        is_last: bool,
    ) -> Self {
        let (is_partial, body, skip, gained) = Default::default();
        let backoff = session.backoff(is_last);
        Self { session, blob, backoff, left, is_partial, body, skip, gained }
    }

    /// Asks the endpoint, unless it has answered already.
    pub async fn begin(&mut self) -> Result<()> {
        while self.body.is_none() && !self.left.is_empty() {
            match self.connect().await {
                Ok(body) => self.body = Some(body),
                Err(fault) => self.backoff.wait(fault).await?,
            }
        }
        Ok(())
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        loop {
            self.begin().await?;
            let Some(mut body) = self.body.take().filter(|_| !self.left.is_empty()) else {
                return Ok(None);
            };
            match self.read(&mut body).await {
                Ok(chunk) => {
                    self.body = Some(body);
                    return Ok(Some(chunk));
                }
                Err(fault) => self.backoff.wait(fault).await?,
            }
        }
    }

    async fn read(&mut self, body: &mut Body) -> Result<Bytes, Fault> {
        let mut chunk = Bytes::new();
        while chunk.is_empty() {
            let ended =
                || Fault::passing(format!("the download ended at byte {}", self.left.start));
            chunk = body.chunk().await?.ok_or_else(ended)?;
            let seen = at_most(self.skip, &chunk);
            chunk.advance(seen);
            self.skip -= seen as u64;
        }
        if self.left.start + chunk.len() as u64 > self.blob.size {
            return Err(self.wrong_size("more").into());
        }
        chunk.truncate(at_most(self.left.end - self.left.start, &chunk));
        self.left.start += chunk.len() as u64;
        self.gained += chunk.len() as u64;
        if self.gained >= STRIDE {
            self.gained = 0;
            self.backoff.reset();
        }
        Ok(chunk)
    }

    async fn connect(&mut self) -> Result<Body, Fault> {
        let response = match self.session.blob(self.blob, self.left.clone()).await {
            // A registry that was there a moment ago may be restarting.
            Err(Fault::Final(error))
                if self.left.start > 0 && error.kind() == ErrorKind::Unavailable =>
            {
                return Err(Fault::Passing(error, None));
            }
            result => result?,
        };
        // A server may ignore the range, or start earlier than it was asked to.
        self.is_partial = response.status() == StatusCode::PARTIAL_CONTENT;
        let start = match response.content_length() {
            _ if self.is_partial => range_start(&response),
            Some(size) if size != self.blob.size => return Err(self.wrong_size(size).into()),
            _ => Some(0),
        };
        let skip = start.and_then(|start| self.left.start.checked_sub(start));
        self.skip = skip.ok_or_else(|| Fault::passing("the server sent the wrong range"))?;
        Ok(self.session.transport.body(response))
    }

    fn wrong_size(&self, size: impl std::fmt::Display) -> Error {
        Error::corrupt(format!("wrong size: got {size} bytes, not {}", self.blob.size))
    }
}

fn at_most(length: u64, chunk: &Bytes) -> usize {
    usize::try_from(length).unwrap_or(usize::MAX).min(chunk.len())
}

fn range_start(response: &Response) -> Option<u64> {
    let range = response.headers().get(CONTENT_RANGE)?.to_str().ok()?;
    range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}
