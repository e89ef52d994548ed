//! A node: `davit serve` on throwaway directories, with a registry and a bridge network. With
//! `CRI_RUNTIME=containerd` it runs containerd instead.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::client::Client;
use crate::containerd::{self, Installation};
use crate::image::Image;
use crate::isolation::{self, Host, scratch};
use crate::process::Service;
use crate::registry::Registry;
use crate::request::BUSYBOX;
use crate::sandboxed::Kind;

pub const SOCKET: &str = "/run/davit/davit.sock";
pub const STATE: &str = "/run/davit";

pub struct Node {
    client: Client,
    pub daemon: Option<Service>,
    pub registry: Registry,
    pub root: PathBuf,
    /// The directory of davit's programs, for the next start.
    pub build: PathBuf,
    /// More lines of `config.toml`, for the next start.
    pub settings: String,
    /// More of the daemon's environment, for the next start.
    pub environment: Vec<(&'static str, &'static str)>,
    containerd: Option<Installation>,
}

/// A test on a fresh node that has pulled busybox. Afterwards its pods are removed, and nothing
/// may be left of them.
pub fn story(body: impl AsyncFnOnce(&mut Node)) {
    story_on(Host::usual(), body);
}

pub fn story_on(host: Host, body: impl AsyncFnOnce(&mut Node)) {
    story_with(host, "", body);
}

/// The same, on a daemon that has these settings from its first start.
pub fn story_with(host: Host, settings: &str, body: impl AsyncFnOnce(&mut Node)) {
    isolation::test(host, async || {
        let mut node = Node::start_with(scratch().join("root"), settings).await;
        node.registry.push("library/busybox:latest", &Image::busybox()).await;
        node.pull(BUSYBOX).await;
        let before = crate::leaks::Census::take();
        body(&mut node).await;
        node.delete_all_pods().await;
        if node.containerd.is_some() {
            return;
        }
        assert_eq!(node.pod_files(), Vec::<PathBuf>::new(), "left behind");
        // With the daemon still there, so that its unreaped children count too.
        before.assert_nothing_added_but(node.daemon_pid()).await;
    });
}

impl Node {
    pub async fn start(root: PathBuf) -> Self {
        Self::start_with(root, "").await
    }

    pub async fn start_with(root: PathBuf, settings: &str) -> Self {
        set_network(&json!([bridge()]));
        Registry::mirror_everything(&scratch().join("certs.d"));
        let (registry, (daemon, client)) = tokio::join!(Registry::start(), serve(&root, settings));
        let containerd =
            if containerd::is_chosen() { Some(Installation::new(&registry).await) } else { None };
        Self {
            client,
            daemon: Some(daemon),
            registry,
            root,
            build: crate::build(),
            settings: settings.into(),
            environment: Vec::new(),
            containerd,
        }
    }

    pub fn daemon_pid(&self) -> i32 {
        self.daemon.as_ref().unwrap().pid()
    }

    /// `kill -9`.
    pub fn crash(&mut self) {
        self.daemon = None;
    }

    /// Kills the daemon if it runs, and starts another.
    pub async fn restart(&mut self) {
        self.crash();
        let mut command = command_of(&self.build, &self.root, &self.settings);
        command.envs(self.environment.clone());
        let (daemon, client) = launch(command).await;
        (self.daemon, self.client) = (Some(daemon), client);
    }

    /// Pushes and pulls an image, and returns its name.
    pub async fn provide(&self, name: &str, image: &Image) -> String {
        self.registry.push(&format!("{name}:latest"), image).await;
        let name = format!("registry.test/{name}:latest");
        self.pull(&name).await;
        name
    }

    pub async fn delete_all_pods(&self) {
        for pod in self.pods(Default::default()).await {
            self.delete_pod(&pod.id).await;
        }
    }

    /// Deletes pods until no file of any is left, since those that were still starting may yet
    /// appear, or be rolled back. Only a standstill fails, as the slower a machine is, the more
    /// pods pile up on it.
    pub async fn drain(&self) {
        loop {
            let left = self.pod_files();
            if left.is_empty() {
                return;
            }
            crate::insist(async || {
                self.delete_all_pods().await;
                let some_went = left.iter().any(|path| path.symlink_metadata().is_err());
                some_went.then_some(()).ok_or_else(|| format!("these files to go: {left:#?}"))
            })
            .await;
        }
    }

    /// All that the daemon keeps about pods and containers, but for torn records.
    pub fn pod_files(&self) -> Vec<PathBuf> {
        let list = |dir: PathBuf| dir.read_dir().into_iter().flatten().map(|it| it.unwrap().path());
        let state = Path::new(STATE);
        let kept = ["pods", "networks", "etc", "containers"].map(|name| self.root.join(name));
        // The last is where containerd's shim listens.
        let volatile = ["pods", "containers", "../containerd/s"].map(|name| state.join(name));
        let of_handlers = list(state.join("runtimes")).flat_map(|dir| [dir.join("k8s.io"), dir]);
        (kept.into_iter().chain(volatile).chain(of_handlers).flat_map(list))
            .filter(|path| {
                ![".seccomp", ".cache", "k8s.io", "null-netns"]
                    .iter()
                    .any(|shared| path.ends_with(shared))
                    && path.extension().is_none_or(|kind| kind != "torn")
            })
            .collect()
    }
}

impl std::ops::Deref for Node {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = daemon_log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "The end of the daemon's log:\n{}",
                lines[lines.len().saturating_sub(30)..].join("\n")
            );
        }
    }
}

pub fn daemon_log() -> String {
    std::fs::read_to_string(scratch().join("davit.log")).unwrap_or_default()
}

/// The command that starts a daemon on this node's directories.
pub fn daemon_command(root: &Path, settings: &str) -> Command {
    command_of(&crate::build(), root, settings)
}

/// If this directory exists, a debug build takes its orders to crash, fail or stall from there.
pub fn failure_points() -> PathBuf {
    scratch().join("failure-points")
}

fn command_of(build: &Path, root: &Path, settings: &str) -> Command {
    let settings = Kind::chosen().map(Kind::settings).unwrap_or_default() + settings;
    if containerd::is_chosen() {
        return containerd::command(root, SOCKET, &settings);
    }
    let dir = scratch();
    let config = format!(
        "cni_bin_dirs = [{:?}, \"/usr/lib/cni\"]\ncdi_dirs = [{:?}]\n{settings}\n",
        dir.join("plugins"),
        dir.join("cdi")
    );
    std::fs::write(dir.join("config.toml"), config).unwrap();
    let mut command = Command::new(build.join("davit"));
    command.envs(
        Some(failure_points()).filter(|dir| dir.exists()).map(|dir| ("DAVIT_FAILURE_POINTS", dir)),
    );
    command.args([
        "serve",
        "--config",
        "config.toml",
        "--cni-conf-dir",
        "net.d",
        "--registry-config-dir",
        "certs.d",
        "--root",
    ]);
    command.arg(root).current_dir(dir);
    command
}

/// Starts a daemon, and waits until it answers.
pub async fn serve(root: &Path, settings: &str) -> (Service, Client) {
    launch(daemon_command(root, settings)).await
}

async fn launch(command: Command) -> (Service, Client) {
    launch_at(command, SOCKET).await
}

/// Starts a daemon that listens at `socket`, and waits until it answers.
pub async fn launch_at(mut command: Command, socket: &str) -> (Service, Client) {
    let log = scratch().join("davit.log");
    let output = std::fs::File::options().create(true).append(true).open(&log).unwrap();
    let mut daemon = Service::start(command.stderr(output));
    let client = crate::eventually("the daemon", async || {
        daemon.assert_running(&log);
        let client = Client::connect(socket.as_ref()).await?;
        // This waits for the daemon's trial container, which a test must not take for its own.
        client.runtime().status(davit_proto::cri::StatusRequest::default()).await.ok()?;
        Some(client)
    })
    .await;
    (daemon, client)
}

/// The bridge plugin, with addresses from host-local.
pub fn bridge() -> Value {
    let ipam = json!({"type": "host-local", "dataDir": scratch().join("leases"), "ranges": [[{"subnet": "10.88.0.0/16"}]], "routes": [{"dst": "0.0.0.0/0"}]});
    json!({"type": "bridge", "bridge": "davit0", "isGateway": true, "ipam": ipam})
}

/// Replaces the node's CNI configuration with this chain of plugins.
pub fn set_network(plugins: &Value) {
    std::fs::create_dir_all(scratch().join("net.d")).unwrap();
    let list = json!({"cniVersion": "1.0.0", "name": "test", "plugins": plugins});
    std::fs::write(scratch().join("net.d/10-test.conflist"), list.to_string()).unwrap();
}

/// Installs a CNI plugin that runs a shell script in the scratch directory, then reports an address.
pub fn script_plugin(name: &str, script: &str) -> Value {
    let path = scratch().join("plugins").join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    let result = r#"{"cniVersion":"1.0.0","interfaces":[{"name":"eth0","sandbox":"x"}],"ips":[{"address":"10.88.0.250/16","interface":0}]}"#;
    let script = format!(
        "#!/bin/sh\ncd {}\n{script}\n[ \"$CNI_COMMAND\" != ADD ] || echo '{result}'\n",
        scratch().display()
    );
    davit_linux::file::replace(&path, script.as_bytes(), 0o755).unwrap();
    json!({"type": name})
}
