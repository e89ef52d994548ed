//! A pod's life as a list of calls, each of which checks that its answer is the true one.

use std::collections::BTreeSet;
use std::path::PathBuf;

use davit_stream::client::{self, PortForward};
use davit_tests::leaks::Census;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Status;

use crate::prelude::*;
use crate::reliability::points::files;
use crate::streaming::PIPES;

const APP: &str = "registry.test/app:latest";
const SCRIPT: &str = "trap 'echo bye; exit 7' TERM; nc -ll -p 80 -e echo served & echo ready; \
                      while read -r line; do echo \"got $line\"; done";
const BOTH_STREAMS: [&str; 3] = ["sh", "-c", "echo out; echo err >&2; exit 3"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Pull,
    RunPod,
    Create,
    Start,
    ExecSync,
    Exec,
    Attach,
    PortForward,
    Inspect,
    Stats,
    Update,
    ReopenLog,
    Stop,
    Remove,
    StopPod,
    RemovePod,
    RemoveImage,
}

pub const CALLS: [Call; 17] = {
    use Call::*;
    [
        Pull,
        RunPod,
        Create,
        Start,
        ExecSync,
        Exec,
        Attach,
        PortForward,
        Inspect,
        Stats,
        Update,
        ReopenLog,
        Stop,
        Remove,
        StopPod,
        RemovePod,
        RemoveImage,
    ]
};

#[derive(Default)]
pub struct Life {
    pod: String,
    container: String,
}

/// The node as it must be again after each life. It has one pod, which the lives must not disturb.
pub struct Baseline {
    pub witness: String,
    pod: String,
    census: Census,
    files: BTreeSet<PathBuf>,
    descriptors: usize,
}

impl Baseline {
    pub async fn take(node: &Node) -> Self {
        let image = Image::busybox().layer(Layer::default().file("data/a", "a"));
        node.registry.push("app:latest", &image.with("Volumes", json!({"/data": {}}))).await;
        let pod = node.run_pod(host_pod("witness")).await;
        let witness = node.launch(&pod, sleeper("a")).await;
        until("its root to be detached", async || !shell("cat /proc/mounts").contains(&witness))
            .await;
        let (census, files) = (Census::take(), files(node));
        Self { witness, pod, census, files, descriptors: descriptors(node) }
    }

    /// A pod that could not be rolled back is listed, for the kubelet to remove.
    pub async fn assert_restored(&self, node: &Node) {
        for pod in node.pods(Default::default()).await.iter().filter(|pod| pod.id != self.pod) {
            assert_eq!(pod.state(), PodSandboxState::SandboxNotready);
            node.delete_pod(&pod.id).await;
        }
        let tidy = async || files(node) == self.files && descriptors(node) <= self.descriptors;
        let tidied =
            tokio::time::timeout(davit_tests::PATIENCE / 4, until("a tidy node", tidy)).await;
        let open = || shell(&format!("ls -l /proc/{}/fd", node.daemon_pid()));
        assert!(
            tidied.is_ok(),
            "left behind: {:?}, or one of {}",
            &files(node) ^ &self.files,
            open()
        );
        self.census.assert_nothing_added().await;
        node.sh(&self.witness, "true").await;
    }
}

/// The daemon's, but for TCP connections, which it keeps to the registry for a time.
fn descriptors(node: &Node) -> usize {
    let tcp = shell("cat /proc/net/tcp*");
    let is_tcp = |link: &str| {
        let inode = link.strip_prefix("socket:[").map(|rest| rest.trim_end_matches(']'));
        inode.is_some_and(|inode| tcp.contains(&format!(" {inode} ")))
    };
    let open = std::fs::read_dir(format!("/proc/{}/fd", node.daemon_pid())).unwrap().flatten();
    let links = open.flat_map(|fd| std::fs::read_link(fd.path()));
    links.filter(|link| !is_tcp(link.to_str().unwrap())).count()
}

/// Streams have only words for their errors.
fn cut(error: impl ToString) -> Status {
    Status::resource_exhausted(error.to_string())
}

impl Life {
    pub async fn make(&mut self, node: &Node, call: Call) -> Result<(), Status> {
        let (container_id, mut runtime) = (self.container.clone(), node.runtime());
        match call {
            Call::Pull => node.try_pull(APP).await.map(drop),
            Call::RunPod => node.try_run_pod(pod("web")).await.map(|id| self.pod = id),
            Call::Create => self.create(node).await,
            Call::Start => node.try_start(&container_id).await,
            Call::ExecSync => node.try_exec(&container_id, &BOTH_STREAMS, 0).await.map(|reply| {
                let told = (&*reply.stdout, &*reply.stderr, reply.exit_code);
                assert_eq!(told, (&b"out\n"[..], &b"err\n"[..], 3));
            }),
            Call::Exec => self.exec(node).await,
            Call::Attach => self.attach(node).await,
            Call::PortForward => self.forward(node).await,
            Call::Inspect => {
                let request = cri::ContainerStatusRequest { container_id, verbose: true };
                let reply = runtime.container_status(request).await?.into_inner();
                let info: serde_json::Value = reply.info["info"].parse().unwrap();
                assert!(
                    info["runtimeSpec"].is_object() && info["config"]["envs"].is_array(),
                    "{info}"
                );
                Ok(())
            }
            Call::Stats => self.stats(node).await,
            Call::Update => {
                let linux =
                    Some(cri::LinuxContainerResources { cpu_shares: 512, ..Default::default() });
                let request = cri::UpdateContainerResourcesRequest {
                    container_id,
                    linux,
                    ..Default::default()
                };
                runtime.update_container_resources(request).await.map(drop)
            }
            Call::ReopenLog => runtime
                .reopen_container_log(cri::ReopenContainerLogRequest { container_id })
                .await
                .map(drop),
            Call::Stop => {
                node.try_stop(&container_id, 600).await?;
                assert_eq!(node.status(&container_id).await.exit_code, 7);
                assert!(node.log(&container_id).await.ends_with("bye\n"));
                Ok(())
            }
            Call::Remove => node.try_remove(&container_id).await,
            Call::StopPod => node.try_stop_pod(&self.pod).await,
            Call::RemovePod => node.try_remove_pod(&self.pod).await,
            Call::RemoveImage => {
                let request = cri::RemoveImageRequest { image: Some(image(APP)) };
                node.images().remove_image(request).await.map(drop)
            }
        }
    }

    /// Makes a call that has failed again, as the kubelet would.
    pub async fn repeat(&mut self, node: &Node, call: Call) {
        if call == Call::Start
            && node.status(&self.container).await.state() == ContainerState::ContainerExited
        {
            node.try_remove(&self.container).await.unwrap();
            self.create(node).await.unwrap();
        }
        self.make(node, call).await.unwrap();
    }

    /// Waits for what the next call relies on.
    pub async fn settle(&self, node: &Node, call: Call) {
        if call == Call::Start {
            node.wait_for_log(&self.container, "ready").await;
            node.sh(&self.container, "until netstat -ltn | grep -q :80; do usleep 2000; done")
                .await;
        }
    }

    /// Its pod's shim, while it has one.
    pub async fn shim(&self, node: &Node) -> Option<i32> {
        node.try_pod_status(&self.pod).await.ok()?;
        node.pod_details(&self.pod).await["pid"].as_i64()?.try_into().ok().filter(|pid| *pid > 0)
    }

    async fn create(&mut self, node: &Node) -> Result<(), Status> {
        let config = container("app", SCRIPT).with(|config| {
            (config.image, config.stdin) = (Some(image(APP)), true);
            config.envs = vec![cri::KeyValue { key: "A".into(), value: b"b".into() }];
            config.log_path = format!("{}.log", davit_linux::clock::now());
        });
        node.try_create(&self.pod, config).await.map(|id| self.container = id)
    }

    async fn exec(&self, node: &Node) -> Result<(), Status> {
        let request = cri::ExecRequest {
            container_id: self.container.clone(),
            cmd: BOTH_STREAMS.map(Into::into).into(),
            stdin: true,
            stdout: true,
            stderr: true,
            tty: false,
        };
        let url = node.runtime().exec(request).await?.into_inner().url;
        let process = client::command(&url, PIPES).await.map_err(cut)?;
        let (mut out, mut err) = (String::new(), String::new());
        let (mut stdout, mut stderr) = (process.stdout.unwrap(), process.stderr.unwrap());
        let (_, _, code) = tokio::join!(
            stdout.read_to_string(&mut out),
            stderr.read_to_string(&mut err),
            process.exit
        );
        assert_eq!((code.map_err(cut)?, &*out, &*err), (3, "out\n", "err\n"));
        Ok(())
    }

    async fn attach(&self, node: &Node) -> Result<(), Status> {
        let container_id = self.container.clone();
        let request = cri::AttachRequest {
            container_id,
            stdin: true,
            stdout: true,
            stderr: true,
            tty: false,
        };
        let url = node.runtime().attach(request).await?.into_inner().url;
        let mut process = client::command(&url, PIPES).await.map_err(cut)?;
        let (_, mut heard) = (process.stdin.as_mut().unwrap().write_all(b"a\n").await, [0; 6]);
        if process.stdout.unwrap().read_exact(&mut heard).await.is_err() {
            return Err(cut(process.exit.await.unwrap_err()));
        }
        assert_eq!(&heard, b"got a\n");
        Ok(())
    }

    async fn forward(&self, node: &Node) -> Result<(), Status> {
        let request =
            cri::PortForwardRequest { pod_sandbox_id: self.pod.clone(), port: Vec::new() };
        let url = node.runtime().port_forward(request).await?.into_inner().url;
        let session = PortForward::connect(&url).await.map_err(cut)?;
        let (mut connection, mut heard) = (session.open(80).await.map_err(cut)?, [0; 7]);
        if connection.stream.read_exact(&mut heard).await.is_err() {
            return Err(cut(connection.outcome.await.unwrap_err()));
        }
        assert_eq!(&heard, b"served\n");
        Ok(())
    }

    async fn stats(&self, node: &Node) -> Result<(), Status> {
        let (mut runtime, pod_sandbox_id) = (node.runtime(), self.pod.clone());
        let all = runtime.list_container_stats(cri::ListContainerStatsRequest::default()).await?;
        let is_whole = |stats: &cri::ContainerStats| {
            let memory = stats.memory.and_then(|memory| memory.usage_bytes);
            stats.cpu.is_some() && memory.is_some_and(|bytes| bytes.value > 0)
        };
        let all = all.into_inner().stats;
        assert!(all.len() == 2 && all.iter().all(is_whole), "{all:?}");
        let pod = runtime.pod_sandbox_stats(cri::PodSandboxStatsRequest { pod_sandbox_id }).await?;
        let pod = pod.into_inner().stats.unwrap().linux.unwrap();
        let processes = pod.process.unwrap().process_count.unwrap().value;
        assert!(pod.cpu.is_some() && pod.network.is_some() && processes >= 2, "{pod:?}");
        let all = runtime.list_pod_sandbox_metrics(cri::ListPodSandboxMetricsRequest {}).await?;
        for container in all.into_inner().pod_metrics.iter().flat_map(|pod| &pod.container_metrics)
        {
            let series = |name| container.metrics.iter().find(|metric| metric.name == name);
            assert!(
                series("container_cpu_usage_seconds_total")
                    .and(series("container_ulimits_soft"))
                    .is_some()
            );
            assert!(series("container_file_descriptors").unwrap().value.unwrap().value >= 3);
        }
        Ok(())
    }
}
