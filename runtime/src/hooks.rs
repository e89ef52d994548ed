//! OCI hooks: programs that get the container's state on standard input.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use davit_linux::process::Process;
use davit_linux::spawn::Spawn;
use oci_spec::runtime::{Hook, Hooks};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use crate::state::State;

/// How much of a failed hook's output goes into the error.
const MAX_OUTPUT: u64 = 1024;

#[derive(Clone, Copy, Debug)]
pub enum Stage {
    Prestart,
    CreateRuntime,
    CreateContainer,
    StartContainer,
    Poststart,
    Poststop,
}

impl Stage {
    pub const ALL: [Self; 6] = [
        Self::Prestart,
        Self::CreateRuntime,
        Self::CreateContainer,
        Self::StartContainer,
        Self::Poststart,
        Self::Poststop,
    ];

    pub fn name(self) -> &'static str {
        ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"]
            [self as usize]
    }

    pub fn of(self, hooks: &Hooks) -> &[Hook] {
        let list = match self {
            #[allow(deprecated)]
            Self::Prestart => hooks.prestart(),
            Self::CreateRuntime => hooks.create_runtime(),
            Self::CreateContainer => hooks.create_container(),
            Self::StartContainer => hooks.start_container(),
            Self::Poststart => hooks.poststart(),
            Self::Poststop => hooks.poststop(),
        };
        list.as_deref().unwrap_or_default()
    }

    /// Runs this stage's hooks in order, up to the first that fails. Poststop hooks all run, and
    /// only warn. `env` serves a hook that has no environment of its own.
    pub fn run(self, hooks: &Hooks, state: &State<'_>, env: &[std::ffi::OsString]) -> Result<()> {
        for (index, hook) in self.of(hooks).iter().enumerate() {
            let result = run(hook, state, env)
                .with_context(|| format!("error running {} hook #{index}", self.name()));
            match (self, result) {
                (Self::Poststop, Err(error)) => {
                    crate::log::warn(davit_linux::error::describe(&error))
                }
                (_, result) => result?,
            }
        }
        Ok(())
    }
}

/// Refuses hooks that could never run.
pub fn checked(hooks: Hooks) -> Result<Hooks> {
    for stage in Stage::ALL {
        for hook in stage.of(&hooks) {
            ensure!(
                hook.path().is_absolute(),
                "the {} hook {:?} needs an absolute path",
                stage.name(),
                hook.path()
            );
            ensure!(
                hook.timeout().is_none_or(|seconds| seconds > 0),
                "the timeout of the {} hook {:?} must be above 0",
                stage.name(),
                hook.path()
            );
        }
    }
    Ok(hooks)
}

fn run(hook: &Hook, state: &State<'_>, env: &[std::ffi::OsString]) -> Result<()> {
    // Files in memory, unlike pipes, block neither side whatever the hook reads or writes.
    let mut input = File::from(memfd_create("state", MemfdFlags::CLOEXEC)?);
    let mut output = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
    input.write_all(&serde_json::to_vec(state)?)?;
    input.rewind()?;

    let strings = |list: &Option<Vec<String>>| {
        Some(list.iter().flatten().map(Into::into).collect::<Vec<_>>())
            .filter(|list| !list.is_empty())
    };
    let args = strings(hook.args()).unwrap_or_else(|| vec![hook.path().into()]);
    let own_env = strings(hook.env());
    let fds = [input.as_fd(), output.as_fd(), output.as_fd()];
    let spawn = Spawn {
        program: hook.path(),
        args: &args,
        env: own_env.as_deref().unwrap_or(env),
        fds: &fds,
    };
    let process =
        Process::open(spawn.start().with_context(|| format!("run {}", hook.path().display()))?)?;

    let limit = hook
        .timeout()
        .map(|seconds| Duration::from_secs(seconds.unsigned_abs().min(u32::MAX.into())));
    if let Some(limit) = limit.filter(|limit| !process.exits_within(*limit)) {
        Pid::from_raw(process.pid())
            .map(|group| rustix::process::kill_process_group(group, Signal::KILL));
        process.reap()?;
        bail!("{} ran past its timeout of {limit:?}", hook.path().display());
    }
    let wait = || rustix::process::waitid(WaitId::PidFd(process.as_fd()), WaitIdOptions::EXITED);
    let status = rustix::io::retry_on_intr(wait)?.context("the hook is not our child")?;
    let ending = match (status.terminating_signal(), status.exit_status()) {
        (Some(signal), _) => format!("signal: {}", crate::sys::describe_signal(signal)),
        (_, Some(0)) => return Ok(()),
        (_, code) => format!("exit status {}", code.unwrap_or_default()),
    };
    let mut text = Vec::new();
    output.rewind()?;
    output.take(MAX_OUTPUT).read_to_end(&mut text)?;
    bail!(
        "{}: {ending}, output: {:?}",
        hook.path().display(),
        String::from_utf8_lossy(&text).trim()
    )
}
