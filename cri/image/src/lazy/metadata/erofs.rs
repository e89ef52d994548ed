//! Writes a forest in the kernel's EROFS format, as overlayfs wants a layer without data.
//!
//! After the superblock come the inodes, in the forest's order. Each is followed by its extended
//! attributes and then by its directory entries or its link, at once if all fits into one block and
//! else in blocks of their own. A regular file is one hole. All numbers are little-endian.

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::FileType;

use super::SOURCE;
use super::forest::{Directory, Forest, Id, Node, Shape};
use crate::layer::overlay::{HAS_WHITEOUTS, OPAQUE};

const BLOCK: usize = 4096;
const SUPERBLOCK: std::ops::Range<usize> = 1024..1152;
/// An inode starts at a multiple of this, and the quotient is its number.
const SLOT: usize = 32;
const INODE: usize = 64;
const DIRECTORY_ENTRY: usize = 12;

#[derive(Clone, Copy)]
enum Layout {
    Blocks = 0,
    Inline = 2,
    Chunks = 4,
}

/// An inode's variable parts.
#[derive(Default)]
struct Body {
    xattrs: Vec<u8>,
    data: Vec<u8>,
}

/// Where they go.
struct Place {
    inode: usize,
    layout: Layout,
    data: usize,
}

pub(super) fn write(forest: &Forest, image: &mut impl Write) -> io::Result<()> {
    // No size depends on an inode's number, so a first round finds all the numbers.
    let (mut numbers, mut body, mut end) =
        (vec![0; forest.nodes.len()], Body::default(), SUPERBLOCK.end);
    for (id, node) in forest.nodes.iter().enumerate() {
        body.fill(forest, id, &numbers)?;
        let place = body.place(node, end);
        (numbers[id], end) = (place.inode / SLOT, place.data + body.data.len());
    }
    let (size, mut written) = (end.next_multiple_of(BLOCK), 0);
    let mut put = |at: usize, bytes: &[u8]| {
        io::copy(&mut io::repeat(0).take((at - written) as u64), image)?;
        written = at + bytes.len();
        image.write_all(bytes).map(|()| written)
    };
    end = put(SUPERBLOCK.start, &superblock(numbers[0], numbers.len(), size / BLOCK))?;
    for (id, node) in forest.nodes.iter().enumerate() {
        body.fill(forest, id, &numbers)?;
        let place = body.place(node, end);
        put(place.inode, &body.inode(node, &place))?;
        put(place.inode + INODE, &body.xattrs)?;
        end = put(place.data, &body.data)?;
    }
    put(size, &[]).map(drop)
}

/// A structure of `N` bytes, from each field's offset, width and value.
fn structure<const N: usize>(fields: &[(usize, usize, u64)]) -> [u8; N] {
    let mut bytes = [0; N];
    for &(offset, width, value) in fields {
        bytes[offset..offset + width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
    bytes
}

fn superblock(root: usize, inodes: usize, blocks: usize) -> [u8; 128] {
    const MAGIC: u64 = 0xe0f5_e1e2;
    const HAS_CHUNKED_FILES: u64 = 4;
    structure(&[
        (0, 4, MAGIC),
        (12, 1, BLOCK.ilog2().into()),
        (14, 2, root as u64),
        (16, 8, inodes as u64),
        (36, 4, blocks as u64),
        (80, 4, HAS_CHUNKED_FILES),
    ])
}

impl Body {
    fn fill(&mut self, forest: &Forest, id: Id, numbers: &[usize]) -> io::Result<()> {
        let node = &forest.nodes[id];
        self.xattrs.clear();
        self.data.clear();
        node.attributes.xattrs.iter().for_each(|(name, value)| self.xattr(name, value));
        match &node.shape {
            Shape::Directory(directory) => {
                for (is_on, mark) in
                    [(directory.is_opaque, OPAQUE), (directory.has_whiteouts, HAS_WHITEOUTS)]
                {
                    if is_on {
                        self.xattr(mark.0.as_bytes(), mark.1);
                    }
                }
                self.entries(forest, id, directory, numbers);
            }
            Shape::File(_, Some(source)) => {
                let redirect = [b"/", node.path.as_os_str().as_bytes()].concat();
                self.xattr(b"trusted.overlay.metacopy", b"");
                self.xattr(b"trusted.overlay.redirect", &redirect);
                self.xattr(SOURCE.as_bytes(), &serde_json::to_vec(source)?);
                // The address of its only chunk, which is none.
                self.data.extend(u32::MAX.to_le_bytes());
            }
            Shape::Symlink(text) => self.data.extend(text.as_bytes()),
            Shape::File(_, None) | Shape::Special(..) => {}
        }
        Ok(())
    }

    fn xattr(&mut self, name: &[u8], value: &[u8]) {
        let prefixes: [(&[u8], u64); 3] = [(b"user.", 1), (b"trusted.", 4), (b"security.", 6)];
        let split = |(prefix, code)| Some((name.strip_prefix(prefix)?, code));
        let Some((name, code)) = prefixes.into_iter().find_map(split) else { return };
        // The list starts with a header, which counts no shared attributes.
        self.xattrs.resize(self.xattrs.len().max(12), 0);
        let (of_name, of_value) = (name.len() as u64, value.len() as u64);
        self.xattrs.extend(structure::<4>(&[(0, 1, of_name), (1, 1, code), (2, 2, of_value)]));
        self.xattrs.extend_from_slice(name);
        self.xattrs.extend_from_slice(value);
        self.xattrs.resize(self.xattrs.len().next_multiple_of(4), 0);
    }

    /// Sorted by name. Each block has its entries first, and then their names.
    fn entries(&mut self, forest: &Forest, id: Id, directory: &Directory, numbers: &[usize]) {
        let children = directory.children.iter().map(|(name, child)| (&**name, *child));
        let mut all: Vec<_> =
            children.chain([(".", id), ("..", forest.nodes[id].parent)]).collect();
        all.sort();
        let mut rest = &all[..];
        while !rest.is_empty() {
            let mut size = 0;
            let fitting = rest.iter().take_while(|(name, _)| {
                size += DIRECTORY_ENTRY + name.len();
                size <= BLOCK
            });
            let block;
            (block, rest) = rest.split_at(fitting.count());
            self.data.resize(self.data.len().next_multiple_of(BLOCK), 0);
            let mut name_at = block.len() * DIRECTORY_ENTRY;
            for (name, child) in block {
                let (number, kind) = (numbers[*child] as u64, entry_kind(&forest.nodes[*child]));
                let fields = [(0, 8, number), (8, 2, name_at as u64), (10, 1, kind)];
                self.data.extend(structure::<DIRECTORY_ENTRY>(&fields));
                name_at += name.len();
            }
            self.data.extend(block.iter().flat_map(|(name, _)| name.bytes()));
        }
    }

    /// The first place at or after `end`.
    fn place(&self, node: &Node, end: usize) -> Place {
        let (mut inode, head) = (end.next_multiple_of(SLOT), INODE + self.xattrs.len());
        let layout = match node.shape {
            Shape::File(_, Some(_)) => Layout::Chunks,
            _ if self.data.is_empty() => {
                return Place { inode, layout: Layout::Blocks, data: inode + head };
            }
            _ if head + self.data.len() < BLOCK => Layout::Inline,
            _ => {
                let data = (inode + head).next_multiple_of(BLOCK);
                return Place { inode, layout: Layout::Blocks, data };
            }
        };
        // What is inline may not cross into the next block.
        if inode % BLOCK + head + self.data.len() > BLOCK {
            inode = inode.next_multiple_of(BLOCK);
        }
        Place { inode, layout, data: inode + head }
    }

    fn inode(&self, node: &Node, place: &Place) -> [u8; INODE] {
        const IS_EXTENDED: u64 = 1;
        /// A chunk has 2 to the power of this many blocks, which no file reaches.
        const CHUNK_BITS: u64 = 31;
        let attributes = &node.attributes;
        let (size, detail) = match (&node.shape, place.layout) {
            (Shape::File(size, _), Layout::Chunks) => (*size, CHUNK_BITS),
            (Shape::Special(_, device), _) => (0, (*device).into()),
            (_, Layout::Blocks) if !self.data.is_empty() => {
                (self.data.len() as u64, (place.data / BLOCK) as u64)
            }
            _ => (self.data.len() as u64, 0),
        };
        let permissions = if node.kind() == FileType::Symlink { 0o777 } else { attributes.mode };
        structure(&[
            (0, 2, (place.layout as u64) << 1 | IS_EXTENDED),
            // In words of four bytes, of which the header counts as one.
            (2, 2, (self.xattrs.len() / 4).saturating_sub(2) as u64),
            (4, 2, (node.kind().as_raw_mode() | permissions).into()),
            (8, 8, size),
            (16, 4, detail),
            (20, 4, (place.inode / SLOT) as u64),
            (24, 4, attributes.uid.into()),
            (28, 4, attributes.gid.into()),
            (32, 8, attributes.mtime.0.cast_unsigned()),
            (40, 4, attributes.mtime.1.cast_unsigned()),
            (44, 4, node.links.into()),
        ])
    }
}

fn entry_kind(node: &Node) -> u64 {
    match node.kind() {
        FileType::RegularFile => 1,
        FileType::Directory => 2,
        FileType::CharacterDevice => 3,
        FileType::BlockDevice => 4,
        FileType::Fifo => 5,
        FileType::Symlink => 7,
        FileType::Socket | FileType::Unknown => 0,
    }
}
