//! A thread that does all deleting, so that dropping a lease or a draft never blocks.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Weak;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};

use super::disk::{self, Disk, Slot};
use super::{Shared, Store};
use crate::Digest;
use crate::error::Result;
use crate::lazy::{self, Site};
use crate::work::no_thread;

/// The shortest and the longest pause before chores that failed are tried again.
const PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(60));
/// Deleting does not recurse.
const STACK: usize = 512 << 10;

enum Chore {
    Discard(PathBuf),
    Dismantle(Site),
    DeleteLayer(Slot),
    DeleteBlob(Digest, Weak<Shared>),
    /// Dropped when the chores before it are done.
    Marker(oneshot::Sender<()>),
}

/// Each queued chore and each scratch directory holds one of `busy`'s receivers.
type Token = watch::Receiver<()>;

#[derive(Clone)]
pub(crate) struct Janitor {
    disk: Disk,
    chores: mpsc::Sender<(Chore, Token)>,
    busy: watch::Sender<()>,
}

impl Janitor {
    /// The thread ends after the last clone has been dropped.
    pub(super) fn start(disk: Disk) -> Result<Self> {
        let (chores, queue) = mpsc::channel();
        let janitor = Self { disk: disk.clone(), chores, busy: watch::Sender::new(()) };
        let thread = std::thread::Builder::new().name("image-janitor".into()).stack_size(STACK);
        thread.spawn(move || work(&disk, &queue)).map_err(no_thread)?;
        Ok(janitor)
    }

    /// Makes a directory to work in. Blocks.
    pub fn scratch(&self) -> Result<Scratch> {
        let _token = self.busy.subscribe();
        Ok(Scratch { path: self.disk.make_scratch()?, janitor: self.clone(), _token })
    }

    /// Makes a file to work in. Blocks.
    pub fn scratch_file(&self) -> Result<(Scratch, File)> {
        let (_token, (file, path)) = (self.busy.subscribe(), self.disk.make_scratch_file()?);
        Ok((Scratch { path, janitor: self.clone(), _token }, file))
    }

    /// Keeps [`Self::settle`] waiting for work that has yet to make its scratch directory.
    pub fn token(&self) -> impl Send + use<> {
        self.busy.subscribe()
    }

    pub(super) fn discard(&self, path: PathBuf) {
        self.queue(Chore::Discard(path));
    }

    pub fn dismantle(&self, site: Site) {
        self.queue(Chore::Dismantle(site));
    }

    pub(super) fn delete_layer(&self, slot: Slot) {
        self.queue(Chore::DeleteLayer(slot));
    }

    pub(super) fn delete_blob(&self, digest: Digest, store: Weak<Shared>) {
        self.queue(Chore::DeleteBlob(digest, store));
    }

    /// Waits for the chores queued so far.
    pub(super) async fn catch_up(&self) {
        let (marker, done) = oneshot::channel();
        self.queue(Chore::Marker(marker));
        done.await.ok();
    }

    /// Waits until there are no chores and no scratch directories.
    pub(super) async fn settle(&self) {
        self.busy.closed().await;
    }

    fn queue(&self, chore: Chore) {
        // The thread outlives every sender.
        self.chores.send((chore, self.busy.subscribe())).ok();
    }
}

impl Chore {
    fn run(&self, disk: &Disk) -> Result<()> {
        match self {
            Self::Discard(path) => disk::remove_all(path),
            Self::Dismantle(site) => lazy::dismantle(site),
            Self::DeleteLayer(slot) => disk.remove_layer(*slot),
            Self::DeleteBlob(digest, store) => {
                store.upgrade().map_or(Ok(()), |store| Store(store).delete_blob(digest))
            }
            Self::Marker(_done) => Ok(()),
        }
    }
}

/// What fails, as for lack of descriptors, is tried again at growing intervals.
fn work(disk: &Disk, queue: &Receiver<(Chore, Token)>) {
    let (mut failed, mut pause, mut due) = (Vec::<Chore>::new(), PAUSES.0, Instant::now());
    loop {
        let next = match failed.is_empty() {
            true => queue.recv().map_err(RecvTimeoutError::from),
            false => queue.recv_timeout(due.saturating_duration_since(Instant::now())),
        };
        match next {
            Ok((chore, _token)) => {
                if let Err(error) = chore.run(disk) {
                    tracing::warn!(%error, "space stays in use until this works");
                    failed.push(chore);
                    (pause, due) = (PAUSES.0, Instant::now() + PAUSES.0);
                }
            }
            Err(RecvTimeoutError::Timeout) => {
                failed.retain(|chore| chore.run(disk).is_err());
                pause = PAUSES.1.min(pause * 2);
                due = Instant::now() + pause;
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

/// A directory or a file on the store's file system that is deleted when dropped.
pub(crate) struct Scratch {
    path: PathBuf,
    janitor: Janitor,
    _token: Token,
}

impl Scratch {
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.janitor.discard(std::mem::take(&mut self.path));
    }
}
