//! Takes one file out of a blob. It gets its name only once it has the digest that the index gives.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use davit_linux::spawn::path_of;
use flate2::bufread::MultiGzDecoder;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use crate::error::{Error, ErrorKind, Result};
use crate::layer::stream::{CHUNK, Span};
use crate::lazy::Site;
use crate::lazy::metadata::Source;

/// The largest zstd window, as a power of two. A file that needs more waits for its layer.
const WINDOW_BITS: u32 = 25;

#[derive(Clone)]
pub(super) struct Wanted {
    /// It starts with its layer's name.
    pub path: PathBuf,
    pub size: u64,
    pub source: Source,
}

impl Wanted {
    pub fn look_up(site: &Site, path: &Path) -> Result<Self> {
        let shown = site.meta().join(path);
        Ok(Self {
            path: path.into(),
            size: shown.symlink_metadata()?.len(),
            source: Source::of(&shown)?,
        })
    }

    /// A full disk is given back as much of the reserve as the file takes. Blocks.
    pub fn extract(&self, site: &Site, blob: &File) -> Result<()> {
        self.write(&site.early().join(&self.path), blob).or_else(|error| {
            if error.kind() != ErrorKind::Storage || error.is_shortage() {
                return Err(error);
            }
            let reserve = File::options().write(true).open(site.reserve()).map_err(|_| error)?;
            reserve.set_len(reserve.metadata()?.len().saturating_sub(self.size + (1 << 20)))?;
            self.write(&site.early().join(&self.path), blob)
        })
    }

    fn write(&self, target: &Path, blob: &File) -> Result<()> {
        let dir = target.parent().unwrap_or(target);
        fs::create_dir_all(dir)?;
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::open(dir, flags, Mode::RUSR)?);

        let Source { start, end, skip, digest } = &self.source;
        let mut plain = decode(BufReader::with_capacity(CHUNK, Span(blob, *start..*end)))?;
        io::copy(&mut plain.by_ref().take(*skip), &mut io::sink())?;
        let mut content = BufReader::with_capacity(CHUNK, digest.checked(plain.take(self.size)));
        if io::copy(&mut content, &mut file)? != self.size {
            return Err(Error::corrupt("the file is shorter than its index says"));
        }
        match rustix::fs::linkat(CWD, path_of(&file), CWD, target, AtFlags::SYMLINK_FOLLOW) {
            Err(rustix::io::Errno::EXIST) => Ok(()),
            linked => Ok(linked?),
        }
    }
}

fn decode<'a>(mut bytes: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    if bytes.fill_buf()?.first() == Some(&0x1f) {
        return Ok(Box::new(MultiGzDecoder::new(bytes)));
    }
    let mut decoder = zstd::Decoder::with_buffer(bytes)?;
    decoder.window_log_max(WINDOW_BITS)?;
    Ok(Box::new(decoder))
}
