//! The request that restores a pod. It starts from what `davit run -d` would ask for, and takes from
//! the checkpoint only what concerns nobody but the pod, and what the operator has allowed.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use davit_proto::cri::{self, NamespaceMode};

use super::grants;
use crate::cli::args::{Network, Restore, Run};
use crate::cli::image;
use crate::cli::output::tell;
use crate::cli::run::request::Request;
use crate::request::{ROTATE_LOG, STANDALONE, TMPFS, clean};
use crate::storage::checkpoint::{Manifest, SavedContainer};

pub fn build(manifest: &Manifest, options: &Restore) -> Result<cri::RestorePodRequest> {
    let saved = manifest.pod.linux.clone().unwrap_or_default();
    let security = saved.security_context.unwrap_or_default();
    let namespaces = security.namespace_options.unwrap_or_default();
    let is_on_host = namespaces.network() == NamespaceMode::Node;
    let Request { mut pod, container: usual, .. } = Request::new(&Run {
        detach: true,
        name: options.name.clone(),
        hostname: options.hostname.clone(),
        publish: options.publish.clone(),
        volume: options.volume.clone(),
        network: if is_on_host { Network::Host } else { Network::Cni },
        words: vec![String::new()],
        ..Run::default()
    })?;
    pod.linux = Some(cri::LinuxPodSandboxConfig {
        security_context: Some(cri::LinuxSandboxSecurityContext {
            namespace_options: Some(namespaces),
            privileged: security.privileged,
            ..Default::default()
        }),
        sysctls: saved.sysctls,
        ..Default::default()
    });
    let containers = manifest.containers.iter().enumerate();
    let containers: Vec<_> =
        containers.map(|(number, saved)| container(number, saved, &usual)).collect();
    for cri::Mount { container_path: place, .. } in &usual.mounts {
        let mut all = containers.iter().flat_map(|one| &one.mounts);
        ensure!(
            all.any(|it| it.container_path == *place),
            "-v: the checkpoint has no volume at {place}"
        );
    }
    grants::require_allowed(&pod, &containers, &usual, &options.allow)?;
    let left_out = left_out(manifest, &pod);
    if !left_out.is_empty() {
        tell(&format!("davit: not taken from the checkpoint: {}", left_out.join(", ")));
    }
    Ok(cri::RestorePodRequest {
        config: Some(pod),
        runtime_handler: options.runtime.clone().unwrap_or_default(),
        container_configs: containers,
        ..Default::default()
    })
}

/// The image goes by its id alone. A volume of `usual` replaces the saved one at its place.
fn container(
    number: usize,
    saved: &SavedContainer,
    usual: &cri::ContainerConfig,
) -> cri::ContainerConfig {
    let config = saved.config.clone();
    let stated = |mount: cri::Mount| {
        let is_there = |it: &&cri::Mount| clean(&it.container_path) == clean(&mount.container_path);
        usual.mounts.iter().find(is_there).cloned().unwrap_or(mount)
    };
    let in_memory = config.annotations.into_iter().filter(|(key, _)| key.starts_with(TMPFS));
    cri::ContainerConfig {
        metadata: Some(cri::ContainerMetadata { name: saved.name().into(), attempt: 0 }),
        image: image::spec(&saved.image_id),
        log_path: format!("{number}.log"),
        annotations: in_memory.chain(usual.annotations.clone()).collect(),
        mounts: config.mounts.into_iter().map(stated).collect(),
        command: config.command,
        args: config.args,
        working_dir: config.working_dir,
        envs: config.envs,
        stdin: config.stdin,
        stdin_once: config.stdin_once,
        tty: config.tty,
        stop_signal: config.stop_signal,
        devices: config.devices,
        cdi_devices: config.cdi_devices,
        linux: config.linux,
        ..Default::default()
    }
}

/// Plugins and agents act on labels and annotations, and the rest belongs to the pod's old place.
fn left_out(
    Manifest { pod: saved, containers, .. }: &Manifest,
    new: &cri::PodSandboxConfig,
) -> Vec<&'static str> {
    let configs = || containers.iter().map(|one| &one.config);
    let annotations =
        configs().flat_map(|one| one.annotations.keys()).chain(saved.annotations.keys());
    let mut annotations = BTreeSet::from_iter(annotations.map(String::as_str));
    annotations.retain(|key| ![STANDALONE, ROTATE_LOG].contains(key) && !key.starts_with(TMPFS));
    let all = [
        ("labels", !saved.labels.is_empty() || configs().any(|one| !one.labels.is_empty())),
        ("annotations", !annotations.is_empty()),
        (
            "host ports",
            new.port_mappings.is_empty() && saved.port_mappings.iter().any(|it| it.host_port > 0),
        ),
        ("DNS settings", saved.dns_config.is_some() && saved.dns_config != new.dns_config),
        ("the parent cgroup", saved.linux.as_ref().is_some_and(|it| !it.cgroup_parent.is_empty())),
    ];
    all.into_iter().filter_map(|(what, is_left_out)| is_left_out.then_some(what)).collect()
}
