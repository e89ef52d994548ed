//! Any bytes are refused, or give entries with harmless paths and as much content as they promise.

#![no_main]

use std::io;
use std::path::{Component, Path};

use davit_image::tarball::{Kind, Reader};

libfuzzer_sys::fuzz_target!(|archive: &[u8]| {
    read(archive);
    read(&with_checksums(archive));
});

fn read(archive: &[u8]) {
    let is_plain = |path: &Path| path.components().all(|it| matches!(it, Component::Normal(_)));
    let mut reader = Reader::new(archive);
    while let Ok(Some(entry)) = reader.next_entry() {
        assert!(is_plain(&entry.path));
        assert!(entry.attributes.uid != u32::MAX && entry.attributes.gid != u32::MAX);
        let promised = match entry.kind {
            Kind::File(size) => size,
            Kind::Sparse(size, extents) => {
                assert!(extents.iter().all(|extent| extent.offset + extent.length <= size));
                extents.iter().map(|extent| extent.length).sum()
            }
            Kind::HardLink(target) => {
                assert!(is_plain(&target));
                0
            }
            _ => 0,
        };
        let Ok(length) = io::copy(&mut reader, &mut io::sink()) else { return };
        assert_eq!(length, promised);
    }
}

/// Mends every block that looks like a header, or few mutations would get past the checksum.
fn with_checksums(archive: &[u8]) -> Vec<u8> {
    let mut archive = archive.to_vec();
    for block in archive.chunks_exact_mut(512).filter(|block| block[257] == b'u') {
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().copied().map(u32::from).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    archive
}
