//! NRI's multiplexer finds the same messages however its input is cut into reads, and finds them
//! again in its own frames. The first byte is the size of a read.

#![no_main]

#[path = "../../src/nri/frames.rs"]
mod frames;

use frames::{Channel, Parser};

/// The messages, and whether an error ended them.
fn parse(bytes: &[u8], read: usize) -> (Vec<(Channel, Vec<u8>)>, bool) {
    let (mut parser, mut messages) = (Parser::default(), Vec::new());
    for mut input in bytes.chunks(read) {
        while let Some(next) = parser.next(&mut input).transpose() {
            let Ok(message) = next else { return (messages, true) };
            messages.push(message);
        }
        assert!(input.is_empty() && parser.held() <= bytes.len());
    }
    (messages, false)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((read, bytes)) = input.split_first() else { return };
    let whole = parse(bytes, usize::MAX);
    assert_eq!(parse(bytes, usize::from(*read) + 1), whole);
    let again = whole.0.iter().flat_map(|(channel, one)| frames::encode(*channel, one).unwrap());
    assert_eq!(parse(&Vec::from_iter(again), usize::MAX), (whole.0, false));
});
