//! The body of a request, which can be sent again from its start.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, RequestBuilder, Response};
use tokio::sync::mpsc;

use super::retry::Fault;
use super::transport::Transport;
use crate::error::Result;
use crate::layer::stream::CHUNK;
use crate::progress::{LayerProgress, Phase};
use crate::work::on_own_thread;

/// Blocks.
pub(super) type Open = Arc<dyn Fn() -> Result<Box<dyn Read + Send>> + Send + Sync>;

pub(super) enum Upload {
    Document { media_type: String, text: Bytes },
    Blob { size: u64, open: Open, progress: LayerProgress },
}

impl Upload {
    pub async fn send(
        &self,
        transport: &Transport,
        request: RequestBuilder,
    ) -> Result<Response, Fault> {
        let (size, open, progress) = match self {
            Self::Document { media_type, text } => {
                let request =
                    request.header(CONTENT_TYPE, media_type).header(CONTENT_LENGTH, text.len());
                return transport.send(request.body(text.clone())).await;
            }
            Self::Blob { size, open, progress } => (*size, open.clone(), progress.clone()),
        };
        let (sender, mut receiver) = mpsc::channel(2);
        let sent = Arc::new(AtomicU64::new(0));
        let own = sent.clone();
        let reading =
            on_own_thread("image-upload", move || feed(open()?, &sender, &own, &progress));
        let chunks = futures_util::stream::poll_fn(move |cx| {
            receiver.poll_recv(cx).map(|chunk| chunk.map(Ok::<_, io::Error>))
        });
        let request = request.header(CONTENT_TYPE, "application/octet-stream");
        let request = request.header(CONTENT_LENGTH, size).body(Body::wrap_stream(chunks));
        // A failure to read cuts the body short, and is the cause of whatever the request then meets.
        let unread = async {
            match reading.await {
                Ok(()) => std::future::pending().await,
                Err(error) => error,
            }
        };
        let sent = || sent.load(Relaxed);
        tokio::select! {
            biased;
            error = unread => Err(error.into()),
            answer = transport.send_while(request, &sent) => answer,
        }
    }
}

/// Stays a chunk ahead, so that content which fails its check at the end is never sent whole.
fn feed(
    mut content: Box<dyn Read + Send>,
    sender: &mpsc::Sender<Bytes>,
    sent: &AtomicU64,
    progress: &LayerProgress,
) -> Result<()> {
    let mut read = || {
        let mut chunk = Vec::with_capacity(CHUNK);
        content.by_ref().take(CHUNK as u64).read_to_end(&mut chunk).map(|_| chunk)
    };
    let mut next = read()?;
    while !next.is_empty() {
        let chunk = std::mem::replace(&mut next, read()?);
        let before = sent.fetch_add(chunk.len() as u64, Relaxed);
        if before.is_multiple_of(1 << 20) {
            progress.report(Phase::Unpacking(before));
        }
        if sender.blocking_send(chunk.into()).is_err() {
            break;
        }
    }
    Ok(())
}
