//! A zstd stream of any number of frames. Each says how large a window it needs, and waits for it.

use std::io::{self, BufRead, Read};

use zstd::stream::raw::{Decoder, Operation};

use crate::error::Result;
use crate::limits;
use crate::memory::{Lender, Loan};

const MAX_HEADER: usize = 18;

pub(super) struct Frames<R> {
    source: R,
    lender: Lender,
    /// What was read ahead to see a frame's header, and is yet to be decoded.
    ahead: Vec<u8>,
    is_in_frame: bool,
    window: Option<Window>,
}

struct Window {
    decoder: Decoder<'static>,
    size: u64,
    _loan: Loan,
}

impl<R: BufRead> Frames<R> {
    pub fn new(source: R, lender: Lender) -> Self {
        Self { source, lender, ahead: Vec::new(), is_in_frame: false, window: None }
    }

    /// Tells whether there is another frame.
    fn begin_frame(&mut self) -> Result<bool> {
        let wanted = MAX_HEADER - self.ahead.len();
        self.source.by_ref().take(wanted as u64).read_to_end(&mut self.ahead)?;
        let (declared, content) = sizes(&self.ahead).unwrap_or_default();
        limits::ZSTD_WINDOW.check(declared)?;
        let size = declared.min(content);
        if self.window.as_ref().is_none_or(|window| window.size < size) {
            // Two that each kept a small loan while waiting for a large one would wait for ever.
            self.window = None;
            let _loan = self.lender.lend(size)?;
            self.window = Some(Window { decoder: Decoder::new()?, size, _loan });
        }
        Ok(!self.ahead.is_empty())
    }
}

impl<R: BufRead> Read for Frames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.is_in_frame = self.is_in_frame || self.begin_frame().map_err(io::Error::other)?;
            let window = self.window.as_mut().filter(|_| self.is_in_frame && !buffer.is_empty());
            let Some(Window { decoder, .. }) = window else { return Ok(0) };
            let input = if self.ahead.is_empty() { self.source.fill_buf()? } else { &self.ahead };
            let (has_ended, status) = (input.is_empty(), decoder.run_on_buffers(input, buffer)?);
            match self.ahead.is_empty() {
                true => self.source.consume(status.bytes_read),
                false => drop(self.ahead.drain(..status.bytes_read)),
            }
            self.is_in_frame = status.remaining > 0;
            if status.bytes_written > 0 {
                return Ok(status.bytes_written);
            }
            if has_ended && self.is_in_frame {
                return Err(io::Error::other("the zstd stream is cut short"));
            }
        }
    }
}

/// The window that a frame declares, and the most that it decodes to (RFC 8878, 3.1.1.1). A frame
/// that is to be skipped has neither, and the decoder refuses whatever else has none.
fn sizes(header: &[u8]) -> Option<(u64, u64)> {
    let [0x28, 0xb5, 0x2f, 0xfd, flags, rest @ ..] = header else { return None };
    let is_one_segment = flags & 0x20 != 0;
    let start = usize::from(!is_one_segment) + [0, 1, 2, 4][usize::from(flags & 3)];
    let length = [usize::from(is_one_segment), 2, 4, 8][usize::from(flags >> 6)];
    let digits = rest.get(start..start + length)?;
    let number = digits.iter().rfold(0, |sum, byte| sum << 8 | u64::from(*byte));
    let content = match length {
        0 => u64::MAX,
        2 => number + 256,
        _ => number,
    };
    let (exponent, eighths) = (rest.first()? >> 3, u64::from(rest.first()? & 7));
    Some((if is_one_segment { content } else { (8 + eighths) << (exponent + 7) }, content))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_sizes_are_those_that_the_encoder_chose() {
        for length in [0, 100, 300, 70_000] {
            let frame = zstd::bulk::compress(&vec![0; length], 1).unwrap();
            assert_eq!(sizes(&frame), Some((length as u64, length as u64)));
        }
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.window_log(22).unwrap();
        encoder.write_all(b"content").unwrap();
        assert_eq!(sizes(&encoder.finish().unwrap()), Some((4 << 20, u64::MAX)));
    }
}
