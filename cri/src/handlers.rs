//! The programs that davit runs: its own shim and runtime, and the runtimes that a RuntimeClass
//! may name instead.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use davit_linux::spawn::{Spawn, path_of};
use rustix::fs::MemfdFlags;
use tokio::sync::OnceCell;

use crate::config::Config;
use crate::fault::fault;
use crate::host::find_program;
use crate::layout::Layout;
use crate::task::{self, lock};

/// The name of the built-in handler, which is also the default.
const OWN: &str = "davit";

/// How long a program other than the shim may run. Hooks can make `delete` slow.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Handlers {
    all: BTreeMap<String, Handler>,
    own_runtime: Arc<OwnRuntime>,
}

/// A protected view of `davit-runtime`. It is made once, so that no start has to pay for it, and
/// at first need, so that a daemon without the program can still list and stop pods.
#[derive(Default)]
struct OwnRuntime(Mutex<Option<OwnedFd>>);

enum Program {
    Own(Arc<OwnRuntime>),
    Other(PathBuf),
}

/// A runtime with runc's command line.
pub struct Handler {
    program: Program,
    /// Whether it is `davit-runtime`.
    pub own: bool,
    /// Its `--root`.
    pub root: PathBuf,
    recursive_read_only: OnceCell<bool>,
}

impl Handlers {
    pub fn find(config: &Config, layout: &Layout) -> Result<Self> {
        let mut programs: BTreeMap<String, PathBuf> = ["runc", "crun"]
            .iter()
            .filter_map(|name| Some(((*name).into(), find_program(name)?)))
            .collect();
        for (name, program) in &config.handlers {
            programs.insert(name.clone(), locate(name, program)?);
        }
        let own_runtime = Arc::<OwnRuntime>::default();
        let others = programs.into_iter().map(|(name, path)| (name, Program::Other(path)));
        let all = others.chain([(OWN.into(), Program::Own(own_runtime.clone()))]).map(
            |(name, program)| {
                let (root, own) = (layout.state.join("runtimes").join(&name), name == OWN);
                let recursive_read_only = OnceCell::new_with(own.then_some(true));
                (name, Handler { program, own, root, recursive_read_only })
            },
        );
        Ok(Self { all: all.collect(), own_runtime })
    }

    pub fn shim_path() -> Result<PathBuf> {
        companion("davit-shim")
    }

    pub fn runtime_path() -> Result<PathBuf> {
        companion("davit-runtime")
    }

    /// The path of a descriptor, which a child can run.
    pub fn own_runtime(&self) -> Result<PathBuf> {
        self.own_runtime.path(false)
    }

    /// Otherwise the daemon keeps the runtime that it began with, whatever is installed since.
    pub fn reopen_own_runtime(&self) -> Result<()> {
        self.own_runtime.path(true).map(drop)
    }

    /// The empty name is the default.
    pub fn get(&self, name: &str) -> Result<&Handler> {
        self.all.get(if name.is_empty() { OWN } else { name }).ok_or_else(|| {
            let known: Vec<_> = self.all.keys().collect();
            fault!(
                InvalidArgument,
                "no runtime handler {name:?} is configured; there are {known:?}"
            )
        })
    }

    /// Sorted by name, the default first.
    pub fn all(&self) -> impl Iterator<Item = (&str, &Handler)> {
        let default = self.all.get(OWN).map(|handler| ("", handler));
        default.into_iter().chain(self.all.iter().map(|(name, handler)| (name.as_str(), handler)))
    }
}

impl OwnRuntime {
    fn path(&self, reopen: bool) -> Result<PathBuf> {
        let open = || {
            let path = Handlers::runtime_path()?;
            davit_linux::executable::protected(&path)
                .with_context(|| format!("open {}", path.display()))
        };
        Ok(path_of(match &mut *lock(&self.0) {
            Some(view) if reopen => {
                // Under the same number, since a path to it may be in use.
                rustix::io::dup3(open()?, view, rustix::io::DupFlags::CLOEXEC)?;
                view
            }
            Some(view) => view,
            // Above the descriptors that children are given, which would otherwise replace it.
            none => none.insert(rustix::io::fcntl_dupfd_cloexec(open()?, 16)?),
        }))
    }
}

/// Checks a configured handler, and finds its program.
pub fn locate(name: &str, program: &Path) -> Result<PathBuf> {
    let valid = !name.is_empty()
        && name != OWN
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    ensure!(
        valid,
        "the handler name {name:?} is not letters, digits and dashes, or is davit's own"
    );
    let found = if program.is_absolute() {
        Some(program.to_owned()).filter(|path| path.is_file())
    } else {
        program.to_str().and_then(find_program)
    };
    found.with_context(|| format!("the program {program:?} of handler {name:?} was not found"))
}

impl Handler {
    fn program(&self) -> Result<PathBuf> {
        match &self.program {
            Program::Own(runtime) => runtime.path(false),
            Program::Other(path) => Ok(path.clone()),
        }
    }

    /// The program as the shim is told it.
    pub fn program_for_shim(&self) -> String {
        match &self.program {
            Program::Own(_) => String::new(),
            Program::Other(path) => crate::layout::text(path),
        }
    }

    pub async fn supports_recursive_read_only(&self) -> bool {
        let ask = async || {
            let features: serde_json::Value =
                serde_json::from_slice(&self.call(&["features"], b"").await.ok()?).ok()?;
            Some(features["mountOptions"].as_array()?.contains(&"rro".into()))
        };
        *self.recursive_read_only.get_or_init(async || ask().await.unwrap_or(false)).await
    }

    pub fn knows(&self, id: &str) -> bool {
        self.root.join(id).exists()
    }

    /// Removes the runtime's state of a container, if it has any, and runs its poststop hooks.
    pub async fn delete(&self, id: &str) -> Result<()> {
        if self.knows(id) {
            self.call(&["delete", "--force", id], b"").await?;
        }
        Ok(())
    }

    pub async fn call(&self, args: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let program = self.program()?;
        let name = if self.own { "davit-runtime".into() } else { program.clone().into() };
        let all: Vec<OsString> = [name, "--root".into(), self.root.clone().into()]
            .into_iter()
            .chain(args.iter().map(Into::into))
            .collect();
        run(&program, &all, input).await
    }
}

/// Runs a program to its end and returns its output. What it says on failure is the error.
pub async fn run(program: &Path, args: &[OsString], input: &[u8]) -> Result<Vec<u8>> {
    let memory =
        || anyhow::Ok(File::from(rustix::fs::memfd_create("stream", MemfdFlags::CLOEXEC)?));
    let streams = [memory()?, memory()?, memory()?];
    std::os::unix::fs::FileExt::write_all_at(&streams[0], input, 0)?;
    let spawn =
        Spawn { program, args, env: &environment(), fds: &streams.each_ref().map(AsFd::as_fd) };
    let process =
        Process::open(spawn.start().with_context(|| format!("run {}", program.display()))?)?;
    let Ok(code) = tokio::time::timeout(PATIENCE, task::reap(&process)).await else {
        process.signal(Signal::KILL)?;
        tokio::spawn(async move { task::reap(&process).await });
        bail!("{args:?} did not finish within {PATIENCE:?}");
    };
    let read = |mut file: &File| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.take(1 << 20).read_to_end(&mut bytes)).map(|_| bytes)
    };
    let code = code?;
    ensure!(
        code == 0,
        "{} (exit code {code})",
        String::from_utf8_lossy(&read(&streams[2])?).trim()
    );
    Ok(read(&streams[1])?)
}

/// For shims and runtimes. Nothing else of ours, such as proxy passwords or `NOTIFY_SOCKET`.
pub fn environment() -> Vec<OsString> {
    std::env::var_os("PATH")
        .map(|path| ["PATH".into(), path].join("=".as_ref()))
        .into_iter()
        .collect()
}

/// One of davit's other two programs: beside this one, or else on PATH.
fn companion(name: &str) -> Result<PathBuf> {
    let beside = std::env::current_exe()
        .ok()
        .map(|own| own.with_file_name(name))
        .filter(|path| path.is_file());
    beside
        .or_else(|| find_program(name))
        .with_context(|| format!("{name} is neither beside davit nor on PATH"))
}
