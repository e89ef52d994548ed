//! A CRI daemon under test: davit, or containerd with one of its runtimes.

use std::process::Command;

use davit_tests::client::Client;
use davit_tests::isolation::scratch;
use davit_tests::node;
use davit_tests::process::{Service, on_path, shell};

pub const PAUSE: &str = "docker.io/library/pause:latest";

pub struct Stack {
    pub name: &'static str,
    pub client: Client,
    pub daemon: Service,
}

impl Stack {
    /// `None` if its programs are not on PATH.
    pub async fn start(name: &'static str) -> Option<Self> {
        let dir = scratch().join(name);
        if name == "davit" {
            let (daemon, client) = node::serve(&dir, "").await;
            return Some(Self { name, client, daemon });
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
            grpc.address = "/run/{name}.sock"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{PAUSE}"
            restrict_oom_score_adj = true
            disable_cgroup = {old}
            cni = {{ bin_dir = "/usr/lib/cni", conf_dir = {:?} }}
            registry.config_path = {:?}
            containerd.runtimes.runc = {{ runtime_type = "io.containerd.runc.v2", options.BinaryName = {runtime:?} }}"#,
            scratch.join("net.d"),
            scratch.join("certs.d"),
        );
        let (path, log) = (dir.with_extension("toml"), dir.with_extension("log"));
        std::fs::write(&path, config).unwrap();
        let mut daemon = Service::start(
            Command::new(containerd)
                .arg("--config")
                .arg(path)
                .stderr(std::fs::File::create(&log).unwrap()),
        );
        let client = davit_tests::eventually("containerd", async || {
            daemon.assert_running(&log);
            let client = Client::connect(format!("/run/{name}.sock").as_ref()).await?;
            client
                .runtime()
                .list_pod_sandbox(davit_proto::cri::ListPodSandboxRequest::default())
                .await
                .ok()
                .map(|_| client)
        })
        .await;
        Some(Self { name, client, daemon })
    }
}
