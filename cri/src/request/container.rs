//! What CreateContainer asks for.

use std::path::{Component, Path};

use anyhow::Result;
use davit_linux::signal::Signal;
use davit_proto::cri::security_profile::ProfileType;
use davit_proto::cri::{self, NamespaceMode, SecurityProfile};

use super::{Context, IdRanges, PidMode, PodRequest, Volume, check_size, mode};
use crate::fault::{fault, require};
use crate::id::PodId;
use crate::text::text;

pub struct ContainerRequest {
    pub config: cri::ContainerConfig,
    /// The pod as the kubelet sees it now. It is privileged once it has a privileged ephemeral
    /// container, and its annotations may have changed.
    pub sandbox: cri::PodSandboxConfig,
    pub name: String,
    pub image: String,
    pub security: cri::LinuxContainerSecurityContext,
    pub resources: cri::LinuxContainerResources,
    pub pid: PidChoice,
    /// A privileged container has none, whatever it asks for.
    pub seccomp: Option<Profile>,
    pub apparmor: Option<Profile>,
    pub asked_label: Context,
    pub volumes: Vec<Volume>,
    /// Empty to discard the output.
    pub log_path: String,
    /// Only the operator can ask for this.
    pub debugs: Option<Target>,
}

/// The container that a debugger is for.
pub struct Target {
    pub id: String,
    /// A tree of mounts that is attached nowhere.
    pub files: std::os::fd::OwnedFd,
}

impl Target {
    /// Where the debugger finds the files.
    pub const DIRECTORY: &str = "/target";
}

/// Whose PID namespace a container gets.
#[derive(PartialEq)]
pub enum PidChoice {
    Host,
    Own,
    Pod,
    /// That of the container whose id starts so.
    Target(String),
}

/// A seccomp or AppArmor profile.
pub enum Profile {
    Unconfined,
    Default,
    /// One on the node, by its path or name.
    Local(String),
}

impl ContainerRequest {
    /// A container gets no namespace of the host's that its pod does not have.
    pub fn parse(
        config: cri::ContainerConfig,
        sandbox: Option<cri::PodSandboxConfig>,
        pod: &PodRequest,
    ) -> Result<Self> {
        let sandbox = sandbox.filter(|sandbox| sandbox.metadata.is_some());
        let sandbox = sandbox.unwrap_or_else(|| pod.config.clone());
        let pods_security =
            sandbox.linux.as_ref().and_then(|linux| linux.security_context.as_ref());
        let name = config.metadata.clone().unwrap_or_default().name;
        require!(!name.is_empty(), InvalidArgument, "a container needs metadata with a name");
        check_size("container", &config, &[&name])?;
        let image = config.image.clone().unwrap_or_default().image;
        require!(!image.is_empty(), InvalidArgument, "a container needs an image");
        let linux = config.linux.clone().unwrap_or_default();
        let security = linux.security_context.unwrap_or_default();
        require!(
            !security.privileged || pods_security.is_some_and(|security| security.privileged),
            InvalidArgument,
            "no privileged container allowed in sandbox: the request's sandbox_config is not privileged"
        );
        let namespaces = security.namespace_options.clone().unwrap_or_default();
        let user = IdRanges::parse(namespaces.userns_options.as_ref())?;
        require!(
            user.is_none() || user == pod.isolation.user,
            InvalidArgument,
            "a container's user namespace must be the same as its pod's"
        );
        refuse_classes(&name, &config, &sandbox)?;
        super::tmpfs::check_annotations(&config)?;
        let seccomp = Profile::parse(security.seccomp.as_ref(), &security.seccomp_profile_path)?;
        Ok(Self {
            pid: match (mode(namespaces.pid)?, pod.isolation.pid) {
                (NamespaceMode::Target, _) => PidChoice::Target(namespaces.target_id),
                (NamespaceMode::Container, _) | (_, PidMode::PerContainer) => PidChoice::Own,
                (_, PidMode::Shared) => PidChoice::Pod,
                (_, PidMode::Host) => PidChoice::Host,
            },
            seccomp: seccomp.filter(|_| !security.privileged),
            apparmor: Profile::parse(security.apparmor.as_ref(), &security.apparmor_profile)?,
            asked_label: Context::asked(security.selinux_options.as_ref()),
            volumes: config.mounts.iter().map(Volume::parse).collect::<Result<_>>()?,
            log_path: log_path(&sandbox.log_directory, &config.log_path)?,
            resources: linux.resources.unwrap_or_default(),
            debugs: None,
            name,
            image,
            security,
            config,
            sandbox,
        })
    }
}

/// Annotations can put a container in a class of block I/O or of the processor's cache. We have
/// none, and refuse them as a containerd without any does.
fn refuse_classes(
    name: &str,
    config: &cri::ContainerConfig,
    pod: &cri::PodSandboxConfig,
) -> Result<()> {
    for kind in ["blockio", "rdt"] {
        let of_pod = |whom| {
            pod.annotations.get_key_value(&format!("{kind}.resources.beta.kubernetes.io/{whom}"))
        };
        let asked = config.annotations.get_key_value(&format!("io.kubernetes.cri.{kind}-class"));
        let asked = asked.or(of_pod(format!("container.{name}"))).or(of_pod("pod".into()));
        if let Some((key, class)) = asked.filter(|(_, class)| !class.is_empty()) {
            return Err(fault!(
                FailedPrecondition,
                "{key:?} asks for the class {class:?}, and davit has no {kind} classes"
            ));
        }
    }
    Ok(())
}

/// The name that only one container may have.
pub fn container_name(pod: &PodId, config: &cri::ContainerConfig) -> String {
    let cri::ContainerMetadata { name, attempt } = config.metadata.clone().unwrap_or_default();
    format!("{name:?} (attempt {attempt} in pod {pod})")
}

/// The protocol numbers signals in its own way, so they go by name.
pub fn host_signal(signal: cri::Signal) -> Option<Signal> {
    signal.as_str_name().replace("PLUS", "+").replace("MINUS", "-").parse().ok()
}

impl Profile {
    /// What a profile message asks for or, without one, the string that it replaced.
    fn parse(message: Option<&SecurityProfile>, older: &str) -> Result<Option<Self>> {
        let local =
            |name: &str| Self::Local(name.strip_prefix("localhost/").unwrap_or(name).into());
        let Some(SecurityProfile { profile_type, localhost_ref }) = message else {
            return match (older, older.strip_prefix("localhost/")) {
                ("", _) => Ok(None),
                ("unconfined", _) => Ok(Some(Self::Unconfined)),
                ("runtime/default" | "docker/default", _) => Ok(Some(Self::Default)),
                (_, Some(name)) => Ok(Some(local(name))),
                _ => Err(fault!(InvalidArgument, "unknown profile {older:?}")),
            };
        };
        let kind = ProfileType::try_from(*profile_type)
            .map_err(|_| fault!(InvalidArgument, "unknown profile type {profile_type}"))?;
        require!(
            localhost_ref.is_empty() != (kind == ProfileType::Localhost),
            InvalidArgument,
            "localhost_ref must be set for a Localhost profile, and for no other"
        );
        Ok(Some(match kind {
            ProfileType::Unconfined => Self::Unconfined,
            ProfileType::RuntimeDefault => Self::Default,
            ProfileType::Localhost => local(localhost_ref),
        }))
    }
}

/// Empty unless both parts are given.
fn log_path(directory: &str, name: &str) -> Result<String> {
    if directory.is_empty() || name.is_empty() {
        return Ok(String::new());
    }
    let climbs = Path::new(name).components().any(|part| part == Component::ParentDir);
    require!(!climbs, InvalidArgument, "the log path {name:?} leaves the pod's log directory");
    Ok(text(&std::path::absolute(directory)?.join(name.trim_start_matches('/'))))
}
