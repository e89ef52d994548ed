//! The two things that Kubernetes puts in WebSocket messages: numbered channels, and SPDY.

use std::future::ready;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Bytes, BytesMut};
use davit_budget::{Budget, Need, Share};
use futures_util::{Sink, SinkExt, Stream, StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_util::codec::{Encoder, FramedRead};
use tokio_util::io::StreamReader;

use crate::wire::{Frame, StreamId, Wire, malformed};
use crate::{limits, spdy};

/// In version 5, the first byte of a message that ends a channel.
const END: u8 = 255;

/// The bytes before the payload of a client's ping.
const PING_HEAD: usize = 6;

/// How a message names its channel and holds its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// A byte, then the data.
    Binary,
    /// As `Binary`, and the client can end a channel.
    BinaryWithEnd,
    /// A character counted from `0`, then the data in base64.
    Base64,
}

impl Encoding {
    /// How many channels have a name.
    pub fn channels(self) -> usize {
        match self {
            Self::Binary => 256,
            Self::BinaryWithEnd => END.into(),
            Self::Base64 => (b'0'..=0x7f).len(),
        }
    }

    fn decode(self, message: &Bytes) -> io::Result<Option<Frame>> {
        Ok(Some(match (self, &message[..]) {
            (_, []) => return Ok(None),
            (Self::BinaryWithEnd, &[END, channel]) => Frame::End(channel.into()),
            (Self::BinaryWithEnd, [END, ..]) => {
                return Err(malformed("a message that ends a channel is not two bytes long"));
            }
            (Self::Base64, [digit, text @ ..]) => {
                let data = BASE64_STANDARD.decode(text).map_err(malformed)?;
                Frame::Data(digit.wrapping_sub(b'0').into(), data.into())
            }
            (_, &[channel, ..]) => Frame::Data(channel.into(), message.slice(1..)),
        }))
    }

    fn encode(self, frame: Frame) -> Option<io::Result<Message>> {
        match frame {
            Frame::Data(channel, data) => Some(self.message(channel, &data)),
            // Go's client gives up after a minute without a pong, and its pings wait behind the
            // input that is held up.
            Frame::Probe => Some(Ok(Message::Pong(Bytes::new()))),
            Frame::Goodbye => {
                let normal = CloseFrame { code: CloseCode::Normal, reason: "".into() };
                Some(Ok(Message::Close(Some(normal))))
            }
            // Channels are never opened, and clients expect them to end only all together.
            Frame::Open(..) | Frame::Accept(_) | Frame::End(_) | Frame::Reset(_) => None,
            Frame::Ping(_) => None,
        }
    }

    fn message(self, channel: StreamId, data: &[u8]) -> io::Result<Message> {
        let channel = u8::try_from(channel).map_err(io::Error::other)?;
        if self != Self::Base64 {
            return Ok(Message::binary([&[channel], data].concat()));
        }
        let mut text = String::from(char::from(channel.saturating_add(b'0')));
        BASE64_STANDARD.encode_string(data, &mut text);
        Ok(Message::text(text))
    }
}

/// Speaks numbered channels on `io`.
pub async fn channels(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    encoding: Encoding,
    memory: &'static Budget,
) -> Wire {
    let (sink, payloads) = messages(io, memory).await;
    Wire {
        incoming: Box::pin(payloads.try_filter_map(move |data| ready(encoding.decode(&data)))),
        outgoing: Box::pin(sink.with_flat_map(move |frame| stream::iter(encoding.encode(frame)))),
    }
}

/// Speaks SPDY inside binary messages on `io`. Frames need not line up with messages.
pub async fn tunnel(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    memory: &'static Budget,
) -> Wire {
    let (sink, payloads) = messages(io, memory).await;
    let mut encoder = spdy::Encoder::default();
    let wrap = move |frame| {
        let mut bytes = BytesMut::new();
        ready(encoder.encode(frame, &mut bytes).map(|()| Message::Binary(bytes.freeze())))
    };
    Wire {
        incoming: Box::pin(FramedRead::new(StreamReader::new(payloads), spdy::Decoder::default())),
        outgoing: Box::pin(sink.with(wrap)),
    }
}

/// Where to send messages, and the payloads of the client's. Pings and the closing handshake are
/// answered as those are read.
async fn messages(
    io: impl AsyncRead + AsyncWrite + Unpin,
    memory: &'static Budget,
) -> (impl Sink<Message, Error = io::Error>, impl Stream<Item = io::Result<Bytes>>) {
    let config = WebSocketConfig::default()
        .read_buffer_size(limits::CHUNK)
        .write_buffer_size(limits::CHUNK)
        .max_write_buffer_size(limits::WEBSOCKET_BACKLOG)
        .max_frame_size(Some(limits::MESSAGE))
        .max_message_size(Some(limits::MESSAGE));
    let unfinished = Arc::new(AtomicUsize::new(0));
    let (input, output) = tokio::io::split(io);
    let input = Metered { input, unfinished: unfinished.clone(), share: memory.seize(0) };
    let io = tokio::io::join(input, output);
    let (sink, messages) =
        WebSocketStream::from_raw_socket(io, Role::Server, Some(config)).await.split();
    let payloads = messages.map_err(io::Error::other).map_ok(move |message| match message {
        Message::Binary(_) | Message::Text(_) => {
            unfinished.store(0, Relaxed);
            message.into_data()
        }
        // A ping may come between the fragments of a message.
        Message::Ping(data) | Message::Pong(data) => {
            unfinished
                .update(Relaxed, Relaxed, |bytes| bytes.saturating_sub(PING_HEAD + data.len()));
            Bytes::new()
        }
        _ => Bytes::new(),
    });
    (sink.sink_map_err(io::Error::other), payloads)
}

/// Counts the memory for a message as that arrives. The library holds each whole, and keeps the
/// buffer of the longest for as long as the session lasts.
struct Metered<R> {
    input: R,
    /// The bytes read since a message last ended.
    unfinished: Arc<AtomicUsize>,
    share: Share,
}

impl<R: AsyncRead + Unpin> AsyncRead for Metered<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        std::task::ready!(Pin::new(&mut self.input).poll_read(cx, buffer))?;
        let read = buffer.filled().len() - before;
        let held = self.unfinished.fetch_add(read, Relaxed) + read;
        // The session's own share covers the usual lengths. A message is copied once as it is decoded.
        let counted = self.share.grow_to(Need::Bulk, 2 * held.saturating_sub(2 * limits::CHUNK));
        Poll::Ready(counted.map_err(|error| {
            tracing::warn!(%error, "cutting a session for the length of its WebSocket message");
            io::Error::other(error)
        }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A client's frame with a zero mask: mostly sound, and mostly on a channel that exists.
    fn frame() -> impl Strategy<Value = Vec<u8>> {
        let first =
            prop_oneof![9 => Just(0x82), 2 => select(&[1, 0x80, 0x81, 0x88, 0x89]), 1 => 0..=255u8];
        let channel = select(&[0, 0, 1, 2, 4, b'0', b'4', END]);
        (first, channel, vec(any::<u8>(), 0..8)).prop_map(|(first, channel, data)| {
            let length = u8::try_from(data.len() + 1).unwrap();
            [&[first, 0x80 | length, 0, 0, 0, 0, channel], &data[..]].concat()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn data_survives_on_every_channel(
            encoding in select(&[Encoding::Binary, Encoding::BinaryWithEnd, Encoding::Base64]),
            channel: prop::sample::Index,
            data: Vec<u8>,
        ) {
            let channel = channel.index(encoding.channels()).try_into().unwrap();
            let frame = Frame::Data(channel, data.into());
            let message = encoding.encode(frame.clone()).unwrap().unwrap();
            prop_assert_eq!(encoding.decode(&message.into_data()).unwrap(), Some(frame));
        }

        #[test]
        fn no_session_outlasts_its_client(choice: u8, frames in vec(frame(), 0..30)) {
            let served = crate::replay::websocket(&[vec![choice], frames.concat()].concat());
            prop_assert!(served.is_ok(), "{served:?}");
        }
    }
}
