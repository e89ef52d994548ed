//! The maps of sparse files, in GNU's old format and its three PAX formats.

use std::io::{self, BufRead, Read};

use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::header::{invalid, unsigned};
use super::pax::{SparseRecords, decimal};
use super::{BLOCK, Extent, Kind, Reader};
use crate::error::Result;
use crate::limits::SPARSE_EXTENTS;

impl<R: BufRead> Reader<R> {
    /// A regular entry with `stored` bytes of content, which PAX records may declare sparse.
    pub(super) fn file(&mut self, stored: u64, records: &mut SparseRecords) -> Result<Kind> {
        self.expect(stored)?;
        if records.map_in_content {
            records.map = self.map_in_content()?;
        } else if records.map.is_empty() {
            return Ok(Kind::File(stored));
        }
        self.sparse(records.size.unwrap_or(stored), &records.map)
    }

    pub(super) fn gnu_sparse_file(&mut self, header: &Header, stored: u64) -> Result<Kind> {
        let gnu = header.as_gnu().ok_or_else(|| invalid("format for a sparse file"))?;
        let mut map = Vec::new();
        extend(&mut map, &gnu.sparse)?;
        let mut continues = gnu.isextended != [0];
        while continues {
            let mut more = GnuExtSparseHeader::new();
            self.block(more.as_mut_bytes())?;
            extend(&mut map, more.sparse())?;
            continues = more.isextended != [0];
        }
        self.expect(stored)?;
        self.sparse(unsigned(&gnu.realsize, "size")?, &map)
    }

    /// A count, then offsets and lengths, a line each, padded to a whole block.
    fn map_in_content(&mut self) -> Result<Vec<u64>> {
        let count = self.line()?;
        SPARSE_EXTENTS.check(count)?;
        let map = (0..count * 2).map(|_| self.line()).collect::<Result<_>>()?;
        let padding = self.position.wrapping_neg() % BLOCK;
        io::copy(&mut self.take(padding), &mut io::sink())?;
        Ok(map)
    }

    fn line(&mut self) -> Result<u64> {
        let mut line = Vec::new();
        self.take(21).read_until(b'\n', &mut line)?;
        line.strip_suffix(b"\n").and_then(decimal).ok_or_else(|| invalid("sparse map"))
    }

    /// Extents must be in order, lie within the file and add up to the content that is left.
    fn sparse(&self, size: u64, map: &[u64]) -> Result<Kind> {
        let (pairs, odd) = map.as_chunks();
        SPARSE_EXTENTS.check(pairs.len())?;
        let extents: Vec<_> =
            pairs.iter().map(|&[offset, length]| Extent { offset, length }).collect();
        let end = extents.iter().try_fold(0, |end, extent| {
            extent.offset.checked_add(extent.length).filter(|_| extent.offset >= end)
        });
        let fits = odd.is_empty()
            && end.is_some_and(|end| end <= size)
            && extents.iter().map(|extent| extent.length).sum::<u64>() == self.end - self.position;
        fits.then_some(Kind::Sparse(size, extents)).ok_or_else(|| invalid("sparse map"))
    }
}

fn extend(map: &mut Vec<u64>, slots: &[GnuSparseHeader]) -> Result<()> {
    for slot in slots.iter().take_while(|slot| slot.offset[0] != 0) {
        map.push(unsigned(&slot.offset, "sparse map")?);
        map.push(unsigned(&slot.numbytes, "sparse map")?);
    }
    SPARSE_EXTENTS.check(map.len() / 2)
}
