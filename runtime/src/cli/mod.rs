//! runc's command line.

mod args;
mod checkpoints;
mod help;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use davit_linux::signal::Signal;

use crate::commands::inspect::{self, Format};
use crate::commands::{
    checkpoint, create, events, exec, features, host, lifecycle, pod, print, probe, reaper,
    restore, sandbox, spec, update,
};
use crate::plan::namespaces::KINDS;
use crate::state::{Container, OCI_VERSION};
use crate::{launch, log, rootless, service};
use args::{Args, HelpWanted};

/// The version of all that a pod's shim relies on: the command line, the log, and the containers'
/// state under `--root`. A shim takes a new runtime unless this has fallen, so a runtime must serve
/// every earlier version. Raise it when an earlier runtime could not take over from this one.
///
/// Version 2 has `--log-pid`, and the hidden command `interface`, which prints this.
/// Version 3 has `run --hold`.
/// Version 4 has `checkpoint`, `restore` and its hidden `--confine`.
pub const INTERFACE: u32 = 4;

/// The flags before the command.
pub struct Global {
    pub root: PathBuf,
    pub systemd: bool,
    /// The program to run in place of the `criu` on PATH.
    pub criu: Option<PathBuf>,
}

/// The name that it was called by, which is `runc` where it is installed in runc's place.
pub fn program_name() -> String {
    let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    path.file_name().map_or("davit-runtime".into(), |name| name.to_string_lossy().into_owned())
}

/// Runs the command and returns the exit code. It adds to `heading` what should precede an error.
pub fn run(heading: &mut String) -> Result<u8> {
    let mut args = Args::from_env();
    let run = rootless::runtime_dir().filter(|_| rootless::is_rootless()).unwrap_or("/run".into());
    let mut global = Global { root: run.join("davit-runtime"), systemd: false, criu: None };
    let (mut log_path, mut log_format, mut debug) = (None, "text".to_owned(), false);
    let mut network = None;
    while let Some(flag) = args.next_flag()? {
        match flag.as_str() {
            "--root" => global.root = std::path::absolute(args.path()?).context("--root")?,
            "--log" => log_path = Some(args.path()?),
            "--log-format" => log_format = args.value()?,
            "--network" => network = Some(args.path()?),
            "--debug" => debug = args.switch()?,
            "--systemd-cgroup" => global.systemd = args.switch()?,
            "--criu" => global.criu = optional(args.path()?),
            // Whether it is rootless shows by itself.
            "--rootless" => drop(args.path()?),
            "--help" | "-h" => return print(help::overview()).map(|()| 0),
            "--version" | "-v" => return print(version()).map(|()| 0),
            _ => bail!("flag provided but not defined: {flag}"),
        }
    }
    ensure!(
        matches!(log_format.as_str(), "text" | "json"),
        "invalid log-format {log_format:?}: use text or json"
    );
    log::init(log_path.as_deref(), log_format == "json", debug)?;
    network.as_deref().map(host::join_network).transpose()?;

    let command =
        args.words.pop().map_or("help".into(), |word| word.to_string_lossy().into_owned());
    log::debug(format_args!("davit-runtime {command}"));
    if matches!(command.as_str(), "create" | "run") {
        *heading += &format!(" {command} failed");
    }
    args.verbatim_after =
        if matches!(command.as_str(), "exec" | "ps" | "pod" | "become") { 1 } else { usize::MAX };
    match dispatch(&command, &global, &mut args) {
        Err(error) if error.is::<HelpWanted>() => print(help::command(&command)?).map(|()| 0),
        result => result,
    }
}

fn version() -> String {
    let (version, libseccomp) = (env!("CARGO_PKG_VERSION"), crate::seccomp::library_version());
    format!(
        "davit-runtime version {version}\nspec: {OCI_VERSION}\nlibseccomp: {libseccomp} (LGPL-2.1)"
    )
}

fn dispatch(command: &str, global: &Global, args: &mut Args) -> Result<u8> {
    let container = |args: &Args, more| Container::load(&global.root, &args.id(more)?);
    let plain = |args: &mut Args| args.flags(|_, _| Ok(false));
    let switch = |args: &mut Args, names: [&str; 2]| {
        let mut on = false;
        args.flags(|flag, args| {
            Ok(names.contains(&flag) && args.switch().map(|value| on = value).map(|()| true)?)
        })?;
        anyhow::Ok(on)
    };
    match command {
        "create" | "run" => {
            let options = create_options(args, command == "run")?;
            return create::create(global, args.id(0)?, &options);
        }
        "restore" => {
            let options = checkpoints::restore_options(args)?;
            return restore::restore(global, args.id(0)?, &options);
        }
        "exec" => {
            let options = exec_options(args)?;
            return exec::exec(global, &args.id(usize::MAX)?, &options).context(exec::ExecFailed);
        }
        "start" => plain(args).and_then(|()| lifecycle::start(&container(args, 0)?)),
        "state" => plain(args).and_then(|()| inspect::state(&container(args, 0)?)),
        "pause" => plain(args).and_then(|()| lifecycle::pause(&container(args, 0)?)),
        "resume" => plain(args).and_then(|()| lifecycle::resume(&container(args, 0)?)),
        "kill" => {
            let all = switch(args, ["--all", "-a"])?;
            let signal = args.rest().first().map_or(Ok(Signal::TERM), |name| name.parse())?;
            lifecycle::kill(&container(args, 1)?, signal, all)
        }
        "delete" => switch(args, ["--force", "-f"])
            .and_then(|force| lifecycle::delete(global, &args.id(0)?, force)),
        "list" => listing_format(args).and_then(|format| inspect::list(global, format)),
        "ps" => listing_format(args)
            .and_then(|format| inspect::ps(&container(args, usize::MAX)?, format, &args.rest())),
        "update" => {
            let (resources, schemata) = update_options(args)?;
            update::update(&container(args, 0)?, resources, &schemata)
        }
        "events" => events_interval(args)
            .and_then(|interval| events::events(&container(args, 0)?, interval)),
        "spec" => spec_options(args).and_then(|(bundle, rootless)| spec::spec(&bundle, rootless)),
        "features" => plain(args).and_then(|()| features::features()),
        "pod" => pod::pod(&pod_options(args)?),
        "become" => plain(args).and_then(|()| host::become_program(&args.words)),
        "interface" => plain(args).and_then(|()| print(INTERFACE)),
        "probe" => plain(args).and_then(|()| probe::probe(&args.words)),
        "reaper" => plain(args).and_then(|()| reaper::reaper(&args.words)),
        "sandbox" => sandbox::idle(),
        "sandbox-root" => plain(args).and_then(|()| sandbox::furnish(&args.words)),
        "checkpoint" => checkpoints::checkpoint_options(args)
            .and_then(|options| checkpoint::checkpoint(global, &container(args, 0)?, &options)),
        "help" | "h" => {
            plain(args)?;
            print(
                args.words
                    .first()
                    .map_or(Ok(help::overview()), |name| help::command(&name.to_string_lossy()))?,
            )
        }
        _ => plain(args).and_then(|()| bail!("unknown command {command:?}; --help lists them")),
    }
    .map(|()| 0)
}

fn optional(path: PathBuf) -> Option<PathBuf> {
    Some(path).filter(|path| !path.as_os_str().is_empty())
}

fn launch_flag(options: &mut launch::Options, flag: &str, args: &mut Args) -> Result<bool> {
    match flag {
        "--console-socket" => options.console_socket = optional(args.path()?),
        "--pidfd-socket" => options.pidfd_socket = optional(args.path()?),
        "--pid-file" => options.pid_file = optional(args.path()?),
        "--log-pid" => options.log_pid = args.switch()?,
        "--preserve-fds" => options.preserve_fds = args.value()?,
        _ => return Ok(false),
    }
    Ok(true)
}

fn create_options(args: &mut Args, run: bool) -> Result<create::Options> {
    let mut options = create::Options { park: !run, ..Default::default() };
    options.launch.detach = !run;
    args.flags(|flag, args| {
        match flag {
            "--bundle" | "-b" => options.bundle = args.path()?,
            "--no-pivot" => options.no_pivot = args.switch()?,
            "--no-new-keyring" => options.no_new_keyring = args.switch()?,
            "--detach" | "-d" if run => options.launch.detach = args.switch()?,
            "--hold" if run => options.hold = Some(args.value()?),
            "--keep" if run => options.keep = args.switch()?,
            // The runtime never becomes a subreaper.
            "--no-subreaper" if run => drop(args.switch()?),
            _ => return launch_flag(&mut options.launch, flag, args),
        }
        Ok(true)
    })?;
    options.launch.preserve_fds = options.launch.preserve_fds.saturating_add(service::listen_fds());
    Ok(options)
}

fn exec_options(args: &mut Args) -> Result<exec::Options> {
    let mut options = exec::Options::default();
    args.flags(|flag, args| {
        match flag {
            "--process" | "-p" => options.process = Some(args.path()?),
            "--detach" | "-d" => options.launch.detach = args.switch()?,
            "--tty" | "-t" => options.tty = args.switch()?,
            "--cwd" => options.cwd = Some(args.value()?),
            "--env" | "-e" => options.env.push(args.value()?),
            "--user" | "-u" => options.user = Some(args.value()?),
            "--additional-gids" | "-g" => options.additional_gids.push(args.value()?),
            "--cap" | "-c" => options.capabilities.push(args.value()?),
            "--no-new-privs" => options.no_new_privs = Some(args.switch()?),
            "--apparmor" => options.apparmor = Some(args.value()?),
            "--process-label" => options.selinux_label = Some(args.value()?),
            "--cgroup" => options.cgroup = Some(args.value()?),
            "--ignore-paused" => options.ignore_paused = args.switch()?,
            _ => return launch_flag(&mut options.launch, flag, args),
        }
        Ok(true)
    })?;
    Ok(exec::Options { args: args.rest(), ..options })
}

fn listing_format(args: &mut Args) -> Result<Format> {
    let (mut format, mut quiet) = (Format::Table, false);
    args.flags(|flag, args| {
        match flag {
            "--format" | "-f" => format = args.format()?,
            "--quiet" | "-q" => quiet = args.switch()?,
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    Ok(if quiet { Format::Quiet } else { format })
}

fn events_interval(args: &mut Args) -> Result<Option<std::time::Duration>> {
    let (mut interval, mut once) = (std::time::Duration::from_secs(5), false);
    args.flags(|flag, args| {
        match flag {
            "--interval" => interval = events::interval(&args.value::<String>()?)?,
            "--stats" => once = args.switch()?,
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    Ok((!once).then_some(interval))
}

fn spec_options(args: &mut Args) -> Result<(PathBuf, bool)> {
    let (mut bundle, mut rootless) = (PathBuf::new(), false);
    args.flags(|flag, args| {
        match flag {
            "--bundle" | "-b" => bundle = args.path()?,
            "--rootless" => rootless = args.switch()?,
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    Ok((bundle, rootless))
}

/// The resources, and the lines for the container's resctrl group.
fn update_options(args: &mut Args) -> Result<(serde_json::Value, Vec<String>)> {
    let mut schemata = Vec::new();
    let (mut from_flags, mut from_file) = (serde_json::json!({}), None);
    args.flags(|flag, args| {
        if matches!(flag, "--resources" | "-r") {
            from_file = Some(update::read(&args.path()?)?);
            return Ok(true);
        }
        if matches!(flag, "--l3-cache-schema" | "--mem-bw-schema") {
            schemata.extend(args.value::<String>()?.lines().map(String::from));
            return Ok(true);
        }
        let Some((_, group, field, unit)) =
            update::FLAGS.iter().find(|(name, ..)| flag.strip_prefix("--") == Some(name))
        else {
            return Ok(false);
        };
        let text: String = args.value()?;
        from_flags[group][field] =
            unit.parse(&text).with_context(|| format!("invalid value {text:?} for {flag}"))?;
        Ok(true)
    })?;
    Ok((from_file.unwrap_or(from_flags), schemata))
}

fn pod_options(args: &mut Args) -> Result<pod::Options> {
    let mut options = pod::Options::default();
    args.flags(|flag, args| {
        match flag {
            "--pin" => {
                let (name, path) = args.pair()?;
                let (kind, _) =
                    KINDS.iter().find(|(_, known)| *known == name).context("unknown namespace")?;
                options.pins.push((*kind, path.into()));
            }
            "--network" => options.network = Some(args.path()?),
            "--uid-map" => options.ids.uids = args.value()?,
            "--gid-map" => options.ids.gids = args.value()?,
            "--hostname" => options.hostname = Some(args.value()?),
            "--sysctl" => options.sysctls.push(args.pair()?),
            "--cgroup" => options.cgroup = Some(args.path()?),
            "--labels" => options.labels = Some(args.pair()?),
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    Ok(pod::Options { keeper: std::mem::take(&mut args.words), ..options })
}
