//! exec, attach, cp, logs, port-forward and debug.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use davit_tests::process::Service;
use serde_json::json;

use crate::cluster::{SCRIPT, on_node, stdout, text, until, with_input};
use crate::namespace::{BUSYBOX, IDLE, Namespace, one_container};

#[test]
#[ignore = "needs a cluster: make e2e"]
fn exec_has_a_terminal_and_an_exit_code() {
    let namespace = Namespace::shared("exec");
    namespace.run_pod("app", one_container(IDLE, json!({})));
    // kubectl asks for a terminal only if it has one itself, which `script` provides.
    let line = format!("'{SCRIPT}' kubectl -n {} exec -it app -- sh", namespace.name);
    let mut script = Command::new("script");
    script.args(["--quiet", "--return", "--command", &line, "/dev/null"]);
    let mut session = Service::start(script.stdin(Stdio::piped()).stdout(Stdio::piped()));
    session.0.stdin.as_ref().unwrap().write_all(b"echo on $(tty); exit 7\n").unwrap();
    let screen = std::io::read_to_string(session.0.stdout.take().unwrap()).unwrap();
    assert!(screen.contains("on /dev/pts/"), "{screen}");
    assert_eq!(session.0.wait().unwrap().code(), Some(7));
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn an_exec_that_loses_its_daemon_fails() {
    let namespace = Namespace::alone("cut");
    namespace.run_pod("app", one_container(IDLE, json!({})));
    for (signal, websockets) in [("KILL", "true"), ("KILL", "false"), ("TERM", "true")] {
        let mut exec = namespace.command("exec app -- sh -c");
        exec.arg("echo begun; sleep 9999").env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets);
        let mut session = Service::start(exec.stdout(Stdio::piped()));
        let mut lines = BufReader::new(session.0.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "begun");
        on_node(&format!("systemctl kill --kill-whom main --signal {signal} davit"));
        assert_eq!(session.0.wait().unwrap().code(), Some(1), "{signal}, WebSocket {websockets}");
        let works = || namespace.command("exec app -- true").output().unwrap().status.success();
        until("new daemon", works, |works| *works);
    }
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn attach_talks_to_the_main_process() {
    let namespace = Namespace::shared("attach");
    let fields = json!({"stdin": true, "stdinOnce": true});
    namespace.run_pod("app", one_container("while read word; do echo got $word; done", fields));
    let output = with_input(&mut namespace.command("attach -i app"), "one\ntwo\n");
    assert_eq!(text(&output.stdout), "got one\ngot two\n", "{output:?}");
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn cp_carries_a_file_there_and_back() {
    let namespace = Namespace::shared("cp");
    namespace.run_pod("app", one_container(IDLE, json!({})));
    let dir = env!("CARGO_TARGET_TMPDIR");
    let [sent, received] =
        ["sent", "received"].map(|end| format!("{dir}/{}-{end}", namespace.name));
    let bytes: Vec<u8> = (0..250_000u32).flat_map(u32::to_le_bytes).collect();
    std::fs::write(&sent, &bytes).unwrap();
    stdout(namespace.command("cp").args([&sent, "app:/tmp/file"]));
    stdout(namespace.command("cp").args(["app:/tmp/file", &received]));
    assert!(std::fs::read(&received).unwrap() == bytes, "the file came back changed");
    [sent, received].iter().for_each(|path| std::fs::remove_file(path).unwrap());
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn a_followed_log_loses_no_line_at_a_rotation() {
    let namespace = Namespace::shared("logs");
    // The first burst is larger than the kubelet's limit for one file.
    let script = "wait_for() { until [ -e $1 ]; do sleep 1; done; }
        echo ready; wait_for /tmp/one; seq 1 5000; wait_for /tmp/two; seq 5001 5100; sleep 9999";
    namespace.run_pod("app", one_container(script, json!({})));
    let mut follow = namespace.command("logs --follow --request-timeout 5m app");
    let mut follower = Service::start(follow.stdout(Stdio::piped()));
    let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "ready");

    namespace.sh("app", "touch /tmp/one");
    let files = || on_node(&format!("ls /var/log/pods/{}_app_*/main", namespace.name));
    until("rotation", files, |files| files.contains("0.log.") && files.contains("0.log\n"));
    namespace.sh("app", "touch /tmp/two");
    for number in 1..=5100 {
        assert_eq!(lines.next(), Some(number.to_string()));
    }
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn port_forward_reaches_the_pods_loopback() {
    let namespace = Namespace::shared("forward");
    namespace.run_pod("app", one_container("exec probe echo 127.0.0.1:7000", json!({})));
    until("server", || namespace.kubectl("logs app"), |log| log.contains("listening"));
    let mut forward = namespace.command("port-forward --address 127.0.0.1 app :7000");
    let mut forwarder = Service::start(forward.stdout(Stdio::piped()));
    let mut lines = BufReader::new(forwarder.0.stdout.take().unwrap()).lines();
    let announcement = lines.next().unwrap().unwrap();
    for message in [b"ping", b"pong"] {
        let mut stream =
            std::net::TcpStream::connect(announcement.split(' ').nth(2).unwrap()).unwrap();
        stream.set_read_timeout(Some(crate::cluster::PATIENCE)).unwrap();
        stream.write_all(message).unwrap();
        let mut echo = [0; 4];
        stream.read_exact(&mut echo).unwrap();
        assert_eq!(&echo, message);
    }
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn a_debug_container_sees_its_targets_processes_and_files() {
    let namespace = Namespace::shared("debug");
    namespace.run_pod("app", one_container(&format!("echo mine >/tmp/mark; {IDLE}"), json!({})));
    let words = format!("debug app --target main --image {BUSYBOX} --profile general -c look --");
    namespace.kubectl(&format!("{words} cat /proc/1/root/tmp/mark"));
    namespace.await_status("app", "end of the debug container", |status| {
        status["ephemeralContainerStatuses"][0]["state"]["terminated"].is_object()
    });
    assert_eq!(namespace.kubectl("logs app -c look"), "mine\n");
}
