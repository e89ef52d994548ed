//! What is mounted in the container, and the devices that it gets.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use davit_proto::cri;

use super::request::each;
use crate::cli::args::Run;
use crate::request::{TMPFS, check_tmpfs, clean};
use crate::text::text;

pub fn add(options: &Run, container: &mut cri::ContainerConfig) -> Result<()> {
    container.mounts = each("-v", &options.volume, mount)?;
    let in_memory = each("--tmpfs", &options.tmpfs, tmpfs)?;
    let (bound, mut seen) = (container.mounts.iter().map(|it| &it.container_path), BTreeSet::new());
    for path in bound.chain(in_memory.iter().map(|(path, _)| path)) {
        ensure!(seen.insert(clean(path)), "two of -v and --tmpfs mount something at {path}");
    }
    let annotation = |(path, options)| (format!("{TMPFS}{path}"), options);
    container.annotations.extend(in_memory.into_iter().map(annotation));

    let is_cdi = |given: &String| !given.starts_with(['/', '.']) && given.contains('=');
    let (names, paths): (Vec<_>, Vec<_>) = options.device.iter().cloned().partition(is_cdi);
    container.cdi_devices = names.into_iter().map(|name| cri::CdiDevice { name }).collect();
    container.devices = each("--device", &paths, device)?;
    Ok(())
}

fn mount(given: &str) -> Result<cri::Mount> {
    let (host, inside, options) = match given.split(':').collect::<Vec<_>>()[..] {
        [host, inside] => (host, inside, Vec::new()),
        [host, inside, options] => (host, inside, options.split(',').collect()),
        _ => bail!("expected HOST:CONTAINER, such as ./data:/data"),
    };
    if let Some(other) = options.iter().find(|option| !["ro", "rw", "Z"].contains(option)) {
        bail!("the option must be ro, rw or Z, not {other:?}");
    }
    ensure!(
        host.starts_with(['/', '.']),
        "davit has no named volumes; for a directory here, write ./{host}"
    );
    ensure!(inside.starts_with('/'), "the path in the container must start with /");
    Ok(cri::Mount {
        host_path: text(&std::path::absolute(host)?),
        container_path: inside.into(),
        readonly: options.contains(&"ro"),
        selinux_relabel: options.contains(&"Z"),
        ..Default::default()
    })
}

/// Its path, and its options after Docker's defaults.
fn tmpfs(given: &str) -> Result<(String, String)> {
    let (path, options) = given.split_once(':').unwrap_or((given, ""));
    let given = options.split(',').filter(|option| !["", "defaults"].contains(option));
    let all = Vec::from_iter(["noexec", "nosuid", "nodev"].into_iter().chain(given));
    check_tmpfs(path, all.iter().copied())?;
    Ok((path.into(), all.join(" ")))
}

fn device(given: &str) -> Result<cri::Device> {
    let is_access = |text: &str| !text.is_empty() && text.chars().all(|c| "rwm".contains(c));
    let (host, inside, permissions) = match given.split(':').collect::<Vec<_>>()[..] {
        [host] => (host, host, "rwm"),
        [host, access] if is_access(access) => (host, host, access),
        [host, inside] => (host, inside, "rwm"),
        [host, inside, access] if is_access(access) => (host, inside, access),
        _ => bail!("expected HOST[:CONTAINER][:PERMISSIONS], the last among r, w and m"),
    };
    ensure!(
        inside.starts_with('/'),
        "expected a path such as /dev/fuse, or a CDI name such as nvidia.com/gpu=all"
    );
    Ok(cri::Device {
        host_path: text(&std::path::absolute(host)?),
        container_path: inside.into(),
        permissions: permissions.into(),
    })
}
