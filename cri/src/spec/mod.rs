//! From a CRI request and an image's configuration to an OCI `config.json`.
//!
//! The JSON is written out here as it will read in the bundle. Typed builders would add defaults
//! of their own, and could not pass a user's seccomp profile or CDI edits through untouched.

pub mod apparmor;
mod capabilities;
mod cdi;
mod devices;
pub mod mounts;
mod process;
pub mod resources;
mod seccomp;
mod user;

use anyhow::Result;
use davit_image::RunConfig;
use davit_proto::cri::{self, LinuxContainerSecurityContext};
use davit_rootdir::RootDir;
use serde_json::{Value, json};

use crate::fault::require;
use crate::host::Host;
use crate::id::Id;
use crate::node::Node;
use crate::pod::Pod;
use crate::pod::isolation::{IdRanges, PidMode};

pub struct Request<'a> {
    pub node: &'a Node,
    pub id: &'a Id,
    pub pod: &'a Pod,
    pub config: &'a cri::ContainerConfig,
    pub image: &'a RunConfig,
    /// The container's mounted root.
    pub root: &'a RootDir,
    /// The requested mounts and the image's, each with a real path on the host.
    pub volumes: Vec<cri::Mount>,
    pub pid: PidMode,
    pub apparmor: Option<String>,
}

pub fn security_context(config: &cri::ContainerConfig) -> Option<&LinuxContainerSecurityContext> {
    config.linux.as_ref()?.security_context.as_ref()
}

/// Where SELinux is off, labels mean nothing. Where it is on, ignoring one would weaken the pod.
pub fn refuse_selinux_options(host: &Host, options: Option<&cri::SeLinuxOption>) -> Result<()> {
    let asked = options.is_some_and(|options| *options != cri::SeLinuxOption::default());
    require!(
        !(asked && host.selinux),
        Unimplemented,
        "selinux_options cannot be honoured: davit does not label containers"
    );
    Ok(())
}

impl Request<'_> {
    /// The configuration, and the user that it settled on.
    pub fn build(&self) -> Result<(Value, cri::LinuxContainerUser)> {
        let host = &self.node.host;
        let security = security_context(self.config).cloned().unwrap_or_default();
        self.check(&security)?;
        let wanted = self
            .config
            .linux
            .as_ref()
            .and_then(|linux| linux.resources.clone())
            .unwrap_or_default();
        let edits = cdi::edits(&self.node.config().cdi_dirs, self.config)?;
        let user = user::resolve(&security, &self.image.user, self.root, &edits.additional_gids)?;
        let capabilities =
            capabilities::Granted::new(&security, host, self.pod.isolation.user.is_some())?;
        let devices =
            devices::Devices::new(&self.config.devices, &edits.device_nodes, security.privileged)?;
        let (mounts, propagation) = mounts::all(self, &security, &edits.mounts)?;
        let mut limits = resources::limits(host, &wanted)?;
        limits["devices"] = json!(devices.rules);
        let unless_privileged = |paths| if security.privileged { json!([]) } else { json!(paths) };

        let mut spec = json!({
            "ociVersion": "1.2.0",
            "root": {"path": "rootfs", "readonly": security.readonly_rootfs},
            "process": {
                "terminal": self.config.tty,
                "args": process::command(self.config, self.image)?,
                "cwd": process::directory(self.config, self.image),
                "user": {"uid": user.uid, "gid": user.gid, "additionalGids": user.supplemental_groups},
                "capabilities": capabilities.sets(),
                "noNewPrivileges": security.no_new_privs,
                "rlimits": [{"type": "RLIMIT_NOFILE", "soft": host.open_files, "hard": host.open_files}],
                // Always set, or the container would inherit the shim's protection.
                "oomScoreAdj": wanted.oom_score_adj.clamp(host.lowest_oom_score, 1000),
                "apparmorProfile": self.apparmor,
            },
            "mounts": mounts,
            "hooks": edits.hooks_by_stage()?,
            "annotations": self.annotations(),
            "linux": {
                "cgroupsPath": self.pod.record().cgroups.child(self.id),
                "namespaces": self.namespaces(security.privileged),
                "resources": limits,
                "devices": devices.nodes,
                "rootfsPropagation": propagation,
                "maskedPaths": unless_privileged(&security.masked_paths),
                "readonlyPaths": unless_privileged(&security.readonly_paths),
                "seccomp": seccomp::profile(&security, &capabilities.all)?,
            },
        });
        process::set_environment(&mut spec["process"], self, &edits.env)?;
        if let Some((_, IdRanges { uids, gids })) = &self.pod.isolation.user {
            spec["linux"]["uidMappings"] = mounts::id_mappings(&[*uids]);
            spec["linux"]["gidMappings"] = mounts::id_mappings(&[*gids]);
        }
        // crun, unlike runc, does not take null for absent.
        drop_nulls(&mut spec);
        Ok((spec, user))
    }

    fn check(&self, security: &LinuxContainerSecurityContext) -> Result<()> {
        let isolation = &self.pod.isolation;
        require!(
            !security.privileged || isolation.privileged,
            InvalidArgument,
            "no privileged container is allowed in a pod sandbox that is not privileged"
        );
        let asked = IdRanges::new(
            security.namespace_options.as_ref().and_then(|options| options.userns_options.as_ref()),
        )?;
        let pods = isolation.user.as_ref().map(|(_, ranges)| *ranges);
        require!(
            asked.is_none() || asked == pods,
            InvalidArgument,
            "a container's user namespace must be the same as its pod's"
        );
        refuse_selinux_options(&self.node.host, security.selinux_options.as_ref())
    }

    fn namespaces(&self, privileged: bool) -> Vec<Value> {
        let isolation = &self.pod.isolation;
        let user = isolation.user.as_ref().map(|(pin, _)| pin);
        let pins = [
            ("user", user),
            ("network", isolation.network.as_ref()),
            ("uts", isolation.uts.as_ref()),
            ("ipc", isolation.ipc.as_ref()),
        ];
        let mut all: Vec<Value> = pins
            .iter()
            .filter_map(|(kind, pin)| Some(json!({"type": kind, "path": (*pin)?})))
            .collect();
        all.push(json!({"type": "mount"}));
        all.extend(match &self.pid {
            PidMode::Host => None,
            PidMode::PerContainer => Some(json!({"type": "pid"})),
            PidMode::Shared(pin) => Some(json!({"type": "pid", "path": pin})),
        });
        all.extend((!privileged || user.is_some()).then(|| json!({"type": "cgroup"})));
        all
    }

    /// What hooks and security agents look for, under containerd's names. The pod's own
    /// annotations are left out, since runtimes read some as options.
    fn annotations(&self) -> Value {
        let pod = self.pod.record().config.metadata.clone().unwrap_or_default();
        json!({
            "io.kubernetes.cri.container-type": "container",
            "io.kubernetes.cri.container-name": self.config.metadata.as_ref().map(|metadata| &metadata.name),
            "io.kubernetes.cri.sandbox-id": &*self.pod.id,
            "io.kubernetes.cri.sandbox-name": pod.name,
            "io.kubernetes.cri.sandbox-namespace": pod.namespace,
            "io.kubernetes.cri.sandbox-uid": pod.uid,
        })
    }
}

fn drop_nulls(json: &mut Value) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        _ => {}
    }
}
