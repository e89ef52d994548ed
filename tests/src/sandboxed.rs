//! Running a story with its pods in a sandboxed runtime, by making that the node's default handler.

use std::cell::Cell;
use std::path::PathBuf;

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
}

thread_local!(static CHOSEN: Cell<Option<Kind>> = const { Cell::new(None) });

impl Kind {
    /// That of the present test, or else the one that `$DAVIT_SANDBOXED` names.
    pub fn chosen() -> Option<Self> {
        let named = std::env::var("DAVIT_SANDBOXED").ok().filter(|name| !name.is_empty());
        CHOSEN.get().or(named.map(|name| match &*name {
            "runsc" => Self::Runsc,
            "shim-v2" => Self::Shim,
            other => panic!("DAVIT_SANDBOXED is {other:?}, and neither runsc nor shim-v2"),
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
        });
        let missing = |_| panic!("{} is missing: run tests/get-sandboxes", path.display());
        path.canonicalize().unwrap_or_else(missing)
    }

    /// Its table in `[handlers]`, with more keys.
    pub fn table(self, more: &str) -> String {
        let (kind, flags) = match self {
            Self::Runsc => ("runsc", ", flags = ['--network=host']"),
            _ => ("shim-v2", ""),
        };
        format!("{{ kind = '{kind}', path = {:?}{flags}{more} }}", self.program())
    }

    /// The lines of `config.toml` that make it the default.
    pub fn settings(self) -> String {
        format!("default_handler = '{HANDLER}'\nhandlers.{HANDLER} = {}\n", self.table(""))
    }
}
