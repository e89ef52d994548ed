//! PAX extension headers: records of `LENGTH KEY=VALUE\n`, whose values may hold any byte.

use super::header::invalid;
use super::shortened;
use crate::error::{Result, excerpt};
use crate::limits::{SPARSE_EXTENTS, XATTRS};

#[derive(Default)]
pub(super) struct Pax {
    pub path: Option<Vec<u8>>,
    pub link: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub uid: Option<u64>,
    pub gid: Option<u64>,
    pub mtime: Option<(i64, i64)>,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    pub sparse: SparseRecords,
}

/// The `GNU.sparse.*` records of formats 0.0, 0.1 and 1.0.
#[derive(Default)]
pub(super) struct SparseRecords {
    pub name: Option<Vec<u8>>,
    pub size: Option<u64>,
    /// Offsets and lengths in turn.
    pub map: Vec<u64>,
    /// Format 1.0 puts the map in front of the content.
    pub map_in_content: bool,
}

impl Pax {
    pub fn parse(mut body: &[u8]) -> Result<Self> {
        let mut pax = Self::default();
        while !body.is_empty() {
            let (key, value) = take_record(&mut body).ok_or_else(|| invalid("PAX record"))?;
            if key.starts_with(b"GNU.sparse.") {
                let numbers = pax.sparse.map.len() + value.split(|byte| *byte == b',').count();
                SPARSE_EXTENTS.check(numbers / 2)?;
            }
            pax.set(key, value)
                .ok_or_else(|| invalid(&format!("PAX {}", excerpt(key.escape_ascii()))))?;
            XATTRS.check(pax.xattrs.len())?;
        }
        Ok(pax)
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> Option<()> {
        if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
            self.xattrs.push((name.into(), value.into()));
        }
        match key {
            _ if value.is_empty() => {}
            b"path" => self.path = Some(shortened(value)),
            b"linkpath" => self.link = Some(shortened(value)),
            b"size" => self.size = Some(decimal(value)?),
            b"uid" => self.uid = Some(decimal(value)?),
            b"gid" => self.gid = Some(decimal(value)?),
            b"mtime" => self.mtime = Some(time(value)?),
            b"GNU.sparse.name" => self.sparse.name = Some(shortened(value)),
            b"GNU.sparse.major" => self.sparse.map_in_content = value == b"1",
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse.size = Some(decimal(value)?),
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" | b"GNU.sparse.map" => {
                for number in value.split(|byte| *byte == b',') {
                    self.sparse.map.push(decimal(number)?);
                }
            }
            _ => {}
        }
        Some(())
    }
}

fn take_record<'a>(body: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let space = body.iter().position(|byte| *byte == b' ')?;
    let record = body.split_off(..usize::try_from(decimal(&body[..space])?).ok()?)?;
    let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = record.iter().position(|byte| *byte == b'=')?;
    Some((&record[..equals], &record[equals + 1..]))
}

pub(super) fn decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn time(value: &[u8]) -> Option<(i64, i64)> {
    let text = str::from_utf8(value).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let mut digits = fraction.chars().chain(std::iter::repeat('0')).take(9);
    let nanoseconds = digits.try_fold(0, |sum, c| Some(sum * 10 + i64::from(c.to_digit(10)?)))?;
    Some((seconds.parse().ok()?, nanoseconds))
}
