//! `spec`: a `config.json` to start from, with the settings that runc's has.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::state::OCI_VERSION;

pub fn spec(bundle: &Path, rootless: bool) -> Result<()> {
    let path = bundle.join("config.json");
    let file = std::fs::File::create_new(&path);
    let mut file = file.with_context(|| format!("create {}", path.display()))?;
    let mut config = example();
    if rootless {
        make_rootless(&mut config);
    }
    Ok(writeln!(file, "{config:#}")?)
}

/// Maps root to the user, and leaves out what needs more: a network, other groups, a cgroup.
fn make_rootless(config: &mut Value) {
    let linux = &mut config["linux"];
    linux["namespaces"] =
        json!(["pid", "ipc", "uts", "mount", "cgroup", "user"].map(|kind| json!({"type": kind})));
    linux["resources"] = json!({});
    linux["uidMappings"] =
        json!([{"containerID": 0, "hostID": rustix::process::geteuid().as_raw(), "size": 1}]);
    linux["gidMappings"] =
        json!([{"containerID": 0, "hostID": rustix::process::getegid().as_raw(), "size": 1}]);
    for mount in config["mounts"].as_array_mut().into_iter().flatten() {
        if mount["type"] == "sysfs" {
            *mount = json!({"destination": "/sys", "type": "none", "source": "/sys", "options": ["rbind", "nosuid", "noexec", "nodev", "ro"]});
        }
        mount
            .get_mut("options")
            .and_then(Value::as_array_mut)
            .into_iter()
            .for_each(|options| options.retain(|option| option != "gid=5"));
    }
}

fn example() -> Value {
    let words = |text: &str| json!(text.split_whitespace().collect::<Vec<_>>());
    let mount = |destination, kind, source, options| json!({"destination": destination, "type": kind, "source": source, "options": words(options)});
    let capabilities = words("CAP_AUDIT_WRITE CAP_KILL CAP_NET_BIND_SERVICE");
    let namespaces =
        ["pid", "network", "ipc", "uts", "mount", "cgroup"].map(|kind| json!({"type": kind}));
    json!({
        "ociVersion": OCI_VERSION,
        "process": {
            "terminal": true,
            "user": {"uid": 0, "gid": 0},
            "args": ["sh"],
            "env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "TERM=xterm"],
            "cwd": "/",
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "rlimits": [{"type": "RLIMIT_NOFILE", "hard": 1024, "soft": 1024}],
            "noNewPrivileges": true,
        },
        "root": {"path": "rootfs", "readonly": true},
        "hostname": "davit",
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            mount("/dev", "tmpfs", "tmpfs", "nosuid strictatime mode=755 size=65536k"),
            mount("/dev/pts", "devpts", "devpts", "nosuid noexec newinstance ptmxmode=0666 mode=0620 gid=5"),
            mount("/dev/shm", "tmpfs", "shm", "nosuid noexec nodev mode=1777 size=65536k"),
            mount("/dev/mqueue", "mqueue", "mqueue", "nosuid noexec nodev"),
            mount("/sys", "sysfs", "sysfs", "nosuid noexec nodev ro"),
            mount("/sys/fs/cgroup", "cgroup", "cgroup", "nosuid noexec nodev relatime ro"),
        ],
        "linux": {
            "resources": {"devices": [{"allow": false, "access": "rwm"}]},
            "namespaces": namespaces,
            "maskedPaths": words(
                "/proc/acpi /proc/asound /proc/kcore /proc/keys /proc/latency_stats /proc/timer_list
                 /proc/timer_stats /proc/sched_debug /proc/scsi /sys/firmware /sys/devices/virtual/powercap"
            ),
            "readonlyPaths": words("/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger"),
        },
    })
}
