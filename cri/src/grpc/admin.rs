//! The `Admin` service, behind `davit image`.

use std::io;

use anyhow::Result;
use davit_image::{Credentials, Image, LayerEvent, Login, Phase, Progress};
use davit_proto::admin::admin_server::Admin;
use davit_proto::admin::import_event::Event;
use davit_proto::admin::load_request::Source;
use davit_proto::admin::*;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::{Request, Response, Streaming};

use super::{Cri, Items, Reply, reply, status_of};
use crate::task::detached;

/// Reports that may wait for a slow client. It misses any more, and the import goes on.
const BACKLOG: usize = 2048;

#[tonic::async_trait]
impl Admin for Cri {
    type PullStream = Items<ImportEvent>;

    async fn pull(&self, request: Request<PullRequest>) -> Reply<Self::PullStream> {
        let (store, PullRequest { image, username, password }) =
            (self.0.images.clone(), request.into_inner());
        let credentials = if username.is_empty() {
            Credentials::Anonymous
        } else {
            Credentials::Password { username, password }
        };
        Ok(Response::new(import(|progress| async move {
            Ok(vec![
                store
                    .pull(&image.parse()?, &Login { credentials, server: None }, &progress)
                    .await?,
            ])
        })))
    }

    type LoadStream = Items<ImportEvent>;

    async fn load(&self, request: Request<Streaming<LoadRequest>>) -> Reply<Self::LoadStream> {
        let (store, mut messages) = (self.0.images.clone(), request.into_inner());
        Ok(Response::new(import(|progress| async move {
            let first = messages.message().await?.unwrap_or_default();
            if let Some(Source::Path(path)) = &first.source {
                return Ok(store.load(path.as_ref(), &progress).await?);
            }
            let pieces = stream::iter([Ok(first)])
                .chain(messages)
                .map_err(io::Error::other)
                .map_ok(|message| match message.source {
                    Some(Source::Piece(bytes)) => io::Cursor::new(bytes),
                    _ => io::Cursor::default(),
                });
            Ok(store.load_from(SyncIoBridge::new(StreamReader::new(pieces)), &progress).await?)
        })))
    }

    async fn tag(&self, request: Request<TagRequest>) -> Reply<TagResponse> {
        let (store, TagRequest { image, tag }) = (self.0.images.clone(), request.into_inner());
        reply(detached(async move {
            Ok(store.tag(&image, &tag.parse()?).await.map(|_| TagResponse {})?)
        }))
        .await
    }

    async fn verify(&self, request: Request<VerifyRequest>) -> Reply<VerifyResponse> {
        reply(async {
            let damage = self.0.images.verify(&request.get_ref().image).await?;
            Ok(VerifyResponse {
                damage: damage
                    .iter()
                    .map(|damage| format!("{}: {}", damage.dir.display(), damage.reason))
                    .collect(),
            })
        })
        .await
    }
}

/// The work's progress and then its images. It runs only while the client listens.
fn import<F: Future<Output = Result<Vec<Image>>> + Send + 'static>(
    work: impl FnOnce(Progress) -> F,
) -> Items<ImportEvent> {
    let (sender, mut receiver) = mpsc::channel(BACKLOG);
    let reports = sender.clone();
    let work = work(Progress::new(move |event| drop(reports.try_send(Some(Ok(layer(&event)))))));
    let run = async move {
        let imported = |image: Image| {
            Ok(Event::Imported(Imported { id: image.id.to_string(), tags: image.tags }))
        };
        let outcomes = match work.await {
            Ok(images) => images.into_iter().map(imported).collect(),
            Err(error) => vec![Err(status_of(&error))],
        };
        // `None` marks the end, since threads that are winding down may still hold a sender.
        for message in outcomes.into_iter().map(Some).chain([None]) {
            let _ = sender.send(message).await;
        }
    };
    let events = stream::poll_fn(move |cx| receiver.poll_recv(cx).map(Option::flatten));
    let events = events.map_ok(|event| ImportEvent { event: Some(event) });
    Box::pin(stream::select(events, run.into_stream().filter_map(async |()| None)))
}

fn layer(event: &LayerEvent) -> Event {
    let (phase, bytes_read) = match event.phase {
        Phase::Waiting => (layer::Phase::Waiting, 0),
        Phase::Unpacking(bytes) => (layer::Phase::Unpacking, bytes),
        Phase::Reused => (layer::Phase::Reused, event.size),
        Phase::Done => (layer::Phase::Done, event.size),
    };
    Event::Layer(Layer {
        digest: event.layer.to_string(),
        phase: phase.into(),
        bytes_read,
        size: event.size,
    })
}
