//! A CRI daemon under test: davit, or containerd with one of its runtimes.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use davit_proto::cri::{ContainerConfig, ListContainersRequest, PodSandboxConfig};
use davit_tests::client::Client;
use davit_tests::image::Image;
use davit_tests::isolation::scratch;
use davit_tests::node;
use davit_tests::nri::{self, Plugin};
use davit_tests::process::{Service, on_path, shell};
use davit_tests::registry::Registry;
use davit_tests::request::{self, BUSYBOX, Config};
use serde_json::json;

use crate::report::CONTENDERS;

const PAUSE: &str = "docker.io/library/pause:latest";

/// The argument by which a pause process is known.
pub const PAUSE_MARK: &str = "2000000";

/// What all stacks share: a network, and a registry with their images.
pub async fn prepare_node() -> Registry {
    // containerd keeps CNI results there, whatever its configuration says.
    shell("mount -t tmpfs lib /var/lib");
    node::set_network(&json!([node::bridge()]));
    Registry::mirror_everything(&scratch().join("certs.d"));
    let registry = Registry::start().await;
    registry.push("library/busybox:latest", &Image::busybox()).await;
    let pause = Image::busybox().with("Cmd", json!(["/bin/sleep", PAUSE_MARK]));
    registry.push("library/pause:latest", &pause).await;
    registry
}

pub struct Stack {
    pub name: &'static str,
    pub client: Client,
    pub daemon: Service,
}

impl Stack {
    /// Those whose programs are on PATH, side by side, so that they can take turns.
    pub async fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for name in CONTENDERS {
            all.extend(Self::start(name).await);
        }
        all
    }

    /// With its images pulled, or `None` if its programs are not on PATH.
    pub async fn start(name: &'static str) -> Option<Self> {
        let stack = Self::launch(name, command(name)?).await;
        stack.client.pull(BUSYBOX).await;
        stack.client.pull(PAUSE).await;
        Some(stack)
    }

    /// `kill -9` and a new start. Returns the time from that start to the first answer.
    pub async fn restart(self) -> (Self, Duration) {
        let (name, command) = (self.name, command(self.name).unwrap());
        drop(self);
        crate::timed(Self::launch(name, command)).await
    }

    async fn launch(name: &'static str, mut command: Command) -> Self {
        let (log, began) = (scratch().join(format!("{name}.log")), Instant::now());
        let mut daemon = Service::start(command.stderr(std::fs::File::create(&log).unwrap()));
        loop {
            if let Some(client) = Client::connect(&socket(name)).await
                && client.runtime().list_containers(ListContainersRequest::default()).await.is_ok()
            {
                return Self { name, client, daemon };
            }
            daemon.assert_running(&log);
            assert!(began.elapsed() < davit_tests::PATIENCE, "{name} does not answer");
            std::thread::sleep(Duration::from_micros(500));
        }
    }

    /// Connects a plugin that wants every event and does nothing. containerd 1.6 has no NRI.
    pub async fn idle_plugin(&self) -> Option<Plugin> {
        let socket = nri_socket(self.name);
        if self.name != "davit" && shell("containerd --version").contains("1.6.") {
            return None;
        }
        let plugin = Plugin::named("10-idle");
        plugin.register(nri::connect(&socket)).await.unwrap();
        plugin.snapshot().await;
        Some(plugin)
    }

    /// Starts a pod with one container, as a kubelet does, and returns both ids.
    pub async fn run(&self, pod: PodSandboxConfig, container: ContainerConfig) -> (String, String) {
        let (pod, id) = self.create(pod, container).await;
        self.client.try_start(&id).await.unwrap();
        (pod, id)
    }

    pub async fn create(
        &self,
        mut pod: PodSandboxConfig,
        mut container: ContainerConfig,
    ) -> (String, String) {
        let parent =
            if davit_linux::systemd::is_running() { "/kubepods.slice" } else { "/kubepods" };
        pod.linux.get_or_insert_default().cgroup_parent = parent.into();
        container.namespaces().network = pod.namespaces().network;
        let id = self.client.run_pod(pod.clone()).await;
        let container = self.client.try_create_in(&id, container, Some(pod)).await.unwrap();
        (id, container)
    }
}

/// The container of most rows.
pub fn app() -> ContainerConfig {
    request::container("app", "")
        .with(|config| config.command = ["sleep", "1000000"].map(Into::into).into())
}

fn socket(name: &str) -> PathBuf {
    if name == "davit" { node::SOCKET.into() } else { format!("/run/{name}.sock").into() }
}

fn nri_socket(name: &str) -> String {
    format!("/run/{name}-nri/nri.sock")
}

fn command(name: &str) -> Option<Command> {
    let dir = scratch().join(name);
    if name == "davit" {
        return Some(node::daemon_command(&dir, &nri::settings(&nri_socket(name))));
    }
    let (containerd, runtime, scratch) = (on_path("containerd")?, on_path(name)?, scratch());
    // containerd 1 cannot run without the cpu controller unless it leaves cgroups alone.
    let old = shell("containerd --version").contains(" 1.")
        && !shell("cat /sys/fs/cgroup/cgroup.controllers").contains("cpu");
    let config = format!(
        r#"version = 2
        root = {dir:?}
        state = "/run/{name}-state"
        imports = []
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        grpc.address = {:?}
        [plugins."io.containerd.nri.v1.nri"]
        disable = false
        socket_path = {:?}
        plugin_path = {:?}
        plugin_config_path = {:?}
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}"
        restrict_oom_score_adj = true
        disable_cgroup = {old}
        cni = {{ bin_dir = "/usr/lib/cni", conf_dir = {:?} }}
        registry.config_path = {:?}
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
        runtime_type = "io.containerd.runc.v2"
        options = {{ BinaryName = {runtime:?}, SystemdCgroup = {} }}"#,
        socket(name),
        nri_socket(name),
        nri::PLUGIN_DIR,
        nri::CONFIG_DIR,
        scratch.join("net.d"),
        scratch.join("certs.d"),
        davit_linux::systemd::is_running(),
    );
    std::fs::write(dir.with_extension("toml"), config).unwrap();
    let mut command = Command::new(containerd);
    command.arg("--config").arg(dir.with_extension("toml"));
    Some(command)
}
