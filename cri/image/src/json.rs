//! JSON from outside. A parsed document takes a hundred times the memory of its text at worst, so
//! it is sized up first.

use serde::de::DeserializeOwned;

use crate::error::{Error, Result, excerpt};
use crate::limits::{self, Limit};

/// What a document will come to.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Size {
    /// Of its text, with U+FFFD for what is not UTF-8.
    bytes: usize,
    /// An empty list or object counts twice.
    values: usize,
    depth: usize,
}

impl Size {
    pub fn of(text: &[u8]) -> Self {
        let length = |chunk: std::str::Utf8Chunk<'_>| {
            chunk.valid().len() + if chunk.invalid().is_empty() { 0 } else { 3 }
        };
        let mut size = Self { bytes: text.utf8_chunks().map(length).sum(), values: 1, depth: 0 };
        let (mut depth, mut is_quoted, mut is_escaped) = (0_usize, false, false);
        for byte in text {
            match byte {
                _ if is_escaped => is_escaped = false,
                b'\\' => is_escaped = true,
                b'"' => is_quoted = !is_quoted,
                _ if is_quoted => {}
                b',' => size.values += 1,
                b'[' | b'{' => {
                    depth += 1;
                    (size.values, size.depth) = (size.values + 1, size.depth.max(depth));
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
        size
    }

    pub fn check(&self, values: Limit) -> Result<()> {
        limits::JSON_TEXT.check(self.bytes)?;
        limits::JSON_DEPTH.check(self.depth)?;
        values.check(self.values)
    }

    /// The most that parsing takes. The dearest value is an object of one field.
    pub fn memory(&self) -> u64 {
        (self.values * 320 + self.bytes * 4) as u64
    }
}

pub(crate) fn from_json<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    Size::of(bytes).check(limits::JSON_VALUES)?;
    davit_lenient::parse(bytes)
        .map_err(|error| Error::corrupt(format!("malformed {what}: {}", excerpt(error))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_outside_strings_counts() {
        let text = b"{\"a,[\\\"{\\\\\": [1, [2], \"\xff\"], \"b\": 3}";
        assert_eq!(Size::of(text), Size { bytes: text.len() + 2, values: 7, depth: 3 });
    }
}
