//! The `Admin` service, behind the operator's commands.

use std::io;

use anyhow::Result;
use davit_image::{Credentials, Image, LayerEvent, Login, Phase, Progress, Reference};
use davit_linux::error::describe;
use davit_proto::admin::admin_server::Admin;
use davit_proto::admin::import_event::Event;
use davit_proto::admin::load_request::Source;
use davit_proto::admin::*;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::{Request, Response, Streaming};

use super::{Cri, Items, Reply, reply, status_of};
use crate::layout::text;
use crate::task::{blocking, detached};

/// Reports that may wait for a slow client. It misses any more, and the import goes on.
const BACKLOG: usize = 2048;

#[tonic::async_trait]
impl Admin for Cri {
    type PullStream = Items<ImportEvent>;

    async fn pull(&self, request: Request<PullRequest>) -> Reply<Self::PullStream> {
        let (node, request) = (self.0.clone(), request.into_inner());
        Ok(Response::new(import(|watcher| async move {
            let tracer = node.traces.find(|trace| *trace.pod == request.pod);
            let (reference, login) = parse(request)?;
            Ok(vec![node.pull(&reference, &login, tracer, watcher).await?])
        })))
    }

    type LoadStream = Items<ImportEvent>;

    async fn load(&self, request: Request<Streaming<LoadRequest>>) -> Reply<Self::LoadStream> {
        let (store, mut messages) = (self.0.images.clone(), request.into_inner());
        Ok(Response::new(import(|watcher| async move {
            let progress = Progress::new(watcher);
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

    async fn survey(&self, request: Request<PullRequest>) -> Reply<SurveyResponse> {
        reply(async {
            let (reference, login) = parse(request.into_inner())?;
            let answers = self.0.images.survey(&reference, &login).await?;
            Ok(SurveyResponse { answers: answers.into_iter().map(answer).collect() })
        })
        .await
    }

    async fn settings(&self, _: Request<SettingsRequest>) -> Reply<SettingsResponse> {
        let config = self.0.config();
        let (outdated, problem) = match config.sources.read() {
            Ok(fresh) => (config.differences(&fresh), String::new()),
            Err(error) => (Vec::new(), describe(&error)),
        };
        Ok(Response::new(SettingsResponse { toml: config.to_toml(), outdated, problem }))
    }

    async fn disk_usage(&self, _: Request<DiskUsageRequest>) -> Reply<DiskUsageResponse> {
        let node = self.0.clone();
        reply(blocking(move || node.disk_usage())).await
    }

    async fn trace(&self, request: Request<TraceRequest>) -> Reply<TraceResponse> {
        let node = self.0.clone();
        reply(blocking(move || node.trace_of(&request.get_ref().pod))).await
    }

    async fn force_remove_pod(
        &self,
        request: Request<ForceRemovePodRequest>,
    ) -> Reply<ForceRemovePodResponse> {
        let node = self.0.clone();
        reply(detached(async move {
            let Some(pod) = node.pods.find(&request.get_ref().id)? else {
                return Ok(Default::default());
            };
            let abandoned = node.force_remove_pod(&pod).await?;
            let (addresses, cause) =
                abandoned.map(|left| (left.ips, left.cause)).unwrap_or_default();
            Ok(ForceRemovePodResponse { cause, addresses })
        }))
        .await
    }
}

fn parse(PullRequest { image, username, password, .. }: PullRequest) -> Result<(Reference, Login)> {
    let credentials = if username.is_empty() {
        Credentials::Anonymous
    } else {
        Credentials::Password { username, password }
    };
    Ok((image.parse()?, Login { credentials, server: None }))
}

fn answer(answer: davit_image::Answer) -> Answer {
    let (digest, error) = match answer.outcome {
        Some(Ok(digest)) => (digest.to_string(), String::new()),
        Some(Err(error)) => (String::new(), error.to_string()),
        None => Default::default(),
    };
    let source = answer.source.as_deref().map(text).unwrap_or_default();
    Answer { endpoint: answer.endpoint, source, gets_login: answer.gets_login, digest, error }
}

/// The work's progress and then its images. It runs only while the client listens.
fn import<F: Future<Output = Result<Vec<Image>>> + Send + 'static>(
    work: impl FnOnce(Box<dyn Fn(LayerEvent) + Send + Sync>) -> F,
) -> Items<ImportEvent> {
    let (sender, mut receiver) = mpsc::channel(BACKLOG);
    let reports = sender.clone();
    let work = work(Box::new(move |event| drop(reports.try_send(Some(Ok(layer(&event)))))));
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
