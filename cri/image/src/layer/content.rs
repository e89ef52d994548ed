//! Reading the files of a tree, at a cost that follows their data and not their holes.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crc32fast::Hasher;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::stream::CHUNK;
use crate::error::Result;
use crate::work::Cancel;

/// The CRC of all of a file's bytes, zeros included.
pub(super) fn checksum(file: &File, cancel: &Cancel) -> Result<u64> {
    let (mut crc, mut end) = (Hasher::new(), 0);
    let size = each_chunk(file, cancel, |offset, chunk| {
        add_zeros(&mut crc, offset - end);
        crc.update(chunk);
        end = offset + chunk.len() as u64;
        Ok(())
    })?;
    add_zeros(&mut crc, size.saturating_sub(end));
    Ok(crc.finalize().into())
}

/// Holes stay holes.
pub(super) fn copy(from: &File, to: &File, cancel: &Cancel) -> Result<()> {
    let size = each_chunk(from, cancel, |offset, chunk| Ok(to.write_all_at(chunk, offset)?))?;
    Ok(to.set_len(size)?)
}

/// Calls `visit` with each piece of data and its offset, and returns the file's size.
fn each_chunk(
    file: &File,
    cancel: &Cancel,
    mut visit: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<u64> {
    let (size, mut end) = (file.metadata()?.len(), 0);
    let at_most_a_chunk = |length: u64| usize::try_from(length).map_or(CHUNK, |it| it.min(CHUNK));
    let mut buffer = vec![0; at_most_a_chunk(size)];
    while end < size {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            result => result?,
        };
        end = seek(file, SeekFrom::Hole(start))?.min(size);
        for offset in (start..end).step_by(CHUNK) {
            cancel.check()?;
            let chunk = &mut buffer[..at_most_a_chunk(end - offset)];
            file.read_exact_at(chunk, offset)?;
            visit(offset, chunk)?;
        }
    }
    Ok(size)
}

/// Zeros only shift the CRC's register, which is the complement of its value. Combining with a CRC
/// of 0 makes that shift in logarithmic time.
fn add_zeros(crc: &mut Hasher, count: u64) {
    if count > 0 {
        let mut register = Hasher::new_with_initial(!crc.clone().finalize());
        register.combine(&Hasher::new_with_initial_len(0, count));
        *crc = Hasher::new_with_initial(!register.finalize());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored layers were surveyed by reading every byte.
    #[test]
    fn holes_have_the_checksum_of_their_zeros() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().write_all_at(b"one", 100_000).unwrap();
        file.as_file().write_all_at(&[7; CHUNK + 5], 1_000_000).unwrap();
        file.as_file().set_len(3_000_001).unwrap();
        let whole = crc32fast::hash(&std::fs::read(file.path()).unwrap());
        assert_eq!(checksum(file.as_file(), &Cancel::default()).unwrap(), u64::from(whole));
    }
}
