//! ExecSync: a command whose output is kept until it ends.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use davit_proto::shim::Exec;
use davit_stream::Streams;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::{Instant, timeout, timeout_at};

use super::Task;
use super::session::{End, join};
use crate::fault::fault;
use crate::memory::{CLIENTS, Exhausted, MODEST, Need, Share};
use crate::task::lock;

/// How much of ExecSync's two streams together is kept. The reply must fit in 16 MiB.
const MAX_SYNC_OUTPUT: usize = (16 << 20) - 1024;

/// How long a command that timed out gets to die.
const KILL_PATIENCE: Duration = Duration::from_secs(2);

/// What a command that ran to its end has left.
pub struct Finished {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub exit_code: i32,
    /// The memory of the two streams.
    pub share: Share,
}

impl Task {
    /// Runs a command to its end. A timeout, or a caller that leaves, kills its process group.
    pub async fn exec_sync(
        &self,
        command: Vec<String>,
        limit: Option<Duration>,
    ) -> Result<Finished> {
        // Before the clock starts, or an upgrade could fail a probe.
        self.sandbox.offer_runtime().await;
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        let (process, share) = self.exec_process(command, Default::default(), false, None).await?;
        let exec = Exec { process, kill_on_hangup: true, spare_children: true };
        let streams = Streams { stdout: true, stderr: true, stdin: false, tty: false };
        let connection = self.request_session(streams, Some(exec)).await?;
        drop(share);
        let hangup = connection.as_fd().try_clone_to_owned()?;

        let has_exited = AtomicBool::new(false);
        let mut collecting = std::pin::pin!(async {
            let process = join(connection, None, End::SoonAfterExit).await?;
            let kept = Kept(Mutex::new((CLIENTS.seize(0), 0)));
            let exit = async {
                let exit = process.exit.await;
                has_exited.store(true, Ordering::Relaxed);
                Ok(exit)
            };
            let (stdout, stderr, exit) =
                tokio::try_join!(kept.read(process.stdout), kept.read(process.stderr), exit)?;
            let (share, _) = kept.0.into_inner().unwrap_or_else(PoisonError::into_inner);
            let exit_code = exit.map_err(|message| anyhow!(message))?;
            Ok(fit(Finished { stdout, stderr, exit_code, share }))
        });
        let Some(deadline) = deadline else { return collecting.await };
        if let Ok(result) = timeout_at(deadline, &mut collecting).await {
            return result;
        }
        // It was in time, and only a child of it still holds the output.
        if has_exited.load(Ordering::Relaxed) {
            return collecting.await;
        }
        rustix::net::shutdown(hangup, rustix::net::Shutdown::Write)?;
        let _ = timeout(KILL_PATIENCE, collecting).await;
        Err(fault!(DeadlineExceeded, "the command timed out after {:?}", limit.unwrap_or_default()))
    }
}

/// The memory of both streams, and how much they have kept.
struct Kept(Mutex<(Share, usize)>);

impl Kept {
    /// Reads a stream to its end, so that the command is never blocked, and keeps the start of it.
    async fn read(&self, stream: Option<Box<dyn AsyncRead + Send + Unpin>>) -> Result<Vec<u8>> {
        let (Some(mut stream), mut kept) = (stream, Vec::new()) else { return Ok(Vec::new()) };
        while kept.len() < MAX_SYNC_OUTPUT {
            let step = kept.len().clamp(1 << 10, 1 << 20).min(MAX_SYNC_OUTPUT - kept.len());
            self.add(step).context("keep the command's output")?;
            kept.reserve_exact(step);
            if (&mut stream).take(step as u64).read_to_end(&mut kept).await? < step {
                return Ok(kept);
            }
        }
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
        Ok(kept)
    }

    fn add(&self, bytes: usize) -> Result<(), Exhausted> {
        let (share, total) = &mut *lock(&self.0);
        *total += bytes;
        share.grow_to(if *total > MODEST { Need::Bulk } else { Need::Work }, *total)
    }
}

/// Cuts the streams until both fit. Neither loses anything of its half.
fn fit(mut reply: Finished) -> Finished {
    reply.stdout.truncate(MAX_SYNC_OUTPUT - reply.stderr.len().min(MAX_SYNC_OUTPUT / 2));
    reply.stderr.truncate(MAX_SYNC_OUTPUT - reply.stdout.len());
    reply
}
