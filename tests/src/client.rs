//! A CRI client. Calls whose names start with `try_` return the daemon's error; the others panic.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;

use davit_proto::admin::containers_client::ContainersClient;
use davit_proto::cri::image_service_client::ImageServiceClient;
use davit_proto::cri::runtime_service_client::RuntimeServiceClient;
use davit_proto::cri::*;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

use crate::request::image;

/// Each pod's configuration by its id, which a kubelet sends again with each container.
static PODS: Mutex<BTreeMap<String, PodSandboxConfig>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
pub struct Client(Channel);

impl Client {
    pub async fn connect(socket: &Path) -> Option<Self> {
        Endpoint::from_shared(format!("unix://{}", socket.display()))
            .unwrap()
            .timeout(crate::PATIENCE * 2)
            .connect()
            .await
            .ok()
            .map(Self)
    }

    pub fn runtime(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_MESSAGE)
    }

    pub fn operator(&self) -> ContainersClient<Channel> {
        ContainersClient::new(self.0.clone())
    }

    pub fn images(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.0.clone())
    }

    pub async fn runtime_ready(&self) -> RuntimeCondition {
        let status = self.runtime().status(StatusRequest::default()).await.unwrap().into_inner();
        let mut conditions = status.status.unwrap().conditions.into_iter();
        conditions.find(|condition| condition.r#type == "RuntimeReady").unwrap()
    }

    pub async fn try_pull(&self, name: &str) -> Result<String, Status> {
        let request = PullImageRequest { image: Some(image(name)), ..Default::default() };
        Ok(self.images().pull_image(request).await?.into_inner().image_ref)
    }

    pub async fn pull(&self, name: &str) -> String {
        self.try_pull(name).await.unwrap()
    }

    pub async fn image(&self, name: &str) -> Option<Image> {
        self.images()
            .image_status(ImageStatusRequest { image: Some(image(name)), verbose: false })
            .await
            .unwrap()
            .into_inner()
            .image
    }

    pub async fn remove_image(&self, name: &str) {
        self.images().remove_image(RemoveImageRequest { image: Some(image(name)) }).await.unwrap();
    }

    pub async fn try_run_pod(&self, config: PodSandboxConfig) -> Result<String, Status> {
        self.try_run_pod_with(config, "").await
    }

    pub async fn try_run_pod_with(
        &self,
        config: PodSandboxConfig,
        handler: &str,
    ) -> Result<String, Status> {
        let request =
            RunPodSandboxRequest { config: Some(config.clone()), runtime_handler: handler.into() };
        let id = self.runtime().run_pod_sandbox(request).await?.into_inner().pod_sandbox_id;
        PODS.lock().unwrap().insert(id.clone(), config);
        Ok(id)
    }

    pub async fn run_pod(&self, config: PodSandboxConfig) -> String {
        self.try_run_pod(config).await.unwrap()
    }

    pub async fn try_stop_pod(&self, id: &str) -> Result<(), Status> {
        self.runtime()
            .stop_pod_sandbox(StopPodSandboxRequest { pod_sandbox_id: id.into() })
            .await
            .map(drop)
    }

    pub async fn try_remove_pod(&self, id: &str) -> Result<(), Status> {
        self.runtime()
            .remove_pod_sandbox(RemovePodSandboxRequest { pod_sandbox_id: id.into() })
            .await
            .map(drop)
    }

    /// Stops and removes, as the kubelet does.
    pub async fn delete_pod(&self, id: &str) {
        self.try_stop_pod(id).await.unwrap();
        self.try_remove_pod(id).await.unwrap();
    }

    pub async fn try_pod_status(&self, id: &str) -> Result<PodSandboxStatus, Status> {
        let request = PodSandboxStatusRequest { pod_sandbox_id: id.into(), verbose: false };
        Ok(self.runtime().pod_sandbox_status(request).await?.into_inner().status.unwrap())
    }

    pub async fn pod_status(&self, id: &str) -> PodSandboxStatus {
        self.try_pod_status(id).await.unwrap()
    }

    pub async fn pod_ip(&self, id: &str) -> String {
        self.pod_status(id).await.network.unwrap().ip
    }

    pub async fn pods(&self, filter: PodSandboxFilter) -> Vec<PodSandbox> {
        self.runtime()
            .list_pod_sandbox(ListPodSandboxRequest { filter: Some(filter) })
            .await
            .unwrap()
            .into_inner()
            .items
    }

    pub async fn containers(&self, filter: ContainerFilter) -> Vec<Container> {
        self.runtime()
            .list_containers(ListContainersRequest { filter: Some(filter) })
            .await
            .unwrap()
            .into_inner()
            .containers
    }

    pub async fn try_create(&self, pod: &str, config: ContainerConfig) -> Result<String, Status> {
        let sandbox_config = PODS.lock().unwrap().get(pod).cloned();
        self.try_create_in(pod, config, sandbox_config).await
    }

    pub async fn try_create_in(
        &self,
        pod: &str,
        config: ContainerConfig,
        sandbox_config: Option<PodSandboxConfig>,
    ) -> Result<String, Status> {
        let request = CreateContainerRequest {
            pod_sandbox_id: pod.into(),
            config: Some(config),
            sandbox_config,
        };
        Ok(self.runtime().create_container(request).await?.into_inner().container_id)
    }

    pub async fn try_start(&self, id: &str) -> Result<(), Status> {
        self.runtime()
            .start_container(StartContainerRequest { container_id: id.into() })
            .await
            .map(drop)
    }

    /// Creates and starts a container.
    pub async fn launch(&self, pod: &str, config: ContainerConfig) -> String {
        let id = self.try_create(pod, config).await.unwrap();
        self.try_start(&id).await.unwrap();
        id
    }

    pub async fn try_stop(&self, id: &str, timeout: i64) -> Result<(), Status> {
        self.runtime()
            .stop_container(StopContainerRequest { container_id: id.into(), timeout })
            .await
            .map(drop)
    }

    pub async fn try_remove(&self, id: &str) -> Result<(), Status> {
        self.runtime()
            .remove_container(RemoveContainerRequest { container_id: id.into() })
            .await
            .map(drop)
    }

    pub async fn try_status(&self, id: &str) -> Result<ContainerStatus, Status> {
        let request = ContainerStatusRequest { container_id: id.into(), verbose: false };
        Ok(self.runtime().container_status(request).await?.into_inner().status.unwrap())
    }

    pub async fn status(&self, id: &str) -> ContainerStatus {
        self.try_status(id).await.unwrap()
    }

    pub async fn try_checkpoint(
        &self,
        id: &str,
        archive: &Path,
        timeout: i64,
    ) -> Result<(), Status> {
        let location = archive.to_str().unwrap().into();
        let request = CheckpointContainerRequest { container_id: id.into(), location, timeout };
        self.runtime().checkpoint_container(request).await.map(drop)
    }

    /// It makes the directory if that is missing.
    pub async fn try_checkpoint_pod(
        &self,
        pod: &str,
        containers: &[&str],
        dir: &Path,
    ) -> Result<(), Status> {
        std::fs::create_dir_all(dir).unwrap();
        let request = CheckpointPodRequest {
            pod_sandbox_id: pod.into(),
            output_path: dir.to_str().unwrap().into(),
            container_ids: containers.iter().map(ToString::to_string).collect(),
            ..Default::default()
        };
        self.runtime().checkpoint_pod(with_deadline(request)).await.map(drop)
    }

    /// Returns the pod's id, and those of its containers, which are not started.
    pub async fn try_restore_pod(
        &self,
        dir: &Path,
        pod: PodSandboxConfig,
        containers: &[ContainerConfig],
    ) -> Result<(String, Vec<String>), Status> {
        let request = RestorePodRequest {
            checkpoint_path: dir.to_str().unwrap().into(),
            config: Some(pod),
            container_configs: containers.into(),
            ..Default::default()
        };
        let made = self.runtime().restore_pod(with_deadline(request)).await?.into_inner();
        let ids = made.restored_containers.into_iter().map(|one| one.container_id);
        Ok((made.pod_sandbox_id, ids.collect()))
    }

    /// By the call that the kubelet uses.
    pub async fn listed_stats(&self, id: &str) -> Option<ContainerStats> {
        let filter = Some(ContainerStatsFilter { id: id.into(), ..Default::default() });
        let all = self.runtime().list_container_stats(ListContainerStatsRequest { filter }).await;
        all.unwrap().into_inner().stats.pop()
    }

    /// What `crictl inspect` shows under `info`.
    pub async fn details(&self, id: &str) -> serde_json::Value {
        let request = ContainerStatusRequest { container_id: id.into(), verbose: true };
        self.runtime().container_status(request).await.unwrap().into_inner().info["info"]
            .parse()
            .unwrap()
    }

    /// What `crictl inspectp` shows under `info`.
    pub async fn pod_details(&self, id: &str) -> serde_json::Value {
        let request = PodSandboxStatusRequest { pod_sandbox_id: id.into(), verbose: true };
        let reply = self.runtime().pod_sandbox_status(request).await.unwrap().into_inner();
        reply.info["info"].parse().unwrap()
    }

    pub async fn pid(&self, id: &str) -> i32 {
        self.details(id).await["pid"].as_i64().unwrap().try_into().unwrap()
    }

    pub async fn exit_of(&self, id: &str) -> ContainerStatus {
        crate::eventually("the container's exit", async || {
            Some(self.status(id).await)
                .filter(|status| status.state() == ContainerState::ContainerExited)
        })
        .await
    }

    /// Both streams of its log, put together again as `kubectl logs` does.
    pub async fn log(&self, id: &str) -> String {
        String::from_utf8_lossy(&read_log(self.status(id).await.log_path.as_ref())).into_owned()
    }

    pub async fn wait_for_log(&self, id: &str, text: &str) {
        crate::until(&format!("{text:?} in the log"), async || self.log(id).await.contains(text))
            .await;
    }

    /// Runs a container to its end, which must be a success, and returns its log.
    pub async fn output(&self, pod: &str, config: ContainerConfig) -> String {
        let id = self.launch(pod, config).await;
        let (status, log) = (self.exit_of(&id).await, self.log(&id).await);
        assert_eq!(status.exit_code, 0, "{log}");
        self.try_remove(&id).await.unwrap();
        std::fs::remove_file(status.log_path).unwrap();
        log
    }

    pub async fn try_exec(
        &self,
        id: &str,
        command: &[&str],
        timeout: i64,
    ) -> Result<ExecSyncResponse, Status> {
        let cmd = command.iter().map(ToString::to_string).collect();
        Ok(self
            .runtime()
            .exec_sync(ExecSyncRequest { container_id: id.into(), cmd, timeout })
            .await?
            .into_inner())
    }

    /// Runs a script in a container, which must succeed, and returns its output.
    pub async fn sh(&self, id: &str, script: &str) -> String {
        let reply = self.try_exec(id, &["sh", "-c", script], 0).await.unwrap();
        assert_eq!(reply.exit_code, 0, "`{script}`: {}", String::from_utf8_lossy(&reply.stderr));
        String::from_utf8_lossy(&reply.stdout).into_owned()
    }
}

pub fn with_deadline<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.set_timeout(crate::PATIENCE);
    request
}

/// The content of a CRI log's whole records.
pub fn read_log(path: &Path) -> Vec<u8> {
    let (records, mut content) = (std::fs::read(path).unwrap(), Vec::new());
    for record in
        records.split_inclusive(|byte| *byte == b'\n').filter(|record| record.ends_with(b"\n"))
    {
        match record.splitn(4, |byte| *byte == b' ').collect::<Vec<_>>()[..] {
            [_, b"stdout" | b"stderr", b"F", line] => content.extend(line),
            [_, b"stdout" | b"stderr", b"P", part] => content.extend(&part[..part.len() - 1]),
            _ => panic!("a malformed record: {:?}", String::from_utf8_lossy(record)),
        }
    }
    content
}

/// Checks that a call failed with this code, and with these words in its message.
#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(
    result: Result<T, Status>,
    code: tonic::Code,
    words: &str,
) {
    let status = result.unwrap_err();
    assert!(
        status.code() == code && status.message().contains(words),
        "expected {code:?} with {words:?}, got {status:?}"
    );
}
