//! Running a story with its pods in a sandboxed runtime, by making that the node's default handler.

use std::cell::Cell;
use std::path::PathBuf;

use crate::process::{on_path, shell};

const RUNSC_SHIM: &str = "containerd-shim-runsc-v1";

/// The handler's name.
pub const HANDLER: &str = "sandboxed";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// gVisor, on the network stack of the host's kernel.
    Runsc,
    /// containerd's shim for runc, in the version of the protocol that containerd 2 has.
    Shim,
    /// That of containerd 1.6, which is started anew for each container.
    OldShim,
    /// gVisor's own shim, which is in no package. It and its runsc come from PATH.
    RunscShim,
}

thread_local!(static CHOSEN: Cell<Option<Kind>> = const { Cell::new(None) });

impl Kind {
    /// That of the present test, or else the one that `$DAVIT_SANDBOXED` names.
    pub fn chosen() -> Option<Self> {
        let named = std::env::var("DAVIT_SANDBOXED").ok().filter(|name| !name.is_empty());
        CHOSEN.get().or(named.map(|name| match &*name {
            "runsc" => Self::Runsc,
            "shim-v2" => Self::Shim,
            "runsc-shim" => Self::RunscShim,
            other => panic!("DAVIT_SANDBOXED is {other:?}, and not runsc, shim-v2 or runsc-shim"),
        }))
    }

    /// Runs a test whose nodes have this kind for their default handler.
    pub fn run(self, test: fn()) {
        CHOSEN.set(Some(self));
        test();
    }

    /// In `$DAVIT_SANDBOXES`, or where `tests/get-sandboxes` puts it.
    pub fn program(self) -> PathBuf {
        let usual = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/sandboxes");
        let dir = PathBuf::from(std::env::var_os("DAVIT_SANDBOXES").unwrap_or(usual.into()));
        let path = dir.join(match self {
            Self::Runsc => "runsc",
            Self::Shim => "containerd-shim-runc-v2",
            Self::OldShim => "containerd-shim-runc-old",
            Self::RunscShim => return on_path(RUNSC_SHIM).expect("gVisor's shim is not on PATH"),
        });
        let missing = |_| panic!("{} is missing: run tests/get-sandboxes", path.display());
        path.canonicalize().unwrap_or_else(missing)
    }

    /// Its table in `[handlers]`, with more keys.
    pub fn table(self, more: &str) -> String {
        let (kind, own) = match self {
            Self::Runsc => ("runsc", ", flags = ['--network=host']".into()),
            Self::RunscShim => ("shim-v2", format!(", config_path = {:?}", runsc_shim_file())),
            _ => ("shim-v2", String::new()),
        };
        format!("{{ kind = '{kind}', path = {:?}{own}{more} }}", self.program())
    }

    /// The lines of `config.toml` that make it the default.
    pub fn settings(self) -> String {
        format!("default_handler = '{HANDLER}'\nhandlers.{HANDLER} = {}\n", self.table(""))
    }
}

/// Writes the settings under which that shim's runsc behaves as that of [`Kind::Runsc`] does.
fn runsc_shim_file() -> PathBuf {
    let lacks_controllers = !shell("cat /sys/fs/cgroup/cgroup.controllers").contains("memory");
    let systemd = davit_linux::systemd::is_running();
    let flags = format!("ignore-cgroups = '{lacks_controllers}'\nsystemd-cgroup = '{systemd}'");
    let path = crate::isolation::scratch().join("runsc.toml");
    std::fs::write(&path, format!("[runsc_config]\nnetwork = 'host'\n{flags}\n")).unwrap();
    path
}
