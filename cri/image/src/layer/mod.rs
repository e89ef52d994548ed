//! Turns a layer's blob into a directory that overlayfs can stack.
//!
//! [`Job::start`] needs nothing but the blob, so layers unpack side by side. What a layer takes
//! from those beneath it is only marked then, and [`Draft::finish`] fills it in afterwards.

mod content;
mod cursor;
mod gzip;
mod lean;
mod node;
mod overlay;
pub(crate) mod stream;
pub(crate) mod survey;
mod unpack;
mod zstd;

use std::fs;
use std::io::{self, BufRead, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

use bytes::Bytes;

use self::stream::{CHUNK, Chunks, Counted};
use self::survey::Survey;
use self::unpack::Unpacked;
use crate::Digest;
use crate::error::{Error, Result};
use crate::limits::Budget;
use crate::memory::{Lender, Place};
use crate::progress::{LayerProgress, Phase};
use crate::store::{Janitor, Scratch};
use crate::work::{no_thread, on_own_thread};

/// All that it takes to unpack one layer, but its bytes.
#[derive(Clone)]
pub(crate) struct Job {
    pub diff_id: Digest,
    pub janitor: Janitor,
    pub budget: Arc<Budget>,
    pub lender: Lender,
    pub progress: LayerProgress,
    /// It stays taken until the threads have ended.
    pub _place: Arc<Place>,
}

/// A layer that is unpacked and has the right diff id. Dropping it deletes it.
pub(crate) struct Draft {
    scratch: Scratch,
    unpacked: Unpacked,
    budget: Budget,
    lender: Lender,
}

impl Job {
    /// Starts unpacking `blob` at once.
    pub fn start(self, blob: impl Read + Send + 'static) -> impl Future<Output = Result<Draft>> {
        let token = self.janitor.token();
        on_own_thread("image-unpack", move || {
            let _token = token;
            self.unpack(blob)
        })
    }

    /// Inflates and hashes `blob` on one thread while this one writes its files.
    fn unpack(self, blob: impl Read + Send) -> Result<Draft> {
        let scratch = self.janitor.scratch()?;
        make_root(&tree(&scratch))?;
        let budget = self.budget.share();
        let (sender, receiver) = sync_channel(2);
        let unpacked: Result<_> = std::thread::scope(|scope| {
            std::thread::Builder::new()
                .spawn_scoped(scope, || {
                    let sender = sender;
                    if let Err(error) = self.inflate(blob, &budget, &sender) {
                        // The receiver has gone only if it has an error of its own to report.
                        sender.send(Err(io::Error::other(error))).ok();
                    }
                })
                .map_err(no_thread)?;
            let mut tar = Chunks::new(receiver.into_iter());
            let unpacked = unpack::unpack(&mut tar, &scratch, &budget, &self.lender.cancel)?;
            // The diff id covers whatever follows the end marker too.
            while let length @ 1.. = tar.fill_buf()?.len() {
                tar.consume(length);
            }
            Ok(unpacked)
        });
        let unpacked = unpacked.inspect_err(|_| budget.refund())?;
        Ok(Draft { scratch, unpacked, budget, lender: self.lender })
    }

    fn inflate(
        &self,
        blob: impl Read,
        budget: &Budget,
        sender: &SyncSender<io::Result<Bytes>>,
    ) -> Result<()> {
        let blob = Counted::new(blob, |done| self.progress.report(Phase::Unpacking(done)));
        let mut tar = stream::decompress(blob, &self.lender)?;
        let mut diff_id = self.diff_id.verifier();
        loop {
            self.lender.cancel.check()?;
            let mut chunk = Vec::with_capacity(CHUNK);
            if tar.by_ref().take(CHUNK as u64).read_to_end(&mut chunk)? == 0 {
                return diff_id.finish().map_err(|error| error.during("uncompressed content"));
            }
            budget.bytes.spend(chunk.len() as u64)?;
            diff_id.update(&chunk);
            if sender.send(Ok(chunk.into())).is_err() {
                return Ok(());
            }
        }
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

    pub fn tree(&self) -> PathBuf {
        tree(&self.scratch)
    }

    /// Completes the tree from `lowers` (top-most first), measures it and syncs it. Blocks.
    pub fn finish(&self, lowers: &[PathBuf]) -> Result<Survey> {
        let _loan = self.lender.lend(Survey::memory(self.unpacked.hard_links))?;
        let cancel = &self.lender.cancel;
        if self.leans() {
            lean::finish(&self.scratch, lowers, &self.budget, cancel)?;
        }
        let survey = Survey::take(&self.tree(), self.unpacked.contents, cancel)?;
        survey.sync(&self.tree(), cancel)?;
        cancel.check()?;
        Ok(survey)
    }
}

fn tree(scratch: &Scratch) -> PathBuf {
    scratch.path().join("tree")
}

/// Makes the root of a layer, which is 0755 whatever the umask or the archive says.
fn make_root(path: &Path) -> Result<()> {
    fs::create_dir(path)
        .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(0o755)))
        .map_err(|error| Error::storage("create", path, error))
}
