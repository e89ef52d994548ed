//! The JSON that zstd:chunked and eStargz share, read an entry at a time.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::fs::FileType;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Source;
use super::forest::{Forest, Shape};
use crate::error::{Error, Result, excerpt};
use crate::limits;
use crate::tarball::{Attributes, clean};

/// The files before this one are those that eStargz's builder was told are needed first.
const LANDMARK: &str = ".prefetch.landmark";
/// What a chunk takes here.
const OFFSET_WEIGHT: usize = 16;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entry<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    link_name: Cow<'a, str>,
    mode: u32,
    size: u64,
    uid: u32,
    gid: u32,
    modtime: &'a str,
    dev_major: u32,
    dev_minor: u32,
    xattrs: BTreeMap<String, String>,
    digest: &'a str,
    offset: u64,
    inner_offset: u64,
}

struct Reader<'a> {
    forest: &'a mut Forest,
    /// Where the content ends, and the index starts.
    end: u64,
    /// Where each file's and each chunk's content starts.
    offsets: Vec<u64>,
    landmark: u64,
    /// What has stopped the parser, if that was not the JSON itself.
    fault: Option<Error>,
}

/// Fills the forest's newest layer, whose content ends at this byte of its blob. Returns the landmark's offset, or 0.
pub(super) fn read(text: &[u8], end: u64, forest: &mut Forest) -> Result<u64> {
    check_parts(text)?;
    let mut reader = Reader { forest, end, offsets: vec![end], landmark: 0, fault: None };
    let mut parser = serde_json::Deserializer::from_slice(text);
    let parsed = parser.deserialize_map(&mut reader).and_then(|()| parser.end());
    parsed.map_err(|error| reader.fault.take().unwrap_or_else(|| malformed(error)))?;

    // Until now a file's end is the start of its last chunk, which ends where anything else starts.
    reader.offsets.sort_unstable();
    for source in reader.forest.sources() {
        source.end = reader.offsets[reader.offsets.partition_point(|offset| *offset <= source.end)];
    }
    Ok(reader.landmark)
}

/// The parser copies and quotes what it meets, so no entry and no string may be long.
fn check_parts(text: &[u8]) -> Result<()> {
    /// An entry lies in the list, in the top object.
    const OUTSIDE: usize = 2;
    let (mut depth, mut start, mut at) = (0_usize, 0, 0);
    while let Some(byte) = text.get(at) {
        match byte {
            b'"' => loop {
                let rest = text.get(at + 1..).unwrap_or_default();
                at += 1 + rest.iter().position(|byte| b"\"\\".contains(byte)).unwrap_or(rest.len());
                if text.get(at) != Some(&b'\\') {
                    break;
                }
                at += 1;
            },
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        at += 1;
        if depth <= OUTSIDE {
            limits::INDEX_ENTRY.check(at - std::mem::replace(&mut start, at))?;
        }
    }
    limits::INDEX_ENTRY.check(at - start)
}

fn malformed(error: impl fmt::Display) -> Error {
    Error::corrupt(format!("it is malformed: {}", excerpt(error)))
}

impl<'de> Visitor<'de> for &mut Reader<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an index")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        let mut version = 0;
        while let Some(key) = fields.next_key()? {
            match key {
                "version" => version = fields.next_value()?,
                "entries" => fields.next_value_seed(&mut *self)?,
                _ => fields.next_value().map(|IgnoredAny| ())?,
            }
        }
        if version == 1 { Ok(()) } else { Err(de::Error::custom("only version 1 is known")) }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(entry) = entries.next_element::<Entry<'_>>()? {
            if let Err(fault) = self.add(&entry) {
                self.fault = Some(fault.during(excerpt(&entry.name)));
                return Err(de::Error::custom(""));
            }
        }
        Ok(())
    }

    /// Go writes an empty list so.
    fn visit_none<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_some<D: Deserializer<'de>>(self, entries: D) -> Result<(), D::Error> {
        entries.deserialize_seq(self)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Reader<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, entries: D) -> Result<(), D::Error> {
        entries.deserialize_option(self)
    }
}

impl Reader<'_> {
    fn add(&mut self, entry: &Entry<'_>) -> Result<()> {
        if entry.kind == "chunk" {
            let start = self.offset(entry)?;
            let file = self.forest.last_source().filter(|file| file.end <= start);
            file.ok_or_else(|| Error::corrupt("the chunk follows no file"))?.end = start;
            return Ok(());
        }
        let (path, link) = (clean(as_path(&entry.name)?), as_path(&entry.link_name)?);
        let shape = match entry.kind {
            "reg" if entry.size == 0 => Shape::File(0, None),
            "reg" => {
                let (start, skip) = (self.offset(entry)?, entry.inner_offset);
                limits::INDEX_SKIP.check(skip)?;
                let digest = entry.digest.parse().map_err(Error::corrupt)?;
                self.landmark = if path == *LANDMARK { start } else { self.landmark };
                Shape::File(entry.size, Some(Source { start, end: start, skip, digest }.into()))
            }
            "hardlink" => return self.forest.link(&path, &clean(link), &attributes(entry)?),
            "dir" => Shape::Directory(Default::default()),
            "symlink" if !entry.link_name.is_empty() => Shape::Symlink((*entry.link_name).into()),
            "char" => device(FileType::CharacterDevice, entry)?,
            "block" => device(FileType::BlockDevice, entry)?,
            "fifo" => Shape::Special(FileType::Fifo, 0),
            other => return Err(Error::corrupt(format!("its type is {:?}", excerpt(other)))),
        };
        self.forest.add(&path, shape, attributes(entry)?)
    }

    fn offset(&mut self, entry: &Entry<'_>) -> Result<u64> {
        if entry.offset >= self.end {
            return Err(Error::corrupt("its content lies outside the blob"));
        }
        self.forest.weigh(OFFSET_WEIGHT)?;
        self.offsets.push(entry.offset);
        Ok(entry.offset)
    }
}

/// JSON cannot hold a name that is not UTF-8, and builders write U+FFFD for its odd bytes.
fn as_path(name: &str) -> Result<&Path> {
    limits::INDEX_PATH.check(name.len())?;
    if name.contains(['\0', char::REPLACEMENT_CHARACTER]) {
        return Err(Error::corrupt("a name has a NUL byte, or is not UTF-8"));
    }
    Ok(Path::new(name))
}

/// In the kernel's encoding of 12 bits for the major number and 20 for the minor.
fn device(kind: FileType, entry: &Entry<'_>) -> Result<Shape> {
    let (major, minor) = (entry.dev_major, entry.dev_minor);
    if major >> 12 != 0 || minor >> 20 != 0 || (major, minor) == (0, 0) {
        return Err(Error::corrupt(format!("its device number is {major}:{minor}")));
    }
    Ok(Shape::Special(kind, (minor & 0xff) | major << 8 | (minor & !0xff) << 12))
}

fn attributes(entry: &Entry<'_>) -> Result<Attributes> {
    let Entry { uid, gid, mode, modtime, .. } = *entry;
    if uid == u32::MAX || gid == u32::MAX {
        return Err(Error::corrupt("its owner is -1"));
    }
    let time = match modtime {
        "" => jiff::Timestamp::UNIX_EPOCH,
        text => {
            text.parse::<jiff::Timestamp>().map_err(malformed)?.max(jiff::Timestamp::UNIX_EPOCH)
        }
    };
    if i32::try_from(time.as_second()).is_err() {
        return Err(Error::corrupt("its time is after 2038, which not every file system can hold"));
    }
    let mtime = (time.as_second(), time.subsec_nanosecond().into());
    let mut xattrs = Vec::new();
    for (name, value) in &entry.xattrs {
        as_path(name)?;
        xattrs.push((name.as_bytes().into(), BASE64_STANDARD.decode(value).map_err(malformed)?));
    }
    Ok(Attributes { uid, gid, mode: mode & 0o7777, mtime, xattrs })
}
