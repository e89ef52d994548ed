//! A gzip stream of any number of members, and the padding that may follow it.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;

use crate::limits;

/// Tools that write in blocks pad the stream with zeros. As with `gzip` itself, whatever starts no
/// further member is passed over. The diff id vouches that nothing is missing.
pub(super) struct Members<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Members<R> {
    pub fn new(source: R) -> Self {
        Self(Some(GzDecoder::new(source)))
    }
}

impl<R: BufRead> Read for Members<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let length = member.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            let rest = member.get_mut();
            if rest.fill_buf()?.first() == Some(&0x1f) {
                self.0 = self.0.take().map(|member| GzDecoder::new(member.into_inner()));
            } else {
                let padding = io::copy(&mut rest.take(limits::PADDING.max + 1), &mut io::sink())?;
                limits::PADDING.check(padding).map_err(io::Error::other)?;
                self.0 = None;
            }
        }
        Ok(0)
    }
}
