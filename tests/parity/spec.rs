//! An OCI configuration as notes. A list whose order means nothing becomes a note for each item.

use serde_json::{Value, json};

use crate::notes::Notes;

pub fn note(key: &str, mut spec: Value, notes: &mut Notes) {
    let mut take = |pointer| match spec.pointer_mut(pointer).map(Value::take) {
        Some(Value::Array(items)) => items,
        _ => Vec::new(),
    };
    let mut add = |name: String, value: Value| notes.add(&format!("{key}.{name}"), value);

    let mut order = Vec::new();
    for mut mount in take("/mounts") {
        let path = text(&mount["destination"].take()).trim_end_matches('/').to_owned();
        mount["options"] = set(mount["options"].take());
        add(format!("mounts.{path}"), mount);
        order.push(path);
    }
    add("order of mounts".into(), json!(order));
    for namespace in take("/linux/namespaces") {
        let how = if namespace["path"].is_string() { "joined" } else { "new" };
        add(format!("linux.namespaces.{}", text(&namespace["type"])), json!(how));
    }
    for device in take("/linux/devices") {
        add(format!("linux.devices.{}", text(&device["path"])), device);
    }
    for rule in take("/linux/resources/devices") {
        add(format!("linux.resources.devices.{rule}"), json!(true));
    }
    for mut rule in take("/linux/seccomp/syscalls") {
        let names = rule["names"].take();
        let test =
            rule["args"].get(0).map(|test| format!(" {} {}", text(&test["op"]), test["value"]));
        for name in names.as_array().unwrap() {
            let verdict = format!("{} {}", text(&rule["action"]), rule["errnoRet"]);
            let call = format!("{}{}", text(name), test.as_deref().unwrap_or_default());
            add(format!("linux.seccomp.syscalls.{call}"), json!(verdict));
        }
    }
    let capabilities = spec.pointer_mut("/process/capabilities").and_then(Value::as_object_mut);
    capabilities.into_iter().flatten().for_each(|(_, names)| *names = set(names.take()));
    for pointer in ["/linux/seccomp/architectures", "/process/user/additionalGids"] {
        spec.pointer_mut(pointer).into_iter().for_each(|items| *items = set(items.take()));
    }
    notes.add(key, spec);
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn set(items: Value) -> Value {
    Value::from_iter(items.as_array().into_iter().flatten().map(|item| (text(item), true)))
}
