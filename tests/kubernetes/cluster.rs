//! The cluster as its administrator sees it: kubectl, and a shell on the node.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

/// How long anything may take on an emulated node, unless a story sets a limit of its own.
pub const PATIENCE: Duration = Duration::from_secs(240);

pub const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../vagrant/cluster/cluster");

pub fn cluster(verb: &str) -> Command {
    let mut command = Command::new(SCRIPT);
    command.arg(verb).stdin(Stdio::null());
    command
}

/// The output of a command that must succeed.
pub fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?} failed: {}", text(&output.stderr));
    text(&output.stdout)
}

pub fn with_input(command: &mut Command, input: &str) -> Output {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Runs kubectl with these words.
pub fn kubectl(words: &str) -> String {
    stdout(cluster("kubectl").args(words.split_whitespace()))
}

/// Runs a shell line on the node.
pub fn on_node(line: &str) -> String {
    stdout(cluster("ssh").arg(line))
}

pub fn node() -> Value {
    serde_json::from_str::<Value>(&kubectl("get nodes -o json")).unwrap()["items"][0].take()
}

/// A page of the node's kubelet, through its forwarded port. Its certificate is self-signed.
pub fn from_kubelet(path: &str) -> String {
    let port = &node()["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"];
    kubectl(&format!(
        "get --server https://127.0.0.1:{port} --insecure-skip-tls-verify --raw {path}"
    ))
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

/// Where the cluster keeps its files on the host.
pub fn directory() -> PathBuf {
    let cluster = std::env::var("VM_NAME").unwrap_or("cluster".into());
    format!("{}/../target/cluster/{cluster}", env!("CARGO_MANIFEST_DIR")).into()
}

/// The digest under which the cluster's registry holds an image.
pub fn image_digest(image: &str) -> String {
    let list = std::fs::read_to_string(directory().join("images")).unwrap();
    list.lines().find_map(|line| line.strip_prefix(image)).unwrap().trim().into()
}

/// The node's containers, shims, mounts, cgroups, interfaces and addresses, a line for each.
pub fn census() -> BTreeSet<String> {
    let script = "
        find /var/lib/davit/pods /var/lib/davit/networks /var/lib/davit/containers \
            /run/davit/pods /run/davit/containers -mindepth 1 -maxdepth 1
        findmnt --raw --noheadings --output TARGET | grep -vx /run/netns
        find /sys/fs/cgroup -type d -name '*davit[-_]*' -o -type d -name 'cri-containerd-*' -o -type d -name 'kubepods*-pod*'
        pgrep --list-name davit-
        ip -brief link show type veth | cut -d' ' -f1";
    on_node(script).lines().map(String::from).chain(leases()).collect()
}

/// The addresses that the node's CNI plugin has handed out.
pub fn leases() -> BTreeSet<String> {
    let line = "find /var/lib -maxdepth 4 -path '/var/lib/cni/networks/pods/10.*' -printf '%f\\n'";
    on_node(line).lines().map(String::from).collect()
}

/// Asks until there is an answer. An `Err` says what was seen instead.
pub fn within<T>(limit: Duration, what: &str, mut ask: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + limit;
    loop {
        match ask() {
            Ok(answer) => return answer,
            Err(seen) => assert!(Instant::now() < deadline, "no {what} within {limit:?}: {seen}"),
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

/// Looks until what it sees satisfies `holds`, and returns that.
pub fn until<T: std::fmt::Debug>(
    what: &str,
    mut look: impl FnMut() -> T,
    holds: impl Fn(&T) -> bool,
) -> T {
    within(PATIENCE, what, || {
        let seen = look();
        if holds(&seen) { Ok(seen) } else { Err(format!("{seen:?}")) }
    })
}
