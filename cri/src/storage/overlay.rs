//! Stacking an image's layers into an overlay.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_image::Gated;
use davit_linux::{mount, selinux};
use davit_rootdir::RootDir;
use nix::sched::CloneFlags;
use rustix::fs::XattrFlags;
use rustix::mount::MountFlags;

use crate::fault::require;
use crate::{layout, task};

/// The kernel copies one page of mount options.
const MAX_OPTIONS: usize = 4095;

/// The writable layer, and the directory in which overlayfs prepares files for it.
pub const UPPER: &str = "upper";
pub const WORK: &str = "work";

pub enum Layers {
    /// Top-most first.
    Stored(Vec<PathBuf>),
    /// Those of an image that is still arriving.
    Gated(Gated),
    /// As `Stored`, beneath what was once a writable layer. If that was made over gated layers, some
    /// of its files have only their metadata.
    Left(Vec<PathBuf>),
}

pub struct Overlay<'a> {
    pub layers: Layers,
    /// The directory that [`make_writable_layer`] has filled. Without one, the overlay is read-only.
    pub writable: Option<&'a Path>,
    /// Spares the sync of the whole disk at unmount. After a crash the writable layer may then be
    /// incomplete, which is why a reboot deletes it.
    pub volatile: bool,
    /// A user namespace through which to show the layers' owners, and the store's directory.
    pub id_map: Option<(&'a Path, &'a Path)>,
    /// The SELinux label that all its files are shown with.
    pub label: Option<&'a str>,
}

impl Overlay<'_> {
    /// Mounts it on a new directory, `target`.
    pub fn mount(self, target: &Path) -> Result<()> {
        std::fs::create_dir(target)?;
        let (mut layers, gated) = match &self.layers {
            Layers::Stored(layers) | Layers::Left(layers) => (layers.clone(), None),
            Layers::Gated(gated) => (gated.layers.clone(), Some(gated)),
        };
        let mut views = Vec::new();
        if let Some((namespace, store)) = self.id_map {
            // The metadata is a mount of its own. Data-only layers show no owners.
            let metadata = gated.map(|gated| (&*gated.metadata, "metadata"));
            for (holder, name) in metadata.into_iter().chain([(store, "lower")]) {
                let view = target.with_extension(name);
                map_ids(holder, namespace, &view)?;
                for layer in &mut layers {
                    *layer =
                        layer.strip_prefix(holder).map_or(layer.clone(), |rest| view.join(rest));
                }
                views.push(view);
            }
        }
        let mut options = match self.writable {
            Some(dir) => self.prepare_writable_layer(dir, &layers)?,
            None => {
                // Without a writable layer overlayfs wants two others. The mount point is empty.
                layers.extend((layers.len() < 2).then(|| target.into()));
                String::new()
            }
        };
        if !matches!(self.layers, Layers::Stored(_)) {
            options += &format!(",{}", Gated::OPTIONS);
        }
        if let Some(label) = self.label {
            options += &format!(",{}", selinux::mount_option(label));
        }
        mount_overlay(&layers, gated.map_or(&[], |gated| &gated.data), &options, target)?;
        // The overlay keeps its own hold on the layers.
        views.iter().try_for_each(|view| mount::detach(view))
    }

    fn prepare_writable_layer(&self, dir: &Path, layers: &[PathBuf]) -> Result<String> {
        let (upper, work) = (dir.join(UPPER), dir.join(WORK));
        // The container's `/` shows the writable layer's owner and mode, not the image's.
        let top = layers.first().context("the image has no layer")?.metadata()?;
        std::os::unix::fs::chown(&upper, Some(top.uid()), Some(top.gid()))?;
        std::fs::set_permissions(&upper, top.permissions())?;
        let volatile = if self.volatile { ",volatile" } else { "" };
        Ok(format!(",upperdir={},workdir={},index=off{volatile}", escape(&upper), escape(&work)))
    }
}

pub fn make_writable_layer(dir: &Path) -> Result<()> {
    Ok([UPPER, WORK].iter().try_for_each(|name| std::fs::create_dir(dir.join(name)))?)
}

/// Shows `dir` on a new directory, `view`, with its owners seen through a user namespace.
fn map_ids(dir: &Path, namespace: &Path, view: &Path) -> Result<()> {
    let tree = mount::clone_tree(File::open(dir)?, false)?;
    mount::map_ids(&tree, File::open(namespace)?, false).context("map the image's ids")?;
    std::fs::create_dir(view)?;
    Ok(mount::attach(tree, RootDir::open(view)?)?)
}

/// Does in a new directory what an image and a container would do there, and removes it. Blocks.
pub fn try_overlay(dir: &Path) -> Result<()> {
    let (lower, root) = (dir.join("lower"), dir.join("root"));
    let attempt = || {
        layout::create(&lower)?;
        std::fs::write(lower.join("file"), "x").context("write a file")?;
        rustix::fs::setxattr(&lower, "trusted.overlay.opaque", b"y", XattrFlags::empty())
            .context("set an extended attribute")?;
        let layers = Layers::Stored(vec![lower.clone()]);
        make_writable_layer(dir)?;
        Overlay { layers, writable: Some(dir), volatile: true, id_map: None, label: None }
            .mount(&root)?;
        let used = std::fs::remove_file(root.join("file")).context("hide a lower file");
        let used = used.and(File::create(root.join("new")).map(drop).context("create a file"));
        used.and(mount::detach(&root))
    };
    let clear = || davit_rootdir::remove_tree(dir).context("clean up");
    clear().and_then(|()| task::with_own_mounts(attempt).and(clear()))
}

/// `data` are the data-only layers.
fn mount_overlay(
    layers: &[PathBuf],
    data: &[PathBuf],
    other_options: &str,
    target: &Path,
) -> Result<()> {
    let options = |names: Vec<String>| {
        let (layers, data) = names.split_at(layers.len());
        format!("lowerdir={}{other_options}", [&[layers.join(":")], data].concat().join("::"))
    };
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
    let by_path = options(layers.iter().chain(data).map(|layer| escape(layer)).collect());
    if by_path.len() <= MAX_OPTIONS {
        return mount(by_path);
    }
    // From inside /proc/self/fd a layer's name is a few digits, and the kernel's 500 layers fit.
    let open: Vec<_> = layers.iter().chain(data).map(RootDir::open).collect::<Result<_, _>>()?;
    task::on_own_thread(|| {
        nix::sched::unshare(CloneFlags::CLONE_FS)?;
        rustix::process::chdir("/proc/self/fd")?;
        mount(options(open.iter().map(|layer| layer.as_fd().as_raw_fd().to_string()).collect()))
    })
}

fn escape(path: &Path) -> String {
    path.to_string_lossy().replace('\\', "\\\\").replace(',', "\\,").replace(':', "\\:")
}
