//! The `Admin` and `Containers` services, behind the operator's commands.

mod containers;
mod images;
mod trace;
mod usage;

use davit_linux::error::describe;
use davit_proto::admin::admin_server::Admin;
use davit_proto::admin::*;
use tonic::{Request, Response, Streaming};

pub use self::containers::Desk;
use super::allowance::counted;
use super::{Items, Reply, reply, status_of};
use crate::node::{Leftovers, Node};
use crate::task::{blocking, detached};
use crate::text::{text, texts};

pub struct Operator(pub &'static Node);

#[tonic::async_trait]
impl Admin for Operator {
    type PullStream = Items<ImportEvent>;

    async fn pull(&self, request: Request<PullRequest>) -> Reply<Self::PullStream> {
        Ok(Response::new(images::pull(self.0, request.into_inner())))
    }

    type LoadStream = Items<ImportEvent>;

    async fn load(&self, request: Request<Streaming<LoadRequest>>) -> Reply<Self::LoadStream> {
        Ok(Response::new(images::load(&self.0.storage.images, request.into_inner())))
    }

    type AdoptStream = Items<ImportEvent>;

    async fn adopt(&self, request: Request<AdoptRequest>) -> Reply<Self::AdoptStream> {
        Ok(Response::new(images::adopt(&self.0.storage.images, request.into_inner())))
    }

    type SaveStream = Items<Piece>;

    async fn save(&self, request: Request<SaveRequest>) -> Reply<Self::SaveStream> {
        Ok(Response::new(images::save(&self.0.storage.images, request.into_inner().images)))
    }

    type PushStream = Items<ImportEvent>;

    async fn push(&self, request: Request<PushRequest>) -> Reply<Self::PushStream> {
        Ok(Response::new(images::push(&self.0.storage.images, request.into_inner())))
    }

    async fn untag(&self, request: Request<ImageRequest>) -> Reply<TagResponse> {
        let (store, name) = (&self.0.storage.images, request.into_inner().image);
        reply(detached(async move { Ok(store.untag(&name).await.map(|_| TagResponse {})?) }).await)
    }

    async fn prune(&self, request: Request<PruneRequest>) -> Reply<PruneResponse> {
        reply(detached(images::prune(self.0, request.into_inner())).await)
    }

    async fn inspect(&self, request: Request<ImageRequest>) -> Reply<InspectResponse> {
        let found = images::inspect(&self.0.storage.images, &request.get_ref().image).await;
        found.map(|(reply, share)| counted(reply, share)).map_err(status_of)
    }

    async fn judge(&self, request: Request<JudgeRequest>) -> Reply<JudgeResponse> {
        reply(images::judge(&self.0.storage.images, request.into_inner()).await)
    }

    async fn judge_lazy(&self, request: Request<PullRequest>) -> Reply<JudgeResponse> {
        reply(images::judge_lazy(&self.0.storage.images, request.into_inner()).await)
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
        reply(images::survey(&self.0.storage.images, request.into_inner()).await)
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
        let node = self.0;
        reply(blocking(|| Leftovers::find(node)).await.map(|found| LeftoversResponse {
            attached_pods: found.attached_pods.iter().map(ToString::to_string).collect(),
            stray_files: texts(&found.stray_files),
            stray_addresses: texts(&found.stray_addresses),
            torn_records: texts(&found.torn_records),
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

    async fn criu(&self, _: Request<CriuRequest>) -> Reply<CriuResponse> {
        let path = self.0.sandboxes.find_criu().await.map_err(status_of)?.unwrap_or_default();
        let labels = self.0.host.selinux.labels_pods();
        let problem = self.0.sandboxes.require_criu(labels).await.err().as_ref().map(describe);
        reply(Ok(CriuResponse { path: text(&path), problem: problem.unwrap_or_default() }))
    }

    async fn plugins(&self, _: Request<PluginsRequest>) -> Reply<PluginsResponse> {
        let joined = self.0.plugins.joined().iter().map(|plugin| plugin.name.clone()).collect();
        reply(Ok(PluginsResponse { joined, problems: self.0.plugins.problems() }))
    }
}
