//! The CRI's requests, parsed once as they come in. Each keeps the message that it came as, since
//! records store that and statuses echo it.

mod cancel;
mod container;
mod labels;
mod pod;
pub mod resources;
mod tmpfs;
mod volume;

use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use davit_proto::cri::NamespaceMode;

pub use self::cancel::Cancel;
pub use self::container::{
    ContainerRequest, PidChoice, Profile, Target, container_name, host_signal,
};
pub use self::labels::{Context, Labels};
pub use self::pod::{IdRanges, Isolation, PidMode, PodRequest};
pub use self::tmpfs::{TMPFS, check_tmpfs};
pub use self::volume::{ImageVolume, Volume};
use crate::fault::{fault, require};

/// An annotation that keeps a container's output for the first client to attach, which the CRI
/// lets in only after the start. It does nothing if there is a log, as under a kubelet.
pub const AWAIT_CLIENT: &str = "davit/await-client";

/// A container's annotation that has the shim bound its log, as no kubelet will.
pub const ROTATE_LOG: &str = "davit/rotate-log";

/// A pod's annotation that says that no kubelet looks after it.
pub const STANDALONE: &str = "davit/standalone";

/// Half of a reply, so that no one pod or container can break a list.
const MAX_CONFIG: usize = 8 << 20;

/// Of a name, a namespace or a uid. They are repeated in traces, labels and every series of metrics.
const MAX_NAME: usize = 1 << 10;

fn check_size(what: &str, config: &impl prost::Message, names: &[&str]) -> Result<()> {
    let size = config.encoded_len();
    require!(
        size <= MAX_CONFIG,
        ResourceExhausted,
        "the {what}'s configuration of {size} bytes is over the limit of {MAX_CONFIG}"
    );
    let fit = names.iter().all(|name| name.len() <= MAX_NAME);
    require!(
        fit,
        ResourceExhausted,
        "a name in the {what}'s metadata is over the limit of {MAX_NAME} bytes"
    );
    Ok(())
}

/// A mode from a later protocol must not pass for the default, as the generated getters let it.
fn mode(number: i32) -> Result<NamespaceMode> {
    NamespaceMode::try_from(number)
        .map_err(|_| fault!(InvalidArgument, "unknown namespace mode {number}"))
}

/// A path in the container made absolute, without `.` or `..`.
pub fn clean(path: &str) -> PathBuf {
    Path::new(path).components().fold(PathBuf::from("/"), |mut clean, component| {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
        clean
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_path_are_equal() {
        for path in ["/a/b", "a/b/", "//a/./b", "/../a/c/../b"] {
            assert_eq!(clean(path).to_str(), Some("/a/b"));
        }
    }
}
