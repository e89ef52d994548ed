//! NRI plugins, as docs/nri.md describes them.

mod adjustments;
mod devices;
mod events;
mod installed;
mod joining;
mod misbehaviour;
mod ownership;
mod resources;
mod samples;
mod starts;
mod validation;
mod watching;

use davit_proto::nri::{self, Event};
use davit_tests::isolation::Host;
use davit_tests::nri::{Plugin, Reply, SOCKET, connect, settings, update};
use serde_json::Value;
use tonic::Status;

use crate::prelude::*;

/// A story on a node that serves plugins.
pub fn story(body: impl AsyncFnOnce(&mut Node)) {
    story_with("", body);
}

/// The same, with further settings.
fn story_with(more: &str, body: impl AsyncFnOnce(&mut Node)) {
    node::story_with(Host::usual(), &(settings(SOCKET) + more), body);
}

/// The same, on a node that soon gives up on a plugin. Only the emulated VM runs under systemd.
fn impatient_story(body: impl AsyncFnOnce(&mut Node)) {
    let timeout = if Host::usual() == Host::Systemd { "5000" } else { "1000" };
    let usual = davit_tests::PATIENCE.as_millis().to_string();
    node::story_with(Host::usual(), &settings(SOCKET).replace(&usual, timeout), body);
}

pub async fn join(name: &str) -> Plugin {
    Plugin::named(name).join().await
}

/// A container that has each of these plugins ask for an adjustment: `{"10-a": {"env": ["A=1"]}}`.
pub fn adjusted(config: cri::ContainerConfig, wishes: Value) -> cri::ContainerConfig {
    let wishes = wishes.as_object().unwrap().iter();
    let wishes = wishes.map(|(plugin, wish)| (plugin.clone(), wish.to_string()));
    config.with(|config| config.annotations.extend(wishes))
}

fn annotated(name: &str, annotations: &[(&str, &str)]) -> cri::PodSandboxConfig {
    let annotations = annotations.iter().map(|(key, value)| ((*key).into(), (*value).into()));
    host_pod(name).with(|config| config.annotations = annotations.collect())
}

/// Checks that a call failed, with all these names in its message. Case and underscores aside, a
/// field has the same name in NRI's messages, in its list of owners and in the OCI configuration.
#[track_caller]
fn assert_names<T: std::fmt::Debug>(result: Result<T, Status>, names: &[&str]) {
    let plain = |text: &str| text.to_lowercase().replace('_', "");
    let status = result.expect_err(&format!("expected a refusal that names {names:?}"));
    let is_named = |name: &&str| plain(status.message()).contains(&plain(name));
    assert!(names.iter().all(is_named), "expected {names:?} in {status:?}");
}

pub async fn try_update(
    node: &Node,
    id: &str,
    linux: cri::LinuxContainerResources,
) -> Result<(), Status> {
    let (container_id, linux) = (id.into(), Some(linux));
    let request =
        cri::UpdateContainerResourcesRequest { container_id, linux, ..Default::default() };
    node.runtime().update_container_resources(request).await.map(drop)
}

async fn try_update_pod(node: &Node, id: &str) -> Result<(), Status> {
    let shares =
        |cpu_shares| Some(cri::LinuxContainerResources { cpu_shares, ..Default::default() });
    let request = cri::UpdatePodSandboxResourcesRequest {
        pod_sandbox_id: id.into(),
        overhead: shares(10),
        resources: shares(200),
    };
    node.runtime().update_pod_sandbox_resources(request).await.map(drop)
}

/// A limit that every host has, as the kubelet would ask for it.
fn depth(limit: u32) -> cri::LinuxContainerResources {
    let unified = [("cgroup.max.depth".into(), limit.to_string())].into();
    cri::LinuxContainerResources { unified, ..Default::default() }
}

/// Another such limit, on the number of cgroups beneath the container's.
const CHILDREN: &str = "cgroup.max.descendants";

/// That limit, as a plugin asks for it.
fn children(count: u64) -> Value {
    json!({"unified": {CHILDREN: count.to_string()}})
}

/// That limit, as the container sees it.
async fn children_of(node: &Node, id: &str) -> String {
    node.sh(id, &format!("cat /sys/fs/cgroup/{CHILDREN}")).await.trim().into()
}

/// Writes the CDI device `vendor.test/card=NAME`.
fn specify(name: &str, edits: Value) {
    let devices = json!([{"name": name, "containerEdits": edits}]);
    let file = json!({"cdiVersion": "1.1.0", "kind": "vendor.test/card", "devices": devices});
    std::fs::create_dir_all(scratch().join("cdi")).unwrap();
    std::fs::write(scratch().join(format!("cdi/{name}.json")), file.to_string()).unwrap();
}

/// A hook that runs a script on the host.
fn hook(script: &str) -> Value {
    let script = format!("cd {}; {script}", scratch().display());
    json!({"path": "/bin/sh", "args": ["sh", "-ec", script]})
}

fn note(name: &str) -> String {
    std::fs::read_to_string(scratch().join(name)).unwrap_or_default()
}

/// Waits for a line of the daemon's log that has all these words.
async fn logged(words: &[&str]) {
    let has_all = |line: &str| words.iter().all(|word| line.contains(word));
    until(&format!("{words:?} in the log"), async || node::daemon_log().lines().any(has_all)).await;
}

/// The lines of `davit doctor`'s check `nri`, with their verdicts.
fn diagnosis() -> String {
    let report = davit_tests::operator::attempt(crate::operator::DOCTOR).1;
    let mut is_ours = false;
    let lines = report.lines().filter(|line| {
        if !line.starts_with(' ') {
            is_ours = line.split_whitespace().nth(1) == Some("nri");
        }
        is_ours
    });
    lines.collect::<Vec<_>>().join("\n")
}
