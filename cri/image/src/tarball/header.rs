//! The fields of a 512-byte tar header. The `tar` crate's accessors refuse the blank and negative
//! numbers that real writers leave there.

use tar::Header;

use super::pax::Pax;
use super::{Attributes, Kind};
use crate::error::{Error, Result};

/// Reads octal digits, or GNU's big-endian two's complement if the top bit is set.
fn signed(field: &[u8]) -> Option<i64> {
    match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let top = i64::from((first << 1).cast_signed() >> 1);
            rest.iter().try_fold(top, |sum, byte| sum.checked_mul(256)?.checked_add((*byte).into()))
        }
        _ => {
            let start = field.iter().take_while(|byte| b" \0".contains(byte)).count();
            let digits = field[start..].split(|byte| *byte == 0).next()?.trim_ascii_end();
            digits.iter().try_fold(0, |sum, digit| {
                Some(sum * 8 + i64::from(char::from(*digit).to_digit(8)?))
            })
        }
    }
}

pub(super) fn invalid(what: &str) -> Error {
    Error::corrupt(format!("a tar header has an invalid {what}"))
}

pub(super) fn unsigned(field: &[u8], what: &str) -> Result<u64> {
    signed(field).and_then(|number| number.try_into().ok()).ok_or_else(|| invalid(what))
}

/// Old writers summed signed bytes.
pub(super) fn has_valid_checksum(header: &Header) -> bool {
    let (before, after) = (&header.as_bytes()[..148], &header.as_bytes()[156..]);
    let sum = |widen: fn(&u8) -> i64| {
        before.iter().chain(after).map(widen).sum::<i64>() + 8 * i64::from(b' ')
    };
    signed(&header.as_old().cksum).is_some_and(|stated| {
        stated == sum(|byte| (*byte).into()) || stated == sum(|byte| byte.cast_signed().into())
    })
}

/// The name, with the ustar prefix, whatever the header gives as its ustar version.
pub(super) fn name(header: &Header) -> Vec<u8> {
    if &header.as_bytes()[257..263] != b"ustar\0" {
        return header.path_bytes().into();
    }
    let mut header = header.clone();
    header.as_mut_bytes()[263..265].copy_from_slice(b"00");
    header.path_bytes().into()
}

pub(super) fn device(header: &Header, kind: fn(u32, u32) -> Kind) -> Result<Kind> {
    // The kernel has 12 bits for one and 20 for the other, and would drop the rest.
    let number = |field, bits: u32| {
        let number = signed(field).and_then(|number| u32::try_from(number).ok());
        number.filter(|number| number >> bits == 0).ok_or_else(|| invalid("device number"))
    };
    let bytes = header.as_bytes();
    Ok(kind(number(&bytes[329..337], 12)?, number(&bytes[337..345], 20)?))
}

pub(super) fn attributes(header: &Header, pax: Pax) -> Result<Attributes> {
    let fields = header.as_old();
    let id = |extended: Option<u64>, field, what| {
        let id = extended.map_or_else(|| unsigned(field, what), Ok)?;
        u32::try_from(id).ok().filter(|id| *id != u32::MAX).ok_or_else(|| invalid(what))
    };
    let mode = signed(&fields.mode).and_then(|mode| u32::try_from(mode & 0o7777).ok());
    let mtime = pax.mtime.or_else(|| Some((signed(&fields.mtime)?, 0)));
    let mtime = mtime.ok_or_else(|| invalid("time"))?;
    Ok(Attributes {
        uid: id(pax.uid, &fields.uid, "uid")?,
        gid: id(pax.gid, &fields.gid, "gid")?,
        mode: mode.ok_or_else(|| invalid("mode"))?,
        // As under containerd, a time that 64 bits of nanoseconds cannot count becomes 1970.
        mtime: if (0..i64::MAX / 1_000_000_000).contains(&mtime.0) { mtime } else { (0, 0) },
        xattrs: pax.xattrs,
    })
}
