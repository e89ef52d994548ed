//! A container's output, on its way to the log and to attached clients.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::buffer::spare_capacity;
use tokio::net::unix::pipe;
use tokio::sync::broadcast;

use crate::lock;
use crate::log::{Log, Stream};

/// The most that is read at once, which is all that a pipe holds.
const CHUNK: usize = 64 << 10;

/// How many reads a client may fall behind, beyond what its pipe holds: at most 16 MiB, shared
/// by all of a container's clients.
const BACKLOG: usize = 256;

pub type Chunk = (Stream, Arc<[u8]>);

pub struct Output {
    pub log: Log,
    /// Made at the first attach. Sending never waits, so no client can hold up the log.
    clients: Option<broadcast::Sender<Chunk>>,
    ended: bool,
}

impl Output {
    pub fn new(log: Log) -> Self {
        Self { log, clients: None, ended: false }
    }

    /// All output from now on, or `None` if it has ended.
    pub fn subscribe(&mut self) -> Option<broadcast::Receiver<Chunk>> {
        (!self.ended).then(|| {
            self.clients.get_or_insert_with(|| broadcast::Sender::new(BACKLOG)).subscribe()
        })
    }

    /// Flushes unfinished lines, and lets the clients go.
    pub fn end(&mut self) {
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

/// Copies one stream until it ends. A terminal ends with an error rather than an empty read.
pub async fn pump(
    source: Option<OwnedFd>,
    stream: Stream,
    output: &Mutex<Output>,
) -> io::Result<()> {
    let Some(source) = source else { return Ok(()) };
    rustix::io::ioctl_fionbio(&source, true)?;
    // Unchecked, as it may be a terminal.
    let source = pipe::Receiver::from_owned_fd_unchecked(source)?;
    // The buffer lives only for one read, so an idle container holds none.
    let copy = || {
        let mut buffer = Vec::with_capacity(CHUNK);
        let length = rustix::io::read(&source, spare_capacity(&mut buffer))?;
        lock(output).write(stream, &buffer);
        Ok(length)
    };
    loop {
        source.readable().await?;
        match source.try_io(copy) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => tokio::task::yield_now().await,
        }
    }
}
