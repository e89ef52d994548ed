//! Whether this node can run a container, found out by running one.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use davit_linux::error::describe;
use davit_linux::file;
use nix::sched::CloneFlags;
use rustix::mount::{MountFlags, MountPropagationFlags};
use serde_json::{Value, json};

use crate::container::rootfs::Overlay;
use crate::handlers::{self, Handlers};
use crate::id::Id;
use crate::layout::text;
use crate::node::Node;
use crate::task;

/// Why no container can run.
#[derive(Clone, PartialEq)]
pub struct Problem {
    /// One word, as the kubelet shows it.
    pub reason: &'static str,
    pub message: String,
}

/// The last verdict, and the programs that it was about.
#[derive(Default)]
pub struct Health(tokio::sync::Mutex<Option<(Programs, Option<Problem>)>>);

/// The inode and change time of the shim and of the runtime.
type Programs = [Option<(u64, i64, i64)>; 2];

impl Node {
    /// A good verdict stands until one of the programs changes. A bad one is tried again.
    pub async fn problem(self: &Arc<Self>) -> Option<Problem> {
        let mut last = self.health.0.lock().await;
        let programs = [Handlers::shim_path(), Handlers::runtime_path()].map(|path| {
            let file = path.ok()?.metadata().ok()?;
            Some((file.ino(), file.ctime(), file.ctime_nsec()))
        });
        if *last == Some((programs, None)) {
            return None;
        }
        if matches!(*last, Some((_, Some(_)))) {
            let _ = self.handlers.reopen_own_runtime();
        }
        let problem = self.examine().await.err();
        let before = last.replace((programs, problem.clone())).and_then(|(_, problem)| problem);
        match &problem {
            _ if problem == before => {}
            Some(Problem { message, .. }) => {
                tracing::error!(error = message, "no container can run")
            }
            None => tracing::info!("containers can run again"),
        }
        problem
    }

    async fn examine(self: &Arc<Self>) -> Result<(), Problem> {
        let because = |reason| move |error| Problem { reason, message: describe(&error) };
        Handlers::shim_path().map_err(because("ShimMissing"))?;
        check_shim().await.map_err(because("ShimUnusable"))?;
        self.handlers.own_runtime().map_err(because("RuntimeMissing"))?;
        self.privately(Self::try_overlay).await.map_err(because("OverlayUnusable"))?;
        self.privately(Self::try_container).await.map_err(because("ContainerFailed"))
    }

    /// Runs a trial in a mount namespace of its own, with an empty directory in memory. Neither
    /// outlives it, even if the daemon is killed.
    async fn privately(self: &Arc<Self>, trial: fn(&Self, &Path) -> Result<()>) -> Result<()> {
        let (node, executor) = (self.clone(), tokio::runtime::Handle::current());
        let enter = move || {
            let _executor = executor.enter();
            nix::sched::unshare(CloneFlags::CLONE_NEWNS).context("create a mount namespace")?;
            rustix::mount::mount_change(
                "/",
                MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
            )?;
            let dir = node.layout.state.join("pods");
            rustix::mount::mount("trial", &dir, "tmpfs", MountFlags::empty(), c"mode=700")
                .context("mount a tmpfs")?;
            trial(&node, &dir)
        };
        task::blocking(move || task::on_own_thread(enter)).await
    }

    /// A full disk is no reason to be unready: the kubelet would stop evicting pods.
    fn try_overlay(&self, dir: &Path) -> Result<()> {
        let (writable, target) = (self.layout.root.join("trial"), dir.join("root"));
        let mount = || {
            davit_rootdir::remove_tree(&writable)?;
            file::create_private_dir(&writable.join("lower"))?;
            let layers = vec![writable.join("lower")];
            Overlay { layers, writable: Some(&writable), volatile: true, id_map: None }
                .mount(&target)?;
            davit_linux::mount::detach(&target)
        };
        let mounted = mount();
        let _ = davit_rootdir::remove_tree(&writable);
        let full = || {
            rustix::fs::statvfs(&self.layout.root)
                .is_ok_and(|fs| fs.f_bavail < 64 || (fs.f_files > 0 && fs.f_favail < 64))
        };
        mounted
            .or_else(|error| if full() { Ok(()) } else { Err(error) })
            .with_context(|| format!("make a container's root in {}", self.layout.root.display()))
    }

    /// The runtime cleans up after a container in the foreground, whatever becomes of us.
    fn try_container(&self, dir: &Path) -> Result<()> {
        let id = Id::random()?;
        std::fs::create_dir(dir.join("root"))?;
        std::fs::write(
            dir.join("config.json"),
            trial_config(&id, &Handlers::runtime_path()?).to_string(),
        )?;
        let args = [
            "davit-runtime",
            "--root",
            &text(&dir.join("state")),
            "run",
            "--bundle",
            &text(dir),
            &id,
        ];
        let (program, args) = (self.handlers.own_runtime()?, args.map(Into::into));
        let output =
            tokio::runtime::Handle::current().block_on(handlers::run(&program, &args, b""));
        let output = output.context("run a trial container with davit-runtime")?;
        ensure!(output.starts_with(b"davit-runtime"), "davit-runtime ran no trial container");
        Ok(())
    }
}

async fn check_shim() -> Result<()> {
    let path = Handlers::shim_path()?;
    let output = handlers::run(&path, &["davit-shim".into(), "--version".into()], b"").await;
    let output = output.with_context(|| format!("ask {} for its version", path.display()))?;
    ensure!(
        String::from_utf8_lossy(&output)
            .split_whitespace()
            .any(|word| word == davit_proto::shim::SERVICE),
        "{} does not speak {}: install all three programs of one release",
        path.display(),
        davit_proto::shim::SERVICE
    );
    Ok(())
}

/// A container that uses each kind of isolation, and in which the runtime prints its version.
fn trial_config(id: &Id, runtime: &Path) -> Value {
    let bind = |from: &Path, to: &str| json!({"source": from, "destination": to, "type": "bind", "options": ["bind", "ro"]});
    let mut mounts = vec![
        json!({"source": "proc", "destination": "/proc", "type": "proc"}),
        bind(runtime, "/trial"),
    ];
    // A runtime that `cargo install` built needs the host's libraries.
    let libraries = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"]
        .into_iter()
        .filter(|dir| Path::new(dir).is_dir());
    mounts.extend(libraries.map(|dir| bind(dir.as_ref(), dir)));
    json!({
        "ociVersion": "1.2.0",
        "root": {"path": "root"},
        "mounts": mounts,
        "process": {"args": ["/trial", "--version"], "cwd": "/", "user": {"uid": 0, "gid": 0}, "capabilities": {}},
        "linux": {
            "namespaces": (["mount", "pid", "ipc", "uts", "cgroup", "network"].map(|kind| json!({"type": kind}))),
            "cgroupsPath": format!("/davit-trial-{}", &id[..16]),
            "resources": {"devices": [{"allow": false, "access": "rwm"}]},
            "seccomp": {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["reboot"], "action": "SCMP_ACT_ERRNO"}]},
        },
    })
}
