//! Plugins that hang, crash, flood their output or talk nonsense.

use std::fs::{self, File};

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use tokio::task::spawn_blocking;

use crate::node::{GIVES_ADDRESS, Node, assert_mentions, ips, pod};

/// A plugin that hangs, with a child. Both hold the FIFO `alive` open for as long as they live.
fn hanging_node() -> Node {
    let script = "exec 3>alive; (echo started >&3; exec sleep 1000) & wait";
    let node = Node::with_chain("1.1.0", &[("stuck", script)]);
    mkfifo(&node.path("alive"), Mode::S_IRWXU).unwrap();
    node
}

/// Waits for the hanging plugin's child to start. The pipe ends when both have died.
async fn started(node: &Node) -> File {
    let path = node.path("alive");
    let wait = move || {
        let mut pipe = File::open(path).unwrap();
        std::io::Read::read_exact(&mut pipe, &mut [0; 8]).unwrap();
        pipe
    };
    spawn_blocking(wait).await.unwrap()
}

#[tokio::test]
async fn a_hung_plugin_is_killed_with_its_children_at_the_deadline() {
    let node = hanging_node();
    let skip_to_deadline = async {
        let pipe = started(&node).await;
        tokio::time::pause();
        pipe
    };
    let (error, pipe) = tokio::join!(node.failed_add(), skip_to_deadline);
    assert_mentions(error, r#""stuck" failed ADD on network "pods": killed after 180 s"#);
    assert_eq!(std::io::read_to_string(pipe).unwrap(), "");
}

#[tokio::test]
async fn an_abandoned_call_leaves_no_process() {
    let node = hanging_node();
    let pipe = tokio::select! {
        error = node.failed_add() => panic!("the plugin ended: {error}"),
        pipe = started(&node) => pipe,
    };
    assert_eq!(std::io::read_to_string(pipe).unwrap(), "");
}

#[tokio::test(start_paused = true)]
async fn status_gives_up_sooner() {
    assert_mentions(hanging_node().cni.status().await.unwrap_err(), "killed after 3 s");
}

#[tokio::test]
async fn a_child_that_keeps_the_output_open_is_neither_awaited_nor_killed() {
    let script = format!("echo survived >release & {GIVES_ADDRESS}");
    let node = Node::with_chain("1.0.0", &[("first", &script)]);
    mkfifo(&node.path("release"), Mode::S_IRWXU).unwrap();
    assert_eq!(ips(&node.add(pod()).await), ["10.1.0.2"]);
    assert_eq!(fs::read_to_string(node.path("release")).unwrap(), "survived\n");
}

#[tokio::test]
async fn the_input_is_a_file_that_does_not_depend_on_us() {
    let script = format!("readlink /proc/self/fd/0 >stdin; {GIVES_ADDRESS}");
    let node = Node::with_chain("1.0.0", &[("first", &script)]);
    node.add(pod()).await;
    assert_mentions(fs::read_to_string(node.path("stdin")).unwrap(), "memfd:");
}

#[tokio::test]
async fn a_long_log_does_no_harm() {
    let script = format!("head -c 5000000 /dev/zero >/dev/stderr; {GIVES_ADDRESS}");
    let node = Node::with_chain("1.0.0", &[("first", &script)]);
    assert_eq!(ips(&node.add(pod()).await), ["10.1.0.2"]);
}

#[tokio::test]
async fn a_plugin_that_is_being_written_is_waited_for() {
    let node = Node::with_chain("1.0.0", &[("first", GIVES_ADDRESS)]);
    let writer = File::options().append(true).open(node.path("bin/first")).unwrap();
    let (attachment, ()) = tokio::join!(biased; node.add(pod()), async { drop(writer) });
    assert_eq!(ips(&attachment), ["10.1.0.2"]);
}

#[tokio::test]
async fn every_odd_reply_becomes_one_short_line() {
    for (script, cause) in [
        ("yes", "reply is over the limit of 1048576 bytes"),
        ("", "unreadable result"),
        ("echo hello", "\"hello\""),
        ("echo '[]'", "unreadable result"),
        ("echo null", "gave eth0 no IP address"),
        (r#"echo '{"ips": []}'"#, "gave eth0 no IP address"),
        (r#"echo '{"ips": [{"address": "10.1.0/24"}]}'"#, "not an address"),
        (r#"echo '{"ips": [{"address": "10.1.0.2/24", "interface": 0}]}'"#, "no interface 0"),
        ("exit 3", "no message (exit status: 3)"),
        ("kill -KILL $$", "SIGKILL"),
        (r"printf 'panic:\n\tnil \377map\n' >&2; exit 2", "status: 2: panic: nil \u{fffd}map"),
        ("yes é | head -n 100000 >&2; exit 1", "é é"),
    ] {
        let error = Node::with_chain("1.0.0", &[("odd", script)]).failed_add().await;
        assert_mentions(&error, cause);
        assert!(error.chars().count() < 2100 && !error.contains('\n'), "{error}");
    }
}

#[tokio::test]
async fn a_plugin_that_cannot_start_is_named() {
    let node = Node::with_chain("1.0.0", &[("first", "")]);
    node.write("bin/first", "#!/no/such/interpreter\n");
    assert_mentions(node.failed_add().await, "bin/first: No such file");
}
