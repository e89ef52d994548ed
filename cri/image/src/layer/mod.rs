//! Turns a layer's blob into a directory that overlayfs can stack.
//!
//! [`Job::start`] needs nothing but the blob, so layers unpack side by side. What a layer takes
//! from those beneath it is only marked then, and [`Draft::finish`] fills it in afterwards.

mod content;
mod copy;
mod cursor;
mod gzip;
pub(crate) mod lean;
pub(crate) mod likeness;
mod node;
pub(crate) mod overlay;
pub(crate) mod recipe;
pub mod snapshot;
mod spares;
pub(crate) mod stream;
pub(crate) mod survey;
mod unpack;
mod zstd;

use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use self::recipe::{Parts, Recorder};
use self::stream::{CHUNK, Chunks, Counted, Tee};
use self::survey::Survey;
use self::unpack::Unpacked;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::Budget;
use crate::memory::{Lender, Place};
use crate::progress::{LayerProgress, Phase};
use crate::store::{Janitor, Scratch};
use crate::work::{no_thread, on_own_thread};
use crate::{Digest, Pointer};

/// What a blob is made into.
#[derive(Clone, Debug)]
pub(crate) enum Shape {
    /// The tree of a tar, which must have this diff id.
    Layer(Digest),
    /// The tree of an artifact's tar.
    Tree,
    /// A tree of one file, with this path.
    File(PathBuf),
    /// ORAS gives any file a tar's media type, so the content decides.
    TreeOrFile(PathBuf),
    /// The store has the tree, and lacks only the blob.
    Nothing,
}

/// All that it takes to unpack one layer, but its bytes.
#[derive(Clone)]
pub(crate) struct Job {
    pub blob: Pointer,
    pub shape: Shape,
    pub keeps_blob: bool,
    pub janitor: Janitor,
    pub budget: Arc<Budget>,
    pub lender: Lender,
    pub progress: LayerProgress,
    /// It stays taken until the threads have ended.
    pub _place: Arc<Place>,
}

/// What a layer's recipe writes: its uncompressed tar, or an artifact's file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Plain {
    pub digest: Digest,
    pub size: u64,
}

/// A layer that is unpacked and has the right diff id. Dropping it deletes it.
pub(crate) struct Draft {
    scratch: Scratch,
    unpacked: Unpacked,
    /// Absent if the tree was copied, and so has no tar.
    pub plain: Option<Plain>,
    /// A copy of the blob, if one was asked for.
    pub blob: Option<Scratch>,
    budget: Budget,
    lender: Lender,
}

impl Job {
    /// Whether nothing but the blob's own digest vouches for what is stored.
    pub fn needs_exact_blob(&self) -> bool {
        self.keeps_blob || !matches!(self.shape, Shape::Layer(_))
    }

    /// Starts unpacking `blob` at once.
    pub fn start(self, blob: impl Read + Send + 'static) -> impl Future<Output = Result<Draft>> {
        let (token, blob) = (self.janitor.token(), Box::new(blob));
        on_own_thread("image-unpack", move || {
            let _token = token;
            self.run(blob)
        })
    }

    /// Unpacks `blob`. Blocks.
    pub fn run(mut self, blob: Box<dyn Read + Send>) -> Result<Draft> {
        let (scratch, budget) = (self.janitor.scratch()?, self.budget.share());
        let (copy, file) =
            self.keeps_blob.then(|| self.janitor.scratch_file()).transpose()?.unzip();
        let progress = self.progress.clone();
        let blob = Counted::new(blob, move |done| progress.report(Phase::Unpacking(done)));
        let mut blob: Box<dyn Read + Send> = Box::new(Tee(self.lender.cancel.reader(blob), file));
        if let Shape::TreeOrFile(path) = self.shape {
            let (is_tar, whole) = stream::holds_tar(blob, &self.lender)?;
            self.shape = if is_tar { Shape::Tree } else { Shape::File(path) };
            blob = Box::new(whole);
        }
        let (unpacked, plain) =
            self.unpack(&mut *blob, &scratch, &budget).inspect_err(|_| budget.refund())?;
        Ok(Draft { scratch, unpacked, plain: Some(plain), blob: copy, budget, lender: self.lender })
    }

    /// Copies a layer that is unpacked already. Blocks.
    pub fn copy(self, tree: &Path) -> Result<Draft> {
        let _token = self.janitor.token();
        let (scratch, budget) = (self.janitor.scratch()?, self.budget.share());
        let parts = parts(&scratch);
        make_root(&parts.tree)?;
        fs::File::create_new(parts.recipe)?;
        self.progress.report(Phase::Unpacking(0));
        let hard_links = copy::copy(tree, &scratch, &budget, &self.lender.cancel)
            .map_err(|error| error.during(format!("cannot copy {}", tree.display())))?;
        let unpacked = Unpacked { hard_links, ..Unpacked::default() };
        Ok(Draft { scratch, unpacked, plain: None, blob: None, budget, lender: self.lender })
    }

    /// One thread inflates `blob`, a second hashes the result, and this one writes its files.
    fn unpack(
        &self,
        blob: &mut (dyn Read + Send),
        scratch: &Scratch,
        budget: &Budget,
    ) -> Result<(Unpacked, Plain)> {
        budget.bytes.spend(if self.keeps_blob { self.blob.size } else { 0 })?;
        let ((inflated, to_hash), (hashed, to_write)) = (sync_channel(2), sync_channel(2));
        std::thread::scope(|scope| {
            let inflate = move || {
                // The receiver has gone only if the writer has an error of its own to report.
                if let Err(error) = self.inflate(blob, budget, &inflated) {
                    inflated.send(Err(error)).ok();
                }
            };
            let hash = move || {
                let plain = self.hash(to_hash, &hashed);
                plain.inspect_err(|error| drop(hashed.send(Err(io::Error::other(error.clone())))))
            };
            let thread = std::thread::Builder::new;
            let hashing = thread().spawn_scoped(scope, hash).map_err(no_thread)?;
            thread().spawn_scoped(scope, inflate).map_err(no_thread)?;
            let unpacked = self.write(Chunks::new(to_write.into_iter()), scratch, budget)?;
            let crashed = |_| Error::new(ErrorKind::Storage, "hashing has crashed");
            Ok((unpacked, hashing.join().map_err(crashed)??))
        })
    }

    fn write(&self, plain: impl BufRead, scratch: &Scratch, budget: &Budget) -> Result<Unpacked> {
        let (parts, cancel) = (parts(scratch), &self.lender.cancel);
        make_root(&parts.tree)?;
        let mut plain = Recorder::new(plain, fs::File::create_new(&parts.recipe)?);
        let unpacked = match &self.shape {
            Shape::Nothing => Unpacked::default(),
            Shape::File(path) => {
                unpack::single_file(&mut plain, (path, self.blob.size), scratch, budget, cancel)?
            }
            _ => unpack::unpack(&mut plain, scratch, budget, cancel)?,
        };
        plain.finish()?;
        Ok(unpacked)
    }

    fn inflate(
        &self,
        blob: &mut dyn Read,
        budget: &Budget,
        sender: &SyncSender<Result<Bytes>>,
    ) -> Result<()> {
        let mut plain: Box<dyn Read> = match &self.shape {
            Shape::Nothing => Box::new(io::empty()),
            Shape::File(_) => Box::new(&mut *blob),
            _ => stream::decompress(&mut *blob, &self.lender)?,
        };
        loop {
            self.lender.cancel.check()?;
            let mut chunk = Vec::with_capacity(CHUNK);
            let length @ 1.. = plain.by_ref().take(CHUNK as u64).read_to_end(&mut chunk)? else {
                break;
            };
            budget.bytes.spend(length as u64)?;
            sender.send(Ok(chunk.into())).map_err(|_| Error::unavailable("cancelled"))?;
        }
        drop(plain);
        // The copy and the blob's own check need all of it.
        io::copy(&mut BufReader::with_capacity(CHUNK, blob), &mut io::sink())?;
        Ok(())
    }

    fn hash(
        &self,
        chunks: Receiver<Result<Bytes>>,
        sender: &SyncSender<io::Result<Bytes>>,
    ) -> Result<Plain> {
        let mut hash = match &self.shape {
            Shape::Nothing | Shape::File(_) => None,
            Shape::Layer(diff_id) => Some(diff_id.verifier()),
            _ => Some(self.blob.digest.verifier()),
        };
        let mut size = 0;
        for chunk in chunks {
            let chunk = chunk?;
            size += chunk.len() as u64;
            hash.iter_mut().for_each(|hash| hash.update(&chunk));
            sender.send(Ok(chunk)).map_err(|_| Error::unavailable("cancelled"))?;
        }
        let digest = match (&self.shape, hash) {
            (Shape::Layer(diff_id), Some(hash)) => {
                hash.finish().map_err(|error| error.during("uncompressed content"))?;
                diff_id.clone()
            }
            (_, Some(hash)) => hash.actual(),
            (_, None) => self.blob.digest.clone(),
        };
        Ok(Plain { digest, size })
    }
}

impl Draft {
    /// Whether the tree depends on the layers beneath it.
    pub fn leans(&self) -> bool {
        self.unpacked.unlisted_directories > 0 || self.unpacked.links_down
    }

    /// Takes a draft that will not be used off the image's budget.
    pub fn refund(&self) {
        self.budget.refund();
    }

    pub fn parts(&self) -> Parts {
        parts(&self.scratch)
    }

    /// Completes the tree from `lowers` (top-most first), measures it and syncs it. Blocks.
    pub fn finish(&self, lowers: &[PathBuf]) -> Result<Survey> {
        let _loan = self.lender.lend(Survey::memory(self.unpacked.hard_links))?;
        let cancel = &self.lender.cancel;
        if self.leans() {
            lean::finish(&self.scratch, lowers, &self.budget, cancel)?;
        }
        let Parts { tree, recipe, spares } = self.parts();
        let mut survey = Survey::take(&tree, self.unpacked.contents, cancel)?;
        survey.add(recipe.metadata()?.len().next_multiple_of(4096), 1);
        let mut paths = vec![recipe, tree];
        if spares.exists() {
            let of_spares = Survey::take(&spares, Some(0), cancel)?;
            survey.add(of_spares.bytes, of_spares.inodes);
            paths.push(spares);
        }
        survey.sync(&paths, cancel)?;
        cancel.check()?;
        Ok(survey)
    }
}

fn tree(scratch: &Scratch) -> PathBuf {
    scratch.path().join("tree")
}

fn parts(scratch: &Scratch) -> Parts {
    let recipe = scratch.path().join("recipe");
    Parts { tree: tree(scratch), recipe, spares: spares::path(scratch) }
}

/// Makes the root of a layer, which is 0755 whatever the umask or the archive says.
fn make_root(path: &Path) -> Result<()> {
    fs::create_dir(path)
        .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(0o755)))
        .map_err(|error| Error::storage("create", path, error))
}
