//! Giving a volume's files a container's SELinux label.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use davit_linux::selinux;
use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::fault::require;
use crate::layout::Layout;

/// With a pod's label on one of these, the host's own services could not use it.
const SYSTEM: &str = "/ /dev/shm /home /media /mnt /opt /root /run /srv /tmp /usr /usr/local \
    /var /var/cache /var/lib /var/lib/kubelet /var/lib/kubelet/pods /var/log /var/tmp";

/// The same goes for all that is in these, but for what is in `/dev/shm`.
const SYSTEM_TREES: &str = "/bin /boot /dev /etc /lib /lib64 /proc /sbin /sys \
    /usr/bin /usr/lib /usr/lib64 /usr/libexec /usr/sbin /usr/share /usr/local/bin /usr/local/lib \
    /usr/local/lib64 /usr/local/libexec /usr/local/sbin /root/.ssh /var/lib/kubelet/pki";

/// Refuses a host path that must keep its labels. `real` is what `asked` has resolved to. Blocks.
pub fn check(asked: &Path, real: &Path, layout: &Layout) -> Result<()> {
    require!(
        // Without a slash at its end, which would have the link followed.
        !asked.components().as_path().is_symlink(),
        InvalidArgument,
        "SELinux relabelling of {asked:?} is not allowed: it is a symlink"
    );
    // A bind mount shows a directory under another name.
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let (own, trees) = (identity(real), || SYSTEM_TREES.split_whitespace().map(Path::new));
    let davits = [&*layout.root, &*layout.state];
    let above_davits = davits.iter().flat_map(|dir| dir.ancestors());
    let mut named = SYSTEM.split_whitespace().map(Path::new).chain(trees()).chain(above_davits);
    let is_inside = trees().any(|tree| real.starts_with(tree)) && !real.starts_with("/dev/shm");
    require!(
        !is_inside
            && real.parent() != Some("/home".as_ref())
            && !davits.iter().any(|dir| real.starts_with(dir))
            && !named.any(|dir| identity(dir) == own),
        InvalidArgument,
        "SELinux relabelling of {asked:?} is not allowed: it belongs to the system"
    );
    Ok(())
}

/// `path` has no symlink in it, unless someone has just put one there. A file system that holds no
/// labels, or that is mounted with one for all its files, is left as it is. Blocks.
pub fn relabel(path: &Path, label: &str) -> Result<()> {
    let (flags, rule) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
    let all = || {
        let top = rustix::fs::openat2(rustix::fs::CWD, path, flags, Mode::empty(), rule)?;
        davit_rootdir::visit_tree(top, |file| selinux::set(file, label))
    };
    match all() {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
        result => result.with_context(|| format!("give {path:?} the SELinux label {label}")),
    }
}
