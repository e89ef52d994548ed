//! Stacking an image's layers into an overlay.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_linux::mount;
use davit_rootdir::RootDir;
use nix::sched::CloneFlags;
use rustix::fs::XattrFlags;
use rustix::mount::MountFlags;

use crate::fault::require;
use crate::{layout, task};

/// The kernel copies one page of mount options.
const MAX_OPTIONS: usize = 4095;

pub struct Overlay<'a> {
    /// Top-most first.
    pub layers: Vec<PathBuf>,
    /// Where the writable layer goes. Without one, the overlay is read-only.
    pub writable: Option<&'a Path>,
    /// Spares the sync of the whole disk at unmount. After a crash the writable layer may then be
    /// incomplete, which is why a reboot deletes it.
    pub volatile: bool,
    /// A user namespace through which to show the layers' owners, and the directory that holds them all.
    pub id_map: Option<(&'a Path, &'a Path)>,
}

impl Overlay<'_> {
    /// Mounts it on a new directory, `target`.
    pub fn mount(mut self, target: &Path) -> Result<()> {
        std::fs::create_dir(target)?;
        let view = target.with_extension("lower");
        if let Some((namespace, store)) = self.id_map {
            let tree = mount::clone_tree(File::open(store)?, false)?;
            mount::map_ids(&tree, File::open(namespace)?, false).context("map the image's ids")?;
            std::fs::create_dir(&view)?;
            mount::attach(tree, RootDir::open(&view)?)?;
            self.layers = self
                .layers
                .iter()
                .map(|layer| Ok(view.join(layer.strip_prefix(store)?)))
                .collect::<Result<_>>()?;
        }
        let options = match self.writable {
            Some(dir) => self.prepare_writable_layer(dir)?,
            None => {
                // Without a writable layer overlayfs wants two others. The mount point is empty.
                self.layers.extend((self.layers.len() < 2).then(|| target.into()));
                String::new()
            }
        };
        mount_overlay(&self.layers, &options, target)?;
        // The overlay keeps its own hold on the layers.
        mount::detach(&view)
    }

    fn prepare_writable_layer(&self, dir: &Path) -> Result<String> {
        let (upper, work) = (dir.join("upper"), dir.join("work"));
        std::fs::create_dir(&upper)?;
        std::fs::create_dir(&work)?;
        // The container's `/` shows the writable layer's owner and mode, not the image's.
        let top = self.layers.first().context("the image has no layer")?.metadata()?;
        std::os::unix::fs::chown(&upper, Some(top.uid()), Some(top.gid()))?;
        std::fs::set_permissions(&upper, top.permissions())?;
        let volatile = if self.volatile { ",volatile" } else { "" };
        Ok(format!(",upperdir={},workdir={},index=off{volatile}", escape(&upper), escape(&work)))
    }
}

/// Does in a new directory what an image and a container would do there, and removes it. Blocks.
pub fn try_overlay(dir: &Path) -> Result<()> {
    let (lower, root) = (dir.join("lower"), dir.join("root"));
    let attempt = || {
        layout::create(&lower)?;
        std::fs::write(lower.join("file"), "x").context("write a file")?;
        rustix::fs::setxattr(&lower, "trusted.overlay.opaque", b"y", XattrFlags::empty())
            .context("set an extended attribute")?;
        let layers = vec![lower.clone()];
        Overlay { layers, writable: Some(dir), volatile: true, id_map: None }.mount(&root)?;
        let used = std::fs::remove_file(root.join("file")).context("hide a lower file");
        let used = used.and(File::create(root.join("new")).map(drop).context("create a file"));
        used.and(mount::detach(&root))
    };
    let clear = || davit_rootdir::remove_tree(dir).context("clean up");
    clear().and_then(|()| task::with_own_mounts(attempt).and(clear()))
}

fn mount_overlay(layers: &[PathBuf], other_options: &str, target: &Path) -> Result<()> {
    let options = |names: Vec<String>| format!("lowerdir={}{other_options}", names.join(":"));
    let mount = |options: String| {
        require!(
            options.len() <= MAX_OPTIONS,
            ResourceExhausted,
            "the names of the image's {} layers are over the limit of {MAX_OPTIONS} bytes in overlayfs",
            layers.len()
        );
        let mounted = rustix::mount::mount(
            "overlay",
            target,
            "overlay",
            MountFlags::empty(),
            &*CString::new(options)?,
        );
        mounted.context(
            "mount the overlay, which needs a root directory on a file system such as ext4 or xfs",
        )
    };
    let by_path = options(layers.iter().map(|layer| escape(layer)).collect());
    if by_path.len() <= MAX_OPTIONS {
        return mount(by_path);
    }
    // From inside /proc/self/fd a layer's name is a few digits, and the kernel's 500 layers fit.
    let open: Vec<File> = layers.iter().map(File::open).collect::<Result<_, _>>()?;
    task::on_own_thread(|| {
        nix::sched::unshare(CloneFlags::CLONE_FS)?;
        rustix::process::chdir("/proc/self/fd")?;
        mount(options(open.iter().map(|layer| layer.as_raw_fd().to_string()).collect()))
    })
}

fn escape(path: &Path) -> String {
    path.to_string_lossy().replace('\\', "\\\\").replace(',', "\\,").replace(':', "\\:")
}
