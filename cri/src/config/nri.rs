//! The settings of NRI plugins.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Config;

/// `[nri_validator]`, under containerd's keys.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct NriValidator {
    pub reject_oci_hook_adjustment: bool,
    pub reject_namespace_adjustment: bool,
    pub reject_sysctl_adjustment: bool,
    pub reject_runtime_default_seccomp_adjustment: bool,
    pub reject_unconfined_seccomp_adjustment: bool,
    pub reject_custom_seccomp_adjustment: bool,
    pub required_plugins: Vec<String>,
    pub tolerate_missing_plugins_annotation: Option<String>,
}

/// Whether a required name means the plugin `INDEX-NAME`. It may leave out the index.
pub fn names_plugin(required: &str, plugin: &str) -> bool {
    required == plugin || plugin.split_once('-').is_some_and(|(_, name)| name == required)
}

/// Whether a path says that there is to be none.
pub fn is_none(path: &Path) -> bool {
    path == "none" || path == ""
}

impl Config {
    /// Where plugins connect, if anywhere. The usual path is only for the node's own daemon.
    pub fn nri_socket(&self) -> Option<PathBuf> {
        let usual = self.has_usual_directories().then(|| "/var/run/nri/nri.sock".into());
        self.nri_socket.clone().or(usual).filter(|path| !is_none(path))
    }

    /// Where plugins are installed, if they are to be started.
    pub fn nri_plugin_dir(&self) -> Option<PathBuf> {
        let usual = self.nri_socket().map(|_| "/opt/nri/plugins".into());
        self.nri_plugin_dir.clone().or(usual).filter(|path| !is_none(path))
    }

    pub fn nri_registration_timeout(&self) -> Duration {
        Duration::from_millis(self.nri_registration_timeout_ms.get().into())
    }

    pub fn nri_request_timeout(&self) -> Duration {
        Duration::from_millis(self.nri_request_timeout_ms.get().into())
    }
}
