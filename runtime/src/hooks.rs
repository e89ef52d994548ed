//! OCI hooks: programs that get the container's state on standard input.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use davit_linux::job::Job;
use oci_spec::runtime::{Hook, Hooks};

use crate::state::State;

/// How much of a failed hook's output goes into the error.
const MAX_OUTPUT: usize = 1024;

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
    let strings = |list: &Option<Vec<String>>| {
        Some(list.iter().flatten().map(Into::into).collect::<Vec<_>>())
            .filter(|list| !list.is_empty())
    };
    let args = strings(hook.args()).unwrap_or_else(|| vec![hook.path().into()]);
    let own_env = strings(hook.env());
    let seconds = hook.timeout().map(|seconds| seconds.unsigned_abs().min(u32::MAX.into()));
    let job = Job {
        program: hook.path(),
        args: &args,
        env: own_env.as_deref().unwrap_or(env),
        input: &serde_json::to_vec(state)?,
        deadline: seconds.map_or(Duration::MAX, Duration::from_secs),
    };
    let path = hook.path().display();
    let mut output = match job.run_blocking() {
        Err(error) if error.kind() == std::io::ErrorKind::TimedOut => {
            bail!("{path} ran past its timeout of {:?}", job.deadline)
        }
        ended => ended.with_context(|| format!("run {path}"))?,
    };
    let ending = match (output.status.signal(), output.status.code()) {
        (Some(signal), _) => format!("signal: {}", crate::sys::describe_signal(signal)),
        (_, Some(0)) => return Ok(()),
        (_, code) => format!("exit status {}", code.unwrap_or_default()),
    };
    output.stderr.truncate(MAX_OUTPUT);
    bail!("{path}: {ending}, output: {:?}", String::from_utf8_lossy(&output.stderr).trim())
}
