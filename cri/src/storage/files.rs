//! What a pod's containers share: `/etc/hosts`, `/etc/hostname`, `/etc/resolv.conf` and `/dev/shm`.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_linux::error::found;
use davit_linux::mount::{self, Attributes};
use davit_linux::selinux;
use davit_proto::cri::DnsConfig;
use davit_rootdir::{RootDir, Usage};

use super::Storage;
use super::quota::Quotas;
use super::usage::{self, DiskUsage};
use crate::config::DiskLimit;
use crate::id::PodId;
use crate::request::PodRequest;
use crate::spec::ETC;
use crate::{host, layout};

#[derive(Clone)]
pub struct PodFiles {
    etc: PathBuf,
    shm: PathBuf,
    usage: DiskUsage,
    quotas: Option<&'static Quotas>,
}

impl PodFiles {
    pub fn new(storage: &'static Storage, id: &PodId) -> Self {
        let (etc, shm) = (storage.layout.etc_dir(id), storage.layout.pod_dir(id).join("shm"));
        Self { usage: DiskUsage::new(etc.clone(), None, 0), quotas: storage.quotas(), etc, shm }
    }

    /// The latest figure of the files in `/etc`, which containers can write to, and when that was
    /// measured. It does not block.
    pub fn usage(&self) -> (i64, Usage) {
        self.usage.latest()
    }

    /// The bytes in those files, measured now. Blocks.
    pub fn measure(&self) -> Result<u64> {
        usage::bytes_in(&self.etc)
    }

    pub fn etc(&self) -> &Path {
        &self.etc
    }

    pub fn shm(&self, pod: &PodRequest) -> &Path {
        if pod.isolation.ipc { &self.shm } else { "/dev/shm".as_ref() }
    }

    /// Containers can write to them, so together they have the `limit` that each container has. Blocks.
    pub fn create(&self, pod: &PodRequest, limit: Option<DiskLimit>) -> Result<()> {
        let hosts = |path| {
            let content = found(std::fs::read(path)).with_context(|| format!("read {path}"));
            content.map(Option::unwrap_or_default)
        };
        let resolver = match &pod.config.dns_config {
            Some(dns) => resolv_conf(dns).into(),
            None => hosts("/etc/resolv.conf")?,
        };
        let asked = Some(pod.config.hostname.clone()).filter(|name| !name.is_empty());
        let hostname = asked.unwrap_or_else(host::name) + "\n";
        let (uid, gid) = pod.isolation.root_ids();
        std::fs::create_dir(&self.etc).with_context(|| format!("create {}", self.etc.display()))?;
        if let Some(quotas) = self.quotas.filter(|_| limit.is_some()) {
            quotas.begin(&self.etc, limit)?;
        }
        for (name, content) in ETC.iter().zip([hostname.into(), hosts("/etc/hosts")?, resolver]) {
            let path = self.etc.join(name);
            std::fs::write(&path, content).with_context(|| format!("write {}", path.display()))?;
            std::fs::set_permissions(&path, PermissionsExt::from_mode(0o644))?;
            std::os::unix::fs::chown(&path, Some(uid), Some(gid))?;
        }
        if pod.isolation.ipc {
            let options =
                ["mode=1777".into(), "size=64m".into(), format!("uid={uid}"), format!("gid={gid}")];
            let shm = mount::new_filesystem("tmpfs", "shm", &options).context("create /dev/shm")?;
            let set = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOEXEC;
            Attributes { set, clear: 0 }.apply(&shm, false)?;
            layout::create(&self.shm)?;
            mount::attach(shm, RootDir::open(&self.shm)?).context("mount /dev/shm")?;
        }
        pod.labels.iter().try_for_each(|labels| self.label(pod, &labels.mount))
    }

    /// Gives them an SELinux label. What containers have put in `/dev/shm` keeps its own. Blocks.
    pub fn label(&self, pod: &PodRequest, label: &str) -> Result<()> {
        let files = ETC.iter().map(|name| self.etc.join(name));
        files.chain(pod.isolation.ipc.then(|| self.shm.clone())).try_for_each(|path| {
            let labelled = File::open(&path).and_then(|file| selinux::set(file, label));
            labelled.with_context(|| format!("give {path:?} the SELinux label {label}"))
        })
    }

    /// Its lines come first, as the host's may have the same name. Blocks.
    pub fn add_host(&self, name: &str, ips: &[String]) -> Result<()> {
        let short = name.split_once('.').map(|(short, _)| format!(" {short}")).unwrap_or_default();
        let lines: String = ips.iter().map(|ip| format!("{ip}\t{name}{short}\n")).collect();
        let path = self.etc.join("hosts");
        let prepend = |rest| std::fs::write(&path, [lines.into_bytes(), rest].concat());
        std::fs::read(&path).and_then(prepend).with_context(|| format!("write {}", path.display()))
    }

    /// Blocks.
    pub fn remove(&self) -> Result<()> {
        mount::detach(&self.shm)?;
        self.quotas.iter().try_for_each(|quotas| quotas.end(&self.etc))?;
        Ok(davit_rootdir::remove_tree(&self.etc)?)
    }
}

fn resolv_conf(dns: &DnsConfig) -> String {
    let line = |key, words: &[String]| {
        if words.is_empty() { String::new() } else { format!("{key} {}\n", words.join(" ")) }
    };
    let servers: String = dns.servers.chunks(1).map(|server| line("nameserver", server)).collect();
    line("search", &dns.searches) + &servers + &line("options", &dns.options)
}
