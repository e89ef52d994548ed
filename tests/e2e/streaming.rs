use davit_stream::client::{self, PortForward};
use davit_stream::{Process, Size, Streams};
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::prelude::*;

pub const PIPES: Streams = Streams { stdin: true, stdout: true, stderr: true, tty: false };
pub const TERMINAL: Streams = Streams { stderr: false, tty: true, ..PIPES };

pub async fn exec_url(
    node: &Node,
    id: &str,
    script: &str,
    Streams { stdin, stdout, stderr, tty }: Streams,
) -> String {
    let request = cri::ExecRequest {
        container_id: id.into(),
        cmd: ["sh", "-c", script].map(Into::into).into(),
        stdin,
        stdout,
        stderr,
        tty,
    };
    node.runtime().exec(request).await.unwrap().into_inner().url
}

async fn exec(node: &Node, id: &str, script: &str, streams: Streams) -> Process {
    client::command(&exec_url(node, id, script, streams).await, streams).await.unwrap()
}

pub async fn attach(node: &Node, id: &str, streams: Streams) -> Process {
    let request = cri::AttachRequest {
        container_id: id.into(),
        stdin: streams.stdin,
        stdout: streams.stdout,
        stderr: streams.stderr,
        tty: streams.tty,
    };
    client::command(&node.runtime().attach(request).await.unwrap().into_inner().url, streams)
        .await
        .unwrap()
}

async fn running(node: &Node) -> String {
    node.launch(&node.run_pod(host_pod("web")).await, sleeper("app")).await
}

/// A pod and its container, in which every connection to `address` is echoed.
async fn echo_server(node: &Node, address: &str) -> (String, String) {
    let name = node.provide("probe", &Image::busybox().layer(Layer::default().probe())).await;
    let pod = node.run_pod(pod("web")).await;
    let config = container("app", &format!("probe echo {address}"));
    let id = node.launch(&pod, config.with(|config| config.image = Some(image(&name)))).await;
    node.wait_for_log(&id, "listening").await;
    (pod, id)
}

pub async fn say(process: &mut Process, text: &str) {
    process.stdin.as_mut().unwrap().write_all(text.as_bytes()).await.unwrap();
}

pub async fn hear(process: &mut Process, text: &str) {
    let mut heard = Vec::new();
    while !heard.ends_with(text.as_bytes()) {
        let byte =
            tokio::time::timeout(davit_tests::PATIENCE, process.stdout.as_mut().unwrap().read_u8())
                .await;
        heard.push(
            byte.ok()
                .and_then(Result::ok)
                .unwrap_or_else(|| panic!("no {text:?} in {:?}", String::from_utf8_lossy(&heard))),
        );
    }
}

/// Ends the input, and returns the rest of the output with the exit code.
async fn finish(mut process: Process) -> (String, Result<i32, String>) {
    if let Some(mut stdin) = process.stdin.take() {
        let _ = stdin.shutdown().await;
    }
    let mut rest = String::new();
    let _ = process.stdout.unwrap().read_to_string(&mut rest).await;
    (rest, process.exit.await)
}

/// Sends `mebibytes` of changing bytes through an echo, and checks what comes back.
async fn echo_through(
    mut input: impl AsyncWriteExt + Unpin,
    mut output: impl AsyncReadExt + Unpin,
    mebibytes: usize,
) {
    let pattern: Vec<u8> = (0..=250).cycle().take((1 << 20) + 251).collect();
    let block = |index: usize| &pattern[index % 251..][..1 << 20];
    let send = async {
        for index in 0..mebibytes {
            input.write_all(block(index)).await.unwrap();
        }
        input.shutdown().await.unwrap();
    };
    let check = async {
        let mut received = vec![0; 1 << 20];
        for index in 0..mebibytes {
            output.read_exact(&mut received).await.unwrap();
            assert!(received == block(index), "block {index} differs");
        }
        assert_eq!(output.read(&mut received).await.unwrap(), 0);
    };
    tokio::join!(send, check);
}

fn peak_memory_mib(pid: i32) -> u64 {
    shell(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{pid}/status"))
        .trim()
        .parse::<u64>()
        .unwrap()
        >> 10
}

#[test]
pub fn exec_passes_input_its_end_both_outputs_and_the_code() {
    story(async |node| {
        let id = running(node).await;
        let mut process = exec(node, &id, "tr a-z A-Z; echo err >&2; exit 5", PIPES).await;
        let mut stderr = process.stderr.take().unwrap();
        say(&mut process, "hello").await;
        assert_eq!(finish(process).await, ("HELLO".into(), Ok(5)));
        let mut text = String::new();
        stderr.read_to_string(&mut text).await.unwrap();
        assert_eq!(text, "err\n");
    });
}

#[test]
fn an_exec_passes_on_what_its_children_write_later_and_they_outlive_its_client() {
    story(async |node| {
        let id = running(node).await;
        let process = exec(node, &id, "(sleep 1; echo late) & echo early; exit 3", PIPES).await;
        assert_eq!(finish(process).await, ("early\nlate\n".into(), Ok(3)));

        let child = "while kill -0 $$; do sleep 0.01; done; echo orphan; read </go; seq 100000";
        let script = format!("mkfifo /go; ({child} && touch /lived) &");
        let mut process = exec(node, &id, &script, PIPES).await;
        hear(&mut process, "orphan\n").await;
        node.restart().await;
        node.sh(&id, "echo >/go; until [ -e /lived ]; do sleep 0.01; done").await;
    });
}

#[test]
fn exec_works_over_websocket_with_a_client_that_is_not_ours() {
    story(async |node| {
        use tokio_tungstenite::tungstenite::{Message, client::IntoClientRequest};
        let url = exec_url(node, &running(node).await, "cat; exit 3", PIPES).await;
        let mut request = url.replacen("http", "ws", 1).into_client_request().unwrap();
        request
            .headers_mut()
            .insert("sec-websocket-protocol", "v5.channel.k8s.io".parse().unwrap());
        let stream = tokio::net::TcpStream::connect(request.uri().authority().unwrap().as_str())
            .await
            .unwrap();
        let (mut socket, _) = tokio_tungstenite::client_async(request, stream).await.unwrap();
        for message in [&b"\0hello"[..], b"\xff\0"] {
            socket.send(Message::binary(message)).await.unwrap();
        }
        let mut channels = [const { Vec::<u8>::new() }; 4];
        while let Some(Ok(Message::Binary(bytes))) = socket.next().await {
            channels[usize::from(bytes[0])].extend(&bytes[1..]);
        }
        let status: serde_json::Value = serde_json::from_slice(&channels[3]).unwrap();
        assert_eq!(
            (&*channels[1], &status["details"]["causes"][0]["message"]),
            (&b"hello"[..], &json!("3"))
        );
    });
}

#[test]
pub fn a_terminal_is_sized_resized_and_hung_up() {
    story(async |node| {
        let id = running(node).await;
        let script = "trap 'touch /hung-up; exit' HUP; echo $TERM; for size in '10 70' '20 90'; do until [ \"$(stty size)\" = \"$size\" ]; do sleep 0.01; done; echo $size; done; sleep 999 & wait";
        let mut process = exec(node, &id, script, TERMINAL).await;
        process.resize.as_ref().unwrap()(Size { width: 70, height: 10 });
        hear(&mut process, "xterm\r\n10 70\r\n").await;
        process.resize.as_ref().unwrap()(Size { width: 90, height: 20 });
        hear(&mut process, "20 90\r\n").await;
        drop(process);
        until("the hangup", async || node.sh(&id, "ls /").await.contains("hung-up")).await;
    });
}

#[test]
fn a_gibibyte_crosses_exec_and_port_forward_in_bounded_memory() {
    story(async |node| {
        let (pod, id) = echo_server(node, "127.0.0.1:7").await;
        let before = peak_memory_mib(node.daemon_pid());

        let process = exec(node, &id, "cat", PIPES).await;
        echo_through(process.stdin.unwrap(), process.stdout.unwrap(), 1024).await;
        assert_eq!(process.exit.await, Ok(0));
        let session = forward(node, &pod).await;
        let (output, input) = tokio::io::split(session.open(7).await.unwrap().stream);
        echo_through(input, output, 1024).await;
        assert!(peak_memory_mib(node.daemon_pid()) - before < 32);
    });
}

pub async fn forward(node: &Node, pod: &str) -> PortForward {
    let request = cri::PortForwardRequest { pod_sandbox_id: pod.into(), port: Vec::new() };
    PortForward::connect(&node.runtime().port_forward(request).await.unwrap().into_inner().url)
        .await
        .unwrap()
}

#[test]
pub fn port_forward_finds_a_server_on_ipv6_and_never_one_of_the_host() {
    story(async |node| {
        let (pod, _) = echo_server(node, "[::1]:7").await;
        let session = forward(node, &pod).await;
        let (output, input) = tokio::io::split(session.open(7).await.unwrap().stream);
        echo_through(input, output, 1).await;
        // The registry listens there, on the host's loopback.
        forward(node, &pod).await.open(5000).await.unwrap().outcome.await.unwrap_err();
    });
}

#[test]
pub fn several_clients_attach_and_leave_without_ending_the_input() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let id =
            node.launch(&pod, container("app", "cat").with(|config| config.stdin = true)).await;
        let mut first = attach(node, &id, PIPES).await;
        say(&mut first, "one\n").await;
        hear(&mut first, "one\n").await;
        let mut second = attach(node, &id, PIPES).await;
        say(&mut second, "two\n").await;
        hear(&mut first, "two\n").await;
        drop(first);
        say(&mut second, "three\n").await;
        hear(&mut second, "three\n").await;
        node.try_stop(&id, 0).await.unwrap();
        assert_eq!(finish(second).await, (String::new(), Ok(0)));
        assert_eq!(node.log(&id).await, "one\ntwo\nthree\n");
    });
}

#[test]
pub fn with_stdin_once_the_first_client_ends_the_input_and_gets_the_rest() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let id = node
            .launch(
                &pod,
                container("app", "wc -c")
                    .with(|config| (config.stdin, config.stdin_once) = (true, true)),
            )
            .await;
        let mut client = attach(node, &id, PIPES).await;
        say(&mut client, "12345").await;
        assert_eq!(finish(client).await, ("5\n".into(), Ok(0)));
        assert_eq!(node.exit_of(&id).await.exit_code, 0);
    });
}

#[test]
fn a_containers_terminal_can_be_attached_to_and_is_logged() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let id = node
            .launch(
                &pod,
                container("app", "exec <&- >&- 2>&-; sleep 0.1; exec <>/dev/console >&0; read word; echo \"got $word\"")
                    .with(|config| (config.stdin, config.stdin_once, config.tty) = (true, true, true)),
            )
            .await;
        drop(attach(node, &id, TERMINAL).await);
        let mut client = attach(node, &id, TERMINAL).await;
        say(&mut client, "it\r").await;
        hear(&mut client, "got it\r\n").await;
        node.exit_of(&id).await;
        assert_eq!(node.log(&id).await, "it\ngot it\n");
    });
}

#[test]
fn a_client_that_does_not_read_stalls_neither_the_log_nor_a_stop() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let script = "read go; head -c 100000000 /dev/zero; echo; touch /logged; exec sleep 1000";
        let id =
            node.launch(&pod, container("app", script).with(|config| config.stdin = true)).await;
        let (mut attached, _endless) =
            (attach(node, &id, PIPES).await, exec(node, &id, "yes", PIPES).await);
        say(&mut attached, "\n").await;
        node.sh(&id, "until [ -e /logged ]; do sleep 0.01; done").await;
        node.try_stop(&id, 0).await.unwrap();
        assert!(finish(attached).await.1.unwrap_err().contains("behind"));
    });
}

#[test]
fn an_exec_that_a_crash_cuts_short_is_an_error() {
    story(async |node| {
        let mut process = exec(node, &running(node).await, "echo begun; sleep 999", PIPES).await;
        hear(&mut process, "begun\n").await;
        node.restart().await;
        finish(process).await.1.unwrap_err();
    });
}
