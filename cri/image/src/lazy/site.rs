//! What is on disk while one image arrives. None of it is synced, and none counts after a reboot.
//!
//! ```text
//! lazy/KEY/plan.json     what is being fetched, and where it goes
//!          image.json    its record, for as long as it is listed
//!          meta.erofs    its metadata, mounted on meta/
//!          gate/         where the gate is mounted
//!          N.part        the blob of layer N, which becomes N.blob once it has the right digest
//!          early/        the files that were needed before their layer had landed
//!          reserve       space for the trees
//!          ROLE.pid      a helper's process, and ROLE.sock its reports
//!          wants.sock    where the gate asks the fetcher for a file
//! trees/KEY/KEY.N/       the tree of layer N, to which its slot is a symlink
//! ```
//!
//! overlayfs refuses a data layer that holds one of the other layers, so the trees cannot lie among
//! the slots. It also looks for a file's data in the ordinary layers first, so the path of the data
//! starts with the key, which no image can know.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use davit_linux::clock::boot_id;
use davit_linux::{file, mount};
use rustix::fs::FallocateFlags;
use serde::{Deserialize, Serialize};

use super::gate::FAIL;
use crate::error::{Error, Result};
use crate::{Digest, Limits, Pointer};

/// Of the plan, and of all that the daemon and the helpers say to each other.
const VERSION: u32 = 1;

#[derive(Clone, Debug)]
pub(crate) struct Site {
    pub key: String,
    pub dir: PathBuf,
    /// It outlasts the rest.
    pub trees: PathBuf,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Plan {
    /// The repository, with the manifest's digest.
    pub reference: String,
    pub manifest: Digest,
    pub config: Digest,
    /// Bottom first.
    pub layers: Vec<Planned>,
    /// The space that has been set aside.
    pub bytes: u64,
    /// What the missing layers may unpack to, by their indexes.
    pub limits: Limits,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Planned {
    pub slot: String,
    pub blob: Digest,
    /// Absent if the store had the layer.
    pub missing: Option<Missing>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Missing {
    pub blob: Pointer,
    pub diff_id: Digest,
    pub chain_id: Digest,
    /// The files that its builder expects to be needed first end at this byte of the blob.
    pub landmark: u64,
    pub is_estargz: bool,
}

#[derive(Serialize, Deserialize)]
struct Stored<P> {
    version: u32,
    boot_id: String,
    plan: P,
}

impl Plan {
    /// With their numbers.
    pub fn missing(&self) -> impl Iterator<Item = (usize, &Missing)> {
        let layers = self.layers.iter().enumerate();
        layers.filter_map(|(number, layer)| Some((number, layer.missing.as_ref()?)))
    }
}

impl Site {
    /// `dir` is `lazy/KEY` in a store.
    pub fn at(dir: PathBuf) -> Self {
        let key = dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let store = dir.ancestors().nth(2).unwrap_or(&dir);
        Self { trees: store.join("trees").join(&key), key, dir }
    }

    pub fn all(store: &Path) -> Vec<Self> {
        let entries = fs::read_dir(store.join("lazy")).into_iter().flatten().flatten();
        entries.map(|entry| Self::at(entry.path())).collect()
    }

    pub fn create(store: &Path) -> Result<Self> {
        let mut key = [0; 8];
        aws_lc_rs::rand::fill(&mut key)
            .map_err(|_| Error::unavailable("there is no randomness"))?;
        let site = Self::at(store.join(format!("lazy/{:016x}", u64::from_le_bytes(key))));
        let made = [site.early(), site.meta(), site.gate(), site.trees.clone()]
            .iter()
            .try_for_each(|dir| file::create_private_dir(dir));
        made.inspect_err(|_| drop(site.clear())).map_err(|error| site.error("create", error))?;
        Ok(site)
    }

    pub fn record(&self) -> PathBuf {
        self.dir.join("image.json")
    }

    pub(super) fn image(&self) -> PathBuf {
        self.dir.join("meta.erofs")
    }

    pub(super) fn meta(&self) -> PathBuf {
        self.dir.join("meta")
    }

    pub(super) fn gate(&self) -> PathBuf {
        self.dir.join("gate")
    }

    pub(super) fn early(&self) -> PathBuf {
        self.dir.join("early")
    }

    pub(super) fn reserve(&self) -> PathBuf {
        self.dir.join("reserve")
    }

    pub(super) fn wants(&self) -> PathBuf {
        self.dir.join("wants.sock")
    }

    pub(super) fn part(&self, number: usize) -> PathBuf {
        self.dir.join(format!("{number}.part"))
    }

    pub(super) fn blob(&self, number: usize) -> PathBuf {
        self.dir.join(format!("{number}.blob"))
    }

    /// What a layer is called in the metadata, in `early/` and among the trees.
    pub(super) fn name(&self, number: usize) -> String {
        format!("{}.{number}", self.key)
    }

    /// The number of the layer that a path of data starts with.
    pub(super) fn number_in(&self, path: &Path) -> Option<usize> {
        path.iter().next()?.to_str()?.strip_prefix(&self.key)?.strip_prefix('.')?.parse().ok()
    }

    /// In the order in which overlayfs is to try them.
    pub(super) fn data_layers(&self, view: &str) -> [PathBuf; 4] {
        [self.gate().join(view), self.early(), self.trees.clone(), self.gate().join(FAIL)]
    }

    /// Whether overlayfs would find the data that has this path.
    pub(super) fn has(&self, path: &Path) -> bool {
        self.early().join(path).is_file() || self.trees.join(path).is_file()
    }

    pub(super) fn write_plan(&self, plan: &Plan) -> Result<()> {
        let write = || {
            let text = serde_json::to_vec(&Stored { version: VERSION, boot_id: boot_id()?, plan })?;
            file::replace(&self.dir.join("plan.json"), &text, 0o600)
        };
        write().map_err(|error| self.error("write to", error))
    }

    /// `None` unless there is one of this boot and this version.
    pub(super) fn read_plan(&self) -> Result<Option<Plan>> {
        let read = || -> io::Result<_> {
            let text = davit_linux::error::found(fs::read(self.dir.join("plan.json")))?;
            let stored = text.and_then(|text| serde_json::from_slice::<Stored<Plan>>(&text).ok());
            let boot_id = boot_id()?;
            Ok(stored.filter(|stored| stored.version == VERSION && stored.boot_id == boot_id))
        };
        Ok(read().map_err(|error| self.error("read", error))?.map(|stored| stored.plan))
    }

    pub(super) fn mount_metadata(&self) -> Result<()> {
        let mount = || {
            let image = self.image().to_string_lossy().into_owned();
            let mount =
                mount::new_filesystem("erofs", &image, &["ro"]).map_err(io::Error::other)?;
            mount::attach(mount, File::open(self.meta())?)
        };
        mount().map_err(|error| Error::storage("mount EROFS from", &self.image(), error))
    }

    /// Unmounts and deletes all but the trees that have landed. The helpers must have ended.
    /// Running containers keep their own hold on the metadata and on the files that they have open.
    pub fn clear(&self) -> Result<()> {
        let clear = || {
            davit_linux::error::found(fs::remove_file(self.dir.join("plan.json")))?;
            for point in [self.gate(), self.meta()] {
                mount::detach(&point).map_err(io::Error::other)?;
            }
            fs::remove_dir(&self.trees).ok();
            davit_rootdir::remove_tree(&self.dir)
        };
        clear().map_err(|error| self.error("remove", error))
    }

    fn error(&self, verb: &str, cause: io::Error) -> Error {
        Error::storage(verb, &self.dir, cause)
    }
}

/// Makes a file whose blocks are set aside. It leaves a twentieth of the disk free, as an attempt
/// that failed would leave none.
pub(super) fn allocate(path: &Path, bytes: u64) -> Result<File> {
    let allocate = || -> io::Result<_> {
        let file = File::options().read(true).write(true).create_new(true).open(path)?;
        let disk = rustix::fs::fstatvfs(&file)?;
        if disk.f_bavail.saturating_sub(disk.f_blocks / 20).saturating_mul(disk.f_frsize) < bytes {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        let allocated = rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes.max(1));
        allocated.inspect_err(|_| drop(file.set_len(0)))?;
        Ok(file)
    };
    allocate().map_err(|error| Error::storage(&format!("reserve {bytes} bytes in"), path, error))
}
