//! Memory that is counted before it is used. Whoever finds no room is refused and never waits, so
//! holders cannot deadlock, and one that stalls holds up nobody.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

/// An amount of memory that many draw on.
#[derive(Debug)]
pub struct Budget {
    /// What it is for, and how an operator raises it.
    name: &'static str,
    size: AtomicUsize,
    used: AtomicUsize,
}

/// For a program that sets no limit.
pub static UNLIMITED: Budget = Budget::new("anything", usize::MAX);

/// What memory is wanted for. Each may fill so many sixteenths of a budget, and leaves the rest to
/// those after it: no flood of output keeps a pod from starting, and no load keeps one from stopping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Data that a container or a client pours in.
    Bulk = 11,
    /// An exec, an attach or a forwarded connection.
    Stream = 12,
    /// A call that starts something.
    Work = 13,
    /// A long answer.
    List = 15,
    /// All else.
    Essential = 16,
}

/// A budget had no room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no room for {bytes} bytes within the limit of {} MiB for {name}", size >> 20)]
pub struct Exhausted {
    name: &'static str,
    size: usize,
    bytes: usize,
}

/// Part of a budget, which is given back when it is dropped.
#[derive(Debug)]
pub struct Share {
    budget: &'static Budget,
    bytes: usize,
}

impl Budget {
    /// `name` completes "the limit of 1 MiB for".
    pub const fn new(name: &'static str, size: usize) -> Self {
        Self { name, size: AtomicUsize::new(size), used: AtomicUsize::new(0) }
    }

    /// Those who hold more than fits now keep it.
    pub fn set_size(&self, size: usize) {
        self.size.store(size, Relaxed);
    }

    /// The bytes that are taken.
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Takes a share, if there is room for that need.
    pub fn take(&'static self, need: Need, bytes: usize) -> Result<Share, Exhausted> {
        let mut share = self.seize(0);
        share.grow_to(need, bytes).map(|()| share)
    }

    /// Takes a share for what exists already, room or not.
    pub fn seize(&'static self, bytes: usize) -> Share {
        self.used.fetch_add(bytes, Relaxed);
        Share { budget: self, bytes }
    }
}

impl Share {
    /// Makes it at least so large. After a failure it is as it was.
    pub fn grow_to(&mut self, need: Need, bytes: usize) -> Result<(), Exhausted> {
        let Some(more @ 1..) = bytes.checked_sub(self.bytes) else { return Ok(()) };
        let (name, size) = (self.budget.name, self.budget.size.load(Relaxed));
        let fits =
            |used: usize| used.checked_add(more).filter(|sum| *sum <= size / 16 * need as usize);
        let taken = self.budget.used.try_update(Relaxed, Relaxed, fits);
        taken.map(|_| self.bytes = bytes).map_err(|_| Exhausted { name, size, bytes })
    }

    /// Makes it last for as long as any part of `data` does.
    pub fn tie_to(self, data: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        Bytes::from_owner(Tied { data, _share: self })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}

struct Tied<T> {
    data: T,
    _share: Share,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Tied<T> {
    fn as_ref(&self) -> &[u8] {
        self.data.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lesser_need_leaves_room_for_a_greater_and_all_is_given_back() {
        static BUDGET: Budget = Budget::new("tests", 16 << 20);
        let mut bulk = BUDGET.take(Need::Bulk, 11 << 20).unwrap();
        let refusal = bulk.grow_to(Need::Bulk, 12 << 20).unwrap_err().to_string();
        assert_eq!(refusal, "no room for 12582912 bytes within the limit of 16 MiB for tests");
        let part = BUDGET.take(Need::Essential, 5 << 20).unwrap().tie_to(vec![1, 2]).slice(1..);
        assert!(BUDGET.take(Need::Essential, 1).is_err());
        drop(bulk);
        assert_eq!(BUDGET.used(), 5 << 20);
        drop(part);
        assert_eq!(BUDGET.used(), 0);
    }
}
