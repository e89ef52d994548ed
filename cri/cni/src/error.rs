//! What can go wrong. Each error displays as one complete line and has no source to append.

use std::fmt::Display;
use std::path::PathBuf;

/// Why a network could not be read, joined or left.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No network has been installed yet.
    #[error("no CNI configuration (.conf, .conflist or .json) in {}", dir.display())]
    NoConfig {
        /// The configuration directory.
        dir: PathBuf,
    },
    /// The configuration is unreadable or makes no sense.
    #[error("cannot load the CNI configuration {}: {cause}", path.display())]
    Config {
        /// The file or directory at fault.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// The pod's own description is at fault, so trying again will not help.
    #[error("{0}")]
    InvalidPod(String),
    /// The configuration names a plugin that is not installed.
    #[error("CNI plugin {plugin:?} is not installed: no such executable in {}", paths(dirs))]
    MissingPlugin {
        /// The plugin's `type`.
        plugin: String,
        /// Where it was looked for.
        dirs: Vec<PathBuf>,
    },
    /// A plugin failed, hung or gave a reply that cannot be read.
    #[error("CNI plugin {plugin:?} failed {verb} on network {network:?}: {cause}")]
    Plugin {
        /// The plugin's `type`.
        plugin: String,
        /// ADD, DEL, STATUS, GC or VERSION.
        verb: &'static str,
        /// The network's name.
        network: String,
        /// The plugin's message and details, or how it ended.
        cause: String,
    },
    /// Every plugin succeeded, but the pod has no address.
    #[error("CNI network {network:?} gave {} no IP address", crate::INTERFACE)]
    NoAddress {
        /// The network's name.
        network: String,
    },
    /// More than one plugin failed.
    #[error("{}", list(.0, "; "))]
    Several(Vec<Error>),
}

impl Error {
    /// The outcome of steps that all ran, whatever became of the others.
    pub(crate) fn gather(mut failures: Vec<Self>) -> Result<(), Self> {
        match failures.len() {
            0 => Ok(()),
            1 => Err(failures.remove(0)),
            _ => Err(Self::Several(failures)),
        }
    }
}

fn list(items: impl IntoIterator<Item: Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

fn paths(paths: &[PathBuf]) -> String {
    list(paths.iter().map(|path| path.display()), ", ")
}
