//! Who uses the disk, measured when `davit df` asks.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_proto::admin::{ContainerUsage, DiskUsageResponse, ImageUsage, PodUsage};
use davit_rootdir::measure_tree;

use crate::container::Container;
use crate::layout::text;
use crate::node::Node;
use crate::pod::Pod;

/// In the path of a volume that the kubelet made for one pod. Other volumes are not the pod's
/// own, and may be whole disks.
const EMPTY_DIR: &str = "/volumes/kubernetes.io~empty-dir/";

impl Node {
    /// Walks every writable layer. Blocks.
    pub fn disk_usage(&self) -> Result<DiskUsageResponse> {
        let root = &self.layout.root;
        let disk = rustix::fs::statvfs(root).with_context(|| format!("examine {root:?}"))?;
        let shares = self.images.shares();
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
            store_bytes: self.images.usage().bytes,
            held_bytes: shares.held,
            images: images.collect(),
            pods: self.pods.all().iter().map(|pod| self.pod_usage(pod)).collect(),
        })
    }

    fn pod_usage(&self, pod: &Pod) -> PodUsage {
        let (containers, mut empty_dirs) = (pod.containers(), Vec::new());
        for container in &containers {
            let record = container.record();
            let sources = record.config.mounts.iter().map(|mount| &mount.host_path);
            empty_dirs.extend(sources.filter(|path| path.contains(EMPTY_DIR)).map(PathBuf::from));
        }
        empty_dirs.sort();
        empty_dirs.dedup();
        empty_dirs.retain(|dir| !is_memory(dir));
        let metadata = pod.record().config.metadata.clone().unwrap_or_default();
        PodUsage {
            id: pod.id.to_string(),
            namespace: metadata.namespace,
            name: metadata.name,
            empty_dir_bytes: empty_dirs.iter().map(|dir| bytes_in(dir)).sum(),
            containers: containers.iter().map(|one| self.container_usage(one)).collect(),
        }
    }

    fn container_usage(&self, container: &Container) -> ContainerUsage {
        let dir = self.layout.container_dir(&container.id);
        let volumes = entries(&dir, "volume-");
        let (summary, log) = (container.summary(), PathBuf::from(&container.record().log_path));
        // The kubelet rotates `0.log` to `0.log.DATE`, and then to `0.log.DATE.gz`.
        let logs = log.parent().zip(log.file_name().and_then(|name| name.to_str()));
        let logs = logs.map(|(dir, name)| entries(dir, name)).unwrap_or_default();
        ContainerUsage {
            id: summary.id,
            name: summary.metadata.unwrap_or_default().name,
            image_id: summary.image_id,
            writable_bytes: bytes_in(&dir.join("upper")),
            volume_bytes: volumes.iter().map(|dir| bytes_in(dir)).sum(),
            log_bytes: logs.iter().flat_map(|log| log.symlink_metadata()).map(|m| m.len()).sum(),
        }
    }
}

/// What has gone meanwhile takes no space.
fn bytes_in(dir: &Path) -> u64 {
    let measured = davit_linux::error::found(measure_tree(dir));
    let measured = measured.inspect_err(|error| tracing::warn!(?dir, %error, "cannot measure"));
    measured.ok().flatten().map_or(0, |usage| usage.bytes)
}

fn entries(dir: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let named = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    named.map(|entry| entry.path()).collect()
}

fn is_memory(dir: &Path) -> bool {
    rustix::fs::statfs(dir).is_ok_and(|fs| fs.f_type == libc::TMPFS_MAGIC)
}
