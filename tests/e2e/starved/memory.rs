//! Pods and clients that take all the daemon's memory that they can get.

use davit_stream::client::PortForward;
use davit_tests::client::Client;
use futures_util::SinkExt;
use futures_util::future::join_all;
use tokio_tungstenite::tungstenite::{Message, client::IntoClientRequest};
use tonic::Status;

use crate::prelude::*;
use crate::reliability::look_around;
use crate::streaming::{PIPES, exec_url};

const MIB: usize = 1 << 20;

/// A line of the daemon's `/proc/PID/status`, in MiB.
pub fn mebibytes(node: &Node, key: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", node.daemon_pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() >> 10
}

pub async fn assert_returns_to(node: &Node, before: usize) {
    until("the memory to be given back", async || {
        // As the kubelet does every second.
        node.containers(Default::default()).await;
        mebibytes(node, "RssAnon") <= before + 16
    })
    .await;
}

/// The answers that were given. Some calls must have been refused, and only by this limit.
#[track_caller]
fn within<T>(limit: &str, outcomes: Vec<Result<T, Status>>) -> Vec<T> {
    let (answers, refusals): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
    assert!(!refusals.is_empty(), "{limit} was not reached");
    refusals
        .into_iter()
        .for_each(|it| assert_refused(it.map(drop), Code::ResourceExhausted, limit));
    answers.into_iter().flatten().collect()
}

async fn another_client() -> Client {
    Client::connect(node::SOCKET.as_ref()).await.unwrap()
}

fn large_pod(name: &str) -> cri::PodSandboxConfig {
    host_pod(name).with(|config| config.annotations = [("big".into(), "x".repeat(3 * MIB))].into())
}

/// Fills the room for records, and returns the pods.
async fn large_pods(node: &Node) -> Vec<String> {
    let mut outcomes = Vec::new();
    for number in 0..12 {
        outcomes.push(node.try_run_pod(large_pod(&format!("large-{number}"))).await);
    }
    within("record_memory_mib", outcomes)
}

/// Many long requests at once.
async fn large_requests() {
    let ask = async |_| {
        let filter = cri::ContainerFilter { id: "x".repeat(15 * MIB), ..Default::default() };
        let request = cri::ListContainersRequest { filter: Some(filter) };
        another_client().await.runtime().list_containers(request).await
    };
    within("client_memory_mib", join_all((0..16).map(ask)).await);
}

/// Probes that each print as much as they may, and then stay.
async fn endless_output(node: &Node, id: &str) {
    let script = "head -c 17000000 /dev/zero; until [ -e /go ]; do sleep 0.1; done";
    let probe = async |_| {
        let outcome = node.try_exec(id, &["sh", "-c", script], 0).await;
        node.sh(id, "touch /go").await;
        outcome.map(|reply| reply.stdout.len())
    };
    let lengths = within("client_memory_mib", join_all((0..16).map(probe)).await);
    assert!(lengths.iter().all(|length| *length == 16 * MIB - 1024), "{lengths:?}");
}

/// Sessions that each send a long message to a process that reads none of it.
async fn long_messages(node: &Node, id: &str) -> impl Sized {
    let session = async |_| {
        let url = exec_url(node, id, "sleep 1000", PIPES).await.replacen("http", "ws", 1);
        let request = url.into_client_request().unwrap();
        let address = request.uri().authority().unwrap().to_string();
        let stream = tokio::net::TcpStream::connect(address).await.unwrap();
        let (mut socket, _) = tokio_tungstenite::client_async(request, stream).await.unwrap();
        socket.send(Message::binary(vec![0; 30 * MIB])).await.map(|()| socket)
    };
    let sessions = join_all((0..6).map(session)).await;
    assert!(
        sessions.iter().any(Result::is_err) && node::daemon_log().contains("cutting a session")
    );
    sessions
}

/// As many sessions as there is room for.
async fn idle_sessions(node: &Node, pod: &str) -> Vec<PortForward> {
    let mut sessions = Vec::new();
    loop {
        let request = cri::PortForwardRequest { pod_sandbox_id: pod.into(), port: Vec::new() };
        let url = node.runtime().port_forward(request).await.unwrap().into_inner().url;
        match PortForward::connect(&url).await {
            Ok(session) => {
                // A session's compressor is made for its first stream.
                let _ = session.open(1).await;
                sessions.push(session);
            }
            Err(error) => {
                assert!(error.to_string().contains("client_memory_mib"), "{error}");
                return sessions;
            }
        }
    }
}

/// Clients that ask for long lists, and never read them.
async fn unread_lists(pod: &str) -> impl Sized + use<> {
    let (client, mut lists) = (another_client().await, Vec::new());
    let filter = Some(cri::PodSandboxFilter { id: pod.into(), ..Default::default() });
    for _ in 0..60 {
        let request = cri::StreamPodSandboxesRequest { filter: filter.clone() };
        lists.push(client.runtime().stream_pod_sandboxes(request).await);
    }
    within("client_memory_mib", lists)
}

/// Each flood in turn, on a node whose records are full. Probes and stops work throughout.
pub async fn flood(node: &Node) {
    let pod = node.run_pod(pod("web")).await;
    let (id, doomed) =
        (node.launch(&pod, sleeper("a")).await, node.launch(&pod, sleeper("b")).await);
    let large = large_pods(node).await;
    large_requests().await;
    endless_output(node, &id).await;
    let held = (long_messages(node, &id).await, idle_sessions(node, &pod).await);
    node.sh(&id, "true").await;
    let lists = unread_lists(&large[0]).await;
    node.containers(Default::default()).await;
    node.try_stop(&doomed, 0).await.unwrap();
    drop((held, lists));
    for pod in large.iter().chain([&pod]) {
        node.delete_pod(pod).await;
    }
}

#[test]
fn floods_from_pods_and_clients_stay_within_their_budgets_and_leave_nothing() {
    story(async |node| {
        let (before, peak_before) = (mebibytes(node, "RssAnon"), mebibytes(node, "VmHWM"));
        flood(node).await;
        let growth = mebibytes(node, "VmHWM") - peak_before;
        assert!(growth < 48 + 96, "the daemon's peak grew by {growth} MiB");
        assert_returns_to(node, before).await;
        look_around(node).await;
    });
}

#[test]
fn each_limit_on_a_request_or_a_reply_names_itself() {
    story(async |node| {
        let exhausted = |outcome: Result<String, _>, words| {
            assert_refused(outcome, Code::ResourceExhausted, words)
        };
        let annotated = |size| {
            host_pod("a").with(|it| it.annotations = [("a".into(), "x".repeat(size))].into())
        };
        exhausted(node.try_run_pod(annotated(16 * MIB)).await, "16777216");
        exhausted(node.try_run_pod(annotated(8 * MIB)).await, "limit of 8388608");
        exhausted(node.try_run_pod(host_pod(&"n".repeat(1025))).await, "limit of 1024");
        let pod = node.run_pod(host_pod("web")).await;
        // Each of these takes a byte or two on the wire, and far more in memory.
        let mounts = sleeper("a").with(|it| it.mounts = vec![Default::default(); 250_000]);
        exhausted(node.try_create(&pod, mounts).await, "limit of 400000");
        let groups = sleeper("a").with(|it| it.security().supplemental_groups = vec![1; 500_000]);
        exhausted(node.try_create(&pod, groups).await, "limit of 400000");

        node::set_network(&json!([node::script_plugin("loud", "[ $CNI_COMMAND != ADD ] || yes")]));
        exhausted(node.try_run_pod(crate::prelude::pod("loud")).await, "limit of 1048576");

        for number in 0..6 {
            node.run_pod(large_pod(&format!("large-{number}"))).await;
        }
        let unified = [("a".into(), "x".repeat(12 * MIB))].into();
        let resources = Some(cri::LinuxContainerResources { unified, ..Default::default() });
        let size = cri::UpdatePodSandboxResourcesRequest {
            pod_sandbox_id: pod,
            resources,
            overhead: None,
        };
        let resized = node.runtime().update_pod_sandbox_resources(size).await;
        exhausted(resized.map(|_| String::new()), "record_memory_mib");
        let list = node.runtime().list_pod_sandbox(cri::ListPodSandboxRequest::default()).await;
        exhausted(list.map(|_| String::new()), "limit of 16777216 bytes for a reply");
        let mut all = node
            .runtime()
            .stream_pod_sandboxes(cri::StreamPodSandboxesRequest::default())
            .await
            .unwrap();
        while let Some(batch) = all.get_mut().message().await.unwrap() {
            join_all(batch.pod_sandboxes.iter().map(|pod| node.delete_pod(&pod.id))).await;
        }
    });
}

#[test]
fn a_client_that_leaves_large_events_unread_loses_its_stream_and_no_other_does() {
    story(async |node| {
        let follow = async || {
            let request = cri::GetEventsRequest {};
            another_client()
                .await
                .runtime()
                .get_container_events(request)
                .await
                .unwrap()
                .into_inner()
        };
        let (mut idle, mut keen) = (follow().await, follow().await);
        let pod = node
            .run_pod(
                host_pod("web").with(|it| it.annotations = [("a".into(), "x".repeat(MIB))].into()),
            )
            .await;
        for number in 0..16 {
            keen.message().await.unwrap().unwrap();
            node.try_create(&pod, sleeper(&number.to_string())).await.unwrap();
        }
        let end = loop {
            if let Err(end) = idle.message().await {
                break end;
            }
        };
        assert_refused(Err::<(), _>(end), Code::ResourceExhausted, "4194304 bytes behind");
    });
}
