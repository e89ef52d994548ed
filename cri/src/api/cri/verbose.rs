//! The verbose statuses, which `crictl info` and `inspect` show.
//!
//! The CRI leaves their contents open, but Falco, Multus and people's jq recipes read containerd's
//! keys. So those come first, spelt as Go spells them, and ours beside them.

use std::collections::BTreeMap;

use anyhow::Result;
use davit_image::{Configuration, Image};
use serde_json::{Map, Value, json};
use tokio::sync::Semaphore;

use crate::config::{CgroupDriver, Config, HandlerSettings, OWN_HANDLER};
use crate::fault::is_shortage;
use crate::node::{Container, Node, Pod};
use crate::sandbox::Offer;
use crate::task;

pub const SNAPSHOTTER: &str = "overlayfs";
pub const RUNTIME_TYPE: &str = "davit";

/// Each value is JSON.
pub type Info = BTreeMap<String, String>;

/// crictl unfolds the value called `info`.
pub fn info(verbose: bool, value: impl FnOnce() -> Value) -> Info {
    verbose.then(|| ("info".into(), value().to_string())).into_iter().collect()
}

/// As [`info`], for a value that is read from files. One is made at a time, since a tree of JSON
/// takes many times the room of its text.
pub async fn read(
    verbose: bool,
    value: impl FnOnce() -> Result<Value> + Send + 'static,
) -> Result<Info> {
    static TURN: Semaphore = Semaphore::const_new(1);
    if !verbose {
        return Ok(Info::new());
    }
    let turn = TURN.acquire().await?;
    task::blocking(move || (value().map(|value| info(true, || value)), turn).0).await
}

pub fn node(config: &Config, network_problem: Option<&str>, offers: &[Offer<'_>]) -> Info {
    let runtime = |handler: &HandlerSettings| {
        let systemd = config.cgroup_driver == CgroupDriver::Systemd;
        json!({
            "runtimeType": RUNTIME_TYPE,
            "options": {"BinaryName": program(handler), "SystemdCgroup": systemd},
            "PodAnnotations": handler.pod_annotations,
            "ContainerAnnotations": handler.container_annotations,
            "privileged_without_host_devices": handler.privileged_without_host_devices,
            "cgroupWritable": handler.cgroup_writable,
        })
    };
    let mut runtimes = Map::from_iter([(OWN_HANDLER.into(), runtime(&HandlerSettings::default()))]);
    runtimes.extend(config.handlers.iter().map(|(name, one)| (name.clone(), runtime(one))));
    let mut all = json!(config);
    all["containerd"] = json!({"defaultRuntimeName": config.default_handler, "runtimes": runtimes});
    all["cni"] = json!({"binDirs": config.cni_bin_dirs, "confDir": config.cni_conf_dir});
    all["cdiSpecDirs"] = json!(config.cdi_dirs);
    all["maxContainerLogLineSize"] = json!(config.max_container_log_line_size);
    let network = network_problem.unwrap_or("OK").into();
    let mut info =
        Info::from([("config".into(), all.to_string()), ("lastCNILoadStatus".into(), network)]);
    let limited = offers.iter().filter(|offer| !offer.name.is_empty() && !offer.lacks.is_empty());
    let lacks = Map::from_iter(limited.map(|offer| (offer.name.into(), json!(offer.lacks))));
    info.extend((!lacks.is_empty()).then(|| ("handlersLack".into(), json!(lacks).to_string())));
    info
}

pub fn pod(node: &Node, pod: &Pod) -> Value {
    let (details, config, network) =
        (pod.sandbox.details(), &pod.request.config, pod.link.namespace());
    let (attachment, metadata) = (attachment(pod), sandbox_metadata(pod));
    let mut info = json!({
        "pid": details.pid.filter(|_| pod.is_ready()).unwrap_or(0),
        "processStatus": if pod.is_ready() { "running" } else { "deleted" },
        "netNamespaceClosed": network.is_some_and(|pin| !pin.exists()),
        "runtimeType": RUNTIME_TYPE,
        "runtimeOptions": runtime_options(node, pod),
        "config": config,
        "runtimeSpec": sandbox_spec(pod),
        "cniResult": metadata["Metadata"]["CNIResult"],
        "sandboxMetadata": metadata,
        "netNamespace": network,
        "cgroup": details.cgroup,
        "directory": details.directory,
        "cni": attachment,
    });
    if let Some(size) = pod.resized() {
        info["overhead"] = json!({"linux": size.overhead});
        info["resources"] = json!({"linux": size.resources});
    }
    info
}

fn attachment(pod: &Pod) -> Option<Value> {
    serde_json::from_slice(&pod.link.added()).ok()
}

/// What containerd's CRI records of a pod.
pub fn sandbox_metadata(pod: &Pod) -> Value {
    let (request, config) = (&pod.request, &pod.request.config);
    let result = attachment(pod).map(|attachment| cni_result(&attachment["result"]["fields"]));
    let (ips, names) = (pod.link.ips(), &request.metadata);
    let metadata = json!({
        "ID": &*pod.id,
        "Name": format!("{}_{}_{}_{}", names.name, names.namespace, names.uid, names.attempt),
        "Config": config,
        "NetNSPath": pod.link.namespace_as_plugins_know_it().unwrap_or_default(),
        "IP": ips.first().map_or("", |ip| ip),
        "AdditionalIPs": ips.get(1..).filter(|others| !others.is_empty()),
        "RuntimeHandler": request.asked_handler(),
        "CNIResult": result,
        "ProcessLabel": "",
    });
    json!({"Version": "v1", "Metadata": metadata})
}

/// What a pause container's configuration would say of the pod.
pub fn sandbox_spec(pod: &Pod) -> Value {
    let config = &pod.request.config;
    let linux = config.linux.clone().unwrap_or_default();
    let (namespaces, cgroup) = pod.sandbox.as_spec();
    json!({
        "hostname": config.hostname,
        "annotations": pod.oci_annotations(),
        "linux": {"namespaces": namespaces, "cgroupsPath": cgroup, "sysctl": linux.sysctls},
    })
}

/// ADD's result, arranged by interface as containerd's CNI library does.
fn cni_result(result: &Value) -> Value {
    let list = |key| result[key].as_array().cloned().unwrap_or_default();
    let (links, mut interfaces) = (list("interfaces"), json!({"eth0": {}}));
    let name = |link: &Value| link["name"].as_str().unwrap_or_default().to_owned();
    for link in &links {
        let field = |key| link[key].as_str().unwrap_or_default();
        interfaces[name(link)] = json!({"Mac": field("mac"), "Sandbox": field("sandbox")});
    }
    for ip in list("ips") {
        let link =
            ip["interface"].as_u64().and_then(|index| links.get(usize::try_from(index).ok()?));
        let address = ip["address"].as_str().and_then(|address| address.split('/').next());
        let entry = json!({"IP": address, "Gateway": ip["gateway"].as_str().unwrap_or_default()});
        match &mut interfaces[link.map_or("eth0".into(), name)]["IPConfigs"] {
            Value::Array(entries) => entries.push(entry),
            none => *none = json!([entry]),
        }
    }
    json!({"Interfaces": interfaces, "DNS": [result["dns"]], "Routes": result["routes"]})
}

pub fn container(node: &Node, container: &Container, dropped: u64) -> Result<Value> {
    let details = container.task.details(container.state().running());
    let spec = match container.task.spec::<Value>() {
        Err(error) if is_shortage(&error) => return Err(error),
        // A reboot erases the bundle.
        spec => spec.ok(),
    };
    Ok(json!({
        "sandboxID": &*container.pod.id,
        "pid": details.pid.unwrap_or(0),
        "removing": false,
        "snapshotKey": &*container.id,
        "snapshotter": SNAPSHOTTER,
        "runtimeType": RUNTIME_TYPE,
        "runtimeOptions": runtime_options(node, &container.pod),
        "config": container.config()?,
        "runtimeSpec": spec,
        "bundle": details.directory,
        "droppedLogBytes": dropped,
    }))
}

fn runtime_options(node: &Node, pod: &Pod) -> Value {
    json!({
        "binary_name": node.sandboxes.settings(&pod.request).ok().map(program),
        "systemd_cgroup": node.config().cgroup_driver == CgroupDriver::Systemd,
    })
}

fn program(handler: &HandlerSettings) -> &std::path::Path {
    handler.foreign_program().unwrap_or("davit-runtime".as_ref())
}

/// Of an image that an earlier release stored, only the part that runs a container is known.
pub fn image(whole: Option<Configuration>, image: &Image) -> Value {
    let (spec, chain_id) = match whole {
        Some(whole) => (whole.document, whole.chain_id),
        None => (json!({"config": &*image.config}), None),
    };
    json!({"chainID": chain_id, "imageSpec": spec, "config": &*image.config})
}
