//! Where a pod's cgroups go, under either driver.
//!
//! The shim and each container get a cgroup side by side. With cgroupfs they lie directly in the
//! kubelet's pod cgroup. With systemd they lie in one delegated scope: systemd would remove a
//! scope per container with its last process, before its OOM kills could be read.

use std::path::{Path, PathBuf};

use anyhow::Result;
use davit_linux::cgroup::{self, Cgroup, Tree};
use davit_linux::systemd::{self, Manager};

use crate::config::CgroupDriver;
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
    /// The slice in which it is a systemd scope, or empty.
    #[prost(string, tag = 3)]
    slice: String,
}

impl Placement {
    /// `parent` may be a path or a slice, whichever the driver.
    pub(super) fn plan(
        driver: CgroupDriver,
        tree: &Tree,
        parent: &str,
        pod: &PodId,
    ) -> Result<Self> {
        // Half the id, since cAdvisor takes any cgroup with a whole one for that container's.
        let own = format!("davit-pod-{}", &pod[..32]);
        let slice =
            parent.trim_end_matches('/').rsplit('/').next().filter(|name| name.ends_with(".slice"));
        let planned = match (driver, slice.or(parent.is_empty().then_some("system.slice"))) {
            (CgroupDriver::Systemd, Some(slice)) => {
                let scope =
                    systemd::slice_path(slice).code(Code::InvalidArgument)?.join(own + ".scope");
                Self { parent: text(&scope), owned: true, slice: slice.into() }
            }
            _ if Path::new(parent).file_name().is_none() && !parent.contains("..") => {
                Self { parent: format!("/{own}"), owned: true, slice: String::new() }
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
        let slice =
            parent.parent().and_then(Path::file_name).filter(|_| leaf.extension().is_some());
        let (parent, slice) = (text(parent), text(slice.unwrap_or_default().as_ref()));
        Some(Self { owned: parent.contains(&pod[..32]), parent, slice })
    }

    pub(super) fn uses_systemd(&self) -> bool {
        !self.slice.is_empty()
    }

    /// The name of a container's cgroup or, given the pod's id, of the shim's.
    pub(super) fn child(&self, id: &str) -> PathBuf {
        Path::new(&self.parent).join(if self.uses_systemd() {
            format!("davit-{id}.scope")
        } else {
            id.into()
        })
    }

    /// Has systemd make the pod's scope around the shim and the reaper, then moves them to their
    /// leaf: a cgroup that hands controllers down can hold no process itself.
    pub(super) fn start_scope(&self, tree: &Tree, pod: &PodId, pids: &[i32]) -> Result<()> {
        let name = self.parent.rsplit('/').next().unwrap_or_default();
        let properties = systemd::delegated_scope("davit pod", &self.slice, pids);
        Manager::system()?.start_scope(name, &properties)?;
        let path = tree.path(&self.child(pod))?;
        std::fs::create_dir(&path)?;
        let leaf = Cgroup::open(&path)?;
        pids.iter().try_for_each(|pid| leaf.write("cgroup.procs", &pid.to_string()))
    }

    /// Kills and removes what is the pod's own, once its containers have gone.
    pub(super) fn destroy(&self, tree: &Tree, pod: &PodId) -> Result<()> {
        Cgroup::destroy(&tree.path(&if self.owned {
            self.parent.clone().into()
        } else {
            self.child(pod)
        })?)
    }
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
            (
                Systemd,
                "/k.slice/k-p.slice",
                "/k.slice/k-p.slice/davit-pod-POD.scope/davit-ID.scope",
            ),
            (Systemd, "", "/system.slice/davit-pod-POD.scope/davit-ID.scope"),
            (Systemd, "/kubepods/pod1", "/kubepods/pod1/ID"),
        ] {
            assert_eq!(container_cgroup(driver, parent).unwrap(), expected);
        }
        assert!(container_cgroup(Cgroupfs, "/a/../..").is_err());
    }
}
