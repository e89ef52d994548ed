//! The `Admin` service, behind the operator's commands.

mod trace;
mod usage;

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use davit_image::{
    Credentials, ErrorKind, Image, LayerEvent, Login, Phase, Progress, Reference, Trouble,
};
use davit_linux::error::describe;
use davit_proto::admin::admin_server::Admin;
use davit_proto::admin::import_event::Event;
use davit_proto::admin::load_request::Source;
use davit_proto::admin::*;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::{Request, Response, Streaming};

use super::{Items, Reply, reply, status_of};
use crate::node::{self, Leftovers, Node};
use crate::task::{blocking, detached};
use crate::text::text;

/// Reports that may wait for a slow client. It misses any more, and the import goes on.
const BACKLOG: usize = 2048;

pub struct Operator(pub &'static Node);

#[tonic::async_trait]
impl Admin for Operator {
    type PullStream = Items<ImportEvent>;

    async fn pull(&self, request: Request<PullRequest>) -> Reply<Self::PullStream> {
        let (node, request) = (self.0, request.into_inner());
        Ok(Response::new(import(|watcher| async move {
            let tracer = node.traces.find(|trace| *trace.pod == request.pod);
            let (reference, login) = parse(request)?;
            Ok(vec![node::pull(&node.storage.images, &reference, &login, tracer, watcher).await?])
        })))
    }

    type LoadStream = Items<ImportEvent>;

    async fn load(&self, request: Request<Streaming<LoadRequest>>) -> Reply<Self::LoadStream> {
        let (store, mut messages) = (&self.0.storage.images, request.into_inner());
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
        let (store, TagRequest { image, tag }) = (&self.0.storage.images, request.into_inner());
        let tag =
            async move { Ok(store.tag(&image, &tag.parse()?).await.map(|_| TagResponse {})?) };
        reply(detached(tag).await)
    }

    async fn verify(&self, request: Request<VerifyRequest>) -> Reply<VerifyResponse> {
        let damage = self.0.storage.images.verify(&request.get_ref().image).await;
        let damage = damage.map_err(|error| status_of(error.into()))?;
        let lines =
            damage.iter().map(|damage| format!("{}: {}", damage.dir.display(), damage.reason));
        reply(Ok(VerifyResponse { damage: lines.collect() }))
    }

    async fn survey(&self, request: Request<PullRequest>) -> Reply<SurveyResponse> {
        let (reference, login) = parse(request.into_inner()).map_err(status_of)?;
        let answers = self.0.storage.images.survey(&reference, &login).await;
        let answers = answers.map_err(|error| status_of(error.into()))?;
        reply(Ok(SurveyResponse { answers: answers.into_iter().map(answer).collect() }))
    }

    async fn settings(&self, _: Request<SettingsRequest>) -> Reply<SettingsResponse> {
        let config = self.0.config();
        let in_force = config.clone();
        let (outdated, problem) = match blocking(move || in_force.sources.read()).await {
            Ok(fresh) => (config.differences(&fresh), String::new()),
            Err(error) => (Vec::new(), describe(&error)),
        };
        Ok(Response::new(SettingsResponse { toml: config.to_toml(), outdated, problem }))
    }

    async fn disk_usage(&self, _: Request<DiskUsageRequest>) -> Reply<DiskUsageResponse> {
        let node = self.0;
        reply(blocking(move || usage::measure(node)).await)
    }

    async fn trace(&self, request: Request<TraceRequest>) -> Reply<TraceResponse> {
        let node = self.0;
        reply(blocking(move || trace::find(node, &request.get_ref().pod)).await)
    }

    async fn force_remove_pod(
        &self,
        request: Request<ForceRemovePodRequest>,
    ) -> Reply<ForceRemovePodResponse> {
        let node = self.0;
        let Some(pod) = node.pods.find(&request.get_ref().id).map_err(status_of)? else {
            return reply(Ok(Default::default()));
        };
        let left = detached(async move { node.force_remove_pod(&pod).await }).await;
        reply(left.map(|left| ForceRemovePodResponse { cause: left.cause, addresses: left.ips }))
    }

    async fn leftovers(&self, _: Request<LeftoversRequest>) -> Reply<LeftoversResponse> {
        let (node, texts) =
            (self.0, |paths: Vec<PathBuf>| paths.iter().map(|path| text(path)).collect());
        reply(blocking(|| Leftovers::find(node)).await.map(|found| LeftoversResponse {
            attached_pods: found.attached_pods.iter().map(ToString::to_string).collect(),
            stray_files: texts(found.stray_files),
            stray_addresses: texts(found.stray_addresses),
            torn_records: texts(found.torn_records),
        }))
    }

    async fn outdated(&self, _: Request<OutdatedRequest>) -> Reply<OutdatedResponse> {
        let pods = self.0.pods.all();
        let sandboxes = pods.iter().map(|pod| pod.sandbox.clone()).collect();
        let found = self.0.sandboxes.outdated(sandboxes).await.map_err(status_of)?;
        let pods = pods.iter().zip(found.sandboxes).filter(|(_, programs)| !programs.is_empty());
        let pods = pods.map(|(pod, programs)| OutdatedPod {
            id: pod.id.to_string(),
            namespace: pod.request.metadata.namespace.clone(),
            name: pod.request.metadata.name.clone(),
            programs: programs.into_iter().map(Into::into).collect(),
        });
        reply(Ok(OutdatedResponse { daemon: found.daemon, pods: pods.collect() }))
    }

    async fn plugins(&self, _: Request<PluginsRequest>) -> Reply<PluginsResponse> {
        let joined = self.0.plugins.joined().iter().map(|plugin| plugin.name.clone()).collect();
        reply(Ok(PluginsResponse { joined, problems: self.0.plugins.problems() }))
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
    let source = answer.source.as_deref().map(text).unwrap_or_default();
    let (endpoint, gets_login) = (answer.endpoint, answer.gets_login);
    let asked = Answer { endpoint, source, gets_login, ..Answer::default() };
    match answer.outcome {
        None => asked,
        Some(Ok(digest)) => Answer { digest: digest.to_string(), ..asked },
        Some(Err(error)) => {
            let reason = match (error.kind(), error.trouble()) {
                (ErrorKind::Denied, _) => Reason::AccessDenied,
                (ErrorKind::NotFound, _) => Reason::ImageNotFound,
                (_, Some(Trouble::Certificate)) => Reason::CertificateNotTrusted,
                (_, Some(Trouble::RateLimit)) => Reason::RateLimited,
                (_, None) => Reason::Other,
            };
            Answer { error: error.to_string(), reason: reason.into(), ..asked }
        }
    }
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
            Err(error) => vec![Err(status_of(error))],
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
