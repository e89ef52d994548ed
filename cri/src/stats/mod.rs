//! Usage figures. They are read from the kernel when asked for, so an idle daemon does nothing.

mod cgroup;
pub mod disk;
pub mod metrics;
mod network;

use davit_linux::clock;
use davit_proto::cri::{self, UInt64Value};

use crate::container::Container;
use crate::layout::text;
use crate::node::Node;
use crate::pod::Pod;
use cgroup::Sample;

fn value(value: u64) -> Option<UInt64Value> {
    Some(UInt64Value { value })
}

impl Node {
    /// A container without a cgroup, which has not started or has exited, has only its disk use.
    pub fn container_stats(&self, container: &Container) -> cri::ContainerStats {
        let cri::Container { id, metadata, labels, annotations, .. } = container.summary();
        let sample = container.pid().and_then(|_| Sample::take(&container.cgroup));
        let (timestamp, used) = container.disk.latest();
        cri::ContainerStats {
            attributes: Some(cri::ContainerAttributes { id, metadata, labels, annotations }),
            cpu: sample.as_ref().and_then(Sample::cpu),
            memory: sample.as_ref().and_then(Sample::memory),
            swap: sample.as_ref().and_then(Sample::swap),
            io: sample.as_ref().map(Sample::io),
            writable_layer: Some(self.filesystem_usage(timestamp, used.bytes, used.inodes)),
        }
    }

    pub fn pod_stats(&self, pod: &Pod) -> cri::PodSandboxStats {
        let cri::PodSandbox { id, metadata, labels, annotations, .. } = pod.summary();
        let containers = pod.containers();
        let sample = self.pod_sample(pod);
        let processes = containers
            .iter()
            .filter_map(|container| Sample::take(&container.cgroup))
            .map(|sample| sample.processes());
        let linux = cri::LinuxPodSandboxStats {
            cpu: sample.as_ref().and_then(Sample::cpu),
            memory: sample.as_ref().and_then(Sample::memory),
            io: sample.as_ref().map(Sample::io),
            network: network::usage(pod),
            process: Some(cri::ProcessUsage {
                timestamp: clock::now(),
                process_count: value(processes.sum()),
            }),
            containers: containers
                .iter()
                .map(|container| self.container_stats(container))
                .collect(),
        };
        cri::PodSandboxStats {
            attributes: Some(cri::PodSandboxAttributes { id, metadata, labels, annotations }),
            linux: Some(linux),
            windows: None,
        }
    }

    /// What the containers that this daemon has known could not write to their logs, in bytes.
    pub async fn dropped_log_bytes(&self) -> u64 {
        let removed = self.dropped_by_removed.load(std::sync::atomic::Ordering::Relaxed);
        let containers = self.containers.all();
        let each = containers.iter().map(|container| container.dropped_log_bytes());
        removed + futures_util::future::join_all(each).await.into_iter().sum::<u64>()
    }

    fn pod_sample(&self, pod: &Pod) -> Option<Sample> {
        let parent = pod.record().cgroups.parent.clone();
        Sample::take(&self.host.cgroups.path(parent.as_ref()).ok()?)
    }

    /// Images and writable layers share one file system, and the kubelet must see them as one.
    pub fn filesystem_usage(
        &self,
        timestamp: i64,
        bytes: u64,
        inodes: u64,
    ) -> cri::FilesystemUsage {
        let fs_id = Some(cri::FilesystemIdentifier { mountpoint: text(&self.layout.images()) });
        cri::FilesystemUsage {
            timestamp,
            fs_id,
            used_bytes: value(bytes),
            inodes_used: value(inodes),
        }
    }
}
