//! Where a pod's cgroups go, under either driver.
//!
//! The shim and each container get a cgroup side by side, directly in the kubelet's pod cgroup.
//! They are named as on containerd, since security and network agents match nothing else.

use std::path::{Path, PathBuf};

use anyhow::Result;
use davit_linux::cgroup::{self, Cgroup, Tree};
use davit_linux::systemd::{self, Manager};

use crate::config::{CgroupDriver, HandlerKind};
use crate::fault::{Code, WithCode};
use crate::id::PodId;
use crate::text::text;

/// Where a pod's cgroups are. It is stored in the pod's record.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Placement {
    /// The name of the cgroup that holds the shim's and the containers'.
    #[prost(string, tag = 1)]
    pub(super) parent: String,
    /// Whether davit made it, rather than the kubelet.
    #[prost(bool, tag = 2)]
    owned: bool,
    /// Under systemd, the slice that it is or lies in. Otherwise empty.
    #[prost(string, tag = 3)]
    slice: String,
    /// Whether it is that slice, with a scope for each container. In version 1 it was one scope in
    /// the slice, with plain cgroups inside, and a pod that was started so stays so.
    #[prost(bool, tag = 4)]
    scopes: bool,
    /// That of its handler when it started, which the configuration may have changed since.
    #[prost(enumeration = "HandlerKind", tag = 5)]
    kind: i32,
}

/// What a scope's name starts with.
const PREFIX: &str = "cri-containerd";

impl Placement {
    /// `parent` may be a path or a slice, whichever the driver.
    pub(super) fn plan(
        driver: CgroupDriver,
        tree: &Tree,
        parent: &str,
        pod: &PodId,
    ) -> Result<Self> {
        // Half the id, since cAdvisor takes any cgroup with a whole one for that container's.
        let half = &pod[..32];
        // In a slice's name each dash is a level.
        let own_slice = format!("system-davit_pod_{half}.slice");
        let slice =
            parent.trim_end_matches('/').rsplit('/').next().filter(|name| name.ends_with(".slice"));
        let planned = match (driver, slice.or(parent.is_empty().then_some(&own_slice))) {
            (CgroupDriver::Systemd, Some(slice)) => Self {
                parent: text(&systemd::slice_path(slice).code(Code::InvalidArgument)?),
                owned: parent.is_empty(),
                slice: slice.into(),
                scopes: true,
                ..Self::default()
            },
            _ if Path::new(parent).file_name().is_none() && !parent.contains("..") => {
                Self { parent: format!("/davit-pod-{half}"), owned: true, ..Self::default() }
            }
            (_, Some(slice)) if slice == parent => Self {
                parent: text(&systemd::slice_path(slice).code(Code::InvalidArgument)?),
                ..Self::default()
            },
            _ => Self { parent: text(&Path::new("/").join(parent)), ..Self::default() },
        };
        tree.path(planned.parent.as_ref()).code(Code::InvalidArgument)?;
        Ok(planned)
    }

    /// Without a record, only the shim knows where the pod's cgroups are.
    pub(super) fn of_shim(pid: i32, pod: &PodId) -> Option<Self> {
        let leaf = cgroup::name_of(pid).ok().filter(|leaf| text(leaf).contains(&**pod))?;
        let parent = leaf.parent()?;
        let scopes = leaf.ends_with(scope(pod));
        let slice = if scopes { Some(parent) } else { parent.parent() };
        let slice = slice.and_then(Path::file_name).filter(|_| leaf.extension().is_some());
        let (parent, slice) = (text(parent), text(slice.unwrap_or_default().as_ref()));
        Some(Self { owned: parent.contains(&pod[..32]), parent, slice, scopes, ..Self::default() })
    }

    pub(super) fn of_kind(self, kind: HandlerKind) -> Self {
        Self { kind: kind.into(), ..self }
    }

    pub(super) fn is_owned(&self) -> bool {
        self.owned
    }

    /// Whether systemd makes the shim's cgroup and each container's.
    pub(super) fn has_scopes(&self) -> bool {
        self.scopes
    }

    /// The name of a container's cgroup or, given the pod's id, of the shim's.
    pub(super) fn child(&self, id: &str) -> PathBuf {
        Path::new(&self.parent).join(match (self.scopes, self.slice.is_empty()) {
            (true, _) => scope(id),
            (false, false) => format!("davit-{id}.scope"),
            (false, true) => id.into(),
        })
    }

    /// A container's cgroup, as a runtime is told it.
    pub(super) fn cgroups_path(&self, id: &str) -> PathBuf {
        if self.scopes { format!("{}:{PREFIX}:{id}", self.slice).into() } else { self.child(id) }
    }

    /// Has systemd make a scope around the shim and the reaper. As it is delegated, the slice keeps
    /// every controller, and so its counts, for as long as the pod lasts.
    pub(super) fn start_scope(&self, pod: &PodId, pids: &[i32]) -> Result<()> {
        let properties = systemd::delegated_scope("davit pod", &self.slice, pids);
        Manager::system()?.start_scope(&scope(pod), &properties)
    }

    /// Kills what is in a [`Self::child`], and removes it.
    pub(super) fn destroy_child(&self, tree: &Tree, id: &str) -> Result<()> {
        self.destroy_cgroup(tree, &self.child(id))
    }

    /// Kills and removes what is the pod's own, once its containers have gone.
    pub(super) fn destroy(&self, tree: &Tree, pod: &PodId) -> Result<()> {
        self.destroy_child(tree, pod)?;
        if self.owned { self.destroy_cgroup(tree, self.parent.as_ref()) } else { Ok(()) }
    }

    fn destroy_cgroup(&self, tree: &Tree, name: &Path) -> Result<()> {
        let path = tree.path(name)?;
        let unit = name.file_name().filter(|_| self.scopes && path.exists());
        Cgroup::destroy(&path)?;
        if let Some(unit) = unit {
            // systemd never stops a slice by itself, nor a scope that went before it saw it empty.
            // This fails if the unit has gone.
            let _ = Manager::system()?.stop(&unit.to_string_lossy());
        }
        Ok(())
    }
}

fn scope(id: &str) -> String {
    format!("{PREFIX}-{id}.scope")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn container_cgroup(driver: CgroupDriver, parent: &str) -> Result<String> {
        let (pod, container) = (PodId::parse(&"a".repeat(64)).unwrap(), "c".repeat(64));
        let name = text(&Placement::plan(driver, &Tree::find()?, parent, &pod)?.child(&container));
        Ok(name.replace(&*container, "ID").replace(&pod[..32], "POD"))
    }

    #[test]
    fn either_driver_takes_either_form_of_parent() {
        use CgroupDriver::{Cgroupfs, Systemd};
        for (driver, parent, expected) in [
            (Cgroupfs, "/kubepods/pod1", "/kubepods/pod1/ID"),
            (Cgroupfs, "k-p.slice", "/k.slice/k-p.slice/ID"),
            (Cgroupfs, "", "/davit-pod-POD/ID"),
            (Cgroupfs, "/", "/davit-pod-POD/ID"),
            (Systemd, "/k.slice/k-p.slice", "/k.slice/k-p.slice/cri-containerd-ID.scope"),
            (Systemd, "", "/system.slice/system-davit_pod_POD.slice/cri-containerd-ID.scope"),
            (Systemd, "/kubepods/pod1", "/kubepods/pod1/ID"),
        ] {
            assert_eq!(container_cgroup(driver, parent).unwrap(), expected);
        }
        assert!(container_cgroup(Cgroupfs, "/a/../..").is_err());
    }

    #[test]
    fn a_pod_of_version_1_keeps_its_layout() {
        let stored = b"\x0a\x10/k.slice/p.scope\x10\x01\x1a\x07k.slice";
        let placement = <Placement as prost::Message>::decode(&stored[..]).unwrap();
        assert_eq!(placement.cgroups_path("ID"), Path::new("/k.slice/p.scope/davit-ID.scope"));
        assert!(!placement.has_scopes());
    }
}
