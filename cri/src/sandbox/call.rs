//! The daemon's own calls of a runtime, which start no process: `features`, `update`, `checkpoint`
//! and `delete`.

use std::ffi::OsString;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use davit_linux::error::found;
use davit_linux::job::Job;
use davit_proto::shim::report::{Report, shorten};

use super::handlers::Handler;
use crate::fault::{fault, report};
use crate::task;

/// Hooks can make a runtime's `delete` slow.
const DEADLINE: Duration = Duration::from_secs(60);

impl Handler {
    /// Runs it, and returns its output. `about` is a container's id and bundle: the runtime's
    /// warnings about that container go to our log.
    pub async fn call(
        &self,
        about: Option<(&str, &Path)>,
        command: &[&str],
        input: &[u8],
    ) -> Result<Vec<u8>> {
        self.call_within(DEADLINE, about, command, input).await
    }

    /// As [`Self::call`], with another deadline.
    pub async fn call_within(
        &self,
        deadline: Duration,
        about: Option<(&str, &Path)>,
        command: &[&str],
        input: &[u8],
    ) -> Result<Vec<u8>> {
        let program = self.program().await?;
        let name = if self.own { "davit-runtime".into() } else { program.clone().into() };
        let mut args: Vec<OsString> = vec![name, "--root".into(), self.root.clone().into()];
        args.extend(self.settings.flags.iter().map(Into::into));
        // Another's handler gets the flags that containerd's shim gives it at every call. Ours logs
        // to its standard error, which needs no space.
        let log = match about.filter(|_| !self.own) {
            Some((_, bundle)) => CallLog::find(bundle.into()).await?,
            None => None,
        };
        args.extend(log.iter().flat_map(|log| ["--log".into(), log.path.clone().into()]));
        if self.own || log.is_some() {
            args.extend(["--log-format".into(), "json".into()]);
        }
        args.extend(command.iter().map(Into::into));

        let Output { status, stdout, stderr } =
            task::aside(run(program, args, input.into(), deadline)).await?;
        let Report { error, mut warnings, .. } = Report::parse(&stderr);
        if let Some((container, _)) = about {
            if let Some(log) = log {
                let logged = log.warnings().await.map(|more| warnings.extend(more));
                report(container, "read the runtime's log", logged);
            }
            log_warnings(container, &warnings);
        }
        let code = status.code().unwrap_or(128 + status.signal().unwrap_or(0));
        let words = || error.unwrap_or_else(|| shorten(String::from_utf8_lossy(&stderr).trim()));
        ensure!(code == 0, "{} (exit code {code})", words());
        Ok(stdout)
    }
}

/// Starting a program waits until that has been read from its disk.
async fn run(
    program: PathBuf,
    args: Vec<OsString>,
    input: Vec<u8>,
    deadline: Duration,
) -> Result<Output> {
    let env = &task::environment();
    let job = Job { program: &program, args: &args, env, input: &input, deadline };
    let ended = job.run().await.map_err(|error| match error.kind() {
        ErrorKind::FileTooLarge => fault!(ResourceExhausted, "{error}"),
        _ => error.into(),
    });
    ended.with_context(|| format!("run {args:?}"))
}

/// Logs what a runtime or a shim has warned of.
pub fn log_warnings(container: &str, warnings: &[String]) {
    warnings.iter().for_each(|warning| tracing::warn!(container, "{warning}"));
}

/// The log in a container's bundle, to which each call of another's handler adds.
struct CallLog {
    path: PathBuf,
    /// Its length before this call.
    earlier: u64,
}

impl CallLog {
    /// `None` if the bundle has gone.
    async fn find(bundle: PathBuf) -> Result<Option<Self>> {
        task::blocking(move || {
            let path = bundle.join("log.json");
            let earlier = path.metadata().map_or(0, |log| log.len());
            Ok(bundle.exists().then_some(Self { path, earlier }))
        })
        .await
    }

    async fn warnings(self) -> Result<Vec<String>> {
        let read =
            move || found(File::open(&self.path).and_then(|log| Report::read(&log, self.earlier)));
        Ok(task::blocking(move || Ok(read()?)).await?.unwrap_or_default().warnings)
    }
}
