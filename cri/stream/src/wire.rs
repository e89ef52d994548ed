//! The frames that sessions exchange, whatever carries them. They are SPDY's; WebSocket channels
//! use a subset.

use std::io;
use std::pin::Pin;

use bytes::Bytes;
use futures_util::Sink;
use futures_util::stream::BoxStream;

/// A SPDY stream or a WebSocket channel.
pub type StreamId = u32;

/// One frame, or one piece of a long data frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// Opens a stream.
    Open(StreamId, Headers),
    /// Answers `Open`.
    Accept(StreamId),
    Data(StreamId, Bytes),
    /// The sender has no more data for the stream, but still reads it.
    End(StreamId),
    /// Refuses a stream, or abandons both its directions.
    Reset(StreamId),
    Ping(u32),
    /// Means nothing and needs no answer, but cannot be written to a peer that has gone.
    Probe,
    /// The last frame of a connection.
    Goodbye,
}

/// The headers of a stream that Kubernetes gives a meaning.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Headers {
    pub role: Option<Role>,
    pub port: Option<u16>,
    /// Pairs the two streams of a forwarded connection.
    pub request: Option<String>,
}

/// What a stream carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Stdin,
    Stdout,
    Stderr,
    Error,
    Resize,
    Data,
}

impl Role {
    pub const ALL: [Self; 6] =
        [Self::Stdin, Self::Stdout, Self::Stderr, Self::Error, Self::Resize, Self::Data];

    /// The value of the `streamtype` header.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stdin => "stdin",
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
            Self::Error => "error",
            Self::Resize => "resize",
            Self::Data => "data",
        }
    }
}

pub type Incoming = BoxStream<'static, io::Result<Frame>>;
pub type Outgoing = Pin<Box<dyn Sink<Frame, Error = io::Error> + Send>>;

/// Both directions of an upgraded connection.
pub struct Wire {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
}

/// The error for input that breaks the protocol.
pub fn malformed(what: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}
