//! What it takes to write a layer's tar again, byte for byte, from its unpacked files.
//!
//! A recipe is a gzip stream of pieces. Numbers are little-endian.
//!
//! ```text
//! 'B' length:u32 bytes                                  headers, padding, and all else that no file holds
//! 'F' inode:u64 offset:u64 length:u64 size:u16 path     a range of a file; an empty path repeats the last
//! ```
//!
//! A file that a later entry of the same tar has replaced is kept among the layer's spares, under
//! the inode number that it had at unpacking. That number is only a name, so a store may be copied.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use davit_linux::error::found;
use davit_rootdir::RootDir;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

use crate::tarball::Extent;

const BYTES: u8 = b'B';
const FILE: u8 = b'F';
const BUFFER: usize = 32 << 10;

/// Passes a tar stream on, and writes its recipe meanwhile.
pub(super) struct Recorder<R> {
    source: R,
    recipe: BufWriter<GzEncoder<File>>,
    /// What has been read since the last piece.
    pending: Vec<u8>,
    /// How many of the next bytes a file will hold.
    in_file: u64,
    last_path: PathBuf,
}

impl<R: BufRead> Recorder<R> {
    pub fn new(source: R, recipe: File) -> Self {
        let recipe = BufWriter::with_capacity(BUFFER, GzEncoder::new(recipe, Compression::new(2)));
        Self { source, recipe, pending: Vec::new(), in_file: 0, last_path: PathBuf::new() }
    }

    /// The next bytes of the stream go to this range of a file.
    pub fn note_file(&mut self, path: &Path, inode: u64, extent: Extent) -> io::Result<()> {
        if extent.length == 0 {
            return Ok(());
        }
        self.write_pending()?;
        let is_repeat = path.as_os_str() == self.last_path.as_os_str();
        let name = if is_repeat { &[] } else { path.as_os_str().as_bytes() };
        self.recipe.write_all(&[FILE])?;
        for number in [inode, extent.offset, extent.length] {
            self.recipe.write_all(&number.to_le_bytes())?;
        }
        self.recipe
            .write_all(&u16::try_from(name.len()).map_err(io::Error::other)?.to_le_bytes())?;
        self.recipe.write_all(name)?;
        path.clone_into(&mut self.last_path);
        self.in_file = extent.length;
        Ok(())
    }

    /// Reads whatever follows the end marker, which the diff id covers too.
    pub fn finish(mut self) -> io::Result<()> {
        while let length @ 1.. = self.fill_buf()?.len() {
            self.consume(length);
        }
        self.write_pending()?;
        self.recipe.into_inner().map_err(io::IntoInnerError::into_error)?.finish().map(drop)
    }

    fn write_pending(&mut self) -> io::Result<()> {
        if !self.pending.is_empty() {
            let length = u32::try_from(self.pending.len()).map_err(io::Error::other)?;
            self.recipe.write_all(&[BYTES])?;
            self.recipe.write_all(&length.to_le_bytes())?;
            self.recipe.write_all(&self.pending)?;
            self.pending.clear();
        }
        Ok(())
    }
}

impl<R: BufRead> BufRead for Recorder<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.pending.len() >= BUFFER {
            self.write_pending()?;
        }
        self.source.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        let in_file = usize::try_from(self.in_file).map_or(amount, |left| left.min(amount));
        self.in_file -= in_file as u64;
        // The buffer is full already, so this reads nothing.
        if in_file < amount
            && let Ok(buffer) = self.source.fill_buf()
        {
            self.pending.extend_from_slice(&buffer[in_file..amount]);
        }
        self.source.consume(amount);
    }
}

impl<R: BufRead> Read for Recorder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

/// A layer's files on disk.
pub(crate) struct Parts {
    pub tree: PathBuf,
    pub recipe: PathBuf,
    /// Most layers have none.
    pub spares: PathBuf,
}

/// Reads as the tar that a recipe was taken from.
pub(crate) struct Replay {
    recipe: BufReader<GzDecoder<File>>,
    tree: RootDir,
    spares: Option<RootDir>,
    path: PathBuf,
    piece: Piece,
    /// How much of the piece is left.
    left: u64,
}

enum Piece {
    Bytes,
    /// The file is opened only once it is read.
    File {
        inode: u64,
        offset: u64,
        file: Option<File>,
    },
}

impl Replay {
    pub fn open(parts: &Parts) -> io::Result<Self> {
        Ok(Self {
            recipe: BufReader::new(GzDecoder::new(File::open(&parts.recipe)?)),
            tree: RootDir::open(&parts.tree)?,
            spares: found(RootDir::open(&parts.spares))?,
            path: PathBuf::new(),
            piece: Piece::Bytes,
            left: 0,
        })
    }

    /// Passes over up to so many bytes without reading a file, and returns how many there were.
    pub fn skip(&mut self, amount: u64) -> io::Result<u64> {
        let mut skipped = 0;
        while skipped < amount && self.has_more()? {
            let length = self.left.min(amount - skipped);
            match &mut self.piece {
                Piece::File { offset, .. } => *offset += length,
                Piece::Bytes => {
                    let mut bytes = self.recipe.by_ref().take(length);
                    if io::copy(&mut bytes, &mut io::sink())? < length {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                }
            }
            (self.left, skipped) = (self.left - length, skipped + length);
        }
        Ok(skipped)
    }

    /// Lets go of the file that is being read, which would keep its space if it were deleted.
    pub fn close_file(&mut self) {
        if let Piece::File { file, .. } = &mut self.piece {
            *file = None;
        }
    }

    fn has_more(&mut self) -> io::Result<bool> {
        while self.left == 0 {
            if self.recipe.fill_buf()?.is_empty() {
                return Ok(false);
            }
            (self.piece, self.left) = match self.take_bytes()? {
                [BYTES] => (Piece::Bytes, u32::from_le_bytes(self.take_bytes()?).into()),
                [FILE] => self.file_piece()?,
                _ => return Err(io::Error::other("the layer's recipe is malformed")),
            };
        }
        Ok(true)
    }

    fn file_piece(&mut self) -> io::Result<(Piece, u64)> {
        let mut number = || self.take_bytes().map(u64::from_le_bytes);
        let (inode, offset, length) = (number()?, number()?, number()?);
        let mut name = vec![0; u16::from_le_bytes(self.take_bytes()?).into()];
        self.recipe.read_exact(&mut name)?;
        if !name.is_empty() {
            self.path = OsStr::from_bytes(&name).into();
        }
        Ok((Piece::File { inode, offset, file: None }, length))
    }

    fn take_bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.recipe.read_exact(&mut bytes).map(|()| bytes)
    }
}

impl Read for Replay {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() || !self.has_more()? {
            return Ok(0);
        }
        let wanted = usize::try_from(self.left).map_or(buffer.len(), |left| left.min(buffer.len()));
        let buffer = &mut buffer[..wanted];
        match &mut self.piece {
            Piece::Bytes => self.recipe.read_exact(buffer)?,
            Piece::File { inode, offset, file } => {
                let open = || open_file(&self.tree, self.spares.as_ref(), &self.path, *inode);
                let opened = file.take().map_or_else(open, Ok)?;
                file.insert(opened).read_exact_at(buffer, *offset)?;
                *offset += wanted as u64;
            }
        }
        self.left -= wanted as u64;
        Ok(wanted)
    }
}

fn open_file(
    tree: &RootDir,
    spares: Option<&RootDir>,
    path: &Path,
    inode: u64,
) -> io::Result<File> {
    let spare = spares.map(|spares| found(spares.open_file(inode.to_string(), u64::MAX)));
    let file = spare.transpose()?.flatten().map_or_else(|| tree.open_file(path, u64::MAX), Ok);
    file.map(io::Take::into_inner)
}
