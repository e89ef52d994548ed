//! Header blocks. All the blocks of one direction are a single zlib stream, flushed after each.

use std::io;

use bytes::{Buf, BufMut};
use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};

use crate::limits;
use crate::wire::{Headers, Role, malformed};

/// The preset dictionary of the SPDY/3 specification, section 2.6.10.1.
const DICTIONARY: &[u8; 1423] = include_bytes!("dictionary.bin");

const ROLE: &[u8] = b"streamtype";
const PORT: &[u8] = b"port";
const REQUEST: &[u8] = b"requestid";

/// Reads the peer's blocks.
pub struct Inflater(Decompress);

impl Default for Inflater {
    fn default() -> Self {
        Self(Decompress::new(true))
    }
}

impl Inflater {
    pub fn read(&mut self, compressed: &[u8]) -> io::Result<Headers> {
        parse(&self.inflate(compressed)?).ok_or_else(|| malformed("a header block is cut short"))
    }

    fn inflate(&mut self, mut input: &[u8]) -> io::Result<Vec<u8>> {
        // zlib fills no more than the capacity, so the spare byte reveals an oversized block.
        let mut block = Vec::with_capacity(limits::CONTROL_FRAME + 1);
        loop {
            let before = self.0.total_in();
            let result = self.0.decompress_vec(input, &mut block, FlushDecompress::Sync);
            let used = usize::try_from(self.0.total_in() - before).map_err(io::Error::other)?;
            input = input.get(used..).unwrap_or_default();
            match result {
                Ok(_) if input.is_empty() && block.len() <= limits::CONTROL_FRAME => {
                    return Ok(block);
                }
                Ok(_) => return Err(malformed("a header block is too long")),
                Err(error) if error.needs_dictionary().is_some() => {
                    self.0.set_dictionary(DICTIONARY).map_err(malformed)?;
                }
                Err(error) => return Err(malformed(error)),
            }
        }
    }
}

fn parse(mut block: &[u8]) -> Option<Headers> {
    let mut headers = Headers::default();
    for _ in 0..block.try_get_u32().ok()? {
        let (name, value) = (field(&mut block)?, field(&mut block)?);
        let value = String::from_utf8_lossy(value);
        match name.to_ascii_lowercase().as_slice() {
            ROLE => headers.role = Role::ALL.into_iter().find(|role| role.name() == value),
            PORT => headers.port = value.parse().ok(),
            REQUEST => headers.request = Some(value.into_owned()),
            _ => {}
        }
    }
    Some(headers)
}

fn field<'a>(block: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = block.try_get_u32().ok()?;
    block.split_off(..length as usize)
}

/// Writes our blocks.
#[derive(Default)]
pub struct Deflater(Option<Compress>);

impl Deflater {
    pub fn write(&mut self, headers: &Headers) -> io::Result<Vec<u8>> {
        let port = headers.port.map(|port| port.to_string());
        let pairs = [
            headers.role.map(|role| (ROLE, role.name())),
            port.as_deref().map(|port| (PORT, port)),
            headers.request.as_deref().map(|request| (REQUEST, request)),
        ];
        let count = |n: usize| u32::try_from(n).map_err(io::Error::other);
        let mut block = Vec::new();
        block.put_u32(count(pairs.iter().flatten().count())?);
        for field in pairs.into_iter().flatten().flat_map(|(name, value)| [name, value.as_bytes()])
        {
            block.put_u32(count(field.len())?);
            block.put_slice(field);
        }
        self.deflate(&block)
    }

    pub(super) fn deflate(&mut self, block: &[u8]) -> io::Result<Vec<u8>> {
        let zlib = match &mut self.0 {
            Some(zlib) => zlib,
            None => {
                // The smallest window that holds the dictionary, as each session has its own.
                let mut zlib = Compress::new_with_window_bits(Compression::fast(), true, 11);
                zlib.set_dictionary(DICTIONARY)?;
                self.0.insert(zlib)
            }
        };
        // Room for the worst case, so that one call finishes the block.
        let mut compressed = Vec::with_capacity(2 * block.len() + 64);
        zlib.compress_vec(block, &mut compressed, FlushCompress::Sync)?;
        Ok(compressed)
    }
}
