//! The runtimes: davit's own, and those that a RuntimeClass may name instead.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use davit_linux::spawn::{find_program, path_of};
use serde_json::Value;
use tokio::sync::OnceCell;

use crate::config::{Config, HandlerSettings, OWN_HANDLER as OWN, USUAL_HANDLERS, locate_handler};
use crate::fault::{Code, WithCode, fault};
use crate::host;
use crate::layout::Layout;
use crate::task::{self, lock};
use crate::text::text;

pub struct Handlers {
    all: BTreeMap<String, Handler>,
    own_runtime: Arc<OwnRuntime>,
}

/// A protected view of `davit-runtime`. It is made once, so that no start has to pay for it, and
/// at first need, so that a daemon without the program can still list and stop pods.
#[derive(Default)]
struct OwnRuntime(Mutex<Option<OwnedFd>>);

/// A runtime with runc's command line.
pub struct Handler {
    name: String,
    pub settings: HandlerSettings,
    own_runtime: Arc<OwnRuntime>,
    /// Whether it is `davit-runtime`.
    pub own: bool,
    /// Its `--root`.
    pub root: PathBuf,
    features: OnceCell<Features>,
    /// When it last failed to tell them.
    failed_at: Mutex<Option<Instant>>,
}

/// What a runtime can do, of what the CRI lets a kubelet ask about.
#[derive(Clone, Copy, Default)]
pub struct Features {
    pub recursive_read_only: bool,
    /// With the id-mapped mounts that their volumes need.
    pub user_namespaces: bool,
}

impl Handlers {
    /// A program is looked for at each use, so that a missing one costs only its own pods.
    pub fn find(config: &Config, layout: &Layout) -> Self {
        let usual = USUAL_HANDLERS
            .into_iter()
            .filter(|name| *name == config.default_handler || find_program(name).is_some())
            .map(|name| (name.into(), HandlerSettings::of_program(name)));
        let all = usual.chain([(OWN.into(), HandlerSettings::default())]);
        let own_runtime = Arc::<OwnRuntime>::default();
        let all = all.chain(config.handlers.clone()).map(|(name, settings)| {
            let (root, own) = (layout.runtime_root(&name), settings.foreign_program().is_none());
            let all = Features { recursive_read_only: true, user_namespaces: true };
            let features = OnceCell::new_with(own.then_some(all));
            let (own_runtime, failed_at) = (own_runtime.clone(), Mutex::default());
            (name.clone(), Handler { name, settings, own_runtime, own, root, features, failed_at })
        });
        Self { all: all.collect(), own_runtime }
    }

    /// The path of a descriptor, which a child can run.
    pub fn own_runtime(&self) -> Result<PathBuf> {
        self.own_runtime.path(false)
    }

    pub fn reopen_own_runtime(&self) -> Result<()> {
        self.own_runtime.path(true).map(drop)
    }

    /// The empty name is our own: a pod that got another by default has that one's name.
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
    pub fn program(&self) -> Result<PathBuf> {
        match self.settings.foreign_program() {
            None => self.own_runtime.path(false),
            Some(program) => locate_handler(&self.name, program).code(Code::FailedPrecondition),
        }
    }

    /// The program as the shim is told it. One that has gone fails there, under its own name.
    pub fn program_for_shim(&self) -> String {
        let found = |path| locate_handler(&self.name, path).unwrap_or(path.into());
        self.settings.foreign_program().map(|path| text(&found(path))).unwrap_or_default()
    }

    /// For the kubelet's frequent polls. An old runtime never answers, so it is asked less often.
    pub async fn recent_features(&self) -> Features {
        let rests = lock(&self.failed_at).is_some_and(|at| at.elapsed() < Duration::from_secs(60));
        if rests { self.features.get().copied().unwrap_or_default() } else { self.features().await }
    }

    /// It is asked until it answers, since it may be half installed.
    pub async fn features(&self) -> Features {
        let ask = async || {
            self.program()?;
            let answer = self.call(&["features"], b"").await;
            let answer = answer.inspect_err(|_| *lock(&self.failed_at) = Some(Instant::now()))?;
            let all: Value = serde_json::from_slice(&answer).unwrap_or_default();
            let has = |list: &Value, name: &str| {
                list.as_array().is_some_and(|all| all.contains(&name.into()))
            };
            anyhow::Ok(Features {
                recursive_read_only: has(&all["mountOptions"], "rro"),
                user_namespaces: has(&all["linux"]["namespaces"], "user")
                    && all["linux"]["mountExtensions"]["idmap"]["enabled"] == true,
            })
        };
        self.features.get_or_try_init(ask).await.copied().unwrap_or_default()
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
