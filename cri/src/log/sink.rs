//! Standard error, which stalls when journald does. A thread of its own writes to it, so that a
//! stall costs lines and holds up no call.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::counts::COUNTS;
use crate::task::lock;

/// Bytes of lines that may wait. Any more are dropped.
const BACKLOG: usize = 1 << 20;

/// Whoever logs a line waits until it is written, so that it survives a crash. No wait is longer
/// than this, and all waits together take no more than one part of the time in [`SHARE`].
const PATIENCE: Duration = Duration::from_millis(500);
const SHARE: u32 = 20;

pub struct Sink {
    state: Mutex<State>,
    queued: Condvar,
    written: Condvar,
}

struct State {
    /// Each with the number of lines that were dropped after it.
    lines: VecDeque<(String, u64)>,
    bytes: usize,
    written: u64,
    /// When the waits so far will have been made up for.
    rested_at: Option<Instant>,
}

impl Sink {
    pub const fn new() -> Self {
        let state = State { lines: VecDeque::new(), bytes: 0, written: 0, rested_at: None };
        Self { state: Mutex::new(state), queued: Condvar::new(), written: Condvar::new() }
    }

    pub fn send(&self, line: String) {
        let (mut state, began) = (lock(&self.state), Instant::now());
        if state.bytes + line.len() > BACKLOG
            && let Some((_, dropped)) = state.lines.back_mut()
        {
            *dropped += 1;
            return lock(&COUNTS).dropped_log_lines += 1;
        }
        state.bytes += line.len();
        state.lines.push_back((line, 0));
        self.queued.notify_one();

        let own = state.written + state.lines.len() as u64;
        let rested_at = |state: &State| state.rested_at.unwrap_or(began).max(began);
        let patience = PATIENCE.saturating_sub((rested_at(&state) - began) / SHARE);
        let waited = self.written.wait_timeout_while(state, patience, |state| state.written < own);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.rested_at = Some(rested_at(&state) + began.elapsed().min(patience) * SHARE);
    }

    /// The writing thread. `gap` makes the line that stands for those that were dropped.
    pub fn drain(&self, gap: impl Fn(u64) -> String) -> ! {
        let write = |line: &str| {
            let lost = std::io::stderr().write_all(line.as_bytes()).is_err();
            lock(&COUNTS).dropped_log_lines += u64::from(lost);
        };
        loop {
            let waited = self.queued.wait_while(lock(&self.state), |state| state.lines.is_empty());
            // Its place stays in the queue until it is written.
            let line =
                std::mem::take(&mut waited.unwrap_or_else(PoisonError::into_inner).lines[0].0);
            write(&line);
            let mut state = lock(&self.state);
            let dropped = state.lines.pop_front().map_or(0, |(_, dropped)| dropped);
            (state.bytes, state.written) = (state.bytes - line.len(), state.written + 1);
            drop(state);
            self.written.notify_all();
            if dropped > 0 {
                write(&gap(dropped));
            }
        }
    }
}
