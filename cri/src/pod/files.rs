//! What a pod's containers share: `/etc/hosts`, `/etc/hostname`, `/etc/resolv.conf` and `/dev/shm`.

use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use davit_linux::error::found;
use davit_linux::mount::{self, Attributes};
use davit_proto::cri::{DnsConfig, PodSandboxConfig};
use davit_rootdir::RootDir;

use super::Pod;
use crate::fault::require;

/// The names, both in the pod's directory and in a container's `/etc`.
pub const ETC: [&str; 3] = ["hosts", "hostname", "resolv.conf"];
pub const SHM: &str = "shm";

/// Refuses text that would become more than one word of these files.
pub fn check(config: &PodSandboxConfig) -> Result<()> {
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

/// The name that was asked for, or else the node's.
pub fn hostname(asked: &str) -> String {
    match asked {
        "" => rustix::system::uname().nodename().to_string_lossy().into_owned(),
        name => name.into(),
    }
}

pub fn create(pod: &Pod, etc: &std::path::Path, config: &PodSandboxConfig) -> Result<()> {
    let hosts = |path| {
        anyhow::Ok(
            found(std::fs::read(path)).with_context(|| format!("read {path}"))?.unwrap_or_default(),
        )
    };
    let resolver = config
        .dns_config
        .as_ref()
        .map_or_else(|| hosts("/etc/resolv.conf"), |dns| Ok(resolv_conf(dns).into()))?;
    let (uid, gid) = pod.isolation.root_ids();
    std::fs::create_dir(etc).with_context(|| format!("create {}", etc.display()))?;
    for (name, content) in
        ETC.iter().zip([hosts("/etc/hosts")?, (hostname(&config.hostname) + "\n").into(), resolver])
    {
        let path = etc.join(name);
        std::fs::write(&path, content).with_context(|| format!("write {}", path.display()))?;
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o644))?;
        std::os::unix::fs::chown(&path, Some(uid), Some(gid))?;
    }
    if pod.isolation.ipc.is_some() {
        let options =
            ["mode=1777".into(), "size=64m".into(), format!("uid={uid}"), format!("gid={gid}")];
        let shm = mount::new_filesystem("tmpfs", "shm", &options).context("create /dev/shm")?;
        let set = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOEXEC;
        Attributes { set, clear: 0 }.apply(&shm, false)?;
        mount::attach(shm, RootDir::open(&pod.dir)?.ensure_dir(SHM)?).context("mount /dev/shm")?;
    }
    Ok(())
}

fn resolv_conf(dns: &DnsConfig) -> String {
    let line = |key, words: &[String]| {
        if words.is_empty() { String::new() } else { format!("{key} {}\n", words.join(" ")) }
    };
    let servers: String = dns.servers.chunks(1).map(|server| line("nameserver", server)).collect();
    line("search", &dns.searches) + &servers + &line("options", &dns.options)
}
