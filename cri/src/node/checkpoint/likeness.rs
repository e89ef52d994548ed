//! What a restore cannot change. A request that differs in any of it is refused by name, since
//! the processes would go on as they were, and not as it asks.
//!
//! These are checks for an honest checkpoint. The runtime confines one that lies.

use std::collections::BTreeMap;

use anyhow::Result;
use davit_proto::cri::{ContainerConfig, NamespaceMode};
use serde_json::Value;

use crate::fault::{fault, require};
use crate::request::{PidMode, PodRequest};
use crate::spec::{self, Spec};
use crate::storage::checkpoint::Traits;

/// The words for each trait, and its place in `config.json`.
const TRAITS: [(&str, &str); 7] = [
    ("its command", "/process/args"),
    ("its working directory", "/process/cwd"),
    ("its user", "/process/user"),
    ("its terminal", "/process/terminal"),
    ("its capabilities", "/process/capabilities/bounding"),
    ("no_new_privs", "/process/noNewPrivileges"),
    ("its AppArmor profile", "/process/apparmorProfile"),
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
    let text = |place| spec.pointer(place).map_or("none".into(), Value::to_string);
    let list = |place| spec.pointer(place).and_then(Value::as_array).into_iter().flatten();
    let mut traits = Traits::from(TRAITS.map(|(words, place)| (words.into(), text(place))));

    let filter = spec.pointer("/linux/seccomp").map(Value::to_string);
    let filter = filter
        .map(|json| format!("a profile with the CRC {:08x}", crc32fast::hash(json.as_bytes())));
    traits.insert("seccomp".into(), filter.unwrap_or("none".into()));
    let is_shared =
        list("/linux/namespaces").any(|it| it["type"] == "pid" && it["path"].is_string());
    traits
        .insert("its PID namespace".into(), if is_shared { "the pod's" } else { "its own" }.into());
    traits.extend(
        list("/mounts").map(|it| (format!("a mount at {}", it["destination"]), "one".into())),
    );
    Ok(traits)
}

/// The request may add mounts, and says where each comes from.
pub fn compare(asked: &Traits, saved: &Traits) -> Result<()> {
    saved.iter().try_for_each(|(what, saved)| {
        let asked = asked.get(what).map_or("none", String::as_str);
        let hint = if what == "seccomp" { "; a disk limit changes the profile too" } else { "" };
        require!(
            asked == saved,
            FailedPrecondition,
            "the request differs from the checkpoint in {what:.300}: it asks for {asked:.500}, and that has {saved:.500}{hint}"
        );
        Ok(())
    })
}

/// What the spec does not tell. No value is shown, since it may be a secret.
pub fn compare_requests(asked: &ContainerConfig, saved: &ContainerConfig) -> Result<()> {
    let variables = |config: &ContainerConfig| {
        BTreeMap::from_iter(config.envs.iter().map(|one| (one.key.clone(), one.value.clone())))
    };
    let (ours, theirs) = (variables(asked), variables(saved));
    if let Some(name) =
        ours.keys().chain(theirs.keys()).find(|key| ours.get(*key) != theirs.get(*key))
    {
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
