//! `RuntimeService`. Stopping or removing what does not exist succeeds, as the kubelet expects.

use std::time::Duration;

use davit_proto::cri::runtime_service_server::RuntimeService;
use davit_proto::cri::*;
use tokio::sync::broadcast::error::RecvError;
use tonic::{Request, Response, Status};

use super::lists::batches;
use super::status::{container_details, details, pod_details};
use super::{Cri, Items, Reply, reply};
use crate::config;
use crate::node::Node;
use crate::task::detached;

/// A timeout in the protocol's whole seconds. Zero or less is none.
fn seconds(timeout: i64) -> Duration {
    Duration::from_secs(timeout.clamp(0, i32::MAX.into()).unsigned_abs())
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
        let request = request.into_inner();
        Ok(Response::new(self.node_status(request.verbose).await))
    }

    async fn runtime_config(
        &self,
        _: Request<RuntimeConfigRequest>,
    ) -> Reply<RuntimeConfigResponse> {
        let driver = match self.0.config().cgroup_driver {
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
        let request = request.into_inner();
        reply(async {
            let id =
                self.0.run_pod(request.config.unwrap_or_default(), request.runtime_handler).await?;
            Ok(RunPodSandboxResponse { pod_sandbox_id: id.to_string() })
        })
        .await
    }

    async fn stop_pod_sandbox(
        &self,
        request: Request<StopPodSandboxRequest>,
    ) -> Reply<StopPodSandboxResponse> {
        let request = request.into_inner();
        reply(async {
            let node = self.0.clone();
            if let Some(found) = node.pods.find(&request.pod_sandbox_id)? {
                detached(async move { node.stop_pod(&found).await }).await?;
            }
            Ok(StopPodSandboxResponse {})
        })
        .await
    }

    async fn remove_pod_sandbox(
        &self,
        request: Request<RemovePodSandboxRequest>,
    ) -> Reply<RemovePodSandboxResponse> {
        let request = request.into_inner();
        reply(async {
            let node = self.0.clone();
            if let Some(found) = node.pods.find(&request.pod_sandbox_id)? {
                detached(async move { node.remove_pod(&found).await }).await?;
            }
            Ok(RemovePodSandboxResponse {})
        })
        .await
    }

    async fn pod_sandbox_status(
        &self,
        request: Request<PodSandboxStatusRequest>,
    ) -> Reply<PodSandboxStatusResponse> {
        let request = request.into_inner();
        reply(async {
            let pod = self.0.pods.get(&request.pod_sandbox_id)?;
            Ok(PodSandboxStatusResponse {
                timestamp: davit_linux::clock::now(),
                status: Some(pod.status()),
                containers_statuses: pod
                    .containers()
                    .iter()
                    .map(|container| container.status())
                    .collect(),
                info: details(request.verbose, "info", || pod_details(&pod)),
            })
        })
        .await
    }

    /// Only a notice: the kubelet has already resized the pod's cgroup, which is its own.
    async fn update_pod_sandbox_resources(
        &self,
        request: Request<UpdatePodSandboxResourcesRequest>,
    ) -> Reply<UpdatePodSandboxResourcesResponse> {
        let request = request.into_inner();
        reply(async {
            self.0.pods.get(&request.pod_sandbox_id).map(|_| UpdatePodSandboxResourcesResponse {})
        })
        .await
    }

    async fn list_pod_sandbox(
        &self,
        request: Request<ListPodSandboxRequest>,
    ) -> Reply<ListPodSandboxResponse> {
        let request = request.into_inner();
        Ok(Response::new(ListPodSandboxResponse { items: self.pod_summaries(request.filter) }))
    }

    type StreamPodSandboxesStream = Items<StreamPodSandboxesResponse>;

    async fn stream_pod_sandboxes(
        &self,
        request: Request<StreamPodSandboxesRequest>,
    ) -> Reply<Self::StreamPodSandboxesStream> {
        let request = request.into_inner();
        Ok(Response::new(batches(self.pod_summaries(request.filter), |pod_sandboxes| {
            StreamPodSandboxesResponse { pod_sandboxes }
        })))
    }

    async fn create_container(
        &self,
        request: Request<CreateContainerRequest>,
    ) -> Reply<CreateContainerResponse> {
        let request = request.into_inner();
        reply(async {
            let pod = self.0.pods.get(&request.pod_sandbox_id)?;
            let id = self.0.create_container(pod, request.config.unwrap_or_default()).await?;
            Ok(CreateContainerResponse { container_id: id.to_string() })
        })
        .await
    }

    async fn start_container(
        &self,
        request: Request<StartContainerRequest>,
    ) -> Reply<StartContainerResponse> {
        let request = request.into_inner();
        reply(async {
            let (node, container) = (self.0.clone(), self.0.containers.get(&request.container_id)?);
            detached(async move { node.start_container(&container).await }).await?;
            Ok(StartContainerResponse {})
        })
        .await
    }

    async fn stop_container(
        &self,
        request: Request<StopContainerRequest>,
    ) -> Reply<StopContainerResponse> {
        let request = request.into_inner();
        reply(async {
            let node = self.0.clone();
            if let Some(found) = node.containers.find(&request.container_id)? {
                detached(
                    async move { node.stop_container(&found, seconds(request.timeout)).await },
                )
                .await?;
            }
            Ok(StopContainerResponse {})
        })
        .await
    }

    async fn remove_container(
        &self,
        request: Request<RemoveContainerRequest>,
    ) -> Reply<RemoveContainerResponse> {
        let request = request.into_inner();
        reply(async {
            let node = self.0.clone();
            if let Some(found) = node.containers.find(&request.container_id)? {
                detached(async move { node.remove_container(&found).await }).await?;
            }
            Ok(RemoveContainerResponse {})
        })
        .await
    }

    async fn container_status(
        &self,
        request: Request<ContainerStatusRequest>,
    ) -> Reply<ContainerStatusResponse> {
        let request = request.into_inner();
        reply(async {
            let container = self.0.containers.get(&request.container_id)?;
            let dropped = if request.verbose { container.dropped_log_bytes().await } else { 0 };
            Ok(ContainerStatusResponse {
                status: Some(container.status()),
                info: details(request.verbose, "info", || container_details(&container, dropped)),
            })
        })
        .await
    }

    async fn update_container_resources(
        &self,
        request: Request<UpdateContainerResourcesRequest>,
    ) -> Reply<UpdateContainerResourcesResponse> {
        let request = request.into_inner();
        reply(async {
            let (node, container) = (self.0.clone(), self.0.containers.get(&request.container_id)?);
            detached(async move {
                node.update_container(&container, request.linux.unwrap_or_default()).await
            })
            .await?;
            Ok(UpdateContainerResourcesResponse {})
        })
        .await
    }

    async fn reopen_container_log(
        &self,
        request: Request<ReopenContainerLogRequest>,
    ) -> Reply<ReopenContainerLogResponse> {
        let request = request.into_inner();
        reply(async {
            let container = self.0.containers.get(&request.container_id)?;
            detached(async move { container.reopen_log().await }).await?;
            Ok(ReopenContainerLogResponse {})
        })
        .await
    }

    async fn list_containers(
        &self,
        request: Request<ListContainersRequest>,
    ) -> Reply<ListContainersResponse> {
        let request = request.into_inner();
        Ok(Response::new(ListContainersResponse {
            containers: self.container_summaries(request.filter),
        }))
    }

    type StreamContainersStream = Items<StreamContainersResponse>;

    async fn stream_containers(
        &self,
        request: Request<StreamContainersRequest>,
    ) -> Reply<Self::StreamContainersStream> {
        let request = request.into_inner();
        Ok(Response::new(batches(self.container_summaries(request.filter), |containers| {
            StreamContainersResponse { containers }
        })))
    }

    async fn checkpoint_container(
        &self,
        _: Request<CheckpointContainerRequest>,
    ) -> Reply<CheckpointContainerResponse> {
        Err(Status::unimplemented("davit does not checkpoint containers"))
    }

    async fn exec_sync(&self, request: Request<ExecSyncRequest>) -> Reply<ExecSyncResponse> {
        let request = request.into_inner();
        reply(async {
            let limit = Some(seconds(request.timeout)).filter(|limit| !limit.is_zero());
            self.0.containers.get(&request.container_id)?.exec_sync(request.cmd, limit).await
        })
        .await
    }

    async fn exec(&self, request: Request<ExecRequest>) -> Reply<ExecResponse> {
        let request = request.into_inner();
        reply(async { Ok(ExecResponse { url: self.exec_url(request)? }) }).await
    }

    async fn attach(&self, request: Request<AttachRequest>) -> Reply<AttachResponse> {
        let request = request.into_inner();
        reply(async { Ok(AttachResponse { url: self.attach_url(request)? }) }).await
    }

    async fn port_forward(
        &self,
        request: Request<PortForwardRequest>,
    ) -> Reply<PortForwardResponse> {
        let request = request.into_inner();
        reply(async { Ok(PortForwardResponse { url: self.port_forward_url(&request)? }) }).await
    }

    async fn container_stats(
        &self,
        request: Request<ContainerStatsRequest>,
    ) -> Reply<ContainerStatsResponse> {
        let request = request.into_inner();
        reply(async {
            let container = self.0.containers.get(&request.container_id)?;
            Ok(ContainerStatsResponse { stats: Some(self.0.container_stats(&container)) })
        })
        .await
    }

    async fn list_container_stats(
        &self,
        request: Request<ListContainerStatsRequest>,
    ) -> Reply<ListContainerStatsResponse> {
        let request = request.into_inner();
        reply(async {
            Ok(ListContainerStatsResponse {
                stats: self.all_container_stats(request.filter).await?,
            })
        })
        .await
    }

    type StreamContainerStatsStream = Items<StreamContainerStatsResponse>;

    async fn stream_container_stats(
        &self,
        request: Request<StreamContainerStatsRequest>,
    ) -> Reply<Self::StreamContainerStatsStream> {
        let request = request.into_inner();
        reply(async {
            let all = self.all_container_stats(request.filter).await?;
            Ok(batches(all, |container_stats| StreamContainerStatsResponse { container_stats }))
        })
        .await
    }

    async fn pod_sandbox_stats(
        &self,
        request: Request<PodSandboxStatsRequest>,
    ) -> Reply<PodSandboxStatsResponse> {
        let request = request.into_inner();
        reply(async {
            let pod = self.0.pods.get(&request.pod_sandbox_id)?;
            Ok(PodSandboxStatsResponse { stats: Some(self.0.pod_stats(&pod)) })
        })
        .await
    }

    async fn list_pod_sandbox_stats(
        &self,
        request: Request<ListPodSandboxStatsRequest>,
    ) -> Reply<ListPodSandboxStatsResponse> {
        let request = request.into_inner();
        reply(async {
            Ok(ListPodSandboxStatsResponse {
                stats: self.of_ready_pods(request.filter, Node::pod_stats).await?,
            })
        })
        .await
    }

    type StreamPodSandboxStatsStream = Items<StreamPodSandboxStatsResponse>;

    async fn stream_pod_sandbox_stats(
        &self,
        request: Request<StreamPodSandboxStatsRequest>,
    ) -> Reply<Self::StreamPodSandboxStatsStream> {
        let request = request.into_inner();
        reply(async {
            let all = self.of_ready_pods(request.filter, Node::pod_stats).await?;
            Ok(batches(all, |pod_sandbox_stats| StreamPodSandboxStatsResponse {
                pod_sandbox_stats,
            }))
        })
        .await
    }

    async fn list_metric_descriptors(
        &self,
        _: Request<ListMetricDescriptorsRequest>,
    ) -> Reply<ListMetricDescriptorsResponse> {
        Ok(Response::new(ListMetricDescriptorsResponse {
            descriptors: crate::stats::metrics::descriptors(),
        }))
    }

    async fn list_pod_sandbox_metrics(
        &self,
        _: Request<ListPodSandboxMetricsRequest>,
    ) -> Reply<ListPodSandboxMetricsResponse> {
        reply(async {
            Ok(ListPodSandboxMetricsResponse {
                pod_metrics: self.of_ready_pods(None, Node::pod_metrics).await?,
            })
        })
        .await
    }

    type StreamPodSandboxMetricsStream = Items<StreamPodSandboxMetricsResponse>;

    async fn stream_pod_sandbox_metrics(
        &self,
        _: Request<StreamPodSandboxMetricsRequest>,
    ) -> Reply<Self::StreamPodSandboxMetricsStream> {
        reply(async {
            let all = self.of_ready_pods(None, Node::pod_metrics).await?;
            Ok(batches(all, |pod_sandbox_metrics| StreamPodSandboxMetricsResponse {
                pod_sandbox_metrics,
            }))
        })
        .await
    }

    type GetContainerEventsStream = Items<ContainerEventResponse>;

    async fn get_container_events(
        &self,
        _: Request<GetEventsRequest>,
    ) -> Reply<Self::GetContainerEventsStream> {
        let events =
            futures_util::stream::try_unfold(self.0.events.subscribe(), async |mut events| {
                match events.recv().await {
                    Ok(event) => Ok(Some((*event, events))),
                    Err(RecvError::Closed) => Ok(None),
                    Err(RecvError::Lagged(missed)) => Err(Status::resource_exhausted(format!(
                        "the client missed {missed} events"
                    ))),
                }
            });
        Ok(Response::new(Box::pin(events)))
    }
}
