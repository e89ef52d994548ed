//! SPDY/3.1 framing, as far as Kubernetes uses it.
//!
//! There is no flow control: Go's implementation never sends WINDOW_UPDATE, so honouring the
//! window would hang every transfer at 64 KiB. TCP provides the back-pressure.

mod headers;
#[cfg(test)]
mod tests;

use std::io;

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::codec::{self, FramedRead, FramedWrite};

use crate::limits;
use crate::wire::{Frame, Headers, StreamId, Wire, malformed};

const HEAD: usize = 8;
const CONTROL: u32 = 1 << 31;
const VERSION: u32 = 3;
const FIN: u32 = 1 << 24;
const LENGTH: u32 = FIN - 1;

const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const SETTINGS: u16 = 4;
const PING: u16 = 6;
const GOAWAY: u16 = 7;
const HEADERS: u16 = 8;

/// The status that RST_STREAM carries.
const CANCEL: u32 = 5;

/// Speaks SPDY on `io`.
pub fn wire(io: impl AsyncRead + AsyncWrite + Send + 'static) -> Wire {
    let (reader, writer) = tokio::io::split(io);
    Wire {
        incoming: Box::pin(FramedRead::new(reader, Decoder::default())),
        outgoing: Box::pin(FramedWrite::new(writer, Encoder::default())),
    }
}

/// Turns bytes into frames. A data frame, which can be 16 MiB long, is passed on as it arrives.
#[derive(Default)]
pub struct Decoder {
    inflater: headers::Inflater,
    /// The stream of the current frame.
    stream: StreamId,
    /// How much of the current frame's data is still to come.
    remaining: usize,
    /// Whether the current frame ends its stream.
    ends: bool,
}

impl codec::Decoder for Decoder {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Frame>> {
        let frame = self.next(input)?;
        if frame.is_none() && input.capacity() < limits::CHUNK / 2 {
            input.reserve(limits::CHUNK);
        }
        Ok(frame)
    }
}

impl Decoder {
    fn next(&mut self, input: &mut BytesMut) -> io::Result<Option<Frame>> {
        loop {
            if self.remaining > 0 {
                let piece = input.split_to(self.remaining.min(input.len())).freeze();
                self.remaining -= piece.len();
                return Ok((!piece.is_empty()).then_some(Frame::Data(self.stream, piece)));
            }
            if std::mem::take(&mut self.ends) {
                return Ok(Some(Frame::End(self.stream)));
            }
            let Some(mut head) = input.get(..HEAD) else { return Ok(None) };
            let (first, second) = (head.get_u32(), head.get_u32());
            let (length, fin) = ((second & LENGTH) as usize, second & FIN != 0);
            if first & CONTROL == 0 {
                (self.stream, self.remaining, self.ends) = (stream_id(first)?, length, fin);
                input.advance(HEAD);
                continue;
            }
            if (first & !CONTROL) >> 16 != VERSION {
                return Err(malformed("a control frame is not of SPDY version 3"));
            }
            if length > limits::CONTROL_FRAME {
                return Err(malformed(format!("a control frame has {length} bytes")));
            }
            let Some(body) = input.get(HEAD..HEAD + length) else { return Ok(None) };
            let frame = self.control((first & 0xffff) as u16, fin, body)?;
            input.advance(HEAD + length);
            if frame.is_some() {
                return Ok(frame);
            }
        }
    }

    fn control(&mut self, kind: u16, fin: bool, body: &[u8]) -> io::Result<Option<Frame>> {
        let word = || body.first_chunk().map(|word| u32::from_be_bytes(*word)).ok_or_else(short);
        let mut headers_at = |offset: usize| -> io::Result<(StreamId, Headers)> {
            (self.stream, self.ends) = (stream_id(word()?)?, fin);
            Ok((self.stream, self.inflater.read(body.get(offset..).ok_or_else(short)?)?))
        };
        Ok(match kind {
            SYN_STREAM => headers_at(10).map(|(id, headers)| Some(Frame::Open(id, headers)))?,
            SYN_REPLY => Some(Frame::Accept(headers_at(4)?.0)),
            // Of no use, but later blocks may refer back to this one.
            HEADERS => headers_at(4).map(|_| None)?,
            RST_STREAM => Some(Frame::Reset(stream_id(word()?)?)),
            PING => Some(Frame::Ping(word()?)),
            GOAWAY => Some(Frame::Goodbye),
            // SETTINGS and WINDOW_UPDATE serve flow control, and SPDY says to skip unknown types.
            _ => None,
        })
    }
}

fn stream_id(word: u32) -> io::Result<StreamId> {
    match word & !CONTROL {
        0 => Err(malformed("a frame names stream 0")),
        id => Ok(id),
    }
}

fn short() -> io::Error {
    malformed("a control frame is too short")
}

/// Turns frames into bytes.
#[derive(Default)]
pub struct Encoder {
    deflater: headers::Deflater,
    last_accepted: StreamId,
}

impl codec::Encoder<Frame> for Encoder {
    type Error = io::Error;

    fn encode(&mut self, frame: Frame, output: &mut BytesMut) -> io::Result<()> {
        let control = |kind: u16| CONTROL | VERSION << 16 | u32::from(kind);
        let mut put = |first: u32, flags: u32, parts: &[&[u8]]| {
            let length = u32::try_from(parts.iter().map(|part| part.len()).sum::<usize>());
            let length = length.ok().filter(|length| *length <= LENGTH);
            let length = length.ok_or_else(|| io::Error::other("a frame is too long for SPDY"))?;
            output.put_u32(first);
            output.put_u32(flags | length);
            parts.iter().for_each(|part| output.put_slice(part));
            Ok(())
        };
        match frame {
            Frame::Data(id, data) => put(id, 0, &[&data]),
            Frame::End(id) => put(id, FIN, &[]),
            Frame::Open(id, headers) => {
                // No associated stream, priority or credential slot.
                let block = self.deflater.write(&headers)?;
                put(control(SYN_STREAM), 0, &[&id.to_be_bytes(), &[0; 6], &block])
            }
            Frame::Accept(id) => {
                self.last_accepted = id;
                let block = self.deflater.write(&Headers::default())?;
                put(control(SYN_REPLY), 0, &[&id.to_be_bytes(), &block])
            }
            Frame::Reset(id) => {
                put(control(RST_STREAM), 0, &[&id.to_be_bytes(), &CANCEL.to_be_bytes()])
            }
            Frame::Ping(id) => put(control(PING), 0, &[&id.to_be_bytes()]),
            // An empty SETTINGS. Go would answer a PING from the goroutine that also delivers
            // output, and the answer would wait behind the very input that is held up.
            Frame::Probe => put(control(SETTINGS), 0, &[&[0; 4]]),
            Frame::Goodbye => {
                put(control(GOAWAY), 0, &[&self.last_accepted.to_be_bytes(), &[0; 4]])
            }
        }
    }
}
