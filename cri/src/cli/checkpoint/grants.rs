//! What a saved pod asks for beyond one of a plain `davit run`. Each such thing has a name, which the
//! operator must give to `--allow`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use davit_proto::cri::security_profile::ProfileType;
use davit_proto::cri::{self, MountPropagation, NamespaceMode};

/// `usual` is a container of `davit run`, with the volumes that the operator has stated.
pub fn require_allowed(
    pod: &cri::PodSandboxConfig,
    containers: &[cri::ContainerConfig],
    usual: &cri::ContainerConfig,
    allowed: &[String],
) -> Result<()> {
    let mut asked = BTreeSet::from_iter(of_pod(pod));
    asked.extend(containers.iter().flat_map(|one| of_container(one, usual)));
    asked.retain(|grant| !allowed.contains(grant));
    let flags: Vec<_> = asked.iter().map(|grant| format!("--allow {}", quoted(grant))).collect();
    ensure!(
        flags.is_empty(),
        "the checkpoint asks for more than a plain `davit run` gets; if you trust it with that, add {}",
        flags.join(" ")
    );
    Ok(())
}

fn of_pod(pod: &cri::PodSandboxConfig) -> Vec<String> {
    let linux = pod.linux.clone().unwrap_or_default();
    let security = linux.security_context.unwrap_or_default();
    let modes = security.namespace_options.unwrap_or_default();
    let modes = [("network", modes.network()), ("ipc", modes.ipc()), ("pid", modes.pid())];
    let hosts = modes.into_iter().filter(|(_, mode)| *mode == NamespaceMode::Node);
    let mut all = Vec::from_iter(hosts.map(|(kind, _)| format!("{kind}=host")));
    all.extend(security.privileged.then(|| "privileged".into()));
    let labels = security.selinux_options.filter(|it| *it != Default::default());
    all.extend(labels.map(|_| "selinux".into()));
    all.extend(linux.sysctls.iter().map(|(key, value)| format!("sysctl={key}={value}")));
    all
}

fn of_container(config: &cri::ContainerConfig, usual: &cri::ContainerConfig) -> Vec<String> {
    let [linux, usuals] = [config, usual].map(|config| config.linux.clone().unwrap_or_default());
    let [security, usuals] =
        [linux.security_context, usuals.security_context].map(Option::unwrap_or_default);
    let (mut all, resources) =
        (of_security(security, &usuals), linux.resources.unwrap_or_default());
    all.extend(config.mounts.iter().filter(|mount| !usual.mounts.contains(mount)).map(of_mount));
    all.extend(
        config.devices.iter().map(|it| format!("device={}:{}", it.host_path, it.permissions)),
    );
    all.extend(config.cdi_devices.iter().map(|it| format!("cdi={}", it.name)));
    all.extend(resources.unified.iter().map(|(file, value)| format!("cgroup={file}={value}")));
    let score = resources.oom_score_adj;
    all.extend((score < 0).then(|| format!("oom-score={score}")));
    all
}

/// Every field is named, so that a new one must be judged.
#[allow(deprecated)]
fn of_security(
    asked: cri::LinuxContainerSecurityContext,
    usual: &cri::LinuxContainerSecurityContext,
) -> Vec<String> {
    let cri::LinuxContainerSecurityContext {
        capabilities,
        privileged,
        selinux_options,
        masked_paths,
        readonly_paths,
        seccomp,
        seccomp_profile_path,
        apparmor,
        apparmor_profile,
        // A container gets no namespace of the host's that its pod lacks.
        namespace_options: _,
        // These can only make it less than root.
        run_as_user: _,
        run_as_group: _,
        run_as_username: _,
        supplemental_groups: _,
        supplemental_groups_policy: _,
        readonly_rootfs: _,
        no_new_privs: _,
    } = asked;
    if privileged {
        return vec!["privileged".into()];
    }
    let cri::Capability { add_capabilities, add_ambient_capabilities, .. } =
        capabilities.unwrap_or_default();
    let added = add_capabilities.iter().chain(&add_ambient_capabilities);
    let mut all = Vec::from_iter(added.map(|name| format!("capability={name}")));
    let covers = |paths: &[String], usual: &[String]| usual.iter().all(|path| paths.contains(path));
    let is_masked = covers(&masked_paths, &usual.masked_paths)
        && covers(&readonly_paths, &usual.readonly_paths);
    all.extend((!is_masked).then(|| "unmasked-paths".into()));
    all.extend(selinux_options.filter(|it| *it != Default::default()).map(|_| "selinux".into()));
    // Without a word, a container has no seccomp profile, but it has AppArmor's default.
    let seccomp = profile(seccomp, &seccomp_profile_path, Some("unconfined"));
    all.extend(seccomp.map(|name| format!("seccomp={name}")));
    all.extend(profile(apparmor, &apparmor_profile, None).map(|name| format!("apparmor={name}")));
    all
}

/// Its name, unless it is the default.
fn profile(
    message: Option<cri::SecurityProfile>,
    older: &str,
    unset: Option<&str>,
) -> Option<String> {
    match (message.as_ref().map(|it| (it.profile_type(), &it.localhost_ref)), older) {
        (Some((ProfileType::RuntimeDefault, _)), _)
        | (None, "runtime/default" | "docker/default") => None,
        (Some((ProfileType::Unconfined, _)), _) => Some("unconfined".into()),
        (Some((ProfileType::Localhost, name)), _) => Some(format!("localhost/{name}")),
        (None, "") => unset.map(Into::into),
        (None, name) => Some(name.into()),
    }
}

/// The mode comes last and is never left out, so a path cannot pass for another's with its mode.
fn of_mount(mount: &cri::Mount) -> String {
    let (place, mode) = (&mount.container_path, if mount.readonly { "ro" } else { "rw" });
    let spreads = match mount.propagation() {
        MountPropagation::PropagationPrivate => "",
        MountPropagation::PropagationHostToContainer => ",rslave",
        MountPropagation::PropagationBidirectional => ",rshared",
    };
    let maps =
        if mount.uid_mappings.is_empty() && mount.gid_mappings.is_empty() { "" } else { ",idmap" };
    let relabels = if mount.selinux_relabel { ",Z" } else { "" };
    match mount.image.as_ref().filter(|image| !image.image.is_empty()) {
        Some(image) => format!("image-volume={}:{place}", image.image),
        None => format!("volume={}:{place}:{mode}{spreads}{maps}{relabels}", mount.host_path),
    }
}

/// The operator will paste it into a shell, and the checkpoint chose the text.
fn quoted(grant: &str) -> String {
    if grant.chars().all(|c| c.is_ascii_alphanumeric() || "=/:,._-@".contains(c)) {
        return grant.into();
    }
    format!("'{}'", grant.replace('\'', r"'\''"))
}
