//! `spec`: a `config.json` to start from, with the settings that runc's has.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

const EXAMPLE: &str = include_str!("spec.json");

pub fn spec(bundle: &Path, rootless: bool) -> Result<()> {
    let path = bundle.join("config.json");
    let file = std::fs::File::create_new(&path);
    let mut file = file.with_context(|| format!("create {}", path.display()))?;
    if !rootless {
        return Ok(file.write_all(EXAMPLE.as_bytes())?);
    }
    let mut config = serde_json::from_slice(EXAMPLE.as_bytes())?;
    make_rootless(&mut config);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example_is_of_the_version_that_is_implemented() {
        assert_eq!(EXAMPLE.parse::<Value>().unwrap()["ociVersion"], crate::state::OCI_VERSION);
    }
}
