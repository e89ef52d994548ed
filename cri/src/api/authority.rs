//! Lets in clients that give the socket's path as their `:authority`, as Python's gRPC and crictl
//! before 1.31 do. The HTTP/2 library resets such calls, and has no setting for it. So each block
//! of headers is decoded on its way in, and written out again with `localhost` there.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio_util::codec::{Decoder, FramedRead};
use tokio_util::io::StreamReader;

const PREFACE: usize = 24;
const FRAME_HEADER: usize = 9;
/// The largest payload that every peer takes, and that we announce.
const MAX_PAYLOAD: usize = 16 << 10;
const MAX_HEADERS: usize = 64 << 10;

// Frame types and flags.
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

pub fn tolerant(stream: UnixStream) -> impl AsyncRead + AsyncWrite + Unpin {
    let (input, output) = stream.into_split();
    let mut table = loona_hpack::Decoder::new();
    table.set_max_allowed_table_size(4096);
    let rewriter = Rewriter { greeted: false, table, block: Vec::new(), ends_stream: 0 };
    tokio::io::join(StreamReader::new(FramedRead::new(input, rewriter)), output)
}

struct Rewriter {
    greeted: bool,
    table: loona_hpack::Decoder<'static>,
    /// The block of headers so far, and its END_STREAM flag.
    block: Vec<u8>,
    ends_stream: u8,
}

impl Decoder for Rewriter {
    type Item = Bytes;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Bytes>> {
        if !self.greeted {
            self.greeted = input.len() >= PREFACE;
            return Ok(self.greeted.then(|| input.split_to(PREFACE).freeze()));
        }
        let Some(&[a, b, c, kind, flags, ref stream @ ..]) = input.first_chunk::<FRAME_HEADER>()
        else {
            return Ok(None);
        };
        let (length, stream) = (u32::from_be_bytes([0, a, b, c]) as usize, *stream);
        check(length <= MAX_PAYLOAD)?;
        if input.len() < FRAME_HEADER + length {
            return Ok(None);
        }
        let frame = input.split_to(FRAME_HEADER + length).freeze();
        let payload = &frame[FRAME_HEADER..];
        match kind {
            HEADERS => {
                let padding = payload.first().filter(|_| flags & PADDED != 0);
                let start =
                    usize::from(padding.is_some()) + if flags & PRIORITY != 0 { 5 } else { 0 };
                let end = length.saturating_sub(padding.map_or(0, |bytes| usize::from(*bytes)));
                check(start <= end)?;
                (self.block, self.ends_stream) = (payload[start..end].into(), flags & END_STREAM);
            }
            CONTINUATION => self.block.extend(payload),
            _ => return Ok(Some(frame)),
        }
        check(self.block.len() <= MAX_HEADERS)?;
        if flags & END_HEADERS == 0 {
            Ok(Some(Bytes::new()))
        } else {
            self.rewrite(stream).map(Some)
        }
    }
}

impl Rewriter {
    fn rewrite(&mut self, stream: [u8; 4]) -> io::Result<Bytes> {
        let mut block = Vec::new();
        let decoded = self.table.decode_with_cb(&std::mem::take(&mut self.block), |name, value| {
            if block.len() <= MAX_HEADERS {
                // A literal that enters no table, so the library's own stays empty.
                block.push(0);
                for text in [&*name, if *name == *b":authority" { b"localhost" } else { &value }] {
                    block.extend(loona_hpack::encoder::encode_integer(text.len(), 7));
                    block.extend(text);
                }
            }
        });
        check(decoded.is_ok() && block.len() <= MAX_HEADERS)?;

        let mut frames = BytesMut::new();
        let count = block.len().div_ceil(MAX_PAYLOAD).max(1);
        for index in 0..count {
            let payload = &block[index * MAX_PAYLOAD..block.len().min((index + 1) * MAX_PAYLOAD)];
            let (kind, flags) =
                if index == 0 { (HEADERS, self.ends_stream) } else { (CONTINUATION, 0) };
            frames.put_uint(payload.len() as u64, 3);
            frames.put_slice(&[kind, flags | if index + 1 == count { END_HEADERS } else { 0 }]);
            frames.put_slice(&stream);
            frames.put_slice(payload);
        }
        Ok(frames.freeze())
    }
}

fn check(valid: bool) -> io::Result<()> {
    if valid {
        Ok(())
    } else {
        Err(io::Error::new(io::ErrorKind::InvalidData, "a malformed or oversized HTTP/2 frame"))
    }
}
