//! One case's life on one runtime, and all that the CRI and the node's programs see of it.

use davit_proto::cri::{self, NamespaceMode};
use davit_tests::client::Client;
use davit_tests::request::{self, Config};
use serde_json::{Value, json};
use tonic::Status;

use crate::cases::Case;
use crate::notes::Notes;
use crate::{fixtures, inside, spec};

/// The key of how far a case came. Where the runtimes disagree on it, nothing else is compared.
pub const OUTCOME: &str = "outcome";
pub const RAN: &str = "it ran";

/// Also returns the refusal, if there was one.
pub async fn observe(client: &Client, case: &Case) -> (Notes, Option<Status>) {
    let _fresh = fixtures::FreshStart::new();
    let mut notes = Notes::default();
    let pod = match client.try_run_pod_with(case.pod.clone(), case.handler).await {
        Ok(pod) => pod,
        Err(refusal) => return refused("the pod was refused", refusal),
    };
    let lived = live(client, case, &pod, &mut notes).await;
    client.try_stop_pod(&pod).await.unwrap();
    let stopped = client.pod_status(&pod).await;
    notes.add_message("stopped pod", &(stopped.state(), stopped.network));
    client.try_remove_pod(&pod).await.unwrap();
    let [id, neighbour] = match lived {
        Ok(ids) => ids,
        Err(refusal) => return refused("the container was refused", refusal),
    };
    note_calls(&mut notes, &id);
    notes.add(OUTCOME, RAN);
    for (particular, name) in [(&*pod, "POD"), (&id, "ID"), (&neighbour, "NEIGHBOUR")] {
        notes.rename(particular, name);
    }
    notes.rename(&fixtures::path(""), "./");
    notes.rename(&inside::namespace("self", "net"), "the host's");
    for own in ["./davit/", "./containerd/", "/run/davit/", "/run/containerd/"] {
        notes.blur(own, "a path of the runtime's");
    }
    notes.blur("/var/run/netns/", "a pin in /var/run/netns");
    notes.blur("net:[", "the pod's");
    (notes, None)
}

fn refused(outcome: &str, refusal: Status) -> (Notes, Option<Status>) {
    let mut notes = Notes::default();
    notes.add(OUTCOME, outcome);
    (notes, Some(refusal))
}

/// Returns the ids of the container and of its neighbour.
async fn live(
    client: &Client,
    case: &Case,
    pod: &str,
    notes: &mut Notes,
) -> Result<[String; 2], Status> {
    note_pod(client, pod, notes).await;
    let mut config = case.container.clone();
    let neighbour = client.launch(pod, neighbour(case)).await;
    if config.namespaces().pid() == NamespaceMode::Target {
        config.namespaces().target_id.clone_from(&neighbour);
    }
    let id = client.try_create(pod, config).await?;
    note_status(client, &id, "created", notes).await;
    client.try_start(&id).await?;
    let (pid, other) = (client.pid(&id).await, client.pid(&neighbour).await);
    inside::observe(client, &id, pid, other, notes).await;
    note_status(client, &id, "running", notes).await;

    let mut info = client.details(&id).await;
    spec::note("spec", info["runtimeSpec"].take(), notes);
    info["pid"] = json!(info["pid"] == pid);
    notes.add("container info", info);

    let linux = Some(case.update.clone());
    let update = cri::UpdateContainerResourcesRequest {
        container_id: id.clone(),
        linux,
        ..Default::default()
    };
    notes.add("updated", client.runtime().update_container_resources(update).await.is_ok());
    inside::note_limits("updated limit", pid, notes);

    client.try_stop(&id, 100).await.unwrap();
    note_status(client, &id, "stopped", notes).await;
    note_log(&client.status(&id).await.log_path, notes);
    client.try_remove(&id).await.unwrap();
    Ok([id, neighbour])
}

/// An ordinary container, whose namespaces show which of the other's are the pod's.
fn neighbour(case: &Case) -> cri::ContainerConfig {
    request::sleeper("neighbour").with(|config| {
        config.image = Some(request::image(&fixtures::image(fixtures::IMAGES[0])));
        *config.namespaces() = case.pod.clone().namespaces().clone();
    })
}

async fn note_pod(client: &Client, pod: &str, notes: &mut Notes) {
    notes.add_message(
        "pod",
        &cri::PodSandboxStatus { created_at: 0, ..client.pod_status(pod).await },
    );
    let mut info = client.pod_details(pod).await;
    spec::note("pod spec", info["runtimeSpec"].take(), notes);
    let pid = info["pid"].take().to_string();
    notes.add("pod info.pid's network", inside::namespace(&pid, "net"));
    let copy = info["sandboxMetadata"]["Metadata"]["CNIResult"].take();
    notes.add("pod info.has the result twice", copy == info["cniResult"]);
    without_chance(&mut info["cniResult"]);
    notes.add("pod info", info);
}

async fn note_status(client: &Client, id: &str, when: &str, notes: &mut Notes) {
    let status = client.status(id).await;
    let [created_at, started_at, finished_at] =
        [status.created_at, status.started_at, status.finished_at].map(i64::signum);
    let status = cri::ContainerStatus { created_at, started_at, finished_at, ..status };
    notes.add_message(&format!("{when} status"), &status);
    let listed =
        client.containers(cri::ContainerFilter { id: id.into(), ..Default::default() }).await;
    notes.add_message(
        &format!("{when} listing"),
        &cri::Container { created_at: 0, ..listed[0].clone() },
    );
}

/// Each record's stream, its mark and the length of its content.
fn note_log(path: &str, notes: &mut Notes) {
    let log = std::fs::read_to_string(path).unwrap_or_default();
    let shape = |record: &str| match record.splitn(4, ' ').collect::<Vec<_>>()[..] {
        [_, stream, mark, content] => format!("{stream} {mark} {}", content.len()),
        _ => record.into(),
    };
    notes.add("log", log.split_terminator('\n').map(shape).collect::<Vec<_>>());
}

/// What the CNI plugin, the hooks and the handler were given, and in which order. Of the handler's
/// calls only the container's count, as containerd has a pause container too.
fn note_calls(notes: &mut Notes, id: &str) {
    let mut order = Vec::new();
    for line in std::fs::read_to_string(fixtures::path("calls")).unwrap().lines() {
        let mut call: Value = line.parse().unwrap();
        if let Some(args) = call["args"].as_array() {
            if args.iter().all(|arg| arg != id) {
                continue;
            }
            call = handlers_call(args);
        }
        if let Some(pid) = call.pointer_mut("/state/pid") {
            *pid = json!(*pid != 0);
        }
        if let Some(Value::String(pairs)) = call.pointer_mut("/env/CNI_ARGS") {
            // Their order is that of a Go map.
            let mut sorted: Vec<_> = pairs.split(';').collect();
            sorted.sort_unstable();
            *pairs = sorted.join(";");
        }
        without_chance(&mut call);
        let name =
            format!("{} {}", call["caller"].as_str().unwrap(), call["call"].as_str().unwrap());
        notes.add(&name, call);
        order.push(name);
    }
    notes.add("order of calls", order);
}

/// Its subcommand, and the names of its flags.
fn handlers_call(args: &[Value]) -> Value {
    const VERBS: [&str; 9] =
        ["create", "start", "run", "exec", "update", "kill", "delete", "state", "ps"];
    let words = || args.iter().map(|arg| arg.as_str().unwrap());
    let flags = words().filter(|word| word.starts_with("--"));
    let flags = Value::from_iter(flags.map(|flag| (flag.split('=').next().unwrap(), true)));
    json!({"caller": "handler", "call": words().find(|word| VERBS.contains(word)), "flags": flags})
}

/// Takes out the hardware addresses and the names that the bridge plugin makes up.
fn without_chance(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|key, _| !key.starts_with("veth"));
            for (key, value) in fields {
                match key.eq_ignore_ascii_case("mac") {
                    true => *value = json!(value.as_str().map(str::len)),
                    false => without_chance(value),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(without_chance),
        Value::String(name) if name.starts_with("veth") => *name = "veth".into(),
        _ => {}
    }
}
