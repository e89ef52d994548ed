//! Which namespaces a pod has of its own, and where they are pinned.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use davit_proto::cri::{self, IdMapping, NamespaceMode};

use crate::fault::{fault, require};
use crate::id::Id;
use crate::layout::Layout;

/// A namespace that is `None` is the host's.
#[derive(Debug)]
pub struct Isolation {
    pub network: Option<PathBuf>,
    pub uts: Option<PathBuf>,
    pub ipc: Option<PathBuf>,
    pub pid: PidMode,
    pub user: Option<(PathBuf, IdRanges)>,
    pub privileged: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum PidMode {
    Host,
    PerContainer,
    Shared(PathBuf),
}

/// A user namespace's one range of uids and one of gids, each starting at 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdRanges {
    pub uids: IdMapping,
    pub gids: IdMapping,
}

pub fn security_context(
    config: &cri::PodSandboxConfig,
) -> Option<&cri::LinuxSandboxSecurityContext> {
    config.linux.as_ref()?.security_context.as_ref()
}

/// A mode from a later protocol must not pass for the default, as the generated getters let it.
pub fn mode(number: i32) -> Result<NamespaceMode> {
    NamespaceMode::try_from(number)
        .map_err(|_| fault!(InvalidArgument, "unknown namespace mode {number}"))
}

impl Isolation {
    pub fn new(config: &cri::PodSandboxConfig, layout: &Layout, id: &Id) -> Result<Self> {
        let context = security_context(config);
        let options =
            context.and_then(|context| context.namespace_options.clone()).unwrap_or_default();
        let pin = |name| layout.pod_dir(id).join(name);
        let own = |number| anyhow::Ok(mode(number)? != NamespaceMode::Node);
        let isolation = Self {
            network: own(options.network)?.then(|| layout.network_namespace(id)),
            uts: own(options.network)?.then(|| pin("uts")),
            ipc: own(options.ipc)?.then(|| pin("ipc")),
            pid: match mode(options.pid)? {
                NamespaceMode::Node => PidMode::Host,
                NamespaceMode::Pod => PidMode::Shared(pin("pid")),
                NamespaceMode::Container => PidMode::PerContainer,
                NamespaceMode::Target => {
                    return Err(fault!(InvalidArgument, "a pod's PID mode cannot be TARGET"));
                }
            },
            user: IdRanges::new(options.userns_options.as_ref())?
                .map(|ranges| (pin("user"), ranges)),
            privileged: context.is_some_and(|context| context.privileged),
        };
        let shares_host = isolation.ipc.is_none() || isolation.pid == PidMode::Host;
        require!(
            isolation.user.is_none() || !shares_host,
            InvalidArgument,
            "a pod with a user namespace cannot use the host's PID or IPC namespace"
        );
        Ok(isolation)
    }

    /// The host's uid and gid of the pod's root.
    pub fn root_ids(&self) -> (u32, u32) {
        self.user.as_ref().map_or((0, 0), |(_, ranges)| (ranges.uids.host_id, ranges.gids.host_id))
    }

    /// The flags that make `davit-runtime pod` create all this.
    pub fn flags(&self, config: &cri::PodSandboxConfig) -> Result<Vec<OsString>> {
        let shared_pid = if let PidMode::Shared(path) = &self.pid { Some(path) } else { None };
        let user = self.user.as_ref().map(|(path, _)| path);
        let pins = [
            ("user", user),
            ("net", self.network.as_ref()),
            ("uts", self.uts.as_ref()),
            ("ipc", self.ipc.as_ref()),
            ("pid", shared_pid),
        ];
        let mut flags: Vec<String> = pins
            .iter()
            .filter_map(|(name, path)| Some(format!("--pin={name}={}", path.as_ref()?.display())))
            .collect();
        if let Some((_, IdRanges { uids, gids })) = &self.user {
            flags.push(format!("--uid-map=0 {} {}", uids.host_id, uids.length));
            flags.push(format!("--gid-map=0 {} {}", gids.host_id, gids.length));
        }
        if !config.hostname.is_empty() {
            flags.push(format!("--hostname={}", config.hostname));
        }
        if self.network.is_some() {
            // As containerd does: low ports and ping need no capability in a network of one's own.
            flags.push("--sysctl=net.ipv4.ip_unprivileged_port_start=0".into());
            flags.extend(
                self.user
                    .is_none()
                    .then(|| "--sysctl=net.ipv4.ping_group_range=0 2147483647".into()),
            );
        }
        for (key, value) in config.linux.iter().flat_map(|linux| &linux.sysctls) {
            require!(
                !key.contains(['=', '\0']) && !value.contains('\0'),
                InvalidArgument,
                "invalid sysctl {key:?}"
            );
            flags.push(format!("--sysctl={key}={value}"));
        }
        Ok(flags.into_iter().map(Into::into).collect())
    }
}

impl IdRanges {
    /// `None` means the host's user namespace.
    pub fn new(options: Option<&cri::UserNamespace>) -> Result<Option<Self>> {
        let Some(options) = options else { return Ok(None) };
        match (mode(options.mode)?, &options.uids[..], &options.gids[..]) {
            (NamespaceMode::Node, [], []) => Ok(None),
            (NamespaceMode::Node, ..) => {
                Err(fault!(InvalidArgument, "the NODE user namespace takes no id mappings"))
            }
            (NamespaceMode::Pod, &[uids], &[gids]) => {
                let valid = |range: IdMapping| {
                    range.container_id == 0
                        && range.length > 0
                        && range.host_id.checked_add(range.length).is_some()
                };
                require!(
                    valid(uids) && valid(gids),
                    InvalidArgument,
                    "an id mapping must start at container id 0, and fit in 32 bits"
                );
                Ok(Some(Self { uids, gids }))
            }
            (NamespaceMode::Pod, ..) => Err(fault!(
                InvalidArgument,
                "a user namespace needs exactly one uid and one gid mapping"
            )),
            (other, ..) => Err(fault!(
                InvalidArgument,
                "unsupported user namespace mode {}",
                other.as_str_name()
            )),
        }
    }
}
