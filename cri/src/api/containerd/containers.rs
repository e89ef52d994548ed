//! Pods and containers, as containerd would describe them. It has a container for each of either.
//!
//! cAdvisor asks the moment a cgroup appears, and an id that is unknown then stays unlabelled for
//! good. So Get covers a pod that is not listed yet.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use davit_proto::bounded::weight;
use davit_proto::containerd::{self as api, Any, Timestamp};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::MAX_LABEL;
use super::filter::label;
use super::wire::{self, Caller, Replies};
use crate::api::cri::verbose::{self, RUNTIME_TYPE, SNAPSHOTTER};
use crate::fault::{Code, fault, is_shortage};
use crate::id::{ContainerId, PodId};
use crate::memory::{CLIENTS, Need, Share};
use crate::node::{Container, Node, Pod};

/// cAdvisor reads network figures only for an entry of the kind `sandbox`, and Datadog skips those.
const KIND: &str = "io.cri-containerd.kind";
const SPEC_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/Spec";
/// Stands where the pause image's name would. Dashboards select network series by `image!=""`.
const SANDBOX_IMAGE: &str = "davit-shim";
/// A container has its image's labels too, as on containerd, but for these and for long ones.
const RESERVED_LABELS: [&str; 2] = ["containerd.io/", "io.cri-containerd"];
/// How many times the room of a message its tree of JSON takes.
const AS_JSON: usize = 8;

pub enum Entry {
    Pod(Arc<Pod>),
    Container(Arc<Container>),
}

pub async fn get(mut caller: Caller) -> Result<Replies> {
    let (node, id) = (caller.node, caller.key().await?);
    caller.require_namespace(Code::NotFound)?;
    wire::gather(move |add| {
        add(wire::as_item(&match Entry::find(node, &id) {
            Some(entry) => entry.complete(entry.outline(node))?,
            None => starting_pod(node, &id)?,
        }))
    })
    .await
}

pub async fn list(caller: Caller) -> Result<Replies> {
    wire::whole(stream(caller).await?).await
}

/// Each is described only when the client is ready for it. The stream holds just their ids.
pub async fn stream(mut caller: Caller) -> Result<Replies> {
    let (node, filter) = (caller.node, Arc::new(caller.filter().await?));
    let ids = Vec::from_iter(Entry::all(&caller).iter().map(|entry| entry.id().to_owned()));
    let share = CLIENTS.take(Need::List, 128 * ids.len())?;
    let describe = move |id: String| {
        let (filter, _until_the_end) = (filter.clone(), &share);
        wire::gather(move |add| {
            let Some(entry) = Entry::find(node, &id) else { return Ok(()) };
            let outline = entry.outline(node);
            let is_wanted = filter.passes(&|field| match field {
                "id" => Some(&outline.id),
                "image" => Some(&outline.image),
                "runtime.name" => Some(RUNTIME_TYPE),
                other => label(&outline.labels, other),
            });
            if is_wanted { add(wire::as_item(&entry.complete(outline)?)) } else { Ok(()) }
        })
    };
    Ok(stream::iter(ids).then(describe).try_flatten().boxed())
}

impl Entry {
    /// Only by its whole id.
    pub fn find(node: &Node, id: &str) -> Option<Self> {
        ContainerId::parse(id)?;
        let container = node.containers.find(id).ok()?.map(Self::Container);
        container.or_else(|| node.pods.find(id).ok()?.map(Self::Pod))
    }

    /// Those in the caller's namespace, sorted by id.
    pub fn all(caller: &Caller) -> Vec<Self> {
        let pods = caller.node.pods.all().into_iter().map(Self::Pod);
        let all = pods.chain(caller.node.containers.all().into_iter().map(Self::Container));
        let mut all = Vec::from_iter(all.filter(|_| caller.sees_all()));
        all.sort_unstable_by(|one, other| one.id().cmp(other.id()));
        all
    }

    pub fn id(&self) -> &str {
        match self {
            Self::Pod(pod) => &pod.id,
            Self::Container(container) => &container.id,
        }
    }

    /// All that a filter can ask about.
    fn outline(&self, node: &Node) -> api::Container {
        let container = match self {
            Self::Pod(pod) => return pod_outline(pod),
            Self::Container(container) => container,
        };
        let (mut outline, image) =
            (container_outline(container), container.record().image_id.clone());
        let image = node.storage.images.find(&image);
        for (key, value) in image.iter().flat_map(|image| &image.config.labels) {
            let is_reserved = RESERVED_LABELS.iter().any(|start| key.starts_with(start));
            if !is_reserved && key.len() + value.len() <= MAX_LABEL {
                outline.labels.entry(key.clone()).or_insert_with(|| value.clone());
            }
        }
        outline
    }

    /// Adds the spec, and the CRI's request. Blocks.
    fn complete(&self, mut outline: api::Container) -> Result<api::Container> {
        let (spec, kind, metadata) = match self {
            Self::Pod(pod) => {
                let _room = CLIENTS.take(Need::List, AS_JSON * weight(&pod.request.config))?;
                let mut spec = verbose::sandbox_spec(pod);
                spec["process"] = shim_process();
                (spec.to_string(), "sandbox", verbose::sandbox_metadata(pod).to_string())
            }
            Self::Container(own) => {
                // The spec has the environment too, so there is room to read that.
                let (spec, _room) = spec_of(own)?;
                (spec, "container", metadata_of(own)?)
            }
        };
        let type_url = format!("github.com/containerd/cri/pkg/store/{kind}/Metadata");
        let extension = Any { type_url, value: metadata.into() };
        outline.extensions.insert(format!("io.cri-containerd.{kind}.metadata"), extension);
        outline.spec = Some(Any { type_url: SPEC_TYPE.into(), value: spec.into() });
        Ok(outline)
    }
}

pub fn unknown(id: &str) -> anyhow::Error {
    fault!(NotFound, "container {id:?} not found")
}

pub fn pod_outline(pod: &Pod) -> api::Container {
    outline(&pod.id, &pod.request.config.labels, "sandbox", pod.created_at)
}

pub fn container_outline(container: &Container) -> api::Container {
    let record = container.record();
    api::Container {
        image: record.image_name.clone(),
        snapshotter: SNAPSHOTTER.into(),
        snapshot_key: container.id.to_string(),
        sandbox: record.pod_id.clone(),
        ..outline(&container.id, &record.config.labels, "container", record.created_at)
    }
}

fn outline(id: &str, labels: &BTreeMap<String, String>, kind: &str, made: i64) -> api::Container {
    let mut labels = labels.clone();
    labels.insert(KIND.into(), kind.into());
    api::Container {
        id: id.into(),
        labels,
        image: SANDBOX_IMAGE.into(),
        runtime: Some(api::Runtime { name: RUNTIME_TYPE.into() }),
        created_at: Some(Timestamp::at(made)),
        updated_at: Some(Timestamp::at(made)),
        ..Default::default()
    }
}

/// Blocks.
fn starting_pod(node: &Node, id: &str) -> Result<api::Container> {
    let record = PodId::parse(id).map(|id| node.recorded_pod(&id)).transpose()?;
    let record = record.flatten().ok_or_else(|| unknown(id))?;
    let spec = json!({"process": shim_process()}).to_string();
    let spec = Some(Any { type_url: SPEC_TYPE.into(), value: spec.into() });
    Ok(api::Container { spec, ..outline(id, &record.config.labels, "sandbox", record.created_at) })
}

fn shim_process() -> Value {
    json!({"args": [SANDBOX_IMAGE], "cwd": "/"})
}

/// Blocks.
fn spec_of(container: &Container) -> Result<(String, Option<Share>)> {
    match container.task.counted_spec::<Box<RawValue>>() {
        Ok((spec, room)) => Ok((spec.get().into(), Some(room))),
        Err(error) if is_shortage(&error) => Err(error),
        // A reboot erases the bundle, and so does a removal. Clients take `process` for granted.
        Err(_) => Ok((r#"{"process":{"cwd":"/"},"linux":{}}"#.into(), None)),
    }
}

/// Blocks.
fn metadata_of(container: &Container) -> Result<String> {
    let config = container.config()?;
    let _room = CLIENTS.take(Need::List, AS_JSON * weight(&config))?;
    let (own, pod) = (config.metadata.clone().unwrap_or_default(), &container.pod.request.metadata);
    let record = container.record().clone();
    let metadata = json!({
        "ID": &*container.id,
        "Name": format!("{}_{}_{}_{}_{}", own.name, pod.name, pod.namespace, pod.uid, own.attempt),
        "SandboxID": record.pod_id,
        "Config": config,
        "ImageRef": record.image_id,
        "LogPath": record.log_path,
        "StopSignal": record.stop_signal.to_string(),
        "ProcessLabel": "",
    });
    Ok(json!({"Version": "v1", "Metadata": metadata}).to_string())
}
