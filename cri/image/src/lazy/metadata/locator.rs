//! Where a blob keeps its index, and the digest that ties the index to the manifest.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;

use flate2::bufread::{GzDecoder, MultiGzDecoder};

use crate::Digest;
use crate::error::{Error, Result, excerpt};
use crate::layer::stream::Span;
use crate::limits;
use crate::tarball::{self, Entry, Kind};

/// Older builders write the second.
const CHUNKED: [&str; 2] = ["io.github.containers.zstd-chunked", "io.containers.zstd-chunked"];
const ESTARGZ: &str = "containerd.io/snapshot/stargz/toc.digest";
/// An eStargz blob ends with an empty gzip member of this length, which says where the index is.
const FOOTER: u64 = 51;
/// eStargz's index is a file at the end of the tar or, from BuildKit, after its end marker. Which,
/// no index says, so the file is not shown while the layer arrives.
pub(crate) const ESTARGZ_INDEX: &str = "stargz.index.json";
/// The largest zstd window that an index may need, as a power of two.
const WINDOW_BITS: u32 = 23;
/// The memory that decoding takes.
pub(super) const DECODER: u64 = (1 << WINDOW_BITS) + (1 << 20);

#[derive(Clone, Debug)]
pub(crate) struct Locator {
    /// In the blob. For eStargz it is the footer's, until [`Self::follow_footer`].
    pub range: Range<u64>,
    /// Of the compressed index for zstd:chunked, and of the text for eStargz.
    pub(super) digest: Digest,
    /// The length of the text, which only zstd:chunked states.
    stated_size: Option<u64>,
}

impl Locator {
    /// From the annotations of a blob of so many bytes.
    pub fn of(annotations: &BTreeMap<String, String>, size: u64) -> Result<Self> {
        let digest = |text: &String| text.parse().map_err(Error::corrupt);
        let chunked = CHUNKED.iter().find_map(|prefix| {
            let part = |name| annotations.get(&format!("{prefix}.manifest-{name}"));
            part("checksum").zip(part("position"))
        });
        let locator = match (chunked, annotations.get(ESTARGZ)) {
            (Some((checksum, position)), _) => {
                let odd = || Error::corrupt(format!("its index is at {:?}", excerpt(position)));
                let numbers: Option<Vec<u64>> =
                    position.splitn(4, ':').map(|number| number.parse().ok()).collect();
                let Some(&[start, length, text, 1]) = numbers.as_deref() else { return Err(odd()) };
                let end = start.checked_add(length).filter(|end| *end <= size).ok_or_else(odd)?;
                Self { range: start..end, digest: digest(checksum)?, stated_size: Some(text) }
            }
            (None, Some(checksum)) => {
                let range = size.saturating_sub(FOOTER)..size;
                Self { range, digest: digest(checksum)?, stated_size: None }
            }
            (None, None) => return Err(Error::corrupt("it has no zstd:chunked or eStargz index")),
        };
        limits::INDEX.check(locator.range.end - locator.range.start)?;
        Ok(locator)
    }

    pub fn is_estargz(&self) -> bool {
        self.stated_size.is_none()
    }

    /// Moves from eStargz's footer, which `file` must hold, to the index. Blocks.
    pub fn follow_footer(&mut self, file: &File) -> Result<()> {
        let footer = GzDecoder::new(self.bytes(file));
        let start = footer.header().and_then(|header| {
            let digits = header.extra()?.strip_prefix(b"SG\x16\0")?.strip_suffix(b"STARGZ")?;
            u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
        });
        let start = start.filter(|start| *start < self.range.start);
        let start = start.ok_or_else(|| Error::corrupt("it has no eStargz footer"))?;
        self.range = start..self.range.start;
        limits::INDEX.check(self.range.end - start)
    }

    pub(super) fn text_size(&self, file: &File) -> Result<u64> {
        let size = self.stated_size.map_or_else(|| Ok(self.estargz(file)?.1), Ok::<_, Error>)?;
        limits::INDEX.check(size).map(|()| size)
    }

    /// The checked text. No more is decoded than was stated.
    pub(super) fn text(&self, file: &File) -> Result<Vec<u8>> {
        let mut text = vec![0; self.text_size(file)?.try_into().unwrap_or(0)];
        if self.is_estargz() {
            self.estargz(file)?.0.read_exact(&mut text)?;
            self.digest.verify(&text)?;
        } else {
            std::io::copy(&mut self.digest.checked(self.bytes(file)), &mut std::io::sink())?;
            let mut decoder = zstd::Decoder::with_buffer(self.bytes(file))?;
            decoder.window_log_max(WINDOW_BITS)?;
            decoder.read_exact(&mut text)?;
        }
        Ok(text)
    }

    /// The text and its size.
    fn estargz<'a>(&self, file: &'a File) -> Result<(impl Read + use<'a>, u64)> {
        let plain = MultiGzDecoder::new(self.bytes(file)).take(limits::INDEX.max + 512);
        let mut tar = tarball::Reader::new(BufReader::new(plain));
        match tar.next_entry()? {
            Some(Entry { path, kind: Kind::File(size), .. }) if path == *ESTARGZ_INDEX => {
                Ok((tar, size))
            }
            _ => Err(Error::corrupt(format!("its footer does not lead to {ESTARGZ_INDEX}"))),
        }
    }

    fn bytes<'a>(&self, file: &'a File) -> impl BufRead + use<'a> {
        BufReader::with_capacity(64 << 10, Span(file, self.range.clone()))
    }
}
