//! What clients ask before they get to work: about the daemon, its plugins and its namespaces, and
//! for a lease.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use davit_proto::containerd::{self as api, Plugin, Timestamp};

use super::NAMESPACE;
use super::wire::{self, Caller, Replies};
use crate::fault::{Code, fault, require};
use crate::node::Node;
use crate::task;
use crate::text::text;

/// Those of containerd's gRPC plugins whose calls are answered, at least in part.
const SERVICES: &str = "containers content cri events healthcheck images introspection leases \
    namespaces streaming tasks transfer version";

/// Like containerd's, it says only that the daemon answers. The CRI's Status tells more.
pub async fn health(mut caller: Caller) -> Result<Replies> {
    let service = caller.key().await?;
    require!(service.is_empty(), NotFound, "only the daemon as a whole has a health");
    Ok(wire::message(&api::Health { status: 1 }))
}

pub async fn version() -> Result<Replies> {
    let version = concat!("davit ", env!("CARGO_PKG_VERSION")).into();
    Ok(wire::message(&api::Version { version }))
}

pub async fn server(caller: Caller) -> Result<Replies> {
    let find = || std::fs::metadata("/proc/self/ns/pid").context("find the daemon's PID namespace");
    let pidns = task::blocking(move || Ok(find()?.ino())).await?;
    let (uuid, pid) = (caller.node.host.boot_id.clone(), std::process::id().into());
    Ok(wire::message(&api::Server { uuid, pid, pidns }))
}

pub async fn plugins(mut caller: Caller) -> Result<Replies> {
    let filter = caller.filter().await?;
    let mut plugins = all_plugins(caller.node);
    plugins.retain(|plugin| {
        filter.passes(&|field| match field {
            "type" => Some(&plugin.r#type),
            "id" => Some(&plugin.id),
            _ => None,
        })
    });
    Ok(wire::message(&api::Items {
        items: plugins.iter().map(prost::Message::encode_to_vec).collect(),
    }))
}

pub async fn plugin(mut caller: Caller) -> Result<Replies> {
    let Plugin { r#type: kind, id, .. } = caller.request().await?;
    let found = all_plugins(caller.node).into_iter().find(|one| one.r#type == kind && one.id == id);
    Ok(wire::item(&found.ok_or_else(|| fault!(NotFound, "davit has no plugin {kind}.{id}"))?))
}

/// Spegel reads blobs straight from the content plugin's `root`.
fn all_plugins(node: &Node) -> Vec<Plugin> {
    let plugin =
        |kind: &str, id: &str, exports| Plugin { r#type: kind.into(), id: id.into(), exports };
    let root = [("root".into(), text(&node.storage.images.blob_root()))];
    let mut all = vec![plugin("io.containerd.content.v1", "content", root.into())];
    all.extend(SERVICES.split(' ').map(|id| plugin("io.containerd.grpc.v1", id, [].into())));
    all
}

/// As on containerd, any namespace can be asked for its labels, whether it is listed or not.
pub async fn namespace(mut caller: Caller) -> Result<Replies> {
    Ok(wire::item(&api::Namespace { name: caller.key().await? }))
}

pub async fn namespaces(mut caller: Caller) -> Result<Replies> {
    let is_wanted = caller.filter().await?.passes(&|field| (field == "name").then_some(NAMESPACE));
    Ok(if is_wanted {
        wire::item(&api::Namespace { name: NAMESPACE.into() })
    } else {
        wire::nothing()
    })
}

/// A lease is answered and forgotten. It guards unnamed content against containerd's collector,
/// whereas our store holds what a transfer needs for as long as that lasts.
pub async fn lease(mut caller: Caller) -> Result<Replies> {
    caller.require_namespace(Code::FailedPrecondition)?;
    let mut lease: api::Lease = caller.request().await?;
    if lease.id.is_empty() {
        lease.id = crate::id::random_hex()?;
    }
    lease.created_at = Some(Timestamp::at(davit_linux::clock::now()));
    Ok(wire::item(&lease))
}

pub async fn change_lease(caller: Caller) -> Result<Replies> {
    caller.require_namespace(Code::FailedPrecondition).map(|()| wire::nothing())
}
