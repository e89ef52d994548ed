//! Reads the entries of a tar stream, in bounded memory and with the meaning Go's reader gives
//! them.
//!
//! The `tar` crate supplies the layout of a header. Its own reader is not used: it splits PAX
//! records at newlines and reads extension headers of any size.

mod header;
mod pax;
mod sparse;

use std::ffi::OsStr;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use tar::Header;

use self::pax::Pax;
use crate::error::{Error, Result, excerpt};
use crate::limits;

const BLOCK: u64 = 512;

/// One file of an archive.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    /// Relative, and free of `.` and `..`. Empty for the archive's root.
    pub path: PathBuf,
    /// What it is.
    pub kind: Kind,
    /// Whose it is.
    pub attributes: Attributes,
}

/// The type of an [`Entry`].
#[derive(Debug, PartialEq, Eq)]
pub enum Kind {
    /// A regular file of so many bytes, which the [`Reader`] yields next.
    File(u64),
    /// A file of so many bytes, of which the [`Reader`] yields these extents. The rest are holes.
    Sparse(u64, Vec<Extent>),
    /// A directory.
    Directory,
    /// A symlink, and its text.
    Symlink(PathBuf),
    /// Another name for the file at a path, which is cleaned as [`Entry::path`] is.
    HardLink(PathBuf),
    /// A character device, by major and minor number.
    Character(u32, u32),
    /// A block device, by major and minor number.
    Block(u32, u32),
    /// A named pipe.
    Fifo,
}

/// A run of stored bytes in a sparse file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Where it starts in the file.
    pub offset: u64,
    /// How many bytes it has.
    pub length: u64,
}

/// The metadata of an [`Entry`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    /// The owner. Never `u32::MAX`, which tells chown to change nothing.
    pub uid: u32,
    /// The group, likewise.
    pub gid: u32,
    /// The twelve permission bits.
    pub mode: u32,
    /// Seconds and nanoseconds since 1970.
    pub mtime: (i64, i64),
    /// Names and values of extended attributes.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// What extension headers have said about the entry to come.
#[derive(Default)]
struct Extensions {
    pax: Pax,
    long_name: Option<Vec<u8>>,
    long_link: Option<Vec<u8>>,
}

/// A tar stream. Between calls of [`Reader::next_entry`] it reads as the current entry's content.
pub struct Reader<R> {
    source: R,
    position: u64,
    /// Where the current content ends.
    end: u64,
}

impl<R: BufRead> Reader<R> {
    /// Starts at the first header.
    pub fn new(source: R) -> Self {
        Self { source, position: 0, end: 0 }
    }

    /// Reads a stream that has no headers as the content of an entry.
    pub(crate) fn of_one_file(source: R, size: u64) -> Self {
        Self { source, position: 0, end: size }
    }

    /// How many bytes of the stream have been read.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The stream itself.
    pub(crate) fn source(&mut self) -> &mut R {
        &mut self.source
    }

    /// Skips what is left of the current entry and reads the headers of the next.
    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let mut extensions = Extensions::default();
        while let Some(header) = self.next_header()? {
            let size = header::unsigned(&header.as_old().size, "size")?;
            match header.as_old().linkflag[0] {
                b'x' => {
                    drop(std::mem::take(&mut extensions.pax));
                    extensions.pax = Pax::parse(&self.extension(size)?)?;
                }
                b'L' => extensions.long_name = Some(until_nul(&self.extension(size)?)),
                b'K' => extensions.long_link = Some(until_nul(&self.extension(size)?)),
                // A global header or a volume label describes no file.
                b'g' | b'V' => {
                    self.extension(size)?;
                    extensions = Extensions::default();
                }
                _ => return self.entry(&header, size, extensions).map(Some),
            }
        }
        Ok(None)
    }

    fn next_header(&mut self) -> Result<Option<Header>> {
        while let length @ 1.. = self.fill_buf()?.len() {
            self.consume(length);
        }
        // Some writers stop right after the last file, with no padding and no end marker.
        let padding = self.position.wrapping_neg() % BLOCK;
        self.position += io::copy(&mut self.source.by_ref().take(padding), &mut io::sink())?;
        let mut after_marker = false;
        while !self.source.fill_buf()?.is_empty() {
            let mut header = Header::new_old();
            self.block(header.as_mut_bytes())?;
            match (header.as_bytes() == &[0; 512], after_marker) {
                (true, true) => break,
                (true, false) => after_marker = true,
                (false, false) if header::has_valid_checksum(&header) => return Ok(Some(header)),
                (false, _) => {
                    let at = self.position - BLOCK;
                    return Err(Error::corrupt(format!("no valid tar header at byte {at}")));
                }
            }
        }
        Ok(None)
    }

    fn block(&mut self, block: &mut [u8; 512]) -> Result<()> {
        self.expect(BLOCK)?;
        Ok(self.read_exact(block)?)
    }

    /// Makes the next `size` bytes the current content.
    fn expect(&mut self, size: u64) -> Result<()> {
        let end = self.position.checked_add(size);
        self.end = end.ok_or_else(|| Error::corrupt("a tar entry has an impossible size"))?;
        Ok(())
    }

    fn extension(&mut self, size: u64) -> Result<Vec<u8>> {
        limits::TAR_EXTENSION.check(size)?;
        self.expect(size)?;
        let mut body = vec![0; size.try_into().unwrap_or(0)];
        self.read_exact(&mut body)?;
        Ok(body)
    }

    fn entry(&mut self, header: &Header, size: u64, extensions: Extensions) -> Result<Entry> {
        let Extensions { mut pax, long_name, long_link } = extensions;
        let name = pax.sparse.name.take().or(long_name.filter(|name| !name.is_empty()));
        let name = name.or(pax.path.take()).unwrap_or_else(|| header::name(header));
        let link = long_link.filter(|link| !link.is_empty()).or(pax.link.take());
        let link = link.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into());
        let describe = || {
            let (path, link) = (clean(as_path(&name)?), as_path(&link)?);
            let size = pax.size.unwrap_or(size);
            let kind = match header.as_old().linkflag[0] {
                0 if name.ends_with(b"/") => Kind::Directory,
                0 | b'0' | b'7' => self.file(size, &mut pax.sparse)?,
                b'S' => self.gnu_sparse_file(header, size)?,
                b'1' => Kind::HardLink(clean(link)),
                b'2' => Kind::Symlink(link.to_owned()),
                b'3' => header::device(header, Kind::Character)?,
                b'4' => header::device(header, Kind::Block)?,
                b'5' => Kind::Directory,
                b'6' => Kind::Fifo,
                other => {
                    let other = other.escape_ascii();
                    return Err(Error::corrupt(format!("unknown tar entry type '{other}'")));
                }
            };
            Ok(Entry { path, kind, attributes: header::attributes(header, pax)? })
        };
        describe().map_err(|error| error.during(excerpt(String::from_utf8_lossy(&name))))
    }
}

impl<R: BufRead> BufRead for Reader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let left = usize::try_from(self.end.saturating_sub(self.position)).unwrap_or(usize::MAX);
        if left == 0 {
            return Ok(&[]);
        }
        match self.source.fill_buf()? {
            [] => Err(io::Error::other("the tar archive is cut short")),
            buffer => Ok(&buffer[..buffer.len().min(left)]),
        }
    }

    fn consume(&mut self, amount: usize) {
        self.source.consume(amount);
        self.position += amount as u64;
    }
}

impl<R: BufRead> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

/// Whether a stream that starts so is a tar with at least one entry.
pub(crate) fn starts_tar(head: &[u8]) -> bool {
    head.get(..512).is_some_and(|block| header::has_valid_checksum(Header::from_byte_slice(block)))
}

fn until_nul(bytes: &[u8]) -> Vec<u8> {
    shortened(bytes.split(|byte| *byte == 0).next().unwrap_or_default())
}

/// Of a path that is too long, only enough is kept for [`as_path`] to refuse it.
fn shortened(path: &[u8]) -> Vec<u8> {
    let enough = usize::try_from(limits::PATH_LENGTH.max + 1).unwrap_or(usize::MAX);
    path.get(..enough).unwrap_or(path).into()
}

fn as_path(bytes: &[u8]) -> Result<&Path> {
    limits::PATH_LENGTH.check(bytes.len())?;
    if bytes.contains(&0) {
        return Err(Error::corrupt("a path holds a NUL byte"));
    }
    Ok(Path::new(OsStr::from_bytes(bytes)))
}

/// Resolves `.` and `..` by the letter. Neither leads above the root.
pub(crate) fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::with_capacity(path.as_os_str().len());
    for component in path.components() {
        match component {
            Component::Normal(name) => cleaned.push(name),
            Component::ParentDir => drop(cleaned.pop()),
            _ => {}
        }
    }
    cleaned
}
