//! Tries all that lazy pulls lean on, in the store's own file system. The kernel promises neither
//! that overlayfs goes on to the next data layer after an error, nor that it sees what is put into
//! a layer after the mount.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::{Duration, Instant};

use davit_linux::process::poll_until;
use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags, XattrFlags};
use rustix::mount::MountFlags;
use serde_json::json;

use super::helper::{self, Helper};
use super::{Gated, Role, Site, fetcher, gate, metadata};
use crate::error::{Error, ErrorKind, Result};
use crate::work::on_own_thread;
use crate::{Digest, Store};

/// A probe that has failed may have met only a shortage. It is repeated after so long.
const GRUDGE: Duration = Duration::from_secs(300);
const PATIENCE: Duration = Duration::from_secs(60);
const CONTENT: &[u8] = b"content";
/// CAP_NET_RAW, permitted.
const CAPABILITY: &str = "AAAAAgAgAAAAAAAAAAAAAAAAAAA=";

impl Store {
    /// Fails unless this node can start containers from images that are still arriving. The first
    /// call finds that out.
    pub async fn probe_lazy_pulls(&self) -> Result<()> {
        let mut last = self.arrivals().probe.lock().await;
        last.take_if(|(when, verdict)| verdict.is_err() && when.elapsed() > GRUDGE);
        if let Some((_, verdict)) = &*last {
            return verdict.clone();
        }
        let (store, program) = (self.blob_root(), self.options().lazy.program.clone());
        let verdict = on_own_thread("image-probe", move || {
            let site = Site::create(&store)?;
            let verdict = probe(&site, &program);
            davit_linux::mount::detach(&site.dir.join("root")).ok();
            davit_rootdir::remove_tree(&site.trees).ok();
            verdict.and(helper::dismantle(&site))
        });
        let needs = "lazy pulls need Linux 6.12 with EROFS and FUSE, and a root directory on ext4, XFS or btrfs";
        let verdict = verdict.await.map_err(|error| error.during(needs));
        last.insert((Instant::now(), verdict)).1.clone()
    }
}

/// It changes its thread, whose mounts end with it.
fn probe(site: &Site, program: &Path) -> Result<()> {
    step("make a mount namespace", davit_linux::mount::leave_shared_namespace)?;
    let (name, digest, size) = (site.name(0), Digest::of(CONTENT), CONTENT.len());
    let xattrs = json!({"user.probe": "", "security.capability": CAPABILITY});
    let file = |name| json!({"type": "reg", "name": name, "size": size, "digest": digest, "xattrs": xattrs});
    let index = json!({"version": 1, "entries": [file("early"), file("late")]}).to_string();
    fs::write(site.image(), metadata::of_index(&name, index.as_bytes())?)?;
    site.mount_metadata()?;
    let wants = UnixListener::from(helper::listen(&site.wants())?);
    let gate = Helper(site, Role::Gate).start(
        program,
        gate::mount(site)?,
        &gate::Orders { patience: PATIENCE, probe_of: Some(std::process::id()) },
    )?;

    davit_linux::failure::point(format_args!("during the probe of lazy pulls"))?;

    let put = |dir: &Path, file| {
        fs::create_dir_all(dir.join(&name))?;
        fs::write(dir.join(&name).join(file), CONTENT)
    };
    step("mount an overlay with data-only layers", || mount_overlay(site))?;
    step("read a file that arrives while it is opened", || {
        std::thread::scope(|scope| {
            let reader = std::thread::Builder::new().spawn_scoped(scope, || read("root/early"))?;
            let deadline = Instant::now() + PATIENCE;
            while !reader.is_finished() && Instant::now() < deadline {
                if poll_until(wants.as_fd(), PollFlags::IN, Instant::now() + helper::PAUSE)? {
                    let (mut gate, _) = wants.accept()?;
                    put(&site.early(), "early")?;
                    gate.write_all(&[fetcher::THERE])?;
                    break;
                }
            }
            reader.join().map_err(|_| io::Error::other("the reader has crashed"))?
        })
    })?;
    helper::end(&gate);
    step("be refused a file that has not arrived", || match fs::read("root/late") {
        Ok(_) => Err(io::Error::other("it could be read")),
        Err(_) => Ok(()),
    })?;
    step("read and change files once the gate has gone", || {
        put(&site.trees, "late")?;
        put(&site.trees, "early")?;
        fs::remove_dir_all(site.early())?;
        File::options().append(true).open("root/late")?;
        read("root/late").and(read("root/early"))
    })?;
    step("use extended attributes", || {
        for name in ["user.probe", "security.capability"] {
            rustix::fs::getxattr("root/early", name, &mut [0; 64])?;
        }
        let unnamed =
            rustix::fs::open(".", OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::RUSR)?;
        Ok(rustix::fs::fsetxattr(unnamed, "user.probe", b"", XattrFlags::empty())?)
    })
}

/// On `root`, in the site, which becomes the thread's directory. No other path need be escaped then.
fn mount_overlay(site: &Site) -> io::Result<()> {
    std::env::set_current_dir(&site.dir)?;
    ["root", "upper", "work"].iter().try_for_each(fs::create_dir)?;
    let near = Site::at(format!("../../lazy/{}", site.key).into());
    let data = near.data_layers("probe").map(|dir| dir.display().to_string()).join("::");
    let (lower, more) = (near.meta().join(site.name(0)), Gated::OPTIONS);
    let options =
        format!("lowerdir={}::{data},upperdir=upper,workdir=work,volatile,{more}", lower.display());
    Ok(rustix::mount::mount(
        "overlay",
        "root",
        "overlay",
        MountFlags::empty(),
        &*CString::new(options)?,
    )?)
}

fn read(path: &str) -> io::Result<()> {
    if fs::read(path)? == CONTENT { Ok(()) } else { Err(io::Error::other("it has other bytes")) }
}

fn step(what: &str, work: impl FnOnce() -> io::Result<()>) -> Result<()> {
    work().map_err(|error| Error::new(ErrorKind::Storage, format!("cannot {what}: {error}")))
}
