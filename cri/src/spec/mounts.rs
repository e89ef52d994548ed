//! The container's mounts: the standard ones, the pod's files, and the volumes.

use std::path::Path;

use davit_proto::cri::{self, LinuxContainerSecurityContext, MountPropagation};

use super::Facts;
use super::oci::{IdMapping, Mount};
use crate::request::Volume;

/// The files that a pod's containers share in `/etc`.
pub const ETC: [&str; 3] = ["hosts", "hostname", "resolv.conf"];

impl Mount {
    /// `options` are separated by spaces.
    pub fn new(destination: &Path, kind: &str, source: &Path, options: &str) -> Self {
        let (destination, kind, source) = (destination.into(), kind.into(), source.into());
        let options = Some(options.split_whitespace().map(String::from).collect());
        Self { destination, kind, source, options, ..Self::default() }
    }
}

/// Parents come before their children.
pub fn standard(security: &LinuxContainerSecurityContext, facts: &Facts<'_>) -> Vec<Mount> {
    let new = |path, kind, options| Mount::new(Path::new(path), kind, kind.as_ref(), options);
    let bind = |path, source: &Path, options| Mount::new(Path::new(path), "bind", source, options);
    let kernel = if security.privileged { "nosuid noexec nodev" } else { "nosuid noexec nodev ro" };
    // Only the owner of a network namespace may mount the sysfs that shows it.
    let sys = if facts.pod.isolation.user.is_some() && !facts.pod.isolation.network {
        bind("/sys", "/sys".as_ref(), "rbind rprivate rro")
    } else {
        new("/sys", "sysfs", kernel)
    };
    let options = if security.readonly_rootfs { "rbind rprivate ro" } else { "rbind rprivate" };
    let etc =
        |name| Mount::new(&Path::new("/etc").join(name), "bind", &facts.etc.join(name), options);
    let of_kernel = [
        new("/proc", "proc", "nosuid noexec nodev"),
        new("/dev", "tmpfs", "nosuid strictatime mode=755 size=65536k"),
        sys,
        new("/dev/pts", "devpts", "nosuid noexec newinstance ptmxmode=0666 mode=0620 gid=5"),
        new("/dev/mqueue", "mqueue", "nosuid noexec nodev"),
        bind("/dev/shm", facts.shm, "rbind rprivate"),
    ];
    let all = of_kernel.into_iter().chain(ETC.map(etc));
    let all = all.chain([new("/sys/fs/cgroup", "cgroup", kernel)]);
    all.map(|mount| Mount { is_standard: true, ..mount }).collect()
}

/// There is no `rw` option, which would make writable what the host has mounted read-only.
pub fn bind(volume: &Volume) -> Mount {
    let ro = if volume.readonly { "ro" } else { "" };
    let rro = if volume.recursive_read_only { "rro" } else { "" };
    let options = format!("rbind {} {ro} {rro}", option(volume.propagation));
    Mount {
        uid_mappings: volume.mappings.as_ref().map(|(uids, _)| id_mappings(uids)),
        gid_mappings: volume.mappings.as_ref().map(|(_, gids)| id_mappings(gids)),
        ..Mount::new(&volume.destination, "bind", &volume.source, &options)
    }
}

/// What the root needs, so that the volumes can propagate as they ask.
pub fn root_propagation(volumes: &[Volume]) -> Option<String> {
    [MountPropagation::PropagationBidirectional, MountPropagation::PropagationHostToContainer]
        .into_iter()
        .find(|kind| volumes.iter().any(|volume| volume.propagation == *kind))
        .map(|kind| option(kind).into())
}

fn option(propagation: MountPropagation) -> &'static str {
    match propagation {
        MountPropagation::PropagationPrivate => "rprivate",
        MountPropagation::PropagationHostToContainer => "rslave",
        MountPropagation::PropagationBidirectional => "rshared",
    }
}

pub fn id_mappings(ranges: &[cri::IdMapping]) -> Vec<IdMapping> {
    let convert = |&cri::IdMapping { container_id, host_id, length }| IdMapping {
        container_id,
        host_id,
        size: length,
    };
    ranges.iter().map(convert).collect()
}
