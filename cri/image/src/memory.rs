//! The 203 MiB that all work on a store's images shares. Work that would take more waits its turn.
//!
//! | Share | MiB | Held |
//! |---|---|---|
//! | 1. A place for each of 12 imports, and one for judging stored images | 14 | From its first request to its end |
//! | 2. Large documents and archives' indexes | 24 | From the first that it meets to its end |
//! | 3. A place for each of 7 layers | 35 | While it is unpacked, and while it is finished |
//! | 4. Loans: zstd windows, parsing, lists of hard links | 130 | While they are in use |
//!
//! They are taken in this order, and no more than one of each. The holder of a layer's place or of
//! a loan never waits for another layer, so there is no deadlock. A save or a push takes an
//! import's place, but none of those for unpacking, which a slow reader therefore cannot hold up.
//! A large layer also takes places that nobody waits for, to download ahead. It never waits for one.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};

use crate::error::{ErrorKind, Result};
use crate::json::Size;
use crate::limits::{self, Limit};
use crate::turns::{Turn, Turns};
use crate::work::{Cancel, on_own_thread};

const MIB: u64 = 1 << 20;
const DOCUMENTS: u64 = 24 * MIB;
const LOANS: u64 = 130 * MIB;
/// An import's place has room for a document of this size.
const SMALL_DOCUMENT: u64 = 128 << 10;
/// A place has room for this much, for a moment, without a loan.
const TRIFLE: u64 = MIB;

#[derive(Clone)]
pub(crate) struct Memory {
    imports: Places,
    uses: Places,
    documents: Pool,
    layers: Places,
    loans: Pool,
    parsers: Pool,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            imports: Places::new(12, 9),
            uses: Places::new(1, 1),
            documents: Pool::new(DOCUMENTS),
            layers: Places::new(7, 5),
            loans: Pool::new(LOANS),
            parsers: Pool::new(1),
        }
    }
}

impl Memory {
    pub async fn admit_import(&self, source: &str) -> Room {
        let _place = self.imports.take(source).await;
        Room { memory: self.clone(), _place, documents: OnceCell::new() }
    }

    /// For judging a stored image. A container's creation must not wait for pulls to end, so this
    /// place has its own room for an image's signatures, both as text and parsed.
    pub async fn admit_use(&self) -> Room {
        let documents = OnceCell::new_with(Some(None));
        Room { memory: self.clone(), _place: self.uses.take("").await, documents }
    }

    pub async fn admit_layer(&self, source: &str) -> Place {
        self.layers.take(source).await
    }

    pub fn spare_layer_place(&self, source: &str) -> Option<Place> {
        tokio::task::unconstrained(self.layers.take(source)).now_or_never()
    }

    pub async fn lend(&self, bytes: u64) -> Loan {
        self.loans.take(if bytes > TRIFLE { bytes } else { 0 }).await
    }

    /// A tree of JSON is many small blocks, which each of the allocator's arenas keeps for a while
    /// after they are freed. So there is only one large tree at a time.
    pub async fn lend_for_parsing(&self, bytes: u64) -> [Loan; 2] {
        [self.parsers.take((bytes > TRIFLE).into()).await, self.lend(bytes).await]
    }

    pub fn lender(&self, cancel: &Cancel) -> Lender {
        Lender { memory: self.clone(), runtime: Handle::current(), cancel: cancel.clone() }
    }
}

/// One pull's or load's share.
pub(crate) struct Room {
    memory: Memory,
    _place: Place,
    documents: OnceCell<Loan>,
}

impl Room {
    /// Reads a document that is said to have `size` bytes. If it proves large, it is read again
    /// once there is room.
    pub async fn read<F: Future<Output = Result<Vec<u8>>>>(
        &self,
        size: u64,
        limit: Limit,
        read: impl Fn(Limit) -> F,
    ) -> Result<Vec<u8>> {
        if size <= SMALL_DOCUMENT && !self.documents.initialized() {
            match read(limit.lowered_to(SMALL_DOCUMENT)).await {
                Err(e) if e.kind() == ErrorKind::LimitExceeded && !e.is_of_endpoint() => {}
                result => return result,
            }
        }
        self.make_for(u64::MAX).await;
        read(limit).await
    }

    /// Waits until there is room for a document of this size.
    pub async fn make_for(&self, size: u64) {
        if size > SMALL_DOCUMENT {
            self.documents.get_or_init(|| self.memory.documents.take(DOCUMENTS / 2)).await;
        }
    }

    /// Makes room for an archive's index and table of contents, beside any document.
    pub async fn enlarge_for_archive(&self) {
        self.documents.get_or_init(|| self.memory.documents.take(DOCUMENTS)).await;
    }

    /// Runs `parse` once there is memory for it. What that returns must be small.
    pub async fn parse<T: Send + 'static>(
        &self,
        text: impl Into<Bytes>,
        parse: fn(&[u8]) -> Result<T>,
    ) -> Result<T> {
        let text = text.into();
        let size = Size::of(&text);
        size.check(limits::JSON_VALUES)?;
        if size.memory() <= TRIFLE {
            return parse(&text);
        }
        let loan = self.memory.lend_for_parsing(size.memory()).await;
        on_own_thread("image-parse", move || {
            let _loan = loan;
            parse(&text)
        })
        .await
    }
}

/// Lends to work on a thread of its own.
#[derive(Clone)]
pub(crate) struct Lender {
    memory: Memory,
    runtime: Handle,
    pub cancel: Cancel,
}

impl Lender {
    /// Blocks until the memory is free, or the work is cancelled.
    pub fn lend(&self, bytes: u64) -> Result<Loan> {
        self.runtime.block_on(async {
            tokio::select! {
                loan = self.memory.lend(bytes) => Ok(loan),
                error = self.cancel.raised() => Err(error),
            }
        })
    }
}

pub(crate) type Loan = Option<OwnedSemaphorePermit>;

/// Bytes, first come first served.
#[derive(Clone)]
struct Pool(Arc<Semaphore>, u64);

impl Pool {
    fn new(bytes: u64) -> Self {
        Self(Arc::new(Semaphore::new(bytes.try_into().unwrap_or(0))), bytes)
    }

    async fn take(&self, bytes: u64) -> Loan {
        let bytes = u32::try_from(bytes.min(self.1)).ok().filter(|bytes| *bytes > 0)?;
        self.0.clone().acquire_many_owned(bytes).await.ok()
    }
}

/// One source cannot have them all, so that a slow registry leaves some to the others.
#[derive(Clone)]
struct Places {
    all: Pool,
    of_source: Turns<String>,
}

pub(crate) struct Place {
    _of_all: Loan,
    _of_source: Turn<String>,
}

impl Places {
    fn new(all: u64, of_one_source: usize) -> Self {
        Self { all: Pool::new(all), of_source: Turns::new(of_one_source) }
    }

    async fn take(&self, source: &str) -> Place {
        let _of_source = self.of_source.take(source.into()).await;
        Place { _of_all: self.all.take(1).await, _of_source }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::work::CancelOnDrop;

    #[test]
    fn one_source_leaves_places_to_the_others() {
        let memory = Memory::default();
        let all_of = |source| -> Vec<_> {
            std::iter::from_fn(|| memory.admit_layer(source).now_or_never()).collect()
        };
        let (slow, other) = (all_of("slow"), all_of("other"));
        assert_eq!((slow.len(), other.len(), all_of("third").len()), (5, 2, 0));
        drop(slow);
        assert_eq!(all_of("slow").len(), 5);
    }

    #[tokio::test]
    async fn a_load_does_not_hold_up_the_judging_of_a_stored_image() {
        let memory = Memory::default();
        let load = memory.admit_import("archive").await;
        load.enlarge_for_archive().await;
        assert!(memory.admit_use().await.make_for(MIB).now_or_never().is_some());
    }

    #[tokio::test]
    async fn waiting_for_a_loan_ends_with_the_work() {
        let (memory, cancel) = (Memory::default(), CancelOnDrop::default());
        let (_all, lender) = (memory.lend(LOANS).await, memory.lender(&cancel.0));
        let waiting = on_own_thread("test", move || lender.lend(2 * MIB));
        drop(cancel);
        assert_eq!(waiting.await.unwrap_err().to_string(), "cancelled");
    }
}
