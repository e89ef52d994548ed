//! Every step of every mutating call, cut short on either side: by a crash, by an error, and by a
//! caller that gives up. The steps are learnt from the daemon, so a new one is tested unasked.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::PathBuf;

use davit_tests::leaks::{Census, entries};
use davit_tests::sandboxed::Kind;
use tonic::Status;

use super::{live, look_around};
use crate::prelude::*;
use crate::recovery::everything;

const APP: &str = "registry.test/app:latest";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Crash,
    Fail,
    Stall,
}

#[test]
fn the_daemon_can_crash_at_every_step() {
    story(async |node| inject_everywhere(node, Fault::Crash, "").await);
}

#[test]
fn every_step_can_fail() {
    story(async |node| inject_everywhere(node, Fault::Fail, "").await);
}

#[test]
fn every_step_can_stall_while_its_caller_gives_up_and_other_pods_go_on() {
    story(async |node| inject_everywhere(node, Fault::Stall, "").await);
}

#[test]
fn a_release_build_has_no_failure_points() {
    let has_points = |dir: PathBuf| {
        let program = std::fs::read(dir.join("davit")).unwrap();
        (program.windows(20).any(|bytes| bytes == b"DAVIT_FAILURE_POINTS"), program)
    };
    let (debug, release) =
        (has_points(davit_tests::debug_build()), has_points(davit_tests::build()));
    assert!(debug.1 != release.1, "this cannot be tested with PROFILE=dev");
    assert_eq!((debug.0, release.0), (true, false));
}

/// Takes a pod through its life once for each point whose name has one of `filter`'s phrases,
/// which `|` separates.
pub async fn inject_everywhere(node: &mut Node, fault: Fault, filter: &str) {
    let dir = node::failure_points();
    std::fs::create_dir_all(&dir).unwrap();
    node.build = davit_tests::debug_build();
    node.restart().await;
    let image = Image::busybox().layer(Layer::default().file("data/a", "a"));
    node.registry.push("app:latest", &image.with("Volumes", json!({"/data": {}}))).await;
    let witness = node.launch(&node.run_pod(pod("witness")).await, sleeper("a")).await;
    // A sandboxed runtime's container keeps its root mounted.
    let is_settled =
        || Kind::chosen().is_some() || !shell("cat /proc/self/mounts").contains(&witness);
    until("the witness to settle", async || is_settled()).await;
    let (statuses, census, kept) = (everything(node).await, Census::take(), files(node));

    std::fs::remove_file(dir.join("reached")).unwrap();
    Kubelet::default().converge(node).await.unwrap();
    let reached = std::fs::read_to_string(dir.join("reached")).unwrap();
    let points: BTreeSet<_> = reached
        .lines()
        .filter(|point| filter.split('|').any(|words| point.contains(words)))
        .collect();
    assert!(points.len() >= if filter.is_empty() { 50 } else { 2 }, "{points:?}");

    for point in points {
        eprintln!("{fault:?} {point}");
        inject(node, fault, point).await;
        let patience = tokio::time::timeout(
            davit_tests::PATIENCE / 4,
            until("the files to go", async || files(node) == kept),
        );
        assert!(patience.await.is_ok(), "left behind: {:?}", &files(node) ^ &kept);
        census.assert_nothing_added_but(node.daemon_pid()).await;
        assert_eq!(everything(node).await, statuses);
    }
    node.sh(&witness, "true").await;
    node.delete_all_pods().await;
}

async fn inject(node: &mut Node, fault: Fault, point: &str) {
    let file = |kind: &str| node::failure_points().join(format!("{point}.{kind}"));
    let armed = file(&format!("{fault:?}").to_lowercase());
    std::fs::write(&armed, "").unwrap();
    let loses_signal = fault == Fault::Fail && point == "before 'send the stop signal'";
    let kubelet = Kubelet { impatient: loses_signal, ..Kubelet::default() };

    if fault == Fault::Stall {
        let stalled = until("the stall", async || file("stalled").exists());
        tokio::select! {
            () = stalled => {}
            result = kubelet.converge(node) => result.unwrap(),
        }
        look_around(node).await;
        live(node, host_pod("bystander")).await;
        // The retry begins while the first call is still at work.
        let release = async {
            look_around(node).await;
            std::fs::remove_file(file("stalled")).unwrap();
        };
        let _ = tokio::join!(kubelet.converge(node), release);
    }
    let mut errors = String::new();
    for attempt in 0.. {
        let result = kubelet.converge(node).await;
        errors.extend(result.as_ref().err().map(|error| format!("{}\n", error.message())));
        if fault == Fault::Crash && attempt == 0 {
            until("the crash", async || {
                node.daemon.as_mut().unwrap().0.try_wait().unwrap().is_some()
            })
            .await;
            node.restart().await;
        } else if result.is_ok() {
            break;
        }
        assert!(attempt < 2, "the retry failed: {errors}");
    }
    assert!(!armed.exists(), "the point was not reached");

    let codes = kubelet.exit_codes.into_inner();
    if fault == Fault::Fail {
        assert!(
            (errors + &node::daemon_log()).contains(&format!("injected failure {point}")),
            "it went unreported"
        );
        // The image store leaves what it cannot delete to the next start.
        if ["the layer", "the image", "the blob"].iter().any(|what| point.contains(what)) {
            node.restart().await;
        }
    }
    let true_code = |code: &i32| *code == 7 || (*code == 137 && loses_signal);
    assert!(codes.iter().all(true_code), "{codes:?}");
}

/// What is stored about pods and images.
pub fn files(node: &Node) -> BTreeSet<PathBuf> {
    let images =
        ["images", "l", "blobs", "tmp"].map(|name| entries(&node.root.join("images").join(name)));
    let images = images.into_iter().flatten();
    images
        .filter(|path| path.extension().is_none_or(|kind| kind != "torn"))
        .chain(node.pod_files())
        .collect()
}

/// Takes one pod through every mutating call, from whatever state it finds.
#[derive(Default)]
struct Kubelet {
    /// Whether it grants a stop only a second.
    impatient: bool,
    /// Of the container that ends with 7 when it is asked to.
    exit_codes: RefCell<Vec<i32>>,
}

impl Kubelet {
    async fn converge(&self, node: &Node) -> Result<(), Status> {
        node.try_pull(APP).await?;
        let pod = self.ready_pod(node).await?;
        let script = "trap 'exit 7' TERM; echo ready; sleep 1000000 & wait";
        let polite = self.running(node, &pod, container("polite", script)).await?;
        let log = node.try_status(&polite).await?.log_path;
        until("the trap", async || !davit_tests::client::read_log(log.as_ref()).is_empty()).await;
        self.running(node, &pod, sleeper("stubborn")).await?;

        let linux = Some(cri::LinuxContainerResources { cpu_shares: 512, ..Default::default() });
        let update = cri::UpdateContainerResourcesRequest {
            container_id: polite.clone(),
            linux,
            ..Default::default()
        };
        node.runtime().update_container_resources(update).await?;
        node.runtime()
            .reopen_container_log(cri::ReopenContainerLogRequest { container_id: polite.clone() })
            .await?;
        assert_eq!(node.try_exec(&polite, &["cat", "/data/a"], 0).await?.stdout, b"a");

        node.try_stop(&polite, if self.impatient { 1 } else { 600 }).await?;
        self.bury(node, &polite).await?;
        node.try_stop_pod(&pod).await?;
        node.try_remove_pod(&pod).await?;
        node.images()
            .remove_image(cri::RemoveImageRequest { image: Some(image(APP)) })
            .await
            .map(drop)
    }

    async fn ready_pod(&self, node: &Node) -> Result<String, Status> {
        let pods = node.runtime().list_pod_sandbox(cri::ListPodSandboxRequest::default()).await?;
        for pod in pods.into_inner().items {
            match (&*pod.metadata.as_ref().unwrap().name, pod.state()) {
                ("web", PodSandboxState::SandboxReady) => return Ok(pod.id),
                ("web", _) => node.try_remove_pod(&pod.id).await?,
                _ => {}
            }
        }
        node.try_run_pod(pod("web")).await
    }

    async fn running(
        &self,
        node: &Node,
        pod: &str,
        mut config: cri::ContainerConfig,
    ) -> Result<String, Status> {
        let filter =
            Some(cri::ContainerFilter { pod_sandbox_id: pod.into(), ..Default::default() });
        let state =
            Some(cri::ContainerStateValue { state: ContainerState::ContainerUnknown.into() });
        let unknown = cri::ContainerFilter { state, ..Default::default() };
        until("the shim's answer", async || {
            node.runtime()
                .list_containers(cri::ListContainersRequest { filter: Some(unknown.clone()) })
                .await
                .map_or(true, |reply| reply.get_ref().containers.is_empty())
        })
        .await;
        let listed = node.runtime().list_containers(cri::ListContainersRequest { filter }).await?;
        for found in listed
            .into_inner()
            .containers
            .into_iter()
            .filter(|found| found.metadata == config.metadata)
        {
            match found.state() {
                ContainerState::ContainerRunning => return Ok(found.id),
                ContainerState::ContainerCreated => {
                    return node.try_start(&found.id).await.map(|()| found.id);
                }
                _ => self.bury(node, &found.id).await?,
            }
        }
        config.image = Some(image(APP));
        config.log_path = format!("{}.log", davit_linux::clock::now());
        let id = node.try_create(pod, config).await?;
        node.try_start(&id).await.map(|()| id)
    }

    async fn bury(&self, node: &Node, id: &str) -> Result<(), Status> {
        let status = node.try_status(id).await?;
        assert_eq!(status.state(), ContainerState::ContainerExited);
        if status.metadata.unwrap().name == "polite" {
            self.exit_codes.borrow_mut().push(status.exit_code);
        }
        node.try_remove(id).await
    }
}
