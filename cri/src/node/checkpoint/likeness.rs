//! What a restore cannot change. A request that differs in any of it is refused by name, since
//! the processes would go on as they were, and not as it asks.
//!
//! These are checks for an honest checkpoint. The runtime confines one that lies.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use davit_proto::cri::{ContainerConfig, NamespaceMode};
use serde_json::Value;

use crate::fault::{fault, require};
use crate::request::{PidMode, PodRequest};
use crate::spec::{self, Spec};
use crate::storage::checkpoint::Traits;

/// The words for each trait, and its place in `config.json`.
const TRAITS: [(&str, &str); 8] = [
    ("its command", "/process/args"),
    ("its working directory", "/process/cwd"),
    ("its user", "/process/user"),
    ("its terminal", "/process/terminal"),
    ("whether its root is read-only", "/root/readonly"),
    ("its masked paths", "/linux/maskedPaths"),
    ("its read-only paths", "/linux/readonlyPaths"),
    ("its devices", "/linux/devices"),
];

pub fn require_restorable(pod: &PodRequest) -> Result<()> {
    let isolation = pod.isolation;
    require!(
        isolation.user.is_none(),
        Unimplemented,
        "a pod with a user namespace cannot be restored"
    );
    require!(
        isolation.pid != PidMode::Host,
        Unimplemented,
        "a pod in the host's PID namespace cannot be restored"
    );
    Ok(())
}

pub fn require_own_processes(config: &ContainerConfig) -> Result<()> {
    let options = || config.linux.as_ref()?.security_context.as_ref()?.namespace_options.as_ref();
    require!(
        options().is_none_or(|options| options.pid() != NamespaceMode::Target),
        Unimplemented,
        "a container in another's PID namespace cannot be restored"
    );
    Ok(())
}

pub fn traits(spec: &Spec) -> Result<Traits> {
    let spec = spec::to_value(spec)?;
    let list = |place| spec.pointer(place).and_then(Value::as_array).into_iter().flatten();
    let mut traits = Traits::new();
    for (words, place) in TRAITS {
        traits.extend(spec.pointer(place).map(|value| (words.into(), value.to_string())));
    }
    for mount in list("/mounts") {
        let options = mount["options"].as_array().into_iter().flatten();
        let mode = options.rev().find(|it| *it == "ro" || *it == "rro" || *it == "rw");
        let mode = if mode.is_some_and(|mode| mode != "rw") { "read-only" } else { "writable" };
        let kind = mount["type"].as_str().unwrap_or("bind");
        traits.insert(format!("the mount at {}", mount["destination"]), format!("a {mode} {kind}"));
    }
    for namespace in list("/linux/namespaces") {
        let whose = if namespace["path"].is_string() { "the pod's" } else { "its own" };
        traits.insert(format!("its {} namespace", namespace["type"]), whose.into());
    }
    Ok(traits)
}

pub fn compare(asked: &Traits, saved: &Traits) -> Result<()> {
    let Some(what) = first_difference(asked, saved) else { return Ok(()) };
    let [asked, saved] =
        [asked, saved].map(|traits| traits.get(what).map_or("none", String::as_str));
    Err(fault!(
        FailedPrecondition,
        "the request differs from the checkpoint in {what}: it asks for {asked:.300}, and that has {saved:.300}"
    ))
}

/// What the spec does not tell. No value is shown, since it may be a secret.
pub fn compare_requests(asked: &ContainerConfig, saved: &ContainerConfig) -> Result<()> {
    let variables = |config: &ContainerConfig| {
        BTreeMap::from_iter(config.envs.iter().map(|one| (one.key.clone(), one.value.clone())))
    };
    if let Some(name) = first_difference(&variables(asked), &variables(saved)) {
        let what = format!("the environment variable {name:?}");
        return Err(fault!(
            FailedPrecondition,
            "the request differs from the checkpoint in {what}"
        ));
    }
    require!(
        asked.stdin == saved.stdin,
        FailedPrecondition,
        "the request differs from the checkpoint in whether the container has a standard input"
    );
    Ok(())
}

fn first_difference<'a, V: PartialEq>(
    one: &'a BTreeMap<String, V>,
    other: &'a BTreeMap<String, V>,
) -> Option<&'a String> {
    let keys = BTreeSet::from_iter(one.keys().chain(other.keys()));
    keys.into_iter().find(|key| one.get(*key) != other.get(*key))
}
