//! A container's OCI configuration. [`Spec::build`] makes one from a request and the host's facts,
//! and [`Spec::apply`] changes it. Nothing here reads a file or asks the kernel.
//!
//! The types are our own, since `oci-spec`'s add capabilities and limits that nobody asked for.

mod capabilities;
mod edits;
mod mounts;
mod oci;
mod process;
mod quota_guard;
mod resources;
mod sandbox;
mod seccomp;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_image::RunConfig;

pub use self::edits::Edits;
pub use self::mounts::ETC;
use self::oci::{DeviceRule, Linux, Root, Seccomp};
pub use self::oci::{Hook, Mount, Namespace, NamespaceKind, Process, Resources};
pub use self::oci::{IntelRdt, IoPriority, MemoryPolicy, Scheduler};
pub use self::oci::{Spec, Stage, User, to_json, to_value};
pub use self::process::{Overrides, valid_id};
pub use self::resources::limits;
pub use self::sandbox::{SandboxFacts, with_overhead};
use crate::config::HandlerSettings;
use crate::host::devices::Device;
use crate::host::{Host, trial};
use crate::id::PodId;
use crate::request::{ContainerRequest, Labels, PodRequest, Profile, Volume};

/// The name of a container's root in its bundle.
pub const ROOT: &str = "rootfs";

/// Fields that an older runtime would pass over in silence, each with the place at which the
/// `linux` part of a runtime's features tells of it.
pub const NEWER_FIELDS: [(&str, &str); 5] = [
    ("netDevices", "/netDevices/enabled"),
    ("memoryPolicy", "/memoryPolicy/modes/0"),
    ("intelRdt", "/intelRdt/enabled"),
    ("intelRdt.schemata", "/intelRdt/schemata"),
    ("intelRdt.enableMonitoring", "/intelRdt/monitoring"),
];

/// All that a spec depends on besides the request.
pub struct Facts<'a> {
    pub host: &'a Host,
    pub handler: &'a HandlerSettings,
    pub node_name: String,
    pub pod_id: &'a PodId,
    pub pod: &'a PodRequest,
    pub image: &'a RunConfig,
    /// As the user wrote it, if that is known.
    pub image_name: &'a str,
    pub place: Place,
    pub user: User,
    /// The requested volumes and the image's, each with a real path on the host.
    pub volumes: &'a [Volume],
    /// The directory with the pod's [`ETC`] files.
    pub etc: &'a Path,
    pub shm: &'a Path,
    pub devices: Vec<Device>,
    pub apparmor: Option<String>,
    pub labels: Option<&'a Labels>,
    /// The seccomp profile that the request names.
    pub seccomp: Option<serde_json::Value>,
}

/// Where its sandbox puts a container.
pub struct Place {
    pub cgroup: PathBuf,
    /// Those of the pod. A kind that is missing is the host's.
    pub shared: Vec<Namespace>,
    /// `None` for the host's.
    pub pid: Option<Namespace>,
}

impl Spec {
    pub fn build(request: &ContainerRequest, facts: Facts<'_>) -> Result<Self> {
        let (security, host, ranges) = (&request.security, facts.host, facts.pod.isolation.user);
        let granted = capabilities::Granted::new(security, host, ranges.is_some())?;
        let hidden = |paths: &[String]| if security.privileged { Vec::new() } else { paths.into() };
        let binds = mounts::binds(request, &facts);
        let own_cgroups = !security.privileged || ranges.is_some();
        let bare = Self {
            process: process::build(request, &facts, &granted)?,
            mounts: mounts::standard(security, &facts, own_cgroups),
            annotations: annotations(request, &facts),
            root: Root { path: ROOT.into(), readonly: security.readonly_rootfs },
            linux: Linux {
                namespaces: namespaces(&facts.place, own_cgroups),
                cgroups_path: facts.place.cgroup,
                uid_mappings: ranges.map(|ranges| mounts::id_mappings(&[ranges.uids])),
                gid_mappings: ranges.map(|ranges| mounts::id_mappings(&[ranges.gids])),
                resources: all_devices(
                    security.privileged && !facts.handler.privileged_without_host_devices,
                ),
                masked_paths: hidden(&security.masked_paths),
                readonly_paths: hidden(&security.readonly_paths),
                mount_label: facts.labels.map(|labels| labels.mount.clone()),
                seccomp: match request.seccomp {
                    None | Some(Profile::Unconfined) => None,
                    Some(Profile::Default) => {
                        Some(Seccomp::Own(seccomp::default(&granted.all, host.architecture)))
                    }
                    Some(Profile::Local(_)) => Some(Seccomp::Raw(
                        facts.seccomp.context("the seccomp profile was not read")?,
                    )),
                },
                ..Linux::default()
            },
            ..Self::empty()
        };
        bare.apply(Edits {
            devices: facts.devices,
            mounts: binds,
            root_propagation: facts.volumes.iter().map(|volume| volume.propagation).collect(),
            resources: Some(limits(host, &request.resources)?),
            ..Edits::default()
        })
    }

    /// The trial container, with each kind of isolation and with these of the host's files.
    pub fn trial(cgroup: PathBuf, files: &[(String, &str)]) -> Self {
        use NamespaceKind::{Cgroup, Ipc, Mount as Mounts, Network, Pid, Uts};
        let bind = |(from, to): &(String, &str)| {
            Mount::new(Path::new(to), "bind", from.as_ref(), "rbind ro")
        };
        let proc = Mount::new("/proc".as_ref(), "proc", "proc".as_ref(), "");
        let args = trial::COMMAND.map(String::from).into();
        Self {
            process: Process { args, cwd: "/".into(), ..Process::default() },
            mounts: [proc].into_iter().chain(files.iter().map(bind)).collect(),
            linux: Linux {
                namespaces: [Mounts, Pid, Ipc, Uts, Cgroup, Network].map(Namespace::new).into(),
                cgroups_path: cgroup,
                resources: all_devices(false),
                seccomp: Some(Seccomp::Own(seccomp::trial())),
                ..Linux::default()
            },
            ..Self::empty()
        }
    }

    fn empty() -> Self {
        let root = Root { path: ROOT.into(), readonly: false };
        Self { oci_version: "1.2.0".into(), root, ..Self::default() }
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    pub fn labels(&self) -> Option<Labels> {
        let (process, mount) = (&self.process.selinux_label, &self.linux.mount_label);
        Some(Labels { process: process.clone()?, mount: mount.clone()? })
    }

    pub fn cgroup(&self) -> &Path {
        &self.linux.cgroups_path
    }

    /// The path of its PID namespace, if it names one.
    pub fn pid_namespace(&self) -> Option<&Path> {
        self.linux.namespaces.iter().find(|it| it.kind == NamespaceKind::Pid)?.path.as_deref()
    }

    /// Whether it has a seccomp profile other than our default.
    pub fn has_custom_seccomp(&self) -> bool {
        matches!(self.linux.seccomp, Some(Seccomp::Raw(_)))
    }

    /// The names of the container's own, which only plugins set.
    pub fn sysctls(&self) -> impl Iterator<Item = &String> {
        self.linux.sysctl.keys()
    }

    pub fn rdt(&self) -> Option<&IntelRdt> {
        self.linux.intel_rdt.as_ref()
    }

    /// Whether a runtime has more to do after the container's exit than to remove its cgroup.
    pub fn outlasts_its_exit(&self) -> bool {
        self.rdt().is_some() || self.hooks.contains_key(&oci::Stage::Poststop)
    }

    /// Which of [`NEWER_FIELDS`] it uses.
    pub fn newer_fields(&self) -> [bool; NEWER_FIELDS.len()] {
        let rdt = self.rdt();
        [
            !self.linux.net_devices.is_empty(),
            self.linux.memory_policy.is_some(),
            rdt.is_some(),
            rdt.is_some_and(|rdt| !rdt.schemata.is_empty()),
            rdt.is_some_and(|rdt| rdt.enable_monitoring),
        ]
    }
}

impl Namespace {
    pub fn new(kind: NamespaceKind) -> Self {
        Self { kind, path: None }
    }
}

fn all_devices(allow: bool) -> Resources {
    Resources { devices: vec![DeviceRule::all(allow)], ..Resources::default() }
}

fn namespaces(place: &Place, own_cgroups: bool) -> Vec<Namespace> {
    let mut all = place.shared.clone();
    all.push(Namespace::new(NamespaceKind::Mount));
    all.extend(place.pid.clone());
    all.extend(own_cgroups.then(|| Namespace::new(NamespaceKind::Cgroup)));
    all
}

/// What hooks and security agents look for, under containerd's names. Of the pod's and the
/// container's own there are only those that the handler lists, since runtimes read some as options.
fn annotations(request: &ContainerRequest, facts: &Facts<'_>) -> BTreeMap<String, String> {
    let mut all =
        facts.handler.passed_on(&request.sandbox.annotations, &request.config.annotations);
    let own = [
        ("container-type", "container"),
        ("container-name", &request.name),
        ("image-name", facts.image_name),
    ];
    all.extend(cri_annotations(facts.pod_id, facts.pod, &own));
    all
}

/// Those that name the pod, and `own`, each with containerd's prefix.
pub fn cri_annotations(
    id: &PodId,
    pod: &PodRequest,
    own: &[(&str, &str)],
) -> BTreeMap<String, String> {
    let pods = [
        ("sandbox-id", &**id),
        ("sandbox-name", &pod.metadata.name),
        ("sandbox-namespace", &pod.metadata.namespace),
        ("sandbox-uid", &pod.metadata.uid),
    ];
    let all = pods.iter().chain(own);
    all.map(|(key, value)| (format!("io.kubernetes.cri.{key}"), (*value).into())).collect()
}
