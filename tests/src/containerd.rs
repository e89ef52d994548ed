//! containerd 2 from PATH, set up as a node's davit is, so that a test can be checked against it.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::image::Image;
use crate::isolation::scratch;
use crate::nri;
use crate::process::{on_path, shell};
use crate::registry::Registry;

pub const PAUSE: &str = "docker.io/library/pause:latest";

/// Whether `CRI_RUNTIME=containerd` asks for the stories to run on it.
pub fn is_chosen() -> bool {
    match std::env::var("CRI_RUNTIME").as_deref() {
        Ok("containerd") => true,
        Ok("davit") | Err(_) => false,
        Ok(other) => panic!("CRI_RUNTIME is {other:?}, and neither davit nor containerd"),
    }
}

/// Its major and minor version.
pub fn version() -> (u32, u32) {
    let line = shell("containerd --version");
    let version = line.split(' ').nth(2).unwrap().trim_start_matches('v');
    let mut numbers = version.split('.').map(|number| number.parse().unwrap());
    (numbers.next().unwrap(), numbers.next().unwrap())
}

/// What containerd needs of a node, and leaves on it.
pub struct Installation;

impl Installation {
    pub async fn new(registry: &Registry) -> Self {
        // It keeps CNI's results there, whatever its configuration says.
        shell("mount -t tmpfs lib /var/lib");
        // A pod's user namespace must be able to reach its root.
        shell(&format!("chmod 711 {}", scratch().display()));
        let pause = Image::busybox().with("Cmd", json!(["/bin/sleep", "2000000"]));
        registry.push("library/pause:latest", &pause).await;
        Self
    }
}

impl Drop for Installation {
    fn drop(&mut self) {
        shell("umount --lazy /var/lib; rmdir /sys/fs/cgroup/k8s.io 2>/dev/null || true");
    }
}

/// The command that starts it. `settings` are lines of davit's `config.toml`, and it panics on a
/// key that it cannot translate.
pub fn command(root: &Path, socket: &str, settings: &str) -> Command {
    let program = on_path("containerd").expect("containerd is not on PATH: see `make parity`");
    let (dir, runc) = (scratch(), on_path("runc").expect("runc is not on PATH"));
    let mut runtime = json!({
        // davit finds out by itself that it may not lower a score.
        "restrict_oom_score_adj": shell("choom -n -1000 true 2>/dev/null || printf refused") == "refused",
        "disable_hugetlb_controller": false,
        "cdi_spec_dirs": [dir.join("cdi")],
        "cni": {"bin_dirs": [dir.join("plugins"), "/usr/lib/cni"], "conf_dir": dir.join("net.d")},
        "containerd": {"runtimes": {"runc": handler("runc", &json!(runc))}},
    });
    // Left to itself, it would run the plugins in the host's /opt/nri.
    let mut nri = json!({"plugin_path": nri::PLUGIN_DIR, "plugin_config_path": nri::CONFIG_DIR});
    let settings: serde_json::Map<String, Value> = toml::from_str(settings).unwrap();
    for (key, value) in settings {
        match key.as_str() {
            "default_handler" => runtime["containerd"]["default_runtime_name"] = value,
            "handlers" => value.as_object().unwrap().iter().for_each(|(name, one)| {
                runtime["containerd"]["runtimes"][name] = handler(name, one);
            }),
            "device_ownership_from_security_context" | "max_container_log_line_size" => {
                runtime[key] = value;
            }
            "nri_socket" => nri["socket_path"] = value,
            "nri_plugin_dir" => nri["plugin_path"] = value,
            "nri_plugin_config_dir" => nri["plugin_config_path"] = value,
            "nri_registration_timeout_ms" | "nri_request_timeout_ms" => {
                let key = key.replace("nri", "plugin").replace("_ms", "");
                nri[key] = format!("{value}ms").into();
            }
            _ => panic!("the setting {key} has no counterpart in containerd"),
        }
    }
    let images = json!({
        "pinned_images": {"sandbox": PAUSE},
        "registry": {"config_path": dir.join("certs.d")},
    });
    let config = json!({
        "version": 3,
        "root": root,
        "state": "/run/containerd",
        "imports": [],
        // It would make /opt/containerd on the host.
        "disabled_plugins": ["io.containerd.internal.v1.opt"],
        "grpc": {"address": socket},
        "plugins": {
            "io.containerd.cri.v1.runtime": runtime,
            "io.containerd.cri.v1.images": images,
            "io.containerd.nri.v1.nri": nri,
        },
    });
    std::fs::write(dir.join("containerd.toml"), toml::to_string(&config).unwrap()).unwrap();
    let mut command = Command::new(program);
    command.arg("--config").arg(dir.join("containerd.toml"));
    command
}

/// An entry of davit's `[handlers]`. Its other keys have the same names in both.
fn handler(name: &str, settings: &Value) -> Value {
    let mut table = settings.as_object().cloned().unwrap_or_default();
    let program = table.remove("path").unwrap_or(settings.clone());
    let mut program = program.as_str().unwrap();
    if let Some(kind) = table.remove("kind") {
        assert_eq!(kind, "shim-v2", "containerd runs gVisor only through a shim");
        table.insert("runtime_path".into(), std::mem::replace(&mut program, "runc").into());
    }
    if let Some(path) = table.remove("config_path") {
        table.insert("runtime_type".into(), "io.containerd.runsc.v1".into());
        table.insert("options".into(), json!({"ConfigPath": path}));
        return table.into();
    }
    let program = without_pause_weight(name, program);
    let systemd = davit_linux::systemd::is_running();
    table.insert("runtime_type".into(), "io.containerd.runc.v2".into());
    table.insert("options".into(), json!({"BinaryName": program, "SystemdCgroup": systemd}));
    table.into()
}

/// A pause container gets a CPU weight, which runc refuses on a host without that controller. This
/// wrapper takes it out of the bundle in which the shim runs, which is that container's.
fn without_pause_weight(name: &str, program: &str) -> PathBuf {
    let controllers = shell("cat /sys/fs/cgroup/cgroup.controllers");
    if controllers.split_whitespace().any(|controller| controller == "cpu") {
        return program.into();
    }
    let script = format!(
        r#"#!/bin/sh
        case " $* " in *" create "*) sed -i 's/"cpu":{{"shares":2}}/"cpu":{{}}/' config.json; esac
        exec '{program}' "$@""#
    );
    let path = scratch().join(format!("{name}-for-containerd"));
    davit_linux::file::replace(&path, script.as_bytes(), 0o755).unwrap();
    path
}
