//! What a container has written.
//!
//! The kubelet evicts a pod by the sum over its containers, and may leave out those that have
//! ended. So the pod's own files in `/etc` count towards one container, which runs if any does.

use anyhow::Result;
use davit_rootdir::Usage;

use super::Container;

impl Container {
    /// The latest figure, and when its oldest part was measured. It does not block.
    pub fn disk_usage(&self) -> (i64, Usage) {
        let (timestamp, own) = self.root.usage();
        if !self.bears_pods_files() {
            return (timestamp, own);
        }
        let (measured_at, shared) = self.pod.files.usage();
        let usage = Usage { bytes: own.bytes + shared.bytes, inodes: own.inodes + shared.inodes };
        (timestamp.min(measured_at).max(self.record().created_at), usage)
    }

    /// The bytes outside its anonymous volumes and in them, measured now. Blocks.
    pub fn measure_disk(&self) -> Result<(u64, u64)> {
        let (layer, volumes) = self.root.measure()?;
        let shared = if self.bears_pods_files() { self.pod.files.measure()? } else { 0 };
        Ok((layer + shared, volumes))
    }

    fn bears_pods_files(&self) -> bool {
        let all = self.pod.containers();
        let running = all.iter().find(|one| one.state().running().is_some());
        running.or(all.last()).is_some_and(|bearer| bearer.id == self.id)
    }
}
