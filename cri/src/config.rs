//! The daemon's settings, and the TOML file that holds them.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use davit_linux::error::found;
use serde::{Deserialize, Serialize};

const DEFAULT_FILE: &str = "/etc/davit/config.toml";
pub const DEFAULT_SOCKET: &str = "/run/davit/davit.sock";

/// `docs/configuration.md` explains each key.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: PathBuf,
    /// Where cAdvisor is answered, if not at `containerd.sock` in the state directory.
    pub containerd_socket: Option<PathBuf>,
    pub root: PathBuf,
    pub state: PathBuf,
    pub cni_conf_dir: PathBuf,
    pub cni_bin_dirs: Vec<PathBuf>,
    pub registry_config_dirs: Vec<PathBuf>,
    pub cdi_dirs: Vec<PathBuf>,
    pub cgroup_driver: CgroupDriver,
    pub stream_address: SocketAddr,
    pub pinned_images: Vec<String>,
    pub open_files_limit: u64,
    pub volatile_roots: bool,
    pub allow_unlabelled_containers: bool,
    pub log_level: LogLevel,
    /// Each RuntimeClass handler's program.
    pub handlers: BTreeMap<String, PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum CgroupDriver {
    Systemd,
    Cgroupfs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

impl Default for Config {
    fn default() -> Self {
        let paths = |paths: [&str; 2]| paths.map(PathBuf::from).into();
        Self {
            listen: DEFAULT_SOCKET.into(),
            containerd_socket: None,
            root: "/var/lib/davit".into(),
            state: "/run/davit".into(),
            cni_conf_dir: "/etc/cni/net.d".into(),
            cni_bin_dirs: paths(["/opt/cni/bin", "/usr/lib/cni"]),
            registry_config_dirs: paths(["/etc/davit/certs.d", "/etc/containerd/certs.d"]),
            cdi_dirs: paths(["/etc/cdi", "/var/run/cdi"]),
            cgroup_driver: if davit_linux::systemd::is_running() {
                CgroupDriver::Systemd
            } else {
                CgroupDriver::Cgroupfs
            },
            stream_address: (Ipv4Addr::LOCALHOST, 0).into(),
            pinned_images: Vec::new(),
            // Programs that close every descriptor crawl at a billion, and servers fail at 1024.
            open_files_limit: 1 << 20,
            volatile_roots: true,
            allow_unlabelled_containers: false,
            log_level: LogLevel::Info,
            handlers: BTreeMap::new(),
        }
    }
}

impl Config {
    /// Reads the named file, or the default one if it exists.
    pub fn load(named: Option<&Path>) -> Result<Self> {
        let path = named.unwrap_or(DEFAULT_FILE.as_ref());
        let read = || {
            let bytes = davit_linux::file::read_text(path);
            let bytes = if named.is_some() { bytes? } else { found(bytes)?.unwrap_or_default() };
            anyhow::Ok(toml::from_str(&String::from_utf8_lossy(&bytes))?)
        };
        read().with_context(|| format!("read {}", path.display()))
    }

    /// Shims and plugins do not share the daemon's working directory.
    pub fn with_absolute_paths(mut self) -> Result<Self> {
        self.listen = socket_path(&self.listen);
        let lists = self
            .cni_bin_dirs
            .iter_mut()
            .chain(&mut self.registry_config_dirs)
            .chain(&mut self.cdi_dirs);
        for path in [&mut self.listen, &mut self.root, &mut self.state, &mut self.cni_conf_dir]
            .into_iter()
            .chain(lists)
        {
            *path = std::path::absolute(&path).with_context(|| format!("the path {path:?}"))?;
            ensure!(
                path.to_str().is_some(),
                "the path {path:?} is not UTF-8, which OCI bundles need"
            );
        }

        Ok(self)
    }
}

/// An endpoint without its optional `unix://`.
pub fn socket_path(endpoint: &Path) -> PathBuf {
    endpoint
        .to_str()
        .and_then(|text| text.strip_prefix("unix://"))
        .map_or(endpoint.into(), Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str) -> Result<Config> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, text)?;
        Config::load(Some(file.path()))?.with_absolute_paths()
    }

    #[test]
    fn a_file_from_a_windows_editor_reads_like_a_clean_one() {
        let config = load("\u{feff}listen = \"unix:///a.sock\"\r\nroot = \"/b\"\r\n").unwrap();
        assert_eq!(
            config,
            Config { listen: "/a.sock".into(), root: "/b".into(), ..Config::default() }
        );
    }

    #[test]
    fn a_misspelt_key_is_refused_with_its_line() {
        let message = format!("{:#}", load("root = \"/b\"\nlistn = \"/a\"").unwrap_err());
        assert!(
            message.contains("line 2") && message.contains("listn") && message.contains("listen"),
            "{message}"
        );
    }
}
