//! From layers' indexes to a file system that has their names and attributes.
//!
//! An index is hostile input. `locator` finds and checks its text, `index` reads that into a
//! `forest`, and `erofs` writes the forest out. Whatever could come out otherwise than the
//! unpacker's tree is refused here, which makes the pull an ordinary one.

mod erofs;
mod forest;
mod index;
mod locator;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::forest::{Forest, Lower};
pub(crate) use self::locator::{ESTARGZ_INDEX, Locator};
use crate::Digest;
use crate::error::{Error, Result};
use crate::limits::{self, Limits};
use crate::memory::Lender;

/// The attribute that holds a file's [`Source`]. overlayfs hides it from containers.
const SOURCE: &str = "trusted.overlay.davit";

/// Where in its layer's blob a file's content is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(u64, u64, u64, Digest)", into = "(u64, u64, u64, Digest)")]
pub(crate) struct Source {
    /// A zstd frame or a gzip member starts here.
    pub start: u64,
    /// No byte from here on is needed.
    pub end: u64,
    /// How many of the decoded bytes come before the file's.
    pub skip: u64,
    pub digest: Digest,
}

impl From<(u64, u64, u64, Digest)> for Source {
    fn from((start, end, skip, digest): (u64, u64, u64, Digest)) -> Self {
        Self { start, end, skip, digest }
    }
}

impl From<Source> for (u64, u64, u64, Digest) {
    fn from(Source { start, end, skip, digest }: Source) -> Self {
        (start, end, skip, digest)
    }
}

impl Source {
    /// Of a file in the mounted metadata.
    pub fn of(path: &Path) -> Result<Self> {
        let mut text = [0; 256];
        let length = rustix::fs::lgetxattr(path, SOURCE, &mut text)?;
        serde_json::from_slice(&text[..length]).map_err(Error::corrupt)
    }
}

/// A layer of the image.
pub(crate) enum Layer {
    /// Its tree in the store.
    Stored(PathBuf),
    Indexed(Box<Indexed>),
}

pub(crate) struct Indexed {
    /// What its directory is to be called.
    pub name: String,
    pub blob: Digest,
    pub locator: Locator,
    /// Holds at least the index, at its place in the blob.
    pub file: Arc<File>,
}

/// What the indexes say of the image.
pub(crate) struct Summary {
    /// The space that the trees will take, roughly.
    pub bytes: u64,
    /// The most that honest tars with these indexes come to.
    pub limits: Limits,
    /// For each layer, where in its blob the files end that are expected to be needed first.
    pub landmarks: Vec<u64>,
}

/// Writes the EROFS image of these layers, which come bottom first. Blocks.
pub(crate) fn write(
    layers: &[Layer],
    limits: Limits,
    lender: &Lender,
    image: impl Write,
) -> Result<Summary> {
    let indexed = layers.iter().filter_map(|layer| match layer {
        Layer::Indexed(layer) => Some(layer.locator.text_size(&layer.file)),
        Layer::Stored(_) => None,
    });
    let sizes: Vec<u64> = indexed.collect::<Result<_>>()?;
    // Honest entries take less than thrice their text.
    let room = limits::INDEX_ENTRIES.lowered_to(3 * sizes.iter().sum::<u64>() + (512 << 10));
    let _loan = lender.lend(room.max + sizes.iter().max().unwrap_or(&0) + locator::DECODER)?;

    let (mut forest, mut lowers, mut landmarks) =
        (Forest::new(room, limits), Vec::new(), Vec::new());
    for layer in layers {
        lender.cancel.check()?;
        let (lower, landmark) = match layer {
            Layer::Stored(tree) => (Lower::Stored(tree), 0),
            Layer::Indexed(layer) => {
                let mut add = || {
                    let text = layer.locator.text(&layer.file)?;
                    let root = forest.add_layer(&layer.name)?;
                    let landmark = index::read(&text, layer.locator.range.start, &mut forest)?;
                    forest.inherit(&lowers, &lender.cancel)?;
                    Ok((Lower::Indexed(root), landmark))
                };
                add()
                    .map_err(|error: Error| error.during(format!("the index of {}", layer.blob)))?
            }
        };
        lowers.insert(0, lower);
        landmarks.push(landmark);
    }
    let mut image = BufWriter::with_capacity(256 << 10, image);
    erofs::write(&forest, &mut image)?;
    image.flush()?;
    // A tar may list a directory again, has headers and padding, and may hold its index.
    let (entries, texts) = (2 * forest.entries + 1024, sizes.iter().sum::<u64>());
    let unpacked_bytes = limits.unpacked_bytes.min(forest.bytes + entries * 4096 + 2 * texts);
    let limits = Limits { unpacked_bytes, entries: limits.entries.min(entries) };
    Ok(Summary { bytes: forest.bytes, limits, landmarks })
}

/// The EROFS image of one layer with this index, as the text of a zstd:chunked blob of 1 TiB. For
/// the probe and the fuzzer.
pub fn of_index(name: &str, text: &[u8]) -> Result<Vec<u8>> {
    let (mut forest, mut image) =
        (Forest::new(limits::INDEX_ENTRIES, Limits::default()), Vec::new());
    forest.add_layer(name)?;
    index::read(text, 1 << 40, &mut forest)?;
    erofs::write(&forest, &mut image)?;
    Ok(image)
}
