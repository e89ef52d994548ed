//! The runtimes: davit's own, and those that a RuntimeClass may name instead.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use davit_linux::spawn::{find_program, path_of};
use serde_json::Value;
use tokio::sync::OnceCell;

use super::kind::{self, Kind};
use crate::config::{
    Config, HandlerKind, HandlerSettings, OWN_HANDLER as OWN, USUAL_HANDLERS, locate_handler,
};
use crate::fault::{Code, WithCode, fault};
use crate::host::{self, Host};
use crate::layout::Layout;
use crate::spec::NEWER_FIELDS;
use crate::task::{self, lock};
use crate::text::text;

pub struct Handlers {
    all: BTreeMap<String, Handler>,
    own_runtime: Arc<OwnRuntime>,
}

/// A protected view of `davit-runtime`. It is made once, so that no start has to pay for it, and
/// at first need, so that a daemon without the program can still list and stop pods.
#[derive(Default)]
struct OwnRuntime(Mutex<Option<View>>);

struct View {
    program: OwnedFd,
    /// It counts from 1 how often the program has been opened.
    generation: u64,
    /// Whether it has run the trial container.
    proven: bool,
}

/// A runtime that a RuntimeClass may name.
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
    /// Which of [`NEWER_FIELDS`] it knows.
    pub newer_fields: [bool; NEWER_FIELDS.len()],
}

impl Handlers {
    /// A program is looked for at each use, so that a missing one costs only its own pods.
    pub fn find(config: &Config, layout: &Layout, host: &Host) -> Self {
        let usual = USUAL_HANDLERS
            .into_iter()
            .filter(|name| *name == config.default_handler || find_program(name).is_some())
            .map(|name| (name.into(), HandlerSettings::of_program(name)));
        let all = usual.chain([(OWN.into(), HandlerSettings::default())]);
        let own_runtime = Arc::<OwnRuntime>::default();
        let all = all.chain(config.handlers.clone()).map(|(name, mut settings)| {
            // runsc fails unless it can set every kind of limit.
            let lacks_controllers = !host::missing_controllers(&host.controllers).is_empty();
            if settings.kind == HandlerKind::Runsc && lacks_controllers {
                settings.flags.push(kind::IGNORE_CGROUPS.into());
            }
            let (root, own) = (layout.runtime_root(&name), settings.foreign_program().is_none());
            let all = Features {
                recursive_read_only: true,
                user_namespaces: true,
                newer_fields: [true; _],
            };
            let features = OnceCell::new_with(own.then_some(all));
            let (own_runtime, failed_at) = (own_runtime.clone(), Mutex::default());
            (name.clone(), Handler { name, settings, own_runtime, own, root, features, failed_at })
        });
        Self { all: all.collect(), own_runtime }
    }

    /// The path of a descriptor, which a child can run. Blocks, the first time.
    pub fn own_runtime(&self) -> Result<PathBuf> {
        self.own_runtime.path(false)
    }

    /// Blocks.
    pub fn reopen_own_runtime(&self) -> Result<()> {
        self.own_runtime.path(true).map(drop)
    }

    /// It rises whenever our own runtime is opened afresh.
    pub fn generation(&self) -> u64 {
        lock(&self.own_runtime.0).as_ref().map_or(0, |view| view.generation)
    }

    /// Notes that our own runtime has run the trial container.
    pub fn prove(&self, generation: u64) {
        let mut view = lock(&self.own_runtime.0);
        view.iter_mut().for_each(|view| view.proven |= view.generation == generation);
    }

    /// Our own runtime and its generation, if that is a later one and has been proven.
    pub fn proven_after(&self, generation: u64) -> Result<Option<(u64, OwnedFd)>> {
        let view = lock(&self.own_runtime.0);
        let newer = view.as_ref().filter(|view| view.proven && view.generation > generation);
        newer.map(|view| Ok((view.generation, view.program.try_clone()?))).transpose()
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
    fn opened(&self) -> Option<PathBuf> {
        lock(&self.0).as_ref().map(|view| path_of(&view.program))
    }

    fn path(&self, reopen: bool) -> Result<PathBuf> {
        if let Some(path) = self.opened().filter(|_| !reopen) {
            return Ok(path);
        }
        let path = host::runtime_path()?;
        let fresh = davit_linux::executable::protected(&path)
            .with_context(|| format!("open {}", path.display()))?;
        Ok(path_of(match &mut *lock(&self.0) {
            Some(view) if reopen => {
                // Under the same number, since a path to it may be in use.
                rustix::io::dup3(fresh, &mut view.program, rustix::io::DupFlags::CLOEXEC)?;
                (view.generation, view.proven) = (view.generation + 1, false);
                &view.program
            }
            Some(view) => &view.program,
            none => {
                // Above the descriptors that children are given, which would otherwise replace it.
                let program = rustix::io::fcntl_dupfd_cloexec(fresh, 16)?;
                &none.insert(View { program, generation: 1, proven: false }).program
            }
        }))
    }
}

impl Handler {
    pub fn kind(&self) -> &'static dyn Kind {
        kind::of(self.settings.kind)
    }

    pub async fn program(&self) -> Result<PathBuf> {
        let (name, own) = (self.name.clone(), self.own_runtime.clone());
        match (self.settings.foreign_program().map(Path::to_owned), own.opened()) {
            (None, Some(path)) => Ok(path),
            (None, None) => task::blocking(move || own.path(false)).await,
            (Some(program), _) => {
                let locate = move || locate_handler(&name, &program).code(Code::FailedPrecondition);
                task::blocking(locate).await
            }
        }
    }

    /// The program as the shim is told it. One that has gone fails there, under its own name.
    pub async fn program_for_shim(&self) -> String {
        let Some(named) = self.settings.foreign_program() else { return String::new() };
        text(&self.program().await.unwrap_or(named.into()))
    }

    /// For the kubelet's frequent polls. An old runtime never answers, so it is asked less often.
    pub async fn recent_features(&self) -> Features {
        let rests = lock(&self.failed_at).is_some_and(|at| at.elapsed() < Duration::from_secs(60));
        if rests { self.features.get().copied().unwrap_or_default() } else { self.features().await }
    }

    /// It is asked until it answers, since it may be half installed.
    pub async fn features(&self) -> Features {
        let ask = async || {
            self.program().await?;
            let answer = self.kind().features(self).await;
            let answer = answer.inspect_err(|_| *lock(&self.failed_at) = Some(Instant::now()))?;
            let all: Value = serde_json::from_slice(&answer).unwrap_or_default();
            let has = |list: &Value, name: &str| {
                list.as_array().is_some_and(|all| all.contains(&name.into()))
            };
            anyhow::Ok(Features {
                recursive_read_only: has(&all["mountOptions"], "rro"),
                user_namespaces: self.settings.kind == HandlerKind::Runc
                    && has(&all["linux"]["namespaces"], "user")
                    && all["linux"]["mountExtensions"]["idmap"]["enabled"] == true,
                newer_fields: NEWER_FIELDS.map(|(_, place)| {
                    all["linux"]
                        .pointer(place)
                        .is_some_and(|word| *word == true || word.is_string())
                }),
            })
        };
        self.features.get_or_try_init(ask).await.copied().unwrap_or_default()
    }

    /// Blocks.
    pub fn knows(&self, id: &str) -> bool {
        self.root.join(id).exists()
    }
}
