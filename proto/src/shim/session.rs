//! The framing of sessions: messages behind their length, with descriptors alongside.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use davit_linux::socket;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use super::session_event::Event;
use super::{SessionEvent, Streams};

/// The longest message. An exec carries its command and environment.
pub const MAX_MESSAGE: usize = 16 << 20;

/// The client's ends of a process's streams.
#[derive(Debug, Default)]
pub struct Descriptors {
    /// For writing.
    pub stdin: Option<OwnedFd>,
    /// For reading.
    pub stdout: Option<OwnedFd>,
    /// For reading.
    pub stderr: Option<OwnedFd>,
    /// The terminal's master, for resizing.
    pub terminal: Option<OwnedFd>,
}

impl Descriptors {
    /// Matches what came with an `opened` event to its streams.
    pub fn received(streams: Streams, fds: Vec<OwnedFd>) -> io::Result<Self> {
        let sent = [streams.stdin, streams.stdout, streams.stderr, streams.terminal];
        let (expected, came) = (sent.iter().filter(|sent| **sent).count(), fds.len());
        if came != expected {
            return Err(io::Error::other(format!(
                "{came} descriptors came for {expected} streams"
            )));
        }
        let mut fds = fds.into_iter();
        let [stdin, stdout, stderr, terminal] =
            sent.map(|sent| if sent { fds.next() } else { None });
        Ok(Self { stdin, stdout, stderr, terminal })
    }

    /// Sends copies of them in an `opened` event.
    pub async fn send(&self, stream: &mut UnixStream) -> io::Result<()> {
        let all = [&self.stdin, &self.stdout, &self.stderr, &self.terminal];
        let [stdin, stdout, stderr, terminal] = all.map(Option::is_some);
        let event = SessionEvent::from(Event::Opened(Streams { stdin, stdout, stderr, terminal }));
        let fds: Vec<_> = all.into_iter().flatten().map(AsFd::as_fd).collect();
        send_with(stream, &event, &fds).await
    }
}

impl From<Event> for SessionEvent {
    fn from(event: Event) -> Self {
        Self { event: Some(event), warnings: Vec::new() }
    }
}

/// Sends one message.
pub async fn send(stream: &mut UnixStream, message: &impl Message) -> io::Result<()> {
    send_with(stream, message, &[]).await
}

/// Sends one message, and descriptors with it.
pub async fn send_with(
    stream: &mut UnixStream,
    message: &impl Message,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut frame =
        u32::try_from(message.encoded_len()).map_err(io::Error::other)?.to_be_bytes().to_vec();
    message.encode(&mut frame)?;
    let sent = stream.async_io(Interest::WRITABLE, || socket::send(&*stream, &frame, fds)).await?;
    stream.write_all(&frame[sent..]).await
}

/// Receives one message, and the descriptors that came with it.
pub async fn receive<M: Message + Default>(
    stream: &mut UnixStream,
) -> io::Result<(M, Vec<OwnedFd>)> {
    let mut header = [0; 4];
    let (received, fds) =
        stream.async_io(Interest::READABLE, || socket::receive(&*stream, &mut header)).await?;
    stream.read_exact(&mut header[received..]).await?;
    let length = u32::from_be_bytes(header) as usize;
    if length > MAX_MESSAGE {
        return Err(io::Error::other(format!(
            "a message of {length} bytes is over the limit of {MAX_MESSAGE}"
        )));
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await?;
    Ok((M::decode(body.as_slice())?, fds))
}
