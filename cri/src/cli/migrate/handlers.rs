//! containerd's runtimes as davit's handlers.

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::drop_in::DropIn;
use super::plan::Fate;
use super::setup::Setup;

/// The runtime that containerd has without being told.
const STOCK: &str = "runc";

/// What a handler's table has under containerd's names.
const SAME_KEYS: [&str; 4] = [
    "pod_annotations",
    "container_annotations",
    "privileged_without_host_devices",
    "cgroup_writable",
];

pub fn default_name(setup: &Setup) -> &str {
    setup.text(&["cri", "default_runtime_name"]).unwrap_or(STOCK)
}

/// The program of a runtime that has a shim of its own, as gVisor and Kata do.
fn shim_of(setup: &Setup, name: &str) -> Result<Option<String>> {
    let kind = setup.text(&["cri", "runtimes", name, "runtime_type"]);
    ensure!(kind.is_some() || name == STOCK, "the runtime {name:?} has no runtime_type");
    let is_runc =
        |kind: &str| kind.starts_with("io.containerd.runc.") || kind.ends_with(".v1.linux");
    let Some(kind) = kind.filter(|kind| !is_runc(kind)) else { return Ok(None) };
    let named = setup.text(&["cri", "runtimes", name, "runtime_path"]).filter(|it| !it.is_empty());
    if let Some(path) = named.or(kind.starts_with('/').then_some(kind)) {
        return Ok(Some(path.into()));
    }
    let pods = match name == default_name(setup) {
        true => "PODS WITHOUT A RUNTIMECLASS WOULD RUN WITHOUT IT",
        false => "its pods will be refused",
    };
    let [.., shim, version] = kind.split('.').collect::<Vec<_>>()[..] else {
        bail!("the runtime_type of {name:?} names no shim; {pods}")
    };
    Ok(Some(format!("containerd-shim-{shim}-{version}")))
}

/// Fails for a key that the runtime's handler will not have. `key` is its last word.
pub fn check(setup: &Setup, name: &str, key: &str) -> Result<()> {
    match (shim_of(setup, name)?, key) {
        (None, "runtime_path" | "ConfigPath") => {
            bail!("davit's own shim takes the place of runc's")
        }
        (Some(_), "BinaryName") => bail!("davit gives another shim no option but ConfigPath"),
        _ => Ok(()),
    }
}

/// A runtime that names no program gets davit's own in runc's place.
pub fn carry(setup: &Setup, name: &str, drop_in: &mut DropIn) -> Result<Fate> {
    let option =
        |key| setup.text(&["cri", "runtimes", name, "options", key]).filter(|it| !it.is_empty());
    let mut table = match shim_of(setup, name)? {
        Some(shim) => json!({"kind": "shim-v2", "path": shim}),
        None => json!({"path": option("BinaryName").unwrap_or("davit-runtime")}),
    };
    if let Some(path) = option("ConfigPath").filter(|_| table.get("kind").is_some()) {
        table["config_path"] = path.into();
    }
    let mut is_stock = name == STOCK && table["path"] == "davit-runtime";
    for key in SAME_KEYS {
        if let Some(value) = setup.get(&["cri", "runtimes", name, key]).filter(|it| **it != false) {
            (table[key], is_stock) = (value.clone(), false);
        }
    }
    if is_stock {
        return Ok(Fate::Needless("davit's own runtime takes runc's place".into()));
    }
    let fate = drop_in.set(&["handlers", name], table)?;
    if name != default_name(setup) {
        return Ok(fate);
    }
    Ok(fate.and(drop_in.set(&["default_handler"], name.into())?))
}
