//! What the runtime remembers between commands: one directory per container under `--root`.
//!
//! The status is never stored. It is read off the process, its cgroup and the start FIFO, so it
//! cannot go stale.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use davit_linux::cgroup::Cgroup;
use davit_linux::error::found;
use davit_linux::file;
use davit_linux::process::Process;
use oci_spec::runtime::Hooks;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::hooks::Stage;
use crate::placement::Placement;
use crate::plan::Inherited;
use crate::rdt::Groups;

/// The version of the OCI runtime specification that is implemented.
pub const OCI_VERSION: &str = "1.3.0";

const RECORD: &str = "state.json";
const RECORD_VERSION: u32 = 1;
/// It has runc's name, by which tools know a process that waits for `start`.
const START_FIFO: &str = "exec.fifo";

/// The cache of compiled seccomp filters, beside the containers.
pub const SECCOMP_CACHE: &str = ".seccomp";

/// A container's name, safe to use as a file name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Id(String);

impl FromStr for Id {
    type Err = anyhow::Error;

    fn from_str(id: &str) -> Result<Self> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "_+-.".contains(c);
        let valid = id.len() <= 255
            && id.chars().all(allowed)
            && !matches!(id, "" | "." | ".." | SECCOMP_CACHE);
        ensure!(
            valid,
            "invalid container ID format: {id:?} is not 1 to 255 letters, digits and \"_+-.\""
        );
        Ok(Self(id.to_owned()))
    }
}

impl std::ops::Deref for Id {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Creating,
    Created,
    Running,
    Paused,
    Stopped,
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub id: Id,
    pub bundle: PathBuf,
    pub rootfs: PathBuf,
    pub cgroup: Placement,
    pub created: i64,
    /// The first process's pid and start time, once it exists.
    pub init: Option<(i32, u64)>,
    pub annotations: BTreeMap<String, String>,
    pub hooks: Hooks,
    pub inherited: Inherited,
    pub new_keyring: bool,
    /// Earlier releases lack it, and pass over it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rdt: Option<Groups>,
    /// The first process's standard streams, by the names that a checkpoint gives them. Earlier
    /// releases lack it too.
    #[serde(default)]
    pub streams: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    container: T,
}

/// The state that `state` prints and hooks read.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct State<'a> {
    pub oci_version: &'a str,
    pub id: &'a str,
    pub pid: i32,
    pub status: Status,
    pub bundle: &'a Path,
    pub rootfs: &'a Path,
    pub created: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: &'a BTreeMap<String, String>,
    pub owner: String,
}

pub struct Container {
    pub dir: PathBuf,
    pub record: Record,
}

impl Container {
    /// Claims the id and writes the first record.
    pub fn create(root: &Path, record: Record) -> Result<Self> {
        let dir = root.join(&*record.id);
        match std::fs::DirBuilder::new().mode(0o700).create(&dir) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                bail!("container with given ID already exists: {}", &*record.id)
            }
            result => result.with_context(|| format!("create {}", dir.display()))?,
        }
        let container = Self { dir, record };
        container.save().inspect_err(|_| drop(std::fs::remove_dir_all(&container.dir)))?;
        Ok(container)
    }

    pub fn load(root: &Path, id: &Id) -> Result<Self> {
        Self::find(root, id)?.with_context(|| format!("container does not exist: {}", &**id))
    }

    pub fn find(root: &Path, id: &Id) -> Result<Option<Self>> {
        let dir = root.join(&**id);
        let path = dir.join(RECORD);
        let context = || format!("read {}", path.display());
        let Some(bytes) = found(std::fs::read(&path)).with_context(context)? else {
            return Ok(None);
        };
        let stored: Versioned<serde_json::Value> =
            serde_json::from_slice(&bytes).with_context(context)?;
        ensure!(
            stored.version <= RECORD_VERSION,
            "{} was written by a newer davit-runtime",
            path.display()
        );
        Ok(Some(Self { dir, record: Record::deserialize(stored.container).with_context(context)? }))
    }

    pub fn save(&self) -> Result<()> {
        let path = self.dir.join(RECORD);
        let json =
            serde_json::to_vec(&Versioned { version: RECORD_VERSION, container: &self.record })?;
        file::replace(&path, &json, 0o600).with_context(|| format!("write {}", path.display()))
    }

    /// The first process, unless it has exited.
    pub fn init(&self) -> Result<Option<Process>> {
        let Some((pid, start_time)) = self.record.init else { return Ok(None) };
        Process::find(pid, start_time).context("find the container's process")
    }

    pub fn cgroup(&self) -> Result<Cgroup> {
        self.record.cgroup.open()
    }

    pub fn is_paused(&self) -> bool {
        self.cgroup().is_ok_and(|cgroup| cgroup.is_frozen())
    }

    pub fn status(&self) -> Result<Status> {
        Ok(if self.record.init.is_none() {
            Status::Creating
        } else if self.init()?.is_none() {
            Status::Stopped
        } else if self.is_paused() {
            Status::Paused
        } else if self.start_fifo()?.is_some() {
            Status::Created
        } else {
            Status::Running
        })
    }

    pub fn state(&self, status: Status) -> State<'_> {
        let record = &self.record;
        State {
            oci_version: OCI_VERSION,
            id: &record.id,
            pid: record.init.filter(|_| status != Status::Stopped).map_or(0, |(pid, _)| pid),
            status,
            bundle: &record.bundle,
            rootfs: &record.rootfs,
            created: davit_linux::clock::rfc3339(record.created),
            annotations: &record.annotations,
            owner: String::new(),
        }
    }

    /// Makes the FIFO on which the first process waits for `start`, and opens that process's end.
    pub fn create_start_fifo(&self) -> Result<OwnedFd> {
        let path = self.dir.join(START_FIFO);
        rustix::fs::mknodat(rustix::fs::CWD, &path, FileType::Fifo, Mode::from(0o600), 0)
            .and_then(|()| rustix::fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()))
            .with_context(|| format!("create {}", path.display()))
    }

    /// The FIFO's other end. It opens only while the first process waits, as `execve` closes its end.
    pub fn start_fifo(&self) -> Result<Option<OwnedFd>> {
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        match rustix::fs::open(self.dir.join(START_FIFO), flags, Mode::empty()) {
            Err(Errno::NOENT | Errno::NXIO) => Ok(None),
            opened => Ok(Some(opened.with_context(|| format!("open {START_FIFO}"))?)),
        }
    }

    /// Runs hooks in the runtime's own namespaces.
    pub fn run_hooks(&self, stage: Stage, status: Status) -> Result<()> {
        if stage.of(&self.record.hooks).is_empty() {
            return Ok(());
        }
        stage.run(&self.record.hooks, &self.state(status), &davit_linux::spawn::own_environment())
    }

    /// Kills whatever still runs and removes every trace. It can be repeated after a failure.
    pub fn destroy(&self) -> Result<()> {
        // It may have no cgroup, or have left it. Its end is then the end of its PID namespace.
        if let Some(init) = self.init()?.filter(|init| !self.record.cgroup.holds(init.pid())) {
            init.signal(davit_linux::signal::Signal::KILL)?;
            ensure!(
                init.exits_within(std::time::Duration::from_secs(10)),
                "the container's process does not die"
            );
        }
        self.record.cgroup.destroy()?;
        self.record.rdt.iter().try_for_each(Groups::destroy)?;
        found(std::fs::remove_dir_all(&self.dir))
            .with_context(|| format!("remove {}", self.dir.display()))?;
        self.run_hooks(Stage::Poststop, Status::Stopped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_a_plain_file_name() {
        assert!("a-1_b.c+d".parse::<Id>().is_ok());
        for id in ["", "..", "a/b", "a b", SECCOMP_CACHE, &"x".repeat(256)] {
            assert!(id.parse::<Id>().is_err(), "{id}");
        }
    }
}
