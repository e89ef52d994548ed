//! What the owner of a store may choose.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use crate::{LazyOptions, Limits, Reference, Trust};

/// The settings of a [`Store`](crate::Store).
#[derive(Clone, Debug)]
pub struct Options {
    /// Directories in containerd's `HOST/hosts.toml` layout, read at every pull. The first that
    /// has an entry for the registry, or a `_default`, is used.
    pub registry_config_dirs: Vec<PathBuf>,
    /// A Docker `config.json` with logins for the whole node, read at every pull. An endpoint gets
    /// its entry unless the pull brings a login for it.
    pub auth_file: Option<PathBuf>,
    /// Images that report themselves as pinned, which keeps the kubelet from collecting them.
    pub pinned: Vec<Reference>,
    /// The same for every name that fits one of these, in which `*` stands for any text.
    pub pinned_patterns: Vec<String>,
    /// Whether layers are also kept as they came, under `blobs/`.
    pub keep_layer_blobs: bool,
    /// Whether and how containers may start before their layers are there.
    pub lazy: LazyOptions,
    /// Which images may come in and run.
    pub trust: Trust,
    /// How many layers of one image are fetched and unpacked at a time.
    pub parallel_layers: usize,
    /// How many blobs all pulls together may be downloading.
    pub max_downloads: Option<NonZeroUsize>,
    /// How long a registry may take over an answer, or over 64 KiB of a download.
    pub stall_timeout: Duration,
    /// The pause before the first retry. Each further one doubles it.
    pub retry_delay: Duration,
    /// How much one image may unpack to.
    pub limits: Limits,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            registry_config_dirs: Vec::new(),
            auth_file: None,
            pinned: Vec::new(),
            pinned_patterns: Vec::new(),
            keep_layer_blobs: false,
            lazy: LazyOptions::default(),
            trust: Trust::default(),
            parallel_layers: 4,
            max_downloads: None,
            stall_timeout: Duration::from_secs(60),
            retry_delay: Duration::from_millis(250),
            limits: Limits::default(),
        }
    }
}
