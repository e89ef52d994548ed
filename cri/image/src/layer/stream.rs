//! The readers that a layer's bytes pass through on their way to the tar reader.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::{Buf, Bytes};

use crate::error::{Error, ErrorKind, Result};
use crate::memory::Lender;
use crate::tarball;

/// How many bytes pass between threads at a time.
pub(crate) const CHUNK: usize = 128 << 10;

pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// Goes by the first bytes, since media types are often wrong.
    pub fn detect(head: &[u8]) -> Result<Self> {
        let unsupported =
            |name| Error::corrupt(format!("{name} is not supported; use gzip or zstd"));
        match head {
            [0x1f, 0x8b, 8, ..] => Ok(Self::Gzip),
            // The second is a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Ok(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Err(unsupported("xz")),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', ..] => Err(unsupported("bzip2")),
            _ => Ok(Self::None),
        }
    }
}

/// Decodes every gzip member or zstd frame of `source`, or passes it on if it is neither.
pub(crate) fn decompress<'a>(
    source: impl Read + 'a,
    lender: &Lender,
) -> Result<Box<dyn Read + 'a>> {
    // Any amount of input may decode to nothing, so it is the input that has to stop.
    let mut source = lender.cancel.reader(source);
    let mut head = Vec::new();
    source.by_ref().take(8).read_to_end(&mut head)?;
    let compression = Compression::detect(&head)?;
    let source = BufReader::with_capacity(CHUNK, Read::chain(Cursor::new(head), source));
    Ok(match compression {
        Compression::None => Box::new(source),
        Compression::Gzip => Box::new(super::gzip::Members::new(source)),
        Compression::Zstd => Box::new(super::zstd::Frames::new(source, lender.clone())),
    })
}

/// Whether a blob holds a tar, by its first bytes. Also returns the whole blob.
pub(super) fn holds_tar<R: Read>(
    mut blob: R,
    lender: &Lender,
) -> Result<(bool, impl Read + use<R>)> {
    /// zstd yields nothing before the end of a block, which has up to 128 KiB.
    const ENOUGH: u64 = 256 << 10;
    let (mut head, mut block) = (Vec::new(), Vec::new());
    blob.by_ref().take(ENOUGH).read_to_end(&mut head)?;
    let read = decompress(&head[..], lender)
        .and_then(|plain| Ok(plain.take(512).read_to_end(&mut block)?));
    match read {
        Err(error) if error.kind() != ErrorKind::Corrupt => Err(error),
        _ => Ok((tarball::starts_tar(&block), Read::chain(Cursor::new(head), blob))),
    }
}

/// Writes what is read from a stream to a file, if there is one.
pub(super) struct Tee<R>(pub R, pub Option<File>);

impl<R: Read> Read for Tee<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.iter_mut().try_for_each(|copy| copy.write_all(&buffer[..length]))?;
        Ok(length)
    }
}

/// Reads a range of a file, whose position stays as it is.
pub(crate) struct Span<'a>(pub &'a File, pub Range<u64>);

impl Read for Span<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left =
            usize::try_from(self.1.end - self.1.start).unwrap_or(usize::MAX).min(buffer.len());
        let length = self.0.read_at(&mut buffer[..left], self.1.start)?;
        self.1.start += length as u64;
        Ok(length)
    }
}

/// Reads a sequence of chunks as one stream.
pub(crate) struct Chunks<I> {
    rest: I,
    current: Bytes,
}

impl<I> Chunks<I> {
    pub fn new(chunks: I) -> Self {
        Self { rest: chunks, current: Bytes::new() }
    }
}

impl<I: Iterator<Item = io::Result<Bytes>>> BufRead for Chunks<I> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.current.is_empty() {
            let Some(chunk) = self.rest.next() else { break };
            self.current = chunk?;
        }
        Ok(&self.current)
    }

    fn consume(&mut self, amount: usize) {
        self.current.advance(amount);
    }
}

impl<I: Iterator<Item = io::Result<Bytes>>> Read for Chunks<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

/// Tells how many bytes have been read: at the start, then about once a mebibyte.
pub(super) struct Counted<R, F> {
    source: R,
    tell: F,
    count: u64,
    due: u64,
}

impl<R, F> Counted<R, F> {
    pub fn new(source: R, tell: F) -> Self {
        Self { source, tell, count: 0, due: 0 }
    }
}

impl<R: Read, F: Fn(u64)> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.count >= self.due {
            (self.tell)(self.count);
            self.due = self.count + (1 << 20);
        }
        let length = self.source.read(buffer)?;
        self.count += length as u64;
        Ok(length)
    }
}
