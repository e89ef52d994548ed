//! A throwaway CNI installation, whose plugins are shell scripts that record their calls.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use davit_cni::{Attachment, Cni, Pod};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A script that gives the pod an address.
pub const GIVES_ADDRESS: &str = r#"echo '{"ips": [{"address": "10.1.0.2/24"}]}'"#;

const RECORDER: &str = r#"#!/bin/sh
cd "$(dirname "$0")/.."
printf '{"call": "%s %s", "id": "%s", "netns": "%s", "ifname": "%s", "args": "%s", "path": "%s", "input": %s}\n' \
    "$CNI_COMMAND" "${0##*/}" "$CNI_CONTAINERID" "$CNI_NETNS" "$CNI_IFNAME" "$CNI_ARGS" "$CNI_PATH" "$(cat)" >>calls
"#;

pub struct Node {
    dir: TempDir,
    pub cni: Cni,
}

impl Node {
    pub fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let bin_dirs = vec![dir.path().join("bin"), "/opt/cni/bin".into(), "/usr/lib/cni".into()];
        Self { cni: Cni::new(dir.path().join("net.d"), bin_dirs), dir }
    }

    /// A node whose network is a chain of these scripts.
    pub fn with_chain(version: &str, scripts: &[(&str, &str)]) -> Self {
        let node = Self::new();
        scripts.iter().for_each(|(name, script)| node.install(name, script));
        node.configure(version, scripts.iter().map(|(name, _)| json!({ "type": name })).collect());
        node
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl ToString) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text.to_string()).unwrap();
    }

    pub fn configure(&self, version: &str, plugins: Value) {
        let list = json!({ "cniVersion": version, "name": "pods", "plugins": plugins });
        self.write("net.d/10-pods.conflist", list);
    }

    /// Installs a plugin. It runs in the node's directory.
    pub fn install(&self, name: &str, script: &str) {
        let name = format!("bin/{name}");
        self.write(&name, format!("{RECORDER}{script}\n"));
        fs::set_permissions(self.path(&name), PermissionsExt::from_mode(0o755)).unwrap();
    }

    pub fn plan(&self, pod: Pod) -> Attachment {
        self.cni.network().unwrap().attachment(pod).unwrap()
    }

    /// Adds a pod, and returns its attachment as read back from storage.
    pub async fn add(&self, pod: Pod) -> Attachment {
        let mut attachment = self.plan(pod);
        self.cni.add(&mut attachment).await.unwrap();
        let stored = serde_json::from_str(&serde_json::to_string(&attachment).unwrap()).unwrap();
        assert_eq!(attachment, stored);
        stored
    }

    /// Tries to add a pod, and returns the error's message.
    pub async fn failed_add(&self) -> String {
        let mut attachment = self.plan(pod());
        let error = self.cni.add(&mut attachment).await.unwrap_err();
        assert!(!attachment.is_complete());
        error.to_string()
    }

    /// What the scripts have been given, in order.
    pub fn calls(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.path("calls")).unwrap_or_default();
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The calls so far, as in "ADD first".
    pub fn order(&self) -> Vec<String> {
        self.calls().iter().map(|call| call["call"].as_str().unwrap().into()).collect()
    }
}

pub fn pod() -> Pod {
    Pod {
        id: "abc123".into(),
        name: "web".into(),
        namespace: "shop".into(),
        uid: "u-1".into(),
        netns: "/run/netns/abc123".into(),
        ..Pod::default()
    }
}

pub fn ips(attachment: &Attachment) -> Vec<String> {
    attachment.ips().iter().map(ToString::to_string).collect()
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
