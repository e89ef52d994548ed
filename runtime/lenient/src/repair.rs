//! Mending text that Go reads and `serde_json` refuses.

use std::borrow::Cow;

/// Drops a byte order mark, and puts U+FFFD for bytes that are not UTF-8 and for the escape of
/// half a surrogate pair.
pub fn repaired(json: &[u8]) -> Cow<'_, str> {
    let mut text = String::from_utf8_lossy(json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json));
    let mut at = 0;
    while let Some(offset) = text.as_bytes().iter().skip(at).position(|byte| *byte == b'\\') {
        at += offset;
        let unit = |start: usize| {
            u16::from_str_radix(text.get(start..start + 6)?.strip_prefix("\\u")?, 16).ok()
        };
        match (unit(at), unit(at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at += 6,
            (Some(0xd800..0xe000), _) => text.to_mut().replace_range(at..at + 6, "\\ufffd"),
            _ => {}
        }
        at += 2;
    }
    text
}
