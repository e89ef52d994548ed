//! The daemon's memory budget. The OOM killer spares the daemon, so pods would pay for any excess.
//! `docs/reliability.md` adds the parts up; those for images are `davit_image`'s.

use std::time::Duration;

use davit_budget::Budget;
pub use davit_budget::{Exhausted, Need, Share};
use tokio::sync::Notify;

/// What is kept about pods and containers until they are removed.
pub static RECORDS: Budget = Budget::new("pods and containers (record_memory_mib)", 0);

/// Connections, requests, replies, ExecSync's output and streams.
pub static CLIENTS: Budget = Budget::new("calls and streams (client_memory_mib)", 0);

/// What is small enough to be had for a call's own need. Anything larger is [`Need::Bulk`].
pub const MODEST: usize = 256 << 10;

static USED: Notify = Notify::const_new();

/// Has [`give_back`] look for freed memory soon.
pub fn note_use() {
    USED.notify_one();
}

/// Returns freed memory to the kernel, at most every few seconds. It rests while no call comes.
pub async fn give_back() {
    loop {
        USED.notified().await;
        tokio::time::sleep(Duration::from_secs(3)).await;
        davit_linux::heap::trim();
    }
}
