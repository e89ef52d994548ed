//! Who uses the disk, measured when `davit df` asks.

use anyhow::Result;
use davit_proto::admin::{ContainerUsage, DiskUsageResponse, ImageUsage, PodUsage};

use crate::node::{Container, Node, Pod};
use crate::storage;
use crate::text::text;

/// Walks every writable layer. Blocks.
pub fn measure(node: &Node) -> Result<DiskUsageResponse> {
    let ((root, disk), shares) = (node.storage.disk()?, node.storage.images.shares());
    let images = shares.images.into_iter().map(|(image, shared_bytes)| ImageUsage {
        id: image.id.to_string(),
        own_bytes: image.size.saturating_sub(shared_bytes),
        shared_bytes,
        names: if image.tags.is_empty() { image.digests } else { image.tags },
    });
    Ok(DiskUsageResponse {
        root: text(root),
        capacity_bytes: disk.f_blocks * disk.f_frsize,
        available_bytes: disk.f_bavail * disk.f_frsize,
        store_bytes: node.storage.images.usage().bytes,
        held_bytes: shares.held,
        images: images.collect(),
        pods: node.pods.all().iter().map(|pod| of_pod(pod)).collect::<Result<_>>()?,
    })
}

fn of_pod(pod: &Pod) -> Result<PodUsage> {
    let containers = pod.containers();
    let mounts = containers.iter().flat_map(|container| container.record().config.mounts.clone());
    Ok(PodUsage {
        id: pod.id.to_string(),
        namespace: pod.request.metadata.namespace.clone(),
        name: pod.request.metadata.name.clone(),
        empty_dir_bytes: storage::empty_dir_bytes(&mounts.map(|mount| mount.host_path).collect())?,
        containers: containers
            .iter()
            .map(|container| of_container(container))
            .collect::<Result<_>>()?,
    })
}

fn of_container(container: &Container) -> Result<ContainerUsage> {
    let record = container.record().clone();
    let (writable_bytes, volume_bytes) = container.measure_disk()?;
    Ok(ContainerUsage {
        id: container.id.to_string(),
        name: record.config.metadata.unwrap_or_default().name,
        image_id: record.image_id,
        writable_bytes,
        volume_bytes,
        log_bytes: storage::log_bytes(record.log_path.as_ref())?,
    })
}
