//! `davit df`. The largest come first.

use std::cmp::Reverse;

use anyhow::Result;
use davit_proto::admin::{ContainerUsage, DiskUsageRequest, DiskUsageResponse, PodUsage};
use serde_json::{Value, json};

use super::daemon::Daemon;
use super::output::{self, say, short, size, table};

pub async fn run(as_json: bool, daemon: Daemon) -> Result<()> {
    let mut usage = daemon.admin().disk_usage(DiskUsageRequest {}).await?.into_inner();
    usage.images.sort_by_key(|image| Reverse(image.own_bytes));
    usage.pods.sort_by_key(|pod| Reverse(total(pod)));
    if as_json {
        return output::json(&to_json(&usage));
    }
    print_images(&usage)?;
    say("")?;
    print_pods(&usage.pods)?;
    say("")?;
    let held = match usage.held_bytes {
        0 => String::new(),
        bytes => format!(", of which containers or pulls hold {} that no image has", size(bytes)),
    };
    say(&format!("Images take {}{held}.", size(usage.store_bytes)))?;
    say(&format!("Pods take {}.", size(usage.pods.iter().map(total).sum())))?;
    let (free, capacity) = (size(usage.available_bytes), size(usage.capacity_bytes));
    say(&format!("The disk of {} has {free} free of {capacity}.", usage.root))
}

fn total(pod: &PodUsage) -> u64 {
    let own = |one: &ContainerUsage| one.writable_bytes + one.volume_bytes + one.log_bytes;
    pod.empty_dir_bytes + pod.containers.iter().map(own).sum::<u64>()
}

fn users(usage: &DiskUsageResponse, image_id: &str) -> usize {
    let containers = usage.pods.iter().flat_map(|pod| &pod.containers);
    containers.filter(|container| container.image_id == image_id).count()
}

fn print_images(usage: &DiskUsageResponse) -> Result<()> {
    let rows = usage.images.iter().map(|image| {
        vec![
            image.names.first().map_or("<none>", String::as_str).into(),
            short(&image.id).into(),
            size(image.own_bytes),
            size(image.shared_bytes),
            users(usage, &image.id).to_string(),
        ]
    });
    table(&["IMAGE", "ID", ">OWN", ">SHARED", ">CONTAINERS"], &rows.collect::<Vec<_>>())
}

/// A pod's row adds up its containers' rows and its emptyDir volumes.
fn print_pods(pods: &[PodUsage]) -> Result<()> {
    let row = |name: String, id: &str, containers: &[ContainerUsage], empty_dirs: u64| {
        let sum = |part: fn(&ContainerUsage) -> u64| containers.iter().map(part).sum::<u64>();
        let (writable, logs) = (sum(|one| one.writable_bytes), sum(|one| one.log_bytes));
        let volumes = empty_dirs + sum(|one| one.volume_bytes);
        vec![name, short(id).into(), size(writable), size(volumes), size(logs)]
    };
    let mut rows = Vec::new();
    for pod in pods {
        let name = format!("{}/{}", pod.namespace, pod.name);
        rows.push(row(name, &pod.id, &pod.containers, pod.empty_dir_bytes));
        for one in &pod.containers {
            rows.push(row(format!("  {}", one.name), &one.id, std::slice::from_ref(one), 0));
        }
    }
    table(&["POD", "ID", ">WRITABLE", ">VOLUMES", ">LOGS"], &rows)
}

fn to_json(usage: &DiskUsageResponse) -> Value {
    let images = usage.images.iter().map(|image| {
        json!({
            "id": image.id,
            "names": image.names,
            "own_bytes": image.own_bytes,
            "shared_bytes": image.shared_bytes,
            "containers": users(usage, &image.id),
        })
    });
    let container = |one: &ContainerUsage| {
        json!({
            "id": one.id,
            "name": one.name,
            "image_id": one.image_id,
            "writable_bytes": one.writable_bytes,
            "volume_bytes": one.volume_bytes,
            "log_bytes": one.log_bytes,
        })
    };
    let pods = usage.pods.iter().map(|pod| {
        json!({
            "id": pod.id,
            "namespace": pod.namespace,
            "name": pod.name,
            "empty_dir_bytes": pod.empty_dir_bytes,
            "containers": pod.containers.iter().map(container).collect::<Value>(),
        })
    });
    json!({
        "root": usage.root,
        "capacity_bytes": usage.capacity_bytes,
        "available_bytes": usage.available_bytes,
        "store_bytes": usage.store_bytes,
        "held_bytes": usage.held_bytes,
        "images": images.collect::<Value>(),
        "pods": pods.collect::<Value>(),
    })
}
