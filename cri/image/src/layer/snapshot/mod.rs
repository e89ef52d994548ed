//! A tree that a container has written, as a tar archive for a checkpoint, and back again.
//!
//! The container chose what is in the tree, and anyone may have made the archive. So neither way
//! follows a link out of the tree, and both keep to the limits of an image's layer.

mod apply;
mod pack;
mod rules;

use std::io::{self, Read, Write};

pub use self::apply::apply;
pub use self::pack::{Merged, pack};
pub use self::rules::Rules;

/// What the name of a whiteout starts with.
const WHITEOUT: &str = ".wh.";

/// The entry that empties its directory.
const EMPTIES: &str = ".wh..wh..opq";

/// Copies an archive through gzip.
pub fn compress(mut archive: impl Read, to: impl Write) -> io::Result<()> {
    let mut encoder = flate2::write::GzEncoder::new(to, flate2::Compression::fast());
    io::copy(&mut archive, &mut encoder)?;
    encoder.finish().map(drop)
}
