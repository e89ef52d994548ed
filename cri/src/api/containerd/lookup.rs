//! Pods and containers, as containerd would describe them.
//!
//! cAdvisor asks the moment a cgroup appears, and an id that is unknown then stays unlabelled for
//! good. So these answers cover a pod that is not listed yet, and a container in mid-start.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use davit_proto::containerd::{Any, Container, Process, ProcessStatus, Timestamp};
use serde_json::{Value, json};

use crate::fault::fault;
use crate::id::Id;
use crate::node::{Node, State};

/// cAdvisor reads network figures only for an entry of the kind `sandbox`.
const KIND: &str = "io.cri-containerd.kind";
const SPEC_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/Spec";
/// Stands where the pause image's name would. Dashboards select network series by `image!=""`.
const SANDBOX_IMAGE: &str = "davit-shim";
/// cAdvisor attends to no other new cgroup while it waits for an answer.
const START_PATIENCE: Duration = Duration::from_secs(5);

/// Blocks.
pub fn container(node: &Node, id: &str) -> Result<Container> {
    if let Some(container) = node.containers.find(&parse::<'c'>(id)?)? {
        let spec: serde_json::Value = container.task.spec()?;
        let record = container.record();
        let labels = with_kind(&record.config.labels, "container");
        return Ok(describe(id, labels, &record.image_name, &spec, record.created_at));
    }
    let pod = node.recorded_pod(&parse(id)?)?.ok_or_else(|| unknown(id))?;
    let spec = json!({"process": {"args": [SANDBOX_IMAGE], "cwd": "/"}});
    let labels = with_kind(&pod.config.labels, "sandbox");
    Ok(describe(id, labels, SANDBOX_IMAGE, &spec, pod.created_at))
}

/// A container's first process, or a pod's shim, which lives in the pod's network namespace for
/// as long as the pod does.
pub async fn task(node: &Node, id: &str) -> Result<Process> {
    let pid = if let Some(container) = node.containers.find(&parse::<'c'>(id)?)? {
        let started =
            container.reaches(|state| matches!(state, State::Running(_) | State::Exited(_)));
        let started = tokio::time::timeout(START_PATIENCE, started).await;
        started.map_err(|_| fault!(NotFound, "container {id} has not been started"))?;
        container.task.details(container.state().running()).pid
    } else {
        Some(node.sandboxes.witness(&parse(id)?).await?.ok_or_else(|| unknown(id))?)
    };
    let status = if pid.is_some() { ProcessStatus::Running } else { ProcessStatus::Stopped };
    Ok(Process { id: id.to_string(), pid: pid.unwrap_or(0).unsigned_abs(), status: status.into() })
}

fn parse<const OF: char>(id: &str) -> Result<Id<OF>> {
    Id::parse(id).ok_or_else(|| unknown(id))
}

fn unknown(id: &str) -> anyhow::Error {
    fault!(NotFound, "container {id:?} not found")
}

fn with_kind(labels: &BTreeMap<String, String>, kind: &str) -> BTreeMap<String, String> {
    labels.clone().into_iter().chain([(KIND.into(), kind.into())]).collect()
}

fn describe(
    id: &str,
    labels: BTreeMap<String, String>,
    image: &str,
    spec: &Value,
    created_at: i64,
) -> Container {
    const NANOS: i64 = 1_000_000_000;
    let nanos = i32::try_from(created_at % NANOS).unwrap_or_default();
    Container {
        id: id.to_string(),
        labels,
        image: image.into(),
        spec: Some(Any { type_url: SPEC_TYPE.into(), value: spec.to_string().into() }),
        created_at: Some(Timestamp { seconds: created_at / NANOS, nanos }),
    }
}
