//! Messages as the daemon's servers read and write them, with a bound on the memory that each takes.
//!
//! A limit on a message's size is not enough: two bytes can stand for an empty item of a list, which
//! takes a hundred times that once it is decoded.

use std::io::ErrorKind;
use std::marker::PhantomData;

use bytes::Buf;
use prost::Message;
use tonic::Status;
use tonic::codec::{self, DecodeBuf, EncodeBuf};

use crate::cri::MAX_MESSAGE;

/// The most keys, lengths and values in a request. An environment variable has eight.
pub const MAX_PARTS: usize = 400_000;

/// About how much memory a message takes once it is decoded.
pub fn weight<M: Message + Default>(message: &M) -> usize {
    const PER_PART: usize = 24;
    let bytes = message.encode_to_vec();
    let mut counted = Counted { bytes: &bytes[..], parts: 0 };
    let _ = M::decode(&mut counted);
    bytes.len() + counted.parts * PER_PART
}

/// Decodes a message, unless it has more than [`MAX_PARTS`].
pub fn decode<M: Message + Default>(bytes: impl Buf) -> std::io::Result<M> {
    let mut counted = Counted { bytes, parts: 0 };
    let message = M::decode(&mut counted);
    if counted.parts > MAX_PARTS {
        let why = format!("the message is over the limit of {MAX_PARTS} keys, lengths and values");
        return Err(std::io::Error::new(ErrorKind::FileTooLarge, why));
    }
    Ok(message?)
}

/// Writes `T` and reads `U`.
pub struct Codec<T, U>(PhantomData<fn(T) -> U>);

impl<T, U> Default for Codec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Message + Default + 'static> codec::Codec for Codec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<T: Message, U> codec::Encoder for Codec<T, U> {
    type Item = T;
    type Error = Status;

    fn encode(&mut self, reply: T, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        let size = reply.encoded_len();
        if size > MAX_MESSAGE {
            let message = format!("a reply of {size} bytes is over the limit of {MAX_MESSAGE}");
            return Err(Status::resource_exhausted(message));
        }
        buffer.reserve(size);
        reply.encode(buffer).map_err(|error| Status::internal(error.to_string()))
    }
}

impl<T, U: Message + Default> codec::Decoder for Codec<T, U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        decode(bytes).map(Some).map_err(|error| match error.kind() {
            ErrorKind::FileTooLarge => Status::resource_exhausted(error.to_string()),
            _ => Status::internal(error.to_string()),
        })
    }
}

/// Counts the reads of a decoder. Beyond the limit it shows bytes that are no number, which ends
/// the decoding. It cannot just end, as the decoder may have checked its length already.
struct Counted<B> {
    bytes: B,
    parts: usize,
}

impl<B: Buf> Buf for Counted<B> {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        if self.parts > MAX_PARTS {
            &[0xff; 64][..self.remaining().min(64)]
        } else {
            self.bytes.chunk()
        }
    }

    fn advance(&mut self, count: usize) {
        self.parts += 1;
        self.bytes.advance(count);
    }
}
