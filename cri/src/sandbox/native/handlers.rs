//! The runtimes: davit's own, and those that a RuntimeClass may name instead.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use davit_linux::spawn::{find_program, path_of};
use tokio::sync::OnceCell;

use crate::config::{Config, OWN_HANDLER as OWN, locate_handler};
use crate::fault::fault;
use crate::host;
use crate::layout::Layout;
use crate::task::{self, lock};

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
            programs.insert(name.clone(), locate_handler(name, program)?);
        }
        let own_runtime = Arc::<OwnRuntime>::default();
        let others = programs.into_iter().map(|(name, path)| (name, Program::Other(path)));
        let all = others.chain([(OWN.into(), Program::Own(own_runtime.clone()))]).map(
            |(name, program)| {
                let (root, own) = (layout.runtime_root(&name), name == OWN);
                let recursive_read_only = OnceCell::new_with(own.then_some(true));
                (name, Handler { program, own, root, recursive_read_only })
            },
        );
        Ok(Self { all: all.collect(), own_runtime })
    }

    /// The path of a descriptor, which a child can run.
    pub fn own_runtime(&self) -> Result<PathBuf> {
        self.own_runtime.path(false)
    }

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

    /// Sorted by name.
    pub fn all(&self) -> impl Iterator<Item = (&str, &Handler)> {
        self.all.iter().map(|(name, handler)| (name.as_str(), handler))
    }
}

impl OwnRuntime {
    fn path(&self, reopen: bool) -> Result<PathBuf> {
        let open = || {
            let path = host::runtime_path()?;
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
            Program::Other(path) => crate::text::text(path),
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

    pub async fn call(&self, args: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let program = self.program()?;
        let name = if self.own { "davit-runtime".into() } else { program.clone().into() };
        let all: Vec<OsString> = [name, "--root".into(), self.root.clone().into()]
            .into_iter()
            .chain(args.iter().map(Into::into))
            .collect();
        task::run_program(&program, &all, input).await
    }
}
