//! The daemon's settings. `sources` reads them from files and flags.

pub mod containerd;
mod disk_limit;
pub mod flags;
mod handler;
mod nri;
pub mod otlp;
mod registries;
pub mod rlimits;
mod sources;
pub mod spelling;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use davit_image::{HelperCgroups, LazyOptions, Reference, Trust};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::disk_limit::DiskLimit;
pub use self::handler::{HandlerKind, HandlerSettings, OWN_HANDLER, locate_handler};
pub use self::nri::{NriValidator, names_plugin};
pub use self::registries::Flaw;
use self::rlimits::RlimitSettings;
pub use self::sources::Sources;

/// Where the kubelet's cAdvisor, and most agents, look for a runtime unless they are told.
pub const CONTAINERDS_SOCKET: &str = "/run/containerd/containerd.sock";

/// containerd's directory of image verifiers, which most nodes lack.
const USUAL_VERIFIERS: &str = "/opt/containerd/image-verifier/bin";

/// The handlers that need no entry, if their programs are on PATH.
pub const USUAL_HANDLERS: [&str; 2] = ["runc", "crun"];

/// `docs/configuration.md` explains each key.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: PathBuf,
    /// The second socket, if it is not `containerd.sock` in the state directory.
    pub containerd_socket: Option<PathBuf>,
    pub root: PathBuf,
    pub state: PathBuf,
    pub cni_conf_dir: PathBuf,
    pub cni_bin_dirs: Vec<PathBuf>,
    pub registry_config_dirs: Vec<PathBuf>,
    pub auth_file: Option<PathBuf>,
    pub max_downloads: Option<NonZeroUsize>,
    pub keep_layer_blobs: bool,
    pub lazy_pulls: bool,
    lazy_timeout_ms: NonZeroU32,
    image_policy: Option<PathBuf>,
    image_policy_dir: Option<PathBuf>,
    image_verifier_dir: PathBuf,
    image_verifier_timeout_ms: NonZeroU32,
    pub cdi_dirs: Vec<PathBuf>,
    nri_socket: Option<PathBuf>,
    nri_plugin_dir: Option<PathBuf>,
    pub nri_plugin_config_dir: PathBuf,
    pub nri_registration_timeout_ms: NonZeroU32,
    pub nri_request_timeout_ms: NonZeroU32,
    pub cgroup_driver: CgroupDriver,
    pub stream_address: SocketAddr,
    pub metrics_address: Option<SocketAddr>,
    pub otlp_endpoint: Option<String>,
    pub pinned_images: Vec<String>,
    pub open_files_limit: u64,
    pub max_container_log_line_size: i64,
    pub record_memory_mib: NonZeroU16,
    pub client_memory_mib: NonZeroU16,
    pub volatile_roots: bool,
    pub container_disk_limit: Option<DiskLimit>,
    pub allow_unlabelled_containers: bool,
    pub log_level: LogLevel,
    pub log_format: LogFormat,
    pub device_ownership_from_security_context: bool,
    pub default_handler: String,
    pub handlers: BTreeMap<String, HandlerSettings>,
    pub rlimits: BTreeMap<String, RlimitSettings>,
    pub nri_validator: NriValidator,
    /// Where these were read from.
    #[serde(skip)]
    pub sources: Sources,
    /// The line or flag that set each key.
    #[serde(skip)]
    origins: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

impl Default for Config {
    fn default() -> Self {
        let paths = |paths: &[&str]| paths.iter().map(PathBuf::from).collect();
        Self {
            listen: flags::DEFAULT_SOCKET.into(),
            containerd_socket: None,
            root: "/var/lib/davit".into(),
            state: "/run/davit".into(),
            cni_conf_dir: "/etc/cni/net.d".into(),
            cni_bin_dirs: paths(&["/opt/cni/bin", "/usr/lib/cni"]),
            registry_config_dirs: paths(&[
                "/etc/davit/certs.d",
                "/etc/containerd/certs.d",
                "/etc/docker/certs.d",
            ]),
            auth_file: None,
            max_downloads: None,
            keep_layer_blobs: false,
            lazy_pulls: false,
            lazy_timeout_ms: const { NonZeroU32::new(600_000).unwrap() },
            image_policy: None,
            image_policy_dir: None,
            image_verifier_dir: USUAL_VERIFIERS.into(),
            image_verifier_timeout_ms: const { NonZeroU32::new(10_000).unwrap() },
            cdi_dirs: paths(&["/etc/cdi", "/var/run/cdi"]),
            nri_socket: None,
            nri_plugin_dir: None,
            nri_plugin_config_dir: "/etc/nri/conf.d".into(),
            nri_registration_timeout_ms: const { NonZeroU32::new(5000).unwrap() },
            nri_request_timeout_ms: const { NonZeroU32::new(2000).unwrap() },
            cgroup_driver: if davit_linux::systemd::is_running() {
                CgroupDriver::Systemd
            } else {
                CgroupDriver::Cgroupfs
            },
            stream_address: (Ipv4Addr::LOCALHOST, 0).into(),
            metrics_address: None,
            otlp_endpoint: None,
            pinned_images: Vec::new(),
            // Programs that close every descriptor crawl at a billion, and servers fail at 1024.
            open_files_limit: 1 << 20,
            max_container_log_line_size: 16 << 10,
            record_memory_mib: const { NonZeroU16::new(48).unwrap() },
            client_memory_mib: const { NonZeroU16::new(96).unwrap() },
            volatile_roots: true,
            container_disk_limit: None,
            allow_unlabelled_containers: false,
            log_level: LogLevel::Info,
            log_format: LogFormat::Text,
            device_ownership_from_security_context: false,
            default_handler: OWN_HANDLER.into(),
            handlers: BTreeMap::new(),
            rlimits: BTreeMap::new(),
            nri_validator: NriValidator::default(),
            sources: Sources::default(),
            origins: BTreeMap::new(),
        }
    }
}

impl Config {
    /// What a running daemon can take of `fresh`, and the keys that must wait for a restart.
    pub fn updated(&self, fresh: Self) -> (Self, Vec<String>) {
        let mut next = Self {
            listen: self.listen.clone(),
            containerd_socket: self.containerd_socket.clone(),
            root: self.root.clone(),
            state: self.state.clone(),
            nri_socket: self.nri_socket.clone(),
            nri_plugin_dir: self.nri_plugin_dir.clone(),
            nri_plugin_config_dir: self.nri_plugin_config_dir.clone(),
            cgroup_driver: self.cgroup_driver,
            stream_address: self.stream_address,
            open_files_limit: self.open_files_limit,
            max_container_log_line_size: self.max_container_log_line_size,
            allow_unlabelled_containers: self.allow_unlabelled_containers,
            default_handler: self.default_handler.clone(),
            handlers: self.handlers.clone(),
            rlimits: self.rlimits.clone(),
            ..fresh.clone()
        };
        let waiting = next.differences(&fresh);
        let waits = |key: &str| waiting.iter().any(|other| key.split('.').next() == Some(other));
        next.origins.retain(|key, _| !waits(key));
        next.origins.extend(self.origins.clone().into_iter().filter(|(key, _)| waits(key)));
        (next, waiting)
    }

    /// The keys whose values differ.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let pairs = self.values().into_iter().zip(other.values());
        pairs.filter(|(ours, theirs)| ours != theirs).map(|((key, _), _)| key).collect()
    }

    /// Every key as TOML, with a comment on what set it.
    pub fn to_toml(&self) -> String {
        let mut text = String::new();
        self.values().iter().for_each(|(key, value)| self.show(key, value, None, &mut text));
        text
    }

    /// A table becomes a line for each of its keys. `origin` is that of the table around it.
    fn show(&self, key: &str, value: &Value, origin: Option<&String>, text: &mut String) {
        let origin = self.origins.get(key).or(origin);
        // JSON's strings, numbers and lists are TOML's too.
        let _ = match (value, origin) {
            (Value::Object(table), _) => {
                for (name, value) in table {
                    self.show(&format!("{key}.{name}"), value, origin, text);
                }
                Ok(())
            }
            (Value::Null, _) => writeln!(text, "# {key} is not set"),
            (_, Some(origin)) => writeln!(text, "{key} = {value}  # {origin}"),
            (_, None) => writeln!(text, "{key} = {value}"),
        };
    }

    pub fn image_options(&self) -> Result<davit_image::Options> {
        let (patterns, names): (Vec<_>, Vec<_>) =
            self.pinned_images.iter().partition(|name| name.contains('*'));
        let pinned = names.into_iter().map(|name| name.parse::<Reference>());
        Ok(davit_image::Options {
            registry_config_dirs: self.registry_config_dirs.clone(),
            auth_file: self.auth_file.clone(),
            max_downloads: self.max_downloads,
            pinned: pinned.collect::<Result<_, _>>()?,
            pinned_patterns: patterns.into_iter().cloned().collect(),
            keep_layer_blobs: self.keep_layer_blobs,
            lazy: LazyOptions {
                is_on: self.lazy_pulls,
                patience: Duration::from_millis(self.lazy_timeout_ms.get().into()),
                cgroups: match self.cgroup_driver {
                    CgroupDriver::Systemd => HelperCgroups::Systemd,
                    CgroupDriver::Cgroupfs => HelperCgroups::Cgroupfs,
                },
                ..LazyOptions::default()
            },
            trust: self.trust(),
            ..Default::default()
        })
    }

    /// The files are not read here: a broken policy refuses images, but does not stop the daemon.
    pub fn trust(&self) -> Trust {
        // What CRI-O has left on a node has no say until the operator asks for a policy.
        let usual_dir = self.image_policy.as_ref().map(|_| "/etc/crio/policies".into());
        let own_verifiers = Some(&self.image_verifier_dir).filter(|dir| *dir != USUAL_VERIFIERS);
        Trust {
            needed_dirs: self.image_policy_dir.iter().chain(own_verifiers).cloned().collect(),
            policy: self.image_policy.clone(),
            policy_dir: self.image_policy_dir.clone().or(usual_dir),
            verifier_dir: Some(self.image_verifier_dir.clone()),
            verifier_timeout: Duration::from_millis(self.image_verifier_timeout_ms.get().into()),
        }
    }

    /// A shim holds a line in memory until it ends, so containerd's "no limit" is the highest one.
    pub fn max_log_line(&self) -> Result<u32> {
        const HIGHEST: u32 = 16 << 20;
        let size = self.max_container_log_line_size;
        let size = if size == -1 { Some(HIGHEST) } else { u32::try_from(size).ok() };
        let size = size.filter(|size| (1..=HIGHEST).contains(size));
        size.with_context(|| format!("it must be from 1 to {HIGHEST}, or -1 for the latter"))
    }

    pub fn cni(&self) -> davit_cni::Cni {
        davit_cni::Cni::new(self.cni_conf_dir.clone(), self.cni_bin_dirs.clone())
    }

    /// The sockets besides `listen`. They all serve the same.
    pub fn further_sockets(&self) -> Vec<PathBuf> {
        let second = self.containerd_socket.clone();
        let mut all = vec![second.unwrap_or_else(|| self.state.join("containerd.sock"))];
        all.extend(self.stands_in_for_containerd().then(|| CONTAINERDS_SOCKET.into()));
        all.dedup();
        all.retain(|path| *path != self.listen);
        all
    }

    /// Only the node's own daemon does, and not beside an installed containerd: Docker takes a
    /// socket at that path for a running one, and would then never start its own.
    fn stands_in_for_containerd(&self) -> bool {
        self.has_usual_directories() && installed_containerd().is_none()
    }

    fn has_usual_directories(&self) -> bool {
        let usual = Self::default();
        (&self.root, &self.state) == (&usual.root, &usual.state)
    }

    fn values(&self) -> serde_json::Map<String, Value> {
        json!(self).as_object().cloned().unwrap_or_default()
    }

    /// Checks what the types cannot, and makes paths absolute.
    fn settle(&mut self) -> Result<()> {
        let origins = self.origins.clone();
        let blame = |key: &str, result: Result<()>| {
            result.with_context(|| match origins.get(key) {
                Some(origin) => format!("{origin}: {key}"),
                None => key.into(),
            })
        };
        self.listen = socket_path(&self.listen);
        self.containerd_socket = self.containerd_socket.as_deref().map(socket_path);
        self.nri_socket = self.nri_socket.as_deref().map(socket_path);
        for (key, path) in
            [("nri_socket", &mut self.nri_socket), ("nri_plugin_dir", &mut self.nri_plugin_dir)]
        {
            blame(
                key,
                path.iter_mut().filter(|path| !nri::is_none(path)).try_for_each(make_absolute),
            )?;
        }
        for (key, paths) in [
            ("listen", std::slice::from_mut(&mut self.listen)),
            ("containerd_socket", self.containerd_socket.as_mut_slice()),
            ("root", std::slice::from_mut(&mut self.root)),
            ("state", std::slice::from_mut(&mut self.state)),
            ("cni_conf_dir", std::slice::from_mut(&mut self.cni_conf_dir)),
            ("cni_bin_dirs", &mut self.cni_bin_dirs),
            ("registry_config_dirs", &mut self.registry_config_dirs),
            ("auth_file", self.auth_file.as_mut_slice()),
            ("image_policy", self.image_policy.as_mut_slice()),
            ("image_policy_dir", self.image_policy_dir.as_mut_slice()),
            ("image_verifier_dir", std::slice::from_mut(&mut self.image_verifier_dir)),
            ("cdi_dirs", &mut self.cdi_dirs),
            ("nri_plugin_config_dir", std::slice::from_mut(&mut self.nri_plugin_config_dir)),
        ] {
            blame(key, paths.iter_mut().try_for_each(make_absolute))?;
        }
        let holds = |key, holds: bool, rule: &'static str| {
            blame(key, if holds { Ok(()) } else { Err(anyhow::anyhow!(rule)) })
        };
        let is_loopback = self.stream_address.ip().is_loopback();
        holds("stream_address", is_loopback, "it must be a loopback address")?;
        holds("open_files_limit", self.open_files_limit > 0, "it must be above 0")?;
        blame("max_container_log_line_size", self.max_log_line().map(drop))?;
        blame(
            "otlp_endpoint",
            self.otlp_endpoint.iter().try_for_each(|it| otlp::endpoint(it).map(drop)),
        )?;
        blame("pinned_images", self.image_options().map(drop))?;
        for (name, handler) in &self.handlers {
            blame(&format!("handlers.{name}"), handler.check(name))?;
        }
        for (name, limit) in &self.rlimits {
            blame(&format!("rlimits.{name}"), limit.check(name))?;
        }
        let default = &*self.default_handler;
        let is_known = self.handlers.contains_key(default)
            || default == OWN_HANDLER
            || USUAL_HANDLERS.contains(&default);
        holds("default_handler", is_known, "it must be davit, runc, crun or a name in [handlers]")
    }
}

pub fn installed_containerd() -> Option<PathBuf> {
    // Its makers' archive unpacks here, which sudo's PATH may leave out.
    let local = Some(PathBuf::from("/usr/local/bin/containerd")).filter(|path| path.is_file());
    davit_linux::spawn::find_program("containerd").or(local)
}

/// Shims and plugins do not share the daemon's working directory.
fn make_absolute(path: &mut PathBuf) -> Result<()> {
    *path = std::path::absolute(&path)?;
    let is_text = path.to_str().is_some_and(|text| !text.contains(char::REPLACEMENT_CHARACTER));
    ensure!(is_text, "the path {path:?} is not UTF-8, which OCI bundles need");
    Ok(())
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

    #[test]
    fn the_packaged_file_and_the_reference_name_every_key() {
        let packaged = include_str!("../../../packaging/config.toml");
        let reference = include_str!("../../../docs/configuration.md");
        for key in Config::default().values().keys() {
            let named =
                |text: &str, forms: [String; 2]| forms.iter().any(|form| text.contains(form));
            assert!(named(packaged, [format!("\n#{key} = "), format!("\n#[{key}]")]), "{key}");
            assert!(named(reference, [format!("| `{key}`"), format!("| `[{key}]`")]), "{key}");
        }
        assert!(Config::parse(&packaged.replace("\n#", "\n").replace("\n ", "\n#")).is_ok());
    }

    #[test]
    fn what_is_shown_reads_back_the_same() {
        let text = "root = '/a \"b\"'\nrlimits.core = { soft = 0, hard = -1 }\n[handlers]\nx = 'sh'
            y = { path = 'sh', pod_annotations = ['a.*'] }\ndavit.cgroup_writable = true";
        let config = Config::parse(text).unwrap();
        assert_eq!(Config::parse(&config.to_toml()).unwrap().values(), config.values());
    }
}
