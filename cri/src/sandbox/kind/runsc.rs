//! Pods in gVisor, through runsc's command line. The host sees one process for the whole pod.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use davit_linux::error::describe;
use davit_linux::socket;
use davit_proto::shim::{self, sandbox_request};
use serde_json::Value;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::native::Native;
use super::{Dialled, GUESTS_LACK, Kind, dial_loopback};
use crate::config::{HandlerKind, HandlerSettings};
use crate::fault::{fault, require};
use crate::host::selinux::Domain;
use crate::request::{ContainerRequest, PidChoice, PidMode, PodRequest, Profile, clean};
use crate::sandbox::handlers::Handler;
use crate::sandbox::reports::Report;
use crate::sandbox::{Run, Sandbox, Task};
use crate::spec::{Resources, Spec};
use crate::text::text;
use crate::{id, layout, task};

/// With this flag the sandbox stays in the cgroup of the pod's shim.
pub const IGNORE_CGROUPS: &str = "--ignore-cgroups";

/// How long a kill may take before the sandbox counts as frozen.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Runsc;

/// The value of one of runsc's flags, which Go takes with one dash or two. The last one counts.
fn flag<'a>(settings: &'a HandlerSettings, name: &str) -> Option<&'a str> {
    settings.flags.iter().rev().find_map(|flag| {
        let flag = flag.trim_start_matches('-');
        let (given, value) = flag.split_once('=').unwrap_or((flag, "true"));
        (given == name.trim_start_matches('-')).then_some(value)
    })
}

fn is_on(settings: &HandlerSettings, name: &str) -> bool {
    flag(settings, name).is_some_and(|value| value.starts_with(['t', 'T', '1']))
}

fn uses_host_stack(settings: &HandlerSettings) -> bool {
    flag(settings, "network") == Some("host")
}

fn refuse(handler: &str, asked: bool, what: &str) -> Result<()> {
    require!(
        !asked,
        InvalidArgument,
        "the runtime handler {handler:?} is gVisor, which has no {what}"
    );
    Ok(())
}

#[async_trait]
impl Kind for Runsc {
    fn lacks(&self, settings: &HandlerSettings) -> Vec<&'static str> {
        let mut all = GUESTS_LACK.to_vec();
        all.extend([
            "access to a container's files from the host",
            "the host's PID and IPC namespaces",
            "sysctls",
            "Bidirectional mounts",
            "AppArmor profiles",
            "SELinux labels",
            "masked and read-only paths",
            "limits of single containers",
        ]);
        all.extend((!uses_host_stack(settings)).then_some("the host's network"));
        all.extend((!is_on(settings, "oci-seccomp")).then_some("seccomp profiles"));
        all
    }

    fn domain(&self, _: &HandlerSettings) -> Option<Domain> {
        None
    }

    fn admit_pod(&self, settings: &HandlerSettings, pod: &PodRequest) -> Result<()> {
        let (own, sysctls) = (pod.isolation, pod.config.linux.iter().flat_map(|it| &it.sysctls));
        let handler = &pod.handler;
        let lacks_network = !own.network && !uses_host_stack(settings);
        refuse(handler, lacks_network, "host network without the flag --network=host")?;
        refuse(handler, own.pid == PidMode::Host, "host PID namespace")?;
        refuse(handler, !own.ipc, "host IPC namespace")?;
        let mut keys = sysctls.map(|(key, _)| key);
        keys.try_for_each(|key| refuse(handler, true, &format!("sysctl {key:?}")))
    }

    /// The default profiles are the runtime's to choose, and gVisor's is its own kernel.
    fn admit(&self, handler: &str, one: &ContainerRequest) -> Result<()> {
        refuse(handler, matches!(one.apparmor, Some(Profile::Local(_))), "AppArmor profiles")?;
        refuse(handler, one.pid == PidChoice::Host, "host PID namespace")?;
        // The usual ones guard the host's /proc and /sys, and gVisor shows its own.
        for path in one.security.masked_paths.iter().chain(&one.security.readonly_paths) {
            let is_kernels = ["/proc", "/sys"].iter().any(|top| clean(path).starts_with(top));
            refuse(handler, !is_kernels, &format!("masked or read-only paths, such as {path:?}"))?;
        }
        let size = one.sandbox.linux.as_ref().and_then(|linux| linux.resources.clone());
        let (size, own) = (size.unwrap_or_default(), &one.resources);
        let is_unbounded = (own.memory_limit_in_bytes > 0 && size.memory_limit_in_bytes <= 0)
            || (own.cpu_quota > 0 && size.cpu_quota <= 0);
        if is_unbounded || !own.cpuset_cpus.is_empty() {
            let (pod, container) = (one.sandbox.metadata.as_ref().map(|pod| &pod.name), &one.name);
            tracing::warn!(pod, container, "gVisor enforces the pod's limits, and no container's");
        }
        Ok(())
    }

    fn admit_spec(&self, handler: &str, settings: &HandlerSettings, spec: &Spec) -> Result<()> {
        let lacks_seccomp = spec.has_custom_seccomp() && !is_on(settings, "oci-seccomp");
        refuse(handler, lacks_seccomp, "seccomp profiles without the flag --oci-seccomp")?;
        spec.sysctls().try_for_each(|key| refuse(handler, true, &format!("sysctl {key:?}")))
    }

    async fn guest(&self, sandbox: &Sandbox) -> Result<Option<sandbox_request::Kind>> {
        let settings = &sandbox.handler()?.settings;
        let is_beside_shim = !self.takes_cgroups(settings);
        let holder = if is_beside_shim { sandbox.id.to_string() } else { sandbox.guest_name() };
        let cgroup = text(&sandbox.cgroup_of(&holder).context("the pod has no cgroup")?);
        let runsc = shim::Runsc { flags: settings.flags.clone(), cgroup };
        Ok(Some(sandbox_request::Kind::Runsc(runsc)))
    }

    /// Even with that flag, runsc would make a container's.
    fn takes_cgroups(&self, settings: &HandlerSettings) -> bool {
        !is_on(settings, IGNORE_CGROUPS)
    }

    /// gVisor opens no such path. It gives one namespace to the containers that name the same.
    fn own_pids(&self, task: &Task) -> Option<PathBuf> {
        (!task.is_sandbox()).then(|| task.bundle.join("pid"))
    }

    fn pids_of(&self, _: &Task, target: &Task, _: Run) -> Result<PathBuf> {
        let spec: Spec = target.spec()?;
        spec.pid_namespace().map(Into::into).context("the target has no PID namespace")
    }

    fn is_on_host(&self, _: &Task) -> bool {
        false
    }

    async fn report(&self, task: &Task) -> Result<Report> {
        let printed = task.call(task.handler()?, &["events", "--stats", &task.id], b"").await?;
        let event: Value = serde_json::from_slice(&printed).context("read runsc's figures")?;
        // It leaves out what is zero.
        let figure = |place| event["data"].pointer(place).and_then(Value::as_u64).unwrap_or(0);
        let memory = figure("/memory/usage/usage");
        Ok(vec![
            ("cpu.stat", format!("usage_usec {}", figure("/cpu/usage/total") / 1000)),
            ("memory.current", memory.to_string()),
            ("memory.stat", format!("anon {memory}\ninactive_file 0")),
            ("pids.current", figure("/pids/current").to_string()),
        ])
    }

    /// An older runsc has no `update`. A container loses nothing by that: only the pod's limits
    /// bind it, and the kubelet changes those itself.
    async fn update(&self, task: &Task, limits: &Resources) -> Result<()> {
        let commands = task.handler()?.call(None, &["help"], b"").await?;
        let is_update = |line: &str| line.split_whitespace().next() == Some("update");
        match String::from_utf8_lossy(&commands).lines().any(is_update) {
            true => Native.update(task, limits).await,
            false if task.is_sandbox() => Err(fault!(Unimplemented, "this runsc has no update")),
            false => Ok(()),
        }
    }

    async fn kill_all(&self, task: &Task) -> Result<()> {
        for (handler, _) in records_of(task).await? {
            let args = ["kill", "--all", &task.id, "KILL"];
            let killed = timeout(PATIENCE, task.call(handler, &args, b"")).await;
            // It also fails for a container that has not started, or whose sandbox has gone.
            drop(killed.context("the pod's sandbox does not answer")?);
        }
        Ok(())
    }

    /// Only a shim that was killed leaves anything. `runsc delete` would kill whatever has the pids
    /// that it has on record, which by now may be strangers. So its files are simply removed.
    async fn clear_up(&self, task: &Task) -> Result<()> {
        let records = records_of(task).await?;
        if records.is_empty() {
            return Ok(());
        }
        if task.cgroup.is_none() {
            self.kill_all(task).await?;
        }
        let mut files = Vec::from_iter(records.into_iter().flat_map(|(_, files)| files));
        // Where it puts the sandbox's socket if the path in its own directory would be too long.
        files.push(Path::new("/run").join(format!("runsc-{}.sock", task.id)));
        let remove = move || files.iter().try_for_each(|file| layout::remove_file(file));
        task.trace.blocking_step("delete the runtime's state", remove).await
    }

    /// With a stack of its own, gVisor takes the addresses off the namespace's interfaces.
    async fn dial(&self, sandbox: &Sandbox, _: &[IpAddr], port: u16) -> Dialled {
        if sandbox.handler().is_ok_and(|handler| uses_host_stack(&handler.settings)) {
            return dial_loopback(sandbox, port).await;
        }
        let stream = forward(sandbox, port).await;
        Ok(Box::new(stream.map_err(|error| io::Error::other(describe(&error)))?))
    }
}

/// Each runsc that knows the container, with its files. Its own are named `ID_sandbox:POD.*`.
async fn records_of(task: &Task) -> Result<Vec<(&'static Handler, Vec<PathBuf>)>> {
    let (all, id) = (task.sandbox.all, task.id.clone());
    let handlers = all.handlers.all().map(|(_, handler)| handler);
    let handlers = Vec::from_iter(handlers.filter(|it| it.settings.kind == HandlerKind::Runsc));
    let is_its = move |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.strip_prefix("runsc-").unwrap_or(&name).starts_with(&*id)
    };
    task::blocking(move || {
        let files = |it: &Handler| Vec::from_iter(layout::entries(&it.root).filter(&is_its));
        let found = handlers.into_iter().map(|handler| (handler, files(handler)));
        Ok(found.filter(|(_, files)| !files.is_empty()).collect())
    })
    .await
}

/// runsc connects to a socket of ours, and hands that connection to the sandbox.
async fn forward(sandbox: &Sandbox, port: u16) -> Result<UnixStream> {
    let (dir, name) = (sandbox.dir.clone(), format!("forward-{:.16}", id::random_hex()?));
    let path = dir.join(&name);
    let listen = move || Ok((socket::listen(&dir.join(&name))?, File::open(dir)?, name));
    let (listener, dir, name) = task::blocking(listen).await?;
    let _file = Removal(path);
    let short = format!("/proc/{}/fd/{}/{name}", std::process::id(), dir.as_raw_fd());
    let args = ["port-forward", "--stream", &short, &sandbox.id, &port.to_string()];
    sandbox.handler()?.call(None, &args, b"").await?;
    listener.set_nonblocking(true)?;
    let (stream, _) = listener.accept().context("take runsc's connection")?;
    stream.set_nonblocking(true)?;
    Ok(UnixStream::from_std(stream)?)
}

/// Removes a socket's file, also when the client gives up.
struct Removal(PathBuf);

impl Drop for Removal {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        tokio::spawn(task::blocking(move || layout::remove_file(&path)));
    }
}
