//! What RunPodSandbox asks for.

use anyhow::Result;
use davit_proto::cri::{self, IdMapping, NamespaceMode};

use super::{Context, Labels, STANDALONE, check_size, mode};
use crate::fault::{fault, require};

#[derive(Default)]
pub struct PodRequest {
    pub config: cri::PodSandboxConfig,
    pub metadata: cri::PodSandboxMetadata,
    /// The one that runs it. Empty is davit's own.
    pub handler: String,
    /// Whether the request named none, and so got the node's default.
    pub by_default: bool,
    pub isolation: Isolation,
    pub asked_label: Context,
    /// What the node has made of that.
    pub labels: Option<Labels>,
}

/// Which namespaces a pod has of its own. By default it has the host's.
#[derive(Clone, Copy, Default)]
pub struct Isolation {
    /// The UTS namespace goes with it.
    pub network: bool,
    pub ipc: bool,
    pub pid: PidMode,
    pub user: Option<IdRanges>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum PidMode {
    #[default]
    Host,
    PerContainer,
    Shared,
}

/// A user namespace's one range of uids and one of gids, each starting at 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct IdRanges {
    pub uids: IdMapping,
    pub gids: IdMapping,
}

impl PodRequest {
    /// `default` is the handler of a pod that names none.
    pub fn parse(config: cri::PodSandboxConfig, handler: String, default: &str) -> Result<Self> {
        let names = config.metadata.clone().unwrap_or_default();
        require!(
            !names.name.is_empty(),
            InvalidArgument,
            "a pod sandbox needs metadata with a name"
        );
        check_size("pod", &config, &[&names.name, &names.namespace, &names.uid])?;
        check_words(&config)?;
        let by_default = handler.is_empty();
        let pod =
            Self::stored(config, if by_default { default.into() } else { handler }, by_default)?;
        require!(
            pod.isolation.network || pod.config.hostname.is_empty(),
            InvalidArgument,
            "a pod on the host's network has the host's name, and cannot have the hostname {:?}",
            pod.config.hostname
        );
        Ok(pod)
    }

    /// A request from a record. A new rule belongs in `parse`, or it would refuse old pods.
    pub fn stored(
        config: cri::PodSandboxConfig,
        handler: String,
        by_default: bool,
    ) -> Result<Self> {
        let security = config.linux.as_ref().and_then(|linux| linux.security_context.clone());
        let security = security.unwrap_or_default();
        Ok(Self {
            metadata: config.metadata.clone().unwrap_or_default(),
            asked_label: Context::asked(security.selinux_options.as_ref()),
            labels: None,
            isolation: Isolation::parse(security)?,
            config,
            handler,
            by_default,
        })
    }

    /// The handler as the request named it.
    pub fn asked_handler(&self) -> String {
        if self.by_default { String::new() } else { self.handler.clone() }
    }

    /// The name that only one pod on a node may have.
    pub fn name(&self) -> String {
        let cri::PodSandboxMetadata { name, uid, namespace, attempt } = &self.metadata;
        format!("{name:?} (namespace {namespace:?}, uid {uid:?}, attempt {attempt})")
    }

    /// A pod's author can set the annotation too, but a kubelet always names a directory for logs.
    pub fn is_standalone(&self) -> bool {
        self.config.annotations.contains_key(STANDALONE) && self.config.log_directory.is_empty()
    }

    pub fn cgroup_parent(&self) -> &str {
        self.config.linux.as_ref().map_or("", |linux| &linux.cgroup_parent)
    }
}

/// Refuses text that would become more than one word of the pod's files in `/etc`.
fn check_words(config: &cri::PodSandboxConfig) -> Result<()> {
    let dns = config
        .dns_config
        .iter()
        .flat_map(|dns| dns.servers.iter().chain(&dns.searches).chain(&dns.options));
    for text in dns.chain([&config.hostname]) {
        require!(
            !text.contains(char::is_control),
            InvalidArgument,
            "the hostname or DNS setting {text:?} has a control character"
        );
    }
    require!(
        config.hostname.len() <= 64,
        InvalidArgument,
        "the hostname {:?} is longer than 64 bytes",
        config.hostname
    );
    Ok(())
}

impl Isolation {
    fn parse(security: cri::LinuxSandboxSecurityContext) -> Result<Self> {
        let options = security.namespace_options.unwrap_or_default();
        let isolation = Self {
            network: mode(options.network)? != NamespaceMode::Node,
            ipc: mode(options.ipc)? != NamespaceMode::Node,
            pid: match mode(options.pid)? {
                NamespaceMode::Node => PidMode::Host,
                NamespaceMode::Pod => PidMode::Shared,
                NamespaceMode::Container => PidMode::PerContainer,
                NamespaceMode::Target => {
                    return Err(fault!(InvalidArgument, "a pod's PID mode cannot be TARGET"));
                }
            },
            user: IdRanges::parse(options.userns_options.as_ref())?,
        };
        require!(
            isolation.user.is_none() || (isolation.ipc && isolation.pid != PidMode::Host),
            InvalidArgument,
            "a pod with a user namespace cannot use the host's PID or IPC namespace"
        );
        Ok(isolation)
    }

    /// The host's uid and gid of the pod's root.
    pub fn root_ids(&self) -> (u32, u32) {
        self.user.map_or((0, 0), |ranges| (ranges.uids.host_id, ranges.gids.host_id))
    }
}

impl IdRanges {
    /// `None` means the host's user namespace.
    pub(super) fn parse(options: Option<&cri::UserNamespace>) -> Result<Option<Self>> {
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
