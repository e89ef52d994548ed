//! Pods under another runtime's shim, which speaks containerd's protocol. Only the pod's own shim
//! talks to it while it runs. Its containers may be on the host, or in a virtual machine.

mod figures;

use std::ffi::OsString;
use std::net::IpAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use davit_linux::cgroup::Cgroup;
use davit_linux::job::Job;
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use davit_proto::shim::report::shorten;
use davit_proto::shim::{Answer, ForeignNote, ForeignShim, Question, RELAY, sandbox_request};
use davit_proto::task::{self as wire, Any, OtherOptions, RuncOptions};
use nix::sched::{CloneFlags, unshare};
use prost::Message;
use tokio::net::TcpStream;

use super::{Dialled, GUESTS_LACK, Kind, dial_loopback};
use crate::config::HandlerSettings;
use crate::fault::{report, require};
use crate::host::selinux::Domain;
use crate::sandbox::handlers::Handler;
use crate::sandbox::reports::Report;
use crate::sandbox::{Run, Sandbox, Task};
use crate::spec::{self, Resources};
use crate::text::text;
use crate::{layout, task};

/// How long a shim's `delete` may take.
const DELETION: Duration = Duration::from_secs(10);

pub struct ShimV2;

#[async_trait]
impl Kind for ShimV2 {
    fn lacks(&self, _: &HandlerSettings) -> Vec<&'static str> {
        let in_guest = [
            "access to a container's files from the host, if it runs in a guest",
            "joining a container's PID namespace, if it runs in a guest",
        ];
        GUESTS_LACK.into_iter().chain(in_guest).collect()
    }

    /// The protocol does not tell, so this goes by the program's name, as containerd does.
    fn domain(&self, settings: &HandlerSettings) -> Option<Domain> {
        match settings.runtime_type().unwrap_or_default() {
            name if name.contains("runsc") => None,
            name if name.contains("kata") => Some(Domain::Machine),
            _ => Some(Domain::Container),
        }
    }

    async fn features(&self, handler: &Handler) -> Result<Vec<u8>> {
        let program = handler.program().await?;
        let args = [program.clone().into(), "-info".into()];
        let info =
            task::aside(async move { task::run_program(&program, &args, b"").await }).await?;
        Ok(wire::Info::decode(&*info)?.features.unwrap_or_default().value)
    }

    async fn guest(&self, sandbox: &Sandbox) -> Result<Option<sandbox_request::Kind>> {
        let options = options(sandbox.handler()?, sandbox.placement().has_scopes());
        let options = options.map(|options| options.encode_to_vec()).unwrap_or_default();
        let shim = ForeignShim { daemon_socket: text(&sandbox.all.socket), options };
        Ok(Some(sandbox_request::Kind::Shim(shim)))
    }

    fn pids_of(&self, task: &Task, target: &Task, run: Run) -> Result<PathBuf> {
        target.require_on_host("joining a container's PID namespace")?;
        task.pin_pids_of(target, run)
    }

    /// A runtime with a guest makes no such cgroup, or leaves it empty.
    fn is_on_host(&self, task: &Task) -> bool {
        let cgroup = task.cgroup.as_deref().and_then(|path| Cgroup::open(path).ok());
        cgroup.is_some_and(|cgroup| cgroup.is_populated())
    }

    async fn report(&self, task: &Task) -> Result<Report> {
        let whose = wire::Process { id: task.id.to_string(), ..Default::default() };
        let stats = wire::Stats::decode(&*relay(task, "Stats", &whose).await?)?;
        figures::as_files(stats.metrics.unwrap_or_default())
    }

    async fn update(&self, task: &Task, limits: &Resources) -> Result<()> {
        let resources = Some(Any::of_oci("LinuxResources", spec::to_json(limits)?));
        relay(task, "Update", &wire::Update { id: task.id.to_string(), resources }).await.map(drop)
    }

    /// The sandbox's bundle keeps its note, and so does that of a container that the foreign shim
    /// has not both created and deleted.
    async fn clear_up(&self, task: &Task) -> Result<()> {
        let bundle = task.bundle.clone();
        let Some(note) = task::blocking(move || Ok(ForeignNote::read(&bundle)?)).await? else {
            return Ok(());
        };
        let (id, bundle, is_last) = (task.id.clone(), task.bundle.clone(), task.is_sandbox());
        let clear = move || {
            if is_last || note.pid != 0 {
                end_shim(&note)?;
            }
            report(&id, "have the runtime's shim clear up", delete(&note, &id, &bundle));
            Ok(ForeignNote::remove(&bundle)?)
        };
        task.trace.blocking_step("delete the runtime's state", clear).await
    }

    /// A guest with a network stack of its own is not behind the namespace's loopback.
    async fn dial(&self, sandbox: &Sandbox, ips: &[IpAddr], port: u16) -> Dialled {
        let refusal = match dial_loopback(sandbox, port).await {
            Err(refusal) => refusal,
            connected => return connected,
        };
        for ip in ips {
            if let Ok(stream) = TcpStream::connect((*ip, port)).await {
                return davit_stream::promptly(stream);
            }
        }
        Err(refusal)
    }
}

/// Each shim takes only its own kind, which containerd also chooses by the shim's name.
fn options(handler: &Handler, systemd_cgroup: bool) -> Option<Any> {
    let any = |name: &str, value| Some(Any { type_url: name.into(), value });
    if handler.settings.is_runc_shim() {
        let options = RuncOptions { root: text(&handler.root), systemd_cgroup };
        return any("containerd.runc.v1.Options", options.encode_to_vec());
    }
    // gVisor's checks this against `io.containerd.runsc.v1.options`.
    let type_url = format!("{}.options", handler.settings.runtime_type().unwrap_or_default());
    let options =
        OtherOptions { type_url, config_path: text(handler.settings.config_path.as_ref()?) };
    any("runtimeoptions.v1.Options", options.encode_to_vec())
}

async fn relay(task: &Task, method: &str, request: &impl Message) -> Result<Vec<u8>> {
    let (bundle, method, request) = (text(&task.bundle), method.into(), request.encode_to_vec());
    let answer = task.shim()?.call::<Answer>(RELAY, &Question { bundle, method, request }).await?;
    require!(answer.is_some(), FailedPrecondition, "container {} is not running", task.id);
    Ok(answer.unwrap_or_default().reply)
}

/// Kata's moves itself out of the pod's cgroups, so it is killed by its pid. Blocks.
fn end_shim(note: &ForeignNote) -> Result<()> {
    let found = (note.pid > 0).then(|| Process::find(note.pid, note.start_time)).transpose()?;
    if let Some(shim) = found.flatten() {
        let _ = shim.signal(Signal::KILL);
        shim.exits_within(DELETION);
    }
    let is_socket = |path: &PathBuf| path.metadata().is_ok_and(|it| it.file_type().is_socket());
    note.socket().filter(is_socket).map_or(Ok(()), |socket| layout::remove_file(&socket))
}

/// Runs the shim's `delete`, which finds the bundle by its working directory. Blocks.
fn delete(note: &ForeignNote, id: &str, bundle: &Path) -> Result<()> {
    let mut args = vec![OsString::from(&note.program)];
    args.extend(note.flags(id).into_iter().chain([
        "-bundle".into(),
        bundle.into(),
        "delete".into(),
    ]));
    let (program, env) = (Path::new(&note.program), &task::environment());
    let output = task::on_own_thread(|| {
        unshare(CloneFlags::CLONE_FS)?;
        std::env::set_current_dir(bundle)?;
        let job = Job { program, args: &args, env, input: b"", deadline: DELETION };
        job.run_blocking().with_context(|| format!("run {args:?}"))
    })?;
    ensure!(output.status.success(), shorten(String::from_utf8_lossy(&output.stderr).trim()));
    Ok(())
}
