//! A CRI daemon under test, and the calls that a kubelet would make of it.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use davit_proto::cri::{ContainerConfig, ListContainersRequest, PodSandboxConfig};
use davit_tests::client::Client;
use davit_tests::image::Image;
use davit_tests::isolation::scratch;
use davit_tests::node;
use davit_tests::nri::{self, Plugin};
use davit_tests::process::{Service, shell};
use davit_tests::registry::Registry;
use davit_tests::request::{self, BUSYBOX, Config};
use serde_json::json;

use crate::contender::{self, Contender};

pub const PAUSE: &str = "docker.io/library/pause:latest";

/// The argument by which a pause process is known.
pub const PAUSE_MARK: &str = "2000000";

/// What all stacks share: a network, and a registry with their images.
pub async fn prepare_node() -> Registry {
    // The peers keep CNI results and caches there, whatever their configurations say.
    shell("mount -t tmpfs lib /var/lib");
    node::set_network(&json!([node::bridge()]));
    contender::route_registries();
    let registry = Registry::start().await;
    registry.push("library/busybox:latest", &Image::busybox()).await;
    let pause = Image::busybox().with("Cmd", json!(["/bin/sleep", PAUSE_MARK]));
    registry.push("library/pause:latest", &pause).await;
    registry
}

pub struct Stack {
    pub contender: Contender,
    pub client: Client,
    pub daemon: Service,
    root: PathBuf,
}

/// A pod and its one container.
pub struct Ids {
    pub pod: String,
    pub container: String,
}

impl Stack {
    /// Those whose programs are on PATH, side by side, so that they can take turns.
    pub async fn all(contenders: &[Contender]) -> Vec<Self> {
        let mut all = Vec::new();
        for contender in contenders {
            all.extend(Self::start(*contender).await);
        }
        all
    }

    /// On a new store that holds only busybox, or `None` if its programs are not on PATH.
    pub async fn start(contender: Contender) -> Option<Self> {
        static STORES: AtomicU32 = AtomicU32::new(0);
        let number = STORES.fetch_add(1, Ordering::Relaxed);
        let root = scratch().join(format!("{}-{number}", contender.name()));
        let stack = Self::launch(contender, contender.command(&root)?, root).await;
        stack.client.pull(BUSYBOX).await;
        stack.client.pull(PAUSE).await;
        Some(stack)
    }

    /// `kill -9` and a new start. Returns the time from that start to the first answer.
    pub async fn restart(self) -> (Self, Duration) {
        let Self { contender, daemon, root, .. } = self;
        let command = contender.command(&root).unwrap();
        drop(daemon);
        crate::timed(Self::launch(contender, command, root)).await
    }

    pub async fn launch(contender: Contender, mut command: Command, root: PathBuf) -> Self {
        let (log, began) = (root.with_extension("log"), Instant::now());
        let mut daemon = Service::start(command.stderr(std::fs::File::create(&log).unwrap()));
        loop {
            if let Some(client) = Client::connect(&contender.socket()).await
                && client.runtime().list_containers(ListContainersRequest::default()).await.is_ok()
            {
                return Self { contender, client, daemon, root };
            }
            daemon.assert_running(&log);
            assert!(began.elapsed() < davit_tests::PATIENCE, "{contender:?} does not answer");
            std::thread::sleep(Duration::from_micros(500));
        }
    }

    /// Connects a plugin that wants every event and does nothing. containerd 1.6 has no NRI.
    pub async fn idle_plugin(&self) -> Option<Plugin> {
        let is_containerd = matches!(self.contender, Contender::Runc | Contender::Crun);
        if is_containerd && shell("containerd --version").contains("1.6.") {
            return None;
        }
        let plugin = Plugin::named("10-idle");
        plugin.register(nri::connect(&self.contender.nri_socket())).await.unwrap();
        plugin.snapshot().await;
        Some(plugin)
    }

    /// Starts a pod with one container.
    pub async fn run(&self, pod: PodSandboxConfig, container: ContainerConfig) -> Ids {
        let ids = self.create_in(self.run_pod(pod).await, container).await;
        self.client.try_start(&ids.container).await.unwrap();
        ids
    }

    /// Returns its id, and its configuration as it was sent.
    pub async fn run_pod(&self, mut pod: PodSandboxConfig) -> (String, PodSandboxConfig) {
        let parent =
            if davit_linux::systemd::is_running() { "/kubepods.slice" } else { "/kubepods" };
        pod.linux.get_or_insert_default().cgroup_parent = parent.into();
        (self.client.run_pod(pod.clone()).await, pod)
    }

    pub async fn create_in(
        &self,
        (pod, mut config): (String, PodSandboxConfig),
        mut container: ContainerConfig,
    ) -> Ids {
        container.namespaces().network = config.namespaces().network;
        if let Some(image) =
            container.image.as_mut().filter(|it| it.user_specified_image.is_empty())
        {
            image.user_specified_image = image.image.clone();
        }
        let container = self.client.try_create_in(&pod, container, Some(config)).await.unwrap();
        Ids { pod, container }
    }

    /// The container is stopped first, or CRI-O would grant it a grace period.
    pub async fn delete(&self, ids: &Ids) {
        self.client.try_stop(&ids.container, 0).await.unwrap();
        self.client.delete_pod(&ids.pod).await;
    }
}

/// The container of most rows.
pub fn app() -> ContainerConfig {
    request::container("app", "")
        .with(|config| config.command = ["sleep", "1000000"].map(Into::into).into())
}
