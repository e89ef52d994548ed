//! A bound on everything that an image can grow. docs/images.md lists the same figures.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::error::{Error, ErrorKind, Result};

/// The most there may be of something, and the words to refuse more with.
#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub max: u64,
    what: &'static str,
}

const MIB: u64 = 1 << 20;

pub(crate) const MANIFEST: Limit = Limit::new(4 * MIB, "bytes in a manifest or index");
pub(crate) const CONFIG: Limit = Limit::new(8 * MIB, "bytes in an image configuration");
/// By [`RunConfig::weight`](crate::RunConfig::weight).
pub(crate) const RUN_CONFIG: Limit =
    Limit::new(MIB, "bytes in an image's variables, command, volumes and labels");
/// A list of images shows it.
pub(crate) const USER: Limit = Limit::new(1024, "bytes in an image's user");
pub(crate) const NAMES: Limit = Limit::new(1024, "names of one image");
pub(crate) const CATALOG: Limit =
    Limit::new(32 * MIB, "bytes of names and settings of all images; remove some images");
pub(crate) const JSON_TEXT: Limit =
    Limit::new(8 * MIB, "bytes in a JSON document, once it is made UTF-8");
pub(crate) const JSON_VALUES: Limit = Limit::new(50_000, "values in a JSON document");
pub(crate) const JSON_DEPTH: Limit = Limit::new(127, "levels in a JSON document");
pub(crate) const SHOWN_VALUES: Limit =
    Limit::new(15_000, "values in an image configuration that is shown");
pub(crate) const ANSWER_VALUES: Limit = Limit::new(1000, "values in a token service's answer");
pub(crate) const TOKEN: Limit = Limit::new(128 << 10, "bytes in a token service's answer");
pub(crate) const REDIRECTS: Limit = Limit::new(10, "redirects");
pub(crate) const TOKEN_REDIRECTS: Limit = Limit::new(5, "redirects");
pub(crate) const ZSTD_WINDOW: Limit = Limit::new(128 * MIB, "bytes in a zstd window");
pub(crate) const LOGIN_FILE: Limit = Limit::new(MIB, "bytes in a file of logins");
pub(crate) const PADDING: Limit = Limit::new(16 * MIB, "bytes after a gzip stream");
pub(crate) const INDEX_DEPTH: Limit = Limit::new(8, "nested indexes");
/// Overlayfs stacks no more.
pub(crate) const LAYERS: Limit = Limit::new(500, "layers in an image");
pub(crate) const TAR_EXTENSION: Limit = Limit::new(MIB, "bytes in a tar extension header");
pub(crate) const SPARSE_EXTENTS: Limit = Limit::new(65_536, "extents in a sparse file");
pub(crate) const XATTRS: Limit = Limit::new(4096, "extended attributes of a file");
pub(crate) const HARD_LINKS: Limit = Limit::new(1_000_000, "hard links in a layer");
pub(crate) const LINKED_NAMES: Limit =
    Limit::new(16 * MIB, "bytes in the names of files that have hard links");
pub(crate) const PATH_LENGTH: Limit = Limit::new(4095, "bytes in a path");
pub(crate) const PATH_DEPTH: Limit = Limit::new(256, "nested directories");
pub(crate) const SYMLINKS: Limit = Limit::new(40, "symlinks followed in a path");
pub(crate) const SIGNATURES: Limit = Limit::new(256, "signatures kept with an image");
pub(crate) const SIGNATURE_BYTES: Limit = Limit::new(4 * MIB, "bytes of signatures in an archive");
pub(crate) const SAVED_DOCUMENTS: Limit =
    Limit::new(6 * MIB, "bytes of manifests and names in one save; save fewer images at a time");
pub(crate) const ARCHIVE_IMAGES: Limit = Limit::new(1024, "images in an archive");
pub(crate) const ARCHIVE_MEMBERS: Limit = Limit::new(65_536, "files in an image archive");

// Past one of these, a pull is an ordinary one.
pub(crate) const ARRIVALS: Limit = Limit::new(16, "images that arrive at one time");
/// The data layers count against overlayfs's limit too.
pub(crate) const LAZY_LAYERS: Limit = Limit::new(496, "layers in an image that is pulled lazily");
pub(crate) const INDEX: Limit = Limit::new(48 * MIB, "bytes in a layer's index");
pub(crate) const INDEX_ENTRIES: Limit =
    Limit::new(72 * MIB, "bytes of memory for an image's indexes");
pub(crate) const INDEX_ENTRY: Limit = Limit::new(32 << 10, "bytes in an entry of an index");
pub(crate) const INDEX_PATH: Limit = Limit::new(2048, "bytes in an index's path");
pub(crate) const INDEX_NAME: Limit = Limit::new(255, "bytes in a name");
/// They must fit into one block of any file system.
pub(crate) const INDEX_XATTRS: Limit = Limit::new(1024, "bytes of extended attributes of a file");
pub(crate) const INDEX_LINKS: Limit = Limit::new(32_000, "names of one file");
pub(crate) const INDEX_SKIP: Limit = Limit::new(64 * MIB, "bytes before a file in its frame");

impl Limit {
    pub const fn new(max: u64, what: &'static str) -> Self {
        Self { max, what }
    }

    pub fn check(self, amount: impl TryInto<u64>) -> Result<()> {
        if amount.try_into().is_ok_and(|amount| amount <= self.max) {
            return Ok(());
        }
        Err(self.exceeded())
    }

    pub fn exceeded(self) -> Error {
        let message = format!("over the limit of {} {}", self.max, self.what);
        Error::new(ErrorKind::LimitExceeded, message)
    }

    pub fn lowered_to(self, max: u64) -> Self {
        Self { max: max.min(self.max), ..self }
    }
}

/// How much the layers that one pull unpacks may come to.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Limits {
    /// Bytes of uncompressed tar, with the holes of sparse files.
    pub unpacked_bytes: u64,
    /// Files, directories and links.
    pub entries: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { unpacked_bytes: 512 << 30, entries: 10_000_000 }
    }
}

/// A limit that layers draw on side by side.
pub(crate) struct Allowance {
    limit: Limit,
    total: Arc<AtomicU64>,
    own: AtomicU64,
}

impl Allowance {
    fn new(limit: Limit) -> Self {
        Self { limit, total: Arc::default(), own: AtomicU64::new(0) }
    }

    fn share(&self) -> Self {
        Self { total: self.total.clone(), ..Self::new(self.limit) }
    }

    pub fn spend(&self, amount: u64) -> Result<()> {
        // Checked alone first, so that a forged size cannot wrap the sum.
        self.limit.check(amount)?;
        self.own.fetch_add(amount, Relaxed);
        self.limit.check(self.total.fetch_add(amount, Relaxed).saturating_add(amount))
    }

    /// Refuses early an amount that could never fit.
    pub fn foresee(&self, amount: u64) -> Result<()> {
        self.limit.check(amount)
    }

    fn refund(&self) {
        self.total.fetch_sub(self.own.swap(0, Relaxed), Relaxed);
    }
}

/// What is left of an image's [`Limits`].
pub(crate) struct Budget {
    pub bytes: Allowance,
    pub entries: Allowance,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self {
            bytes: Allowance::new(Limit::new(limits.unpacked_bytes, "unpacked bytes in an image")),
            entries: Allowance::new(Limit::new(limits.entries, "entries in an image")),
        }
    }

    /// For one tree of a checkpoint.
    pub fn of_snapshot() -> Self {
        let Limits { unpacked_bytes, entries } = Limits::default();
        Self {
            bytes: Allowance::new(Limit::new(unpacked_bytes, "bytes in a saved tree")),
            entries: Allowance::new(Limit::new(entries, "entries in a saved tree")),
        }
    }

    /// A handle on the same budget that keeps its own account.
    pub fn share(&self) -> Self {
        Self { bytes: self.bytes.share(), entries: self.entries.share() }
    }

    /// Gives back what was spent through this handle, on a layer that was then thrown away.
    pub fn refund(&self) {
        self.bytes.refund();
        self.entries.refund();
    }
}
