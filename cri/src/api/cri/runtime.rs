//! `RuntimeService`. Stopping or removing what does not exist succeeds, as the kubelet expects.

use std::time::Duration;

use davit_proto::cri::runtime_service_server::RuntimeService;
use davit_proto::cri::*;
use tonic::{Request, Response};

use super::describe::{container_status, container_statuses, pod_status};
use super::{Cri, stats, verbose};
use crate::api::allowance::counted;
use crate::api::{Items, Reply, reply, status_of};
use crate::request::{ContainerRequest, PodRequest};
use crate::sandbox::Finished;
use crate::task::{blocking, detached};
use crate::{config, node};

/// A timeout in the protocol's whole seconds. Zero or less is none.
fn seconds(timeout: i64) -> Duration {
    Duration::from_secs(timeout.clamp(0, i32::MAX.into()).unsigned_abs())
}

impl Cri {
    pub(super) fn pod_request(
        &self,
        config: Option<PodSandboxConfig>,
        handler: String,
    ) -> anyhow::Result<PodRequest> {
        let default = &self.node.config().default_handler;
        let default = if default == config::OWN_HANDLER { "" } else { default };
        PodRequest::parse(config.unwrap_or_default(), handler, default)
    }
}

#[tonic::async_trait]
impl RuntimeService for Cri {
    async fn version(&self, _: Request<VersionRequest>) -> Reply<VersionResponse> {
        Ok(Response::new(VersionResponse {
            // The version of the kubelet's own API, which it checks to the letter.
            version: "0.1.0".into(),
            runtime_name: "davit".into(),
            runtime_version: env!("CARGO_PKG_VERSION").into(),
            runtime_api_version: "v1".into(),
        }))
    }

    async fn status(&self, request: Request<StatusRequest>) -> Reply<StatusResponse> {
        reply(self.node_status(request.get_ref().verbose).await)
    }

    async fn runtime_config(
        &self,
        _: Request<RuntimeConfigRequest>,
    ) -> Reply<RuntimeConfigResponse> {
        let driver = match self.node.config().cgroup_driver {
            config::CgroupDriver::Systemd => CgroupDriver::Systemd,
            config::CgroupDriver::Cgroupfs => CgroupDriver::Cgroupfs,
        };
        Ok(Response::new(RuntimeConfigResponse {
            linux: Some(LinuxRuntimeConfiguration { cgroup_driver: driver.into() }),
        }))
    }

    /// The pod CIDR is for the CNI configuration to know.
    async fn update_runtime_config(
        &self,
        _: Request<UpdateRuntimeConfigRequest>,
    ) -> Reply<UpdateRuntimeConfigResponse> {
        Ok(Response::new(UpdateRuntimeConfigResponse {}))
    }

    async fn run_pod_sandbox(
        &self,
        request: Request<RunPodSandboxRequest>,
    ) -> Reply<RunPodSandboxResponse> {
        let RunPodSandboxRequest { config, runtime_handler } = request.into_inner();
        let request = self.pod_request(config, runtime_handler).map_err(status_of)?;
        let id = node::run_pod(self.node, request).await;
        reply(id.map(|id| RunPodSandboxResponse { pod_sandbox_id: id.to_string() }))
    }

    async fn stop_pod_sandbox(
        &self,
        request: Request<StopPodSandboxRequest>,
    ) -> Reply<StopPodSandboxResponse> {
        if let Some(pod) = self.find_pod(&request.get_ref().pod_sandbox_id).map_err(status_of)? {
            detached(async move { pod.stop().await }).await.map_err(status_of)?;
        }
        Ok(Response::new(StopPodSandboxResponse {}))
    }

    async fn remove_pod_sandbox(
        &self,
        request: Request<RemovePodSandboxRequest>,
    ) -> Reply<RemovePodSandboxResponse> {
        let (node, id) = (self.node, request.into_inner().pod_sandbox_id);
        if let Some(pod) = self.find_pod(&id).map_err(status_of)? {
            detached(async move { node.remove_pod(&pod).await }).await.map_err(status_of)?;
        }
        Ok(Response::new(RemovePodSandboxResponse {}))
    }

    async fn pod_sandbox_status(
        &self,
        request: Request<PodSandboxStatusRequest>,
    ) -> Reply<PodSandboxStatusResponse> {
        let PodSandboxStatusRequest { pod_sandbox_id, verbose } = request.into_inner();
        let (node, pod) = (self.node, self.pod(&pod_sandbox_id).map_err(status_of)?);
        let own = pod.clone();
        let info = verbose::read(verbose, move || Ok(verbose::pod(node, &own))).await;
        reply(info.map(|info| PodSandboxStatusResponse {
            timestamp: davit_linux::clock::now(),
            status: Some(pod_status(&pod)),
            containers_statuses: container_statuses(&pod),
            info,
        }))
    }

    async fn update_pod_sandbox_resources(
        &self,
        request: Request<UpdatePodSandboxResourcesRequest>,
    ) -> Reply<UpdatePodSandboxResourcesResponse> {
        let pod = self.pod(&request.get_ref().pod_sandbox_id).map_err(status_of)?;
        let noted = detached(async move { pod.resize(request.into_inner()).await }).await;
        reply(noted.map(|()| UpdatePodSandboxResourcesResponse {}))
    }

    async fn list_pod_sandbox(
        &self,
        request: Request<ListPodSandboxRequest>,
    ) -> Reply<ListPodSandboxResponse> {
        let all = self.pod_summaries(request.into_inner().filter);
        all.whole(|items| ListPodSandboxResponse { items }).await
    }

    type StreamPodSandboxesStream = Items<StreamPodSandboxesResponse>;

    async fn stream_pod_sandboxes(
        &self,
        request: Request<StreamPodSandboxesRequest>,
    ) -> Reply<Self::StreamPodSandboxesStream> {
        let all = self.pod_summaries(request.into_inner().filter);
        reply(Ok(all.batches(|pod_sandboxes| StreamPodSandboxesResponse { pod_sandboxes })))
    }

    async fn create_container(
        &self,
        request: Request<CreateContainerRequest>,
    ) -> Reply<CreateContainerResponse> {
        let CreateContainerRequest { pod_sandbox_id, config, sandbox_config } =
            request.into_inner();
        let (pod, config) =
            (self.pod(&pod_sandbox_id).map_err(status_of)?, config.unwrap_or_default());
        let (trace, began) = (pod.trace.of_container(&config), davit_linux::clock::now());
        let create = async {
            let request = ContainerRequest::parse(config, sandbox_config, &pod.request)?;
            node::create_container(self.node, pod, request).await
        };
        let refused = |error: &_| trace.refusal("create the container", began, error);
        let id = create.await.inspect_err(refused);
        reply(id.map(|id| CreateContainerResponse { container_id: id.to_string() }))
    }

    async fn start_container(
        &self,
        request: Request<StartContainerRequest>,
    ) -> Reply<StartContainerResponse> {
        let container = self.container(&request.get_ref().container_id).map_err(status_of)?;
        let started = detached(async move { container.start().await }).await;
        reply(started.map(|()| StartContainerResponse {}))
    }

    async fn stop_container(
        &self,
        request: Request<StopContainerRequest>,
    ) -> Reply<StopContainerResponse> {
        let StopContainerRequest { container_id, timeout } = request.into_inner();
        if let Some(container) = self.find_container(&container_id).map_err(status_of)? {
            let stopped = detached(async move { container.stop(seconds(timeout)).await });
            stopped.await.map_err(status_of)?;
        }
        Ok(Response::new(StopContainerResponse {}))
    }

    async fn remove_container(
        &self,
        request: Request<RemoveContainerRequest>,
    ) -> Reply<RemoveContainerResponse> {
        let (node, id) = (self.node, request.into_inner().container_id);
        if let Some(container) = self.find_container(&id).map_err(status_of)? {
            let removed = detached(async move { node.remove_container(&container).await });
            removed.await.map_err(status_of)?;
        }
        Ok(Response::new(RemoveContainerResponse {}))
    }

    async fn container_status(
        &self,
        request: Request<ContainerStatusRequest>,
    ) -> Reply<ContainerStatusResponse> {
        let ContainerStatusRequest { container_id, verbose } = request.into_inner();
        let container = self.container(&container_id).map_err(status_of)?;
        let dropped = if verbose { container.dropped_log_bytes().await } else { 0 };
        let (node, own) = (self.node, container.clone());
        let info = verbose::read(verbose, move || verbose::container(node, &own, dropped)).await;
        reply(info.map(|info| ContainerStatusResponse {
            status: Some(container_status(&container)),
            info,
        }))
    }

    async fn update_container_resources(
        &self,
        request: Request<UpdateContainerResourcesRequest>,
    ) -> Reply<UpdateContainerResourcesResponse> {
        let container = self.container(&request.get_ref().container_id).map_err(status_of)?;
        let change = request.into_inner().linux.unwrap_or_default();
        let updated = detached(async move { container.update(change).await }).await;
        reply(updated.map(|()| UpdateContainerResourcesResponse {}))
    }

    async fn reopen_container_log(
        &self,
        request: Request<ReopenContainerLogRequest>,
    ) -> Reply<ReopenContainerLogResponse> {
        let container = self.container(&request.get_ref().container_id).map_err(status_of)?;
        let reopened = detached(async move { container.running_task()?.reopen_log().await }).await;
        reply(reopened.map(|()| ReopenContainerLogResponse {}))
    }

    async fn list_containers(
        &self,
        request: Request<ListContainersRequest>,
    ) -> Reply<ListContainersResponse> {
        let all = self.container_summaries(request.into_inner().filter);
        all.whole(|containers| ListContainersResponse { containers }).await
    }

    type StreamContainersStream = Items<StreamContainersResponse>;

    async fn stream_containers(
        &self,
        request: Request<StreamContainersRequest>,
    ) -> Reply<Self::StreamContainersStream> {
        let all = self.container_summaries(request.into_inner().filter);
        reply(Ok(all.batches(|containers| StreamContainersResponse { containers })))
    }

    async fn checkpoint_container(
        &self,
        request: Request<CheckpointContainerRequest>,
    ) -> Reply<CheckpointContainerResponse> {
        reply(
            self.write_archive(request.into_inner()).await.map(|()| CheckpointContainerResponse {}),
        )
    }

    async fn checkpoint_pod(
        &self,
        request: Request<CheckpointPodRequest>,
    ) -> Reply<CheckpointPodResponse> {
        reply(self.write_checkpoint(request).await.map(|()| CheckpointPodResponse {}))
    }

    async fn restore_pod(&self, request: Request<RestorePodRequest>) -> Reply<RestorePodResponse> {
        reply(self.restore(request).await)
    }

    async fn exec_sync(&self, request: Request<ExecSyncRequest>) -> Reply<ExecSyncResponse> {
        let limit = seconds(request.get_ref().timeout);
        let Finished { stdout, stderr, exit_code, share } =
            self.run_to_end(request.into_inner(), limit).await.map_err(status_of)?;
        Ok(counted(ExecSyncResponse { stdout, stderr, exit_code }, share))
    }

    async fn exec(&self, request: Request<ExecRequest>) -> Reply<ExecResponse> {
        let url = self.exec_url(request.into_inner(), Default::default(), |why, _| Err(why));
        reply(url.map(|url| ExecResponse { url }))
    }

    async fn attach(&self, request: Request<AttachRequest>) -> Reply<AttachResponse> {
        reply(self.attach_url(request.into_inner()).map(|url| AttachResponse { url }))
    }

    async fn port_forward(
        &self,
        request: Request<PortForwardRequest>,
    ) -> Reply<PortForwardResponse> {
        reply(self.port_forward_url(request.get_ref()).map(|url| PortForwardResponse { url }))
    }

    async fn container_stats(
        &self,
        request: Request<ContainerStatsRequest>,
    ) -> Reply<ContainerStatsResponse> {
        let container = self.container(&request.get_ref().container_id).map_err(status_of)?;
        let node = self.node;
        let stats = blocking(move || stats::of_container(node, &container).map(Some)).await;
        reply(stats.map(|stats| ContainerStatsResponse { stats }))
    }

    async fn list_container_stats(
        &self,
        request: Request<ListContainerStatsRequest>,
    ) -> Reply<ListContainerStatsResponse> {
        let all = self.all_container_stats(request.into_inner().filter);
        all.whole(|stats| ListContainerStatsResponse { stats }).await
    }

    type StreamContainerStatsStream = Items<StreamContainerStatsResponse>;

    async fn stream_container_stats(
        &self,
        request: Request<StreamContainerStatsRequest>,
    ) -> Reply<Self::StreamContainerStatsStream> {
        let all = self.all_container_stats(request.into_inner().filter);
        reply(Ok(all.batches(|container_stats| StreamContainerStatsResponse { container_stats })))
    }

    async fn pod_sandbox_stats(
        &self,
        request: Request<PodSandboxStatsRequest>,
    ) -> Reply<PodSandboxStatsResponse> {
        let pod = self.pod(&request.get_ref().pod_sandbox_id).map_err(status_of)?;
        let node = self.node;
        let stats = blocking(move || stats::of_pod(node, &pod).map(Some)).await;
        reply(stats.map(|stats| PodSandboxStatsResponse { stats }))
    }

    async fn list_pod_sandbox_stats(
        &self,
        request: Request<ListPodSandboxStatsRequest>,
    ) -> Reply<ListPodSandboxStatsResponse> {
        let all = self.of_ready_pods(request.into_inner().filter, stats::of_pod);
        all.whole(|stats| ListPodSandboxStatsResponse { stats }).await
    }

    type StreamPodSandboxStatsStream = Items<StreamPodSandboxStatsResponse>;

    async fn stream_pod_sandbox_stats(
        &self,
        request: Request<StreamPodSandboxStatsRequest>,
    ) -> Reply<Self::StreamPodSandboxStatsStream> {
        let all = self.of_ready_pods(request.into_inner().filter, stats::of_pod);
        let wrap = |pod_sandbox_stats| StreamPodSandboxStatsResponse { pod_sandbox_stats };
        reply(Ok(all.batches(wrap)))
    }

    async fn list_metric_descriptors(
        &self,
        _: Request<ListMetricDescriptorsRequest>,
    ) -> Reply<ListMetricDescriptorsResponse> {
        Ok(Response::new(ListMetricDescriptorsResponse { descriptors: stats::descriptors() }))
    }

    async fn list_pod_sandbox_metrics(
        &self,
        _: Request<ListPodSandboxMetricsRequest>,
    ) -> Reply<ListPodSandboxMetricsResponse> {
        let all = self.of_ready_pods(None, stats::pod_metrics);
        all.whole(|pod_metrics| ListPodSandboxMetricsResponse { pod_metrics }).await
    }

    type StreamPodSandboxMetricsStream = Items<StreamPodSandboxMetricsResponse>;

    async fn stream_pod_sandbox_metrics(
        &self,
        _: Request<StreamPodSandboxMetricsRequest>,
    ) -> Reply<Self::StreamPodSandboxMetricsStream> {
        let all = self.of_ready_pods(None, stats::pod_metrics);
        let wrap = |pod_sandbox_metrics| StreamPodSandboxMetricsResponse { pod_sandbox_metrics };
        reply(Ok(all.batches(wrap)))
    }

    type GetContainerEventsStream = Items<ContainerEventResponse>;

    async fn get_container_events(
        &self,
        _: Request<GetEventsRequest>,
    ) -> Reply<Self::GetContainerEventsStream> {
        Ok(Response::new(self.events.follow()))
    }
}
