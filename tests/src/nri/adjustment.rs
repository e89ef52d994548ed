//! What a plugin asks for, written as JSON under the names of the OCI configuration.

use davit_proto::nri::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Variables are `NAME=value` or `-NAME`, and `cdi` is a list of names.
pub fn adjustment(wishes: &Value) -> ContainerAdjustment {
    let (mut all, mut linux) =
        (ContainerAdjustment::default(), LinuxContainerAdjustment::default());
    for (key, value) in wishes.as_object().unwrap() {
        let texts = || part::<Vec<String>>(value).into_iter();
        let name = |key: &str| value[key].as_str().unwrap();
        let number = |key: &str| value[key].as_i64().unwrap() as i32;
        match key.as_str() {
            "annotations" => all.annotations = part(value),
            "args" => all.args = part(value),
            "cdi" => all.cdi_devices = texts().map(|name| CdiDevice { name }).collect(),
            "env" => all.env = texts().map(variable).collect(),
            "hooks" => all.hooks = part(value),
            "mounts" => all.mounts = part(value),
            "rlimits" => all.rlimits = part(value),
            "cgroupsPath" => linux.cgroups_path = part(value),
            "devices" => linux.devices = part(value),
            "intelRdt" => linux.rdt = part(value),
            "namespaces" => linux.namespaces = part(value),
            "netDevices" => linux.net_devices = part(value),
            "oomScoreAdj" => linux.oom_score_adj = part(value),
            "resources" => linux.resources = part(value),
            "seccomp" => linux.seccomp_policy = part(value),
            "sysctl" => linux.sysctl = part(value),
            "ioPriority" => {
                let class = IoPrioClass::from_str_name(name("class")).unwrap().into();
                linux.io_priority = Some(LinuxIoPriority { class, priority: number("priority") });
            }
            "memoryPolicy" => {
                let policy = linux.memory_policy.insert(Default::default());
                policy.set_mode(MpolMode::from_str_name(name("mode")).unwrap());
                policy.push_flags(MpolFlag::from_str_name(name("flag")).unwrap());
                policy.nodes = name("nodes").into();
            }
            "scheduler" => {
                let scheduler = linux.scheduler.insert(Default::default());
                scheduler.set_policy(LinuxSchedulerPolicy::from_str_name(name("policy")).unwrap());
                scheduler.nice = number("nice");
            }
            _ => panic!("a plugin cannot adjust {key}"),
        }
    }
    all.linux = Some(linux).filter(|linux| *linux != Default::default());
    all
}

/// A change to a container's resources.
pub fn update(id: &str, resources: Value) -> ContainerUpdate {
    let linux = Some(LinuxContainerUpdate { resources: part(&resources) });
    ContainerUpdate { container_id: id.into(), linux, ignore_failure: false }
}

fn variable(text: String) -> KeyValue {
    let (key, value) = text.split_once('=').unwrap_or((&text, ""));
    KeyValue { key: key.into(), value: value.into() }
}

/// The messages pass over keys that they do not know, and a test would then ask for nothing.
fn part<T: Serialize + DeserializeOwned>(value: &Value) -> T {
    let message = T::deserialize(value).unwrap();
    let kept = serde_json::to_value(&message).unwrap();
    assert!(covers(&kept, value), "{value} has become {kept}");
    message
}

fn covers(whole: &Value, part: &Value) -> bool {
    match part {
        Value::Object(fields) => fields.iter().all(|(key, value)| covers(&whole[key], value)),
        Value::Array(items) => {
            (0..).zip(items).all(|(at, item): (usize, _)| covers(&whole[at], item))
        }
        _ => whole == part,
    }
}
