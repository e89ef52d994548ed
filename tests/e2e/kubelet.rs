//! What a kubelet needs of the daemon beside the CRI: answers for its cAdvisor, and a node
//! that starts and shuts down in order.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};

use davit_proto::containerd as api;
use davit_tests::PATIENCE;
use davit_tests::client::Client;
use davit_tests::operator::operator;
use davit_tests::process::Service;
use tonic::Status;

use crate::agents::{Agent, key};
use crate::prelude::*;

const SOCKET: &str = "/run/davit/containerd.sock";

async fn describe(id: &str) -> Result<api::Container, Status> {
    Agent::at(SOCKET).await.get("Containers/Get", key(id)).await
}

async fn pid_of(id: &str) -> u32 {
    Agent::at(SOCKET).await.get::<api::Process>("Tasks/Get", key(id)).await.unwrap().pid
}

fn network_of(pid: u32) -> std::path::PathBuf {
    std::fs::read_link(format!("/proc/{pid}/ns/net")).unwrap()
}

#[test]
fn cadvisor_learns_labels_and_a_lasting_pid_in_the_pods_network() {
    story(async |node| {
        let pod = node.run_pod(pod("web")).await;
        let config = sleeper("app").with(|config| _ = config.labels.insert("a".into(), "b".into()));
        let id = node.launch(&pod, config).await;
        let version: api::Version =
            Agent::at(SOCKET).await.call("Version/Version", ()).await.unwrap();
        assert!(version.version.starts_with("davit "));

        let container = describe(&id).await.unwrap();
        assert_eq!(
            json!(container.labels),
            json!({"a": "b", "io.cri-containerd.kind": "container"})
        );
        assert_eq!(container.image, BUSYBOX);
        let spec: serde_json::Value =
            serde_json::from_slice(&container.spec.unwrap().value).unwrap();
        assert_eq!(spec["process"]["args"][0], "sh");
        assert_eq!(pid_of(&id).await, node.pid(&id).await.unsigned_abs());

        let shim = pid_of(&pod).await;
        assert_eq!(network_of(shim), network_of(pid_of(&id).await));
        assert!(std::fs::read_to_string(format!("/proc/{shim}/cgroup")).unwrap().contains(&pod));
        node.try_remove(&id).await.unwrap();
        node.restart().await;
        assert_eq!(pid_of(&pod).await, shim);
        assert_eq!(describe(&id).await.unwrap_err().code(), Code::NotFound);
    });
}

#[test]
fn cadvisor_is_answered_about_a_pod_that_is_still_starting() {
    story(async |node| {
        let wait =
            "echo $CNI_CONTAINERID >id.new; mv id.new id; until [ -e go ]; do sleep 0.01; done";
        node::set_network(&json!([node::script_plugin("slow", wait)]));
        let ask = async {
            let read = async || std::fs::read_to_string(scratch().join("id")).ok();
            let id = eventually("the plugin", read).await;
            let answers = (describe(id.trim()).await.unwrap(), pid_of(id.trim()).await);
            std::fs::write(scratch().join("go"), "").unwrap();
            answers
        };
        let (pod, (sandbox, pid)) = tokio::join!(node.run_pod(pod("web")), ask);
        assert_eq!(sandbox.labels["io.cri-containerd.kind"], "sandbox");
        assert_eq!(pid, pid_of(&pod).await);
    });
}

#[test]
fn containerds_socket_is_roots_alone_and_its_calls_change_no_pod() {
    story(async |node| {
        assert_eq!(std::fs::metadata(SOCKET).unwrap().permissions().mode() & 0o777, 0o600);
        let id = node.run_pod(host_pod("web")).await;
        let deleted = Agent::at(SOCKET).await.call::<()>("Containers/Delete", key(&id)).await;
        assert_eq!(deleted.unwrap_err().code(), Code::Unimplemented);
        for unknown in ["", "../pods", &"0".repeat(64)] {
            assert_eq!(describe(unknown).await.unwrap_err().code(), Code::NotFound);
        }
    });
}

#[test]
fn a_running_containerd_keeps_its_socket() {
    story(async |node| {
        let path = "/run/other.sock";
        let other = UnixListener::bind(path).unwrap();
        node.settings = format!("containerd_socket = {path:?}");
        node.restart().await;
        node.run_pod(host_pod("web")).await;
        assert!(node::daemon_log().contains("another daemon is listening there"));
        drop(other);
        assert!(UnixStream::connect(path).is_err(), "the socket has been replaced");
    });
}

#[test]
fn every_socket_serves_the_cri_the_operator_and_cadvisor() {
    story(async |_| {
        for socket in [node::SOCKET, SOCKET] {
            assert!(Client::connect(socket.as_ref()).await.unwrap().runtime_ready().await.status);
            assert!(operator(&format!("davit --socket {socket} image ls")).contains("busybox"));
            let told: api::Version =
                Agent::at(socket).await.call("Version/Version", ()).await.unwrap();
            assert!(told.version.starts_with("davit"));
        }
    });
}

#[test]
fn the_nodes_own_daemon_takes_containerds_socket_unless_containerd_is_there() {
    story(async |node| {
        let path = Path::new("/run/containerd/containerd.sock");
        assert!(!path.exists(), "a daemon on other directories must not take it");
        let mounts = vec![volume("/var/run/containerd/containerd.sock", "/socket")];
        let agent = sleeper("agent").with(|config| config.mounts = mounts);
        let refusal = node.try_create(&node.run_pod(pod("agent")).await, agent).await;
        assert_refused(refusal, Code::FailedPrecondition, "containerd_socket");
        assert!(!path.exists(), "a directory there would keep containerd from starting");
        node.delete_all_pods().await;
        node.crash();
        // Whatever this machine has installed is hidden beneath an overlay.
        let bin = scratch().join("bin").display().to_string();
        shell(&format!(
            "mount -t tmpfs lib /var/lib; mkdir {bin} {bin}-work
            mount -t overlay -o lowerdir=/usr,upperdir={bin},workdir={bin}-work usr /usr
            rm -f /usr/bin/containerd /usr/sbin/containerd /usr/local/bin/containerd"
        ));
        let start = async || {
            let mut command = node::daemon_command("/var/lib/davit".as_ref(), "");
            command.env("PATH", "/usr/bin");
            node::launch_at(command, node::SOCKET).await.0
        };
        let stop = |mut daemon: Service| {
            process::signal(daemon.pid(), Signal::TERM);
            assert!(daemon.0.wait().unwrap().success());
        };

        let daemon = start().await;
        assert!(Client::connect(path).await.unwrap().runtime_ready().await.status);
        stop(daemon);
        assert!(!path.exists(), "Docker would take it for a running containerd");

        // A containerd that starts replaces the socket, and keeps its own through our restart.
        let daemon = start().await;
        std::fs::remove_file(path).unwrap();
        let theirs = UnixListener::bind(path).unwrap();
        stop(daemon);
        stop(start().await);
        assert!(UnixStream::connect(path).is_ok());
        // So does one that has stalled, with a full queue.
        rustix::net::listen(&theirs, 0).unwrap();
        stop(start().await);
        assert!(path.exists());
        drop(theirs);
        std::fs::remove_file(path).unwrap();

        shell("touch /usr/bin/containerd");
        let daemon = start().await;
        assert!(!path.exists(), "containerd is installed");
        stop(daemon);
        shell("umount --lazy /usr /var/lib");
        node.restart().await;
    });
}

#[test]
fn systemd_hears_of_readiness_once_both_sockets_listen() {
    story(async |node| {
        node.crash();
        let systemd = UnixDatagram::bind("/run/notify").unwrap();
        systemd.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut command = node::daemon_command(&node.root, "");
        let daemon = Service::start(command.env("NOTIFY_SOCKET", "/run/notify"));
        let mut message = [0; 16];
        let length = systemd.recv(&mut message).unwrap();
        assert_eq!(&message[..length], b"READY=1");
        assert!([SOCKET, node::SOCKET].iter().all(|path| UnixStream::connect(path).is_ok()));
        drop(daemon);
        node.restart().await;
    });
}

#[test]
fn a_container_finishes_its_shutdown_when_the_whole_pod_gets_sigterm() {
    story(async |node| {
        let pod = node.run_pod(pod("web")).await;
        let script = "trap 'sleep 1; echo saved; exit 3' TERM; echo up; sleep 9999 & wait";
        let id = node.launch(&pod, container("app", script)).await;
        node.wait_for_log(&id, "up").await;
        let shim = pid_of(&pod).await.cast_signed();
        for pid in [shim, node.pid(&id).await] {
            process::signal(pid, Signal::TERM);
        }
        assert_eq!(node.exit_of(&id).await.exit_code, 3);
        assert_eq!(node.log(&id).await, "up\nsaved\n");
        until("the shim to end", async || process::find(shim).is_none()).await;
    });
}
