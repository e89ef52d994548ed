//! A container's output, on its way to the log and to attached clients.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use tokio::net::unix::pipe;
use tokio::sync::broadcast;
use tokio::time::{sleep, timeout};

use crate::lock;
use crate::log::{Log, Stream, Writer};

/// The most that is read at once, which is all that a pipe holds.
const CHUNK: usize = 64 << 10;

/// How many reads a client may fall behind, beyond what its pipe holds: at most 16 MiB, shared
/// by all of a container's clients.
const BACKLOG: usize = 256;

/// How long output may go on once a container's processes have been killed. Only a pipe that was
/// handed to some other process stays open so long.
const DRAIN: Duration = Duration::from_secs(2);

/// How long an exit waits for the log to take the rest of the output.
struct Patience {
    in_all: Duration,
    without_progress: Duration,
}

const USUALLY: Patience =
    Patience { in_all: Duration::from_secs(60), without_progress: Duration::from_secs(10) };

/// With [`LAST_WORDS`], this must stay within the 10 s that the daemon then waits for an exit.
const AFTER_SIGKILL: Patience =
    Patience { in_all: Duration::from_secs(5), without_progress: Duration::from_secs(1) };

/// How long the log then gets for the end of each stream, which may say why the container died.
const LAST_WORDS: Duration = Duration::from_secs(2);

pub type Chunk = (Stream, Arc<[u8]>);

#[derive(Default)]
pub struct Output {
    log: Log,
    /// Made at the first attach. Sending never waits, so no client can hold up the log.
    clients: Option<broadcast::Sender<Chunk>>,
    ended: bool,
}

impl Output {
    pub fn new(log: Log) -> Self {
        Self { log, clients: None, ended: false }
    }

    pub fn writer(&self) -> Option<Writer> {
        self.log.writer.clone()
    }

    /// All output from now on, or `None` if it has ended.
    pub fn subscribe(&mut self) -> Option<broadcast::Receiver<Chunk>> {
        (!self.ended).then(|| {
            self.clients.get_or_insert_with(|| broadcast::Sender::new(BACKLOG)).subscribe()
        })
    }

    /// Flushes unfinished lines, and lets the clients go.
    fn end(&mut self) {
        self.log.finish(Stream::Stdout);
        self.log.finish(Stream::Stderr);
        (self.clients, self.ended) = (None, true);
    }

    fn write(&mut self, stream: Stream, bytes: &[u8]) {
        self.log.write(stream, bytes);
        if let Some(clients) = self.clients.as_ref().filter(|clients| clients.receiver_count() > 0)
        {
            let _ = clients.send((stream, bytes.into()));
        }
    }
}

/// A process's standard output and error.
pub struct Sources([Option<Source>; 2]);

struct Source {
    pipe: pipe::Receiver,
    /// Once it is cut off: how much more may be read.
    left: Option<usize>,
}

impl Sources {
    pub fn new(streams: [Option<OwnedFd>; 2]) -> io::Result<Self> {
        let [stdout, stderr] = streams.map(|stream| stream.map(Source::new).transpose());
        Ok(Self([stdout?, stderr?]))
    }

    /// Copies both until they end. It can be dropped and called again, and loses nothing.
    pub async fn copy(&mut self, output: &Mutex<Output>) {
        let [stdout, stderr] = &mut self.0;
        tokio::join!(pump(stdout, Stream::Stdout, output), pump(stderr, Stream::Stderr, output));
    }

    /// After the exit: puts what is left in the log, or counts it as dropped, and closes the log.
    /// Returns a warning if the log was too slow. `killed` resolves once SIGKILL has been asked for.
    pub async fn drain(mut self, output: &Mutex<Output>, killed: impl Future) -> Option<String> {
        let Some(writer) = lock(output).writer() else {
            self.copy_the_rest(output).await;
            return None;
        };
        tokio::select! {
            biased;
            () = async { self.copy_the_rest(output).await; writer.is_flushed().await } => {
                writer.close();
                return None;
            }
            () = USUALLY.runs_out(&writer) => {}
            () = async { killed.await; AFTER_SIGKILL.runs_out(&writer).await } => {}
        }
        let before = writer.dropped();
        writer.shed();
        self.cut_off();
        self.copy_the_rest(output).await;
        let _ = timeout(LAST_WORDS, writer.is_flushed()).await;
        writer.close();
        let (path, lost) = (writer.path().display(), writer.dropped() - before);
        (lost > 0).then(|| format!("the log {path} was too slow for the last {lost} bytes"))
    }

    async fn copy_the_rest(&mut self, output: &Mutex<Output>) {
        while timeout(DRAIN, self.copy(output)).await.is_err() {
            self.cut_off();
        }
        lock(output).end();
    }

    /// Makes each end with what it holds now.
    fn cut_off(&mut self) {
        // A terminal holds up to this much more than it admits to.
        const UNREPORTED: usize = 128 << 10;
        for Source { pipe, left } in self.0.iter_mut().flatten() {
            let held = rustix::io::ioctl_fionread(&*pipe).unwrap_or(0);
            left.get_or_insert(usize::try_from(held).unwrap_or(0) + UNREPORTED);
        }
    }
}

impl Patience {
    async fn runs_out(&self, writer: &Writer) {
        tokio::select! {
            () = sleep(self.in_all) => {}
            () = writer.stalls_for(self.without_progress) => {}
        }
    }
}

impl Source {
    fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        // Unchecked, as it may be a terminal.
        Ok(Self { pipe: pipe::Receiver::from_owned_fd_unchecked(fd)?, left: None })
    }
}

/// Copies one stream until it ends, and closes it. A terminal ends with an error rather than an
/// empty read.
async fn pump(source: &mut Option<Source>, stream: Stream, output: &Mutex<Output>) {
    let writer = lock(output).writer();
    while let Some(Source { pipe, left }) = source {
        if let Some(writer) = &writer {
            writer.has_room().await;
        }
        // The buffer lives only for one read, so an idle container holds none.
        let copy = || {
            let mut buffer = Vec::with_capacity(CHUNK);
            let length = rustix::io::read(&*pipe, spare_capacity(&mut buffer))?;
            lock(output).write(stream, &buffer);
            Ok(length)
        };
        let goes_on = match left {
            None => match pipe.readable().await.and_then(|()| pipe.try_io(copy)) {
                Ok(length) => length > 0,
                Err(error) => error.kind() == io::ErrorKind::WouldBlock,
            },
            Some(left) => copy().is_ok_and(|length| {
                *left = left.saturating_sub(length);
                length > 0 && *left > 0
            }),
        };
        if !goes_on {
            *source = None;
            return;
        }
        tokio::task::yield_now().await;
    }
}
