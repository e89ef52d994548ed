//! `exec`: a further process in a running container.

use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use davit_linux::cgroup::{self, Cgroup, Tree};
use nix::sched::CloneFlags;
use serde_json::{Value, json};

use crate::cli::Global;
use crate::config;
use crate::fork::{Child, Joins};
use crate::init::{Init, labels};
use crate::launch::{self, Launch};
use crate::plan::process::Process;
use crate::seccomp::Filter;
use crate::state::{Container, Id};

/// Marks the errors of `exec`, which exits with 255 to set them apart from its process's codes.
#[derive(Debug)]
pub struct ExecFailed;

impl std::fmt::Display for ExecFailed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("exec failed")
    }
}

#[derive(Default)]
pub struct Options {
    pub launch: launch::Options,
    /// A whole process. Without it, the bundle's process is changed by the fields below.
    pub process: Option<PathBuf>,
    pub args: Vec<String>,
    pub cwd: Option<String>,
    pub env: Vec<String>,
    pub tty: bool,
    pub user: Option<String>,
    pub additional_gids: Vec<u32>,
    pub capabilities: Vec<String>,
    pub no_new_privs: Option<bool>,
    pub apparmor: Option<String>,
    pub selinux_label: Option<String>,
    /// A cgroup beneath the container's.
    pub cgroup: Option<String>,
    pub ignore_paused: bool,
}

pub fn exec(global: &Global, id: &Id, options: &Options) -> Result<u8> {
    launch::protect_runtime()?;
    options.launch.check_descriptors()?;
    let container = Container::load(&global.root, id)?;
    let init =
        container.init()?.context("cannot exec in a stopped container: container not running")?;
    ensure!(
        options.ignore_paused || !container.is_paused(),
        "cannot exec in a paused container (use --ignore-paused to override)"
    );
    let typed = |json| config::Process::from_json(json, &container.record.inherited.exec_defaults);
    let process = Process::new(match &options.process {
        Some(path) => config::load(path, typed)?,
        None => {
            let bundle = config::load(&container.record.bundle.join("config.json"), Ok)?;
            typed(from_flags(bundle, options)?)?
        }
    })?;
    labels::check(&process)?;
    let filter = Filter::saved(&container.dir)?;
    let joins = Joins::of(&init)?;
    let placement = &container.record.cgroup;
    let cgroup = placement
        .dir
        .as_ref()
        .map(|_| cgroup_to_join(&container, init.pid(), options.cgroup.as_deref()))
        .transpose()?;
    let users_scope = placement.scope.as_ref().filter(|scope| scope.of_user);

    let mut launch = Launch::prepare(&options.launch, &process, filter.as_ref())?;
    launch::hide()?;
    set_affinity(0, &process.initial_cpus)?;
    let init = Init {
        container: &container,
        process: &process,
        filter: filter.as_ref(),
        preserve_fds: options.launch.preserve_fds,
        proc: &launch.proc,
        privileged_parent: rustix::process::geteuid().is_root(),
        held: false,
        user_namespace: joins.kinds().contains(CloneFlags::CLONE_NEWUSER),
    };
    let birthplace = cgroup.as_ref().filter(|_| users_scope.is_none()).map(AsFd::as_fd);
    let child =
        Child::start(&joins, CloneFlags::empty(), birthplace, |channel| init.additional(channel))?;
    if let (Some(scope), Some(cgroup), Some(top)) = (users_scope, &cgroup, &placement.dir) {
        scope.attach(child.pid, cgroup.path().strip_prefix(top)?)?;
    }
    container.record.rdt.iter().try_for_each(|groups| groups.join(child.pid))?;
    if process.initial_cpus.is_empty() {
        launch::allow_all_cpus(child.pid);
    }
    set_affinity(child.pid, &process.final_cpus)?;
    let served =
        launch.serve(&child, &container, |_, request, _| bail!("unexpected request {request:?}"));
    served.context("unable to start container process")?;
    launch.finish(child, None)
}

fn from_flags(mut bundle: Value, options: &Options) -> Result<Value> {
    ensure!(!options.args.is_empty(), "process args cannot be empty");
    let mut process = config::take(&mut bundle, "process");
    // Only those that the bundle makes inheritable can be ambient.
    let inheritable =
        process["capabilities"]["inheritable"].as_array().cloned().unwrap_or_default();
    let ambient = options.capabilities.iter().filter(|name| inheritable.contains(&json!(name)));
    let mut set = |path: &[&str], value: Value, append: bool| {
        let slot = path.iter().fold(&mut process, |json, key| {
            if !json.is_object() {
                *json = json!({});
            }
            &mut json[key]
        });
        match (slot, value) {
            (_, Value::Null) => {}
            (Value::Array(list), Value::Array(more)) if append => list.extend(more),
            (slot, value) => *slot = value,
        }
    };
    set(&["args"], json!(options.args), false);
    set(&["terminal"], json!(options.tty), false);
    set(&["cwd"], json!(options.cwd), false);
    set(&["env"], json!(options.env), true);
    set(&["noNewPrivileges"], json!(options.no_new_privs), false);
    set(&["apparmorProfile"], json!(options.apparmor), false);
    set(&["selinuxLabel"], json!(options.selinux_label), false);
    set(&["user", "additionalGids"], json!(options.additional_gids), true);
    set(&["capabilities", "ambient"], ambient.cloned().collect(), true);
    for kind in ["bounding", "effective", "permitted"] {
        set(&["capabilities", kind], json!(options.capabilities), true);
    }
    for (field, id) in
        ["uid", "gid"].into_iter().zip(options.user.iter().flat_map(|user| user.splitn(2, ':')))
    {
        set(
            &["user", field],
            json!(id.parse::<u32>().with_context(|| format!("--user: bad {field} {id:?}"))?),
            false,
        );
    }
    Ok(process)
}

/// A cgroup that hands controllers down cannot hold processes. A container that runs systemd
/// makes its own so, and the process then goes where the container's first one went. It also
/// follows one that has left, once the cgroup has been removed behind it.
fn cgroup_to_join(container: &Container, init: i32, below: Option<&str>) -> Result<Cgroup> {
    let of_init = || Tree::find()?.path(&cgroup::name_of(init)?);
    let path = match (below, container.cgroup()) {
        (Some(below), top) => {
            ensure!(!below.split('/').any(|part| part == ".."), "bad sub cgroup path {below:?}");
            top?.path().join(below.trim_start_matches(':').trim_start_matches('/'))
        }
        (None, Ok(top)) if top.read("cgroup.subtree_control")?.trim().is_empty() => return Ok(top),
        (None, Ok(top)) => Some(of_init()?)
            .filter(|path| path.starts_with(top.path()))
            .context("the container's first process has left its cgroup")?,
        (None, Err(_)) => of_init()?,
    };
    Cgroup::open(&path).with_context(|| format!("open the cgroup {}", path.display()))
}

fn set_affinity(pid: i32, cpus: &[usize]) -> Result<()> {
    if cpus.is_empty() {
        return Ok(());
    }
    launch::set_cpus(pid, cpus.iter().copied()).context("set process.execCPUAffinity")
}
