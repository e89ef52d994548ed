//! Requests as a kubelet writes them, and short ways to change them.

use davit_proto::cri::*;

use crate::isolation::scratch;

pub const BUSYBOX: &str = "docker.io/library/busybox:latest";

/// A pod with a network of its own, whose containers each have their own PID namespace.
pub fn pod(name: &str) -> PodSandboxConfig {
    let metadata = PodSandboxMetadata {
        name: name.into(),
        uid: format!("uid-{name}"),
        namespace: "default".into(),
        attempt: 0,
    };
    let log_directory = scratch().join("logs").join(name).to_str().unwrap().into();
    let mut config = PodSandboxConfig {
        metadata: Some(metadata),
        hostname: name.into(),
        log_directory,
        ..Default::default()
    };
    config.namespaces().set_pid(NamespaceMode::Container);
    config
}

/// A pod on the host's network.
pub fn host_pod(name: &str) -> PodSandboxConfig {
    let config = PodSandboxConfig { hostname: String::new(), ..pod(name) };
    config.with(|config| config.namespaces().set_network(NamespaceMode::Node))
}

/// A busybox container that runs a shell script under the default seccomp profile.
pub fn container(name: &str, script: &str) -> ContainerConfig {
    let mut config = ContainerConfig {
        metadata: Some(ContainerMetadata { name: name.into(), attempt: 0 }),
        image: Some(image(BUSYBOX)),
        command: ["sh", "-c", script].map(String::from).into(),
        log_path: format!("{name}.log"),
        ..Default::default()
    };
    config.namespaces().set_pid(NamespaceMode::Container);
    config.security().seccomp = Some(SecurityProfile::default());
    config
}

/// A container that runs until it is killed.
pub fn sleeper(name: &str) -> ContainerConfig {
    container(name, "exec sleep 1000000")
}

/// A sleeper that shares the pod's PID namespace, and may inspect every process in it.
pub fn debugger(name: &str) -> ContainerConfig {
    sleeper(name).with(|config| {
        config.namespaces().set_pid(NamespaceMode::Pod);
        let security = config.security();
        security.capabilities.get_or_insert_default().add_capabilities = vec!["SYS_PTRACE".into()];
        security
            .apparmor
            .get_or_insert_default()
            .set_profile_type(security_profile::ProfileType::Unconfined);
    })
}

pub fn image(name: &str) -> ImageSpec {
    ImageSpec { image: name.into(), ..Default::default() }
}

pub fn volume(host: impl AsRef<std::path::Path>, inside: &str) -> Mount {
    Mount {
        host_path: host.as_ref().to_str().unwrap().into(),
        container_path: inside.into(),
        ..Default::default()
    }
}

pub fn id(value: i64) -> Option<Int64Value> {
    Some(Int64Value { value })
}

/// Reaches the nested, optional parts of a pod's or a container's configuration.
pub trait Config: Sized {
    type Security;

    fn security(&mut self) -> &mut Self::Security;
    fn namespaces(&mut self) -> &mut NamespaceOption;
    fn resources(&mut self) -> &mut LinuxContainerResources;

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }
}

macro_rules! config {
    ($config:ty, $security:ty) => {
        impl Config for $config {
            type Security = $security;

            fn security(&mut self) -> &mut Self::Security {
                self.linux.get_or_insert_default().security_context.get_or_insert_default()
            }

            fn namespaces(&mut self) -> &mut NamespaceOption {
                self.security().namespace_options.get_or_insert_default()
            }

            fn resources(&mut self) -> &mut LinuxContainerResources {
                self.linux.get_or_insert_default().resources.get_or_insert_default()
            }
        }
    };
}

config!(PodSandboxConfig, LinuxSandboxSecurityContext);
config!(ContainerConfig, LinuxContainerSecurityContext);
