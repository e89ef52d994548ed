//! The container's mounts: the standard ones, the pod's files, and the volumes.

use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use davit_proto::cri::{self, IdMapping, LinuxContainerSecurityContext, MountPropagation};
use serde_json::{Value, json};

use super::{Request, cdi};
use crate::fault::{fault, require};
use crate::pod::files;

/// Returns the mounts, parents before children, and the propagation that the root then needs.
pub fn all(
    request: &Request<'_>,
    security: &LinuxContainerSecurityContext,
    from_devices: &[cdi::Mount],
) -> Result<(Vec<Value>, Option<&'static str>)> {
    let mut asked: Vec<(PathBuf, Value)> = Vec::new();
    for volume in &request.volumes {
        require!(
            !volume.container_path.is_empty(),
            InvalidArgument,
            "a mount needs a container path"
        );
        asked.push((clean(&volume.container_path), bind(volume)?));
    }
    asked.extend(from_devices.iter().map(|mount| (clean(&mount.container_path), mount.to_oci())));

    let covered = |path: &Path| {
        asked.iter().any(|(taken, _)| {
            taken == path || (taken == Path::new("/dev") && path.starts_with(taken))
        })
    };
    let mut mounts = standard(request, security);
    mounts.retain(|(path, _)| !covered(path));
    mounts.extend(asked);
    mounts.sort_by_key(|(path, _)| path.components().count());

    let uses = |kind| request.volumes.iter().any(|volume| volume.propagation() == kind);
    let propagation = if uses(MountPropagation::PropagationBidirectional) {
        Some("rshared")
    } else {
        uses(MountPropagation::PropagationHostToContainer).then_some("rslave")
    };
    let finish = |(path, mut mount): (PathBuf, Value)| {
        mount["destination"] = json!(path);
        mount
    };
    Ok((mounts.into_iter().map(finish).collect(), propagation))
}

fn standard(
    request: &Request<'_>,
    security: &LinuxContainerSecurityContext,
) -> Vec<(PathBuf, Value)> {
    let (pod, isolation) = (request.pod, &request.pod.isolation);
    let mount = |kind: &str, source: &Path, options: &str| json!({"type": kind, "source": source, "options": options.split_whitespace().collect::<Vec<_>>()});
    let new = |kind, options: &str| mount(kind, Path::new(kind), options);
    let kernel = if security.privileged { "nosuid noexec nodev" } else { "nosuid noexec nodev ro" };
    // Only the owner of a network namespace may mount the sysfs that shows it.
    let borrows_sys = isolation.user.is_some() && isolation.network.is_none();
    let shm = if isolation.ipc.is_some() { pod.dir.join(files::SHM) } else { "/dev/shm".into() };
    let mut mounts: Vec<(PathBuf, Value)> = [
        ("/proc", new("proc", "nosuid noexec nodev")),
        ("/dev", new("tmpfs", "nosuid strictatime mode=755 size=65536k")),
        ("/dev/pts", new("devpts", "nosuid noexec newinstance ptmxmode=0666 mode=0620 gid=5")),
        ("/dev/mqueue", new("mqueue", "nosuid noexec nodev")),
        ("/dev/shm", mount("bind", &shm, "rbind rprivate")),
        (
            "/sys",
            if borrows_sys {
                mount("bind", "/sys".as_ref(), "rbind rprivate rro")
            } else {
                new("sysfs", kernel)
            },
        ),
        ("/sys/fs/cgroup", new("cgroup", kernel)),
    ]
    .map(|(path, mount)| (path.into(), mount))
    .into();
    let options = if security.readonly_rootfs { "rbind rprivate ro" } else { "rbind rprivate" };
    mounts.extend(files::ETC.map(|name| {
        (
            Path::new("/etc").join(name),
            mount("bind", &request.node.layout.etc_dir(&pod.id).join(name), options),
        )
    }));
    mounts
}

/// There is no `rw` option, which would make writable what the host has mounted read-only.
fn bind(volume: &cri::Mount) -> Result<Value> {
    let propagation = match MountPropagation::try_from(volume.propagation) {
        Ok(MountPropagation::PropagationPrivate) => "rprivate",
        Ok(MountPropagation::PropagationHostToContainer) => "rslave",
        Ok(MountPropagation::PropagationBidirectional) => "rshared",
        Err(_) => {
            return Err(fault!(
                InvalidArgument,
                "unknown mount propagation {}",
                volume.propagation
            ));
        }
    };
    let mut options = vec!["rbind", propagation];
    options.extend(volume.readonly.then_some("ro"));
    if volume.recursive_read_only {
        require!(
            volume.readonly,
            InvalidArgument,
            "a recursive read-only mount must be read-only: {:?}",
            volume.container_path
        );
        require!(
            propagation == "rprivate",
            InvalidArgument,
            "a recursive read-only mount needs private propagation: {:?}",
            volume.container_path
        );
        options.push("rro");
    }
    let mut mount = json!({"type": "bind", "source": volume.host_path, "options": options});
    if !(volume.uid_mappings.is_empty() && volume.gid_mappings.is_empty()) {
        mount["uidMappings"] = id_mappings(&volume.uid_mappings);
        mount["gidMappings"] = id_mappings(&volume.gid_mappings);
    }
    Ok(mount)
}

pub fn id_mappings(mappings: &[IdMapping]) -> Value {
    mappings.iter().map(|range| json!({"containerID": range.container_id, "hostID": range.host_id, "size": range.length})).collect()
}

/// A path in the container made absolute, without `.` or `..`.
pub fn clean(path: &str) -> PathBuf {
    Path::new(path).components().fold(PathBuf::from("/"), |mut clean, component| {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
        clean
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_path_are_equal() {
        for path in ["/a/b", "a/b/", "//a/./b", "/../a/c/../b"] {
            assert_eq!(clean(path).to_str(), Some("/a/b"));
        }
    }
}
