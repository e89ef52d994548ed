//! NRI's multiplexer, which carries two ttrpc connections over one socket.
//!
//! A frame is a channel and a length, each a big-endian 32-bit number, and then that many bytes.
//! Each channel is a stream of ttrpc messages, which a sender may cut into frames as it likes.
//! The fuzz target compiles this file too, so it uses only the standard library.

use std::io::{Error, Result};

/// ttrpc's limit on the body of a message.
pub const MAX_BODY: usize = 4 << 20;

/// The header of a ttrpc message, which begins with the length of the body.
pub const HEADER: usize = 10;

const FRAME_HEADER: usize = 8;

/// Frames that are empty or of another channel. NRI has them ignored, but not for ever.
const MAX_STRAYS: usize = 64;

/// Named for the side that serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Plugin,
    Runtime,
}

/// Puts whole messages together. After an error it is of no more use.
#[derive(Default)]
pub struct Parser {
    frame_header: Vec<u8>,
    /// Of the present frame, unless that is a stray.
    channel: Option<Channel>,
    /// The bytes that the present frame still has.
    left: usize,
    messages: [Vec<u8>; 2],
    strays: usize,
}

impl Parser {
    /// Takes from the input until a message is whole, or until there is no more.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<(Channel, Vec<u8>)>> {
        while !input.is_empty() {
            if self.left == 0 {
                let missing = FRAME_HEADER - self.frame_header.len();
                self.frame_header.extend_from_slice(take(input, missing));
                if self.frame_header.len() == FRAME_HEADER {
                    self.begin_frame()?;
                }
                continue;
            }
            let Some(channel) = self.channel else {
                self.left -= take(input, self.left).len();
                continue;
            };
            let message = &mut self.messages[channel as usize];
            let bytes = take(input, self.left.min(whole_length(message)? - message.len()));
            self.left -= bytes.len();
            message.extend_from_slice(bytes);
            if message.len() == whole_length(message)? {
                return Ok(Some((channel, std::mem::take(message))));
            }
        }
        Ok(None)
    }

    /// The bytes of messages that are not whole yet.
    pub fn held(&self) -> usize {
        self.messages.iter().map(Vec::len).sum()
    }

    fn begin_frame(&mut self) -> Result<()> {
        let (channel, length) = (number(&self.frame_header), number(&self.frame_header[4..]));
        self.frame_header.clear();
        self.left = length;
        self.channel = match (channel, length) {
            (1, 1..) => Some(Channel::Plugin),
            (2, 1..) => Some(Channel::Runtime),
            _ => None,
        };
        self.strays += usize::from(self.channel.is_none());
        if length > HEADER + MAX_BODY {
            return Err(too_large("frame", length));
        }
        if self.strays > MAX_STRAYS {
            return Err(Error::other(format!(
                "it sent over {MAX_STRAYS} frames that mean nothing"
            )));
        }
        Ok(())
    }
}

/// The length of the message that begins so, or of a header if that cannot be told yet.
pub fn whole_length(message: &[u8]) -> Result<usize> {
    match if message.len() < HEADER { 0 } else { number(message) } {
        body @ ..=MAX_BODY => Ok(HEADER + body),
        body => Err(too_large("message", body)),
    }
}

/// A message as two frames: its header, and its whole body. A Go plugin cannot take a frame that is
/// larger than the read which it has pending, hangs up on many small ones, and stalls on an empty one.
pub fn encode(channel: Channel, message: &[u8]) -> Result<Vec<u8>> {
    let (mut frames, mut body) = (Vec::with_capacity(message.len() + 2 * FRAME_HEADER), message);
    for part in [take(&mut body, HEADER), body].into_iter().filter(|part| !part.is_empty()) {
        frames.extend((channel as u32 + 1).to_be_bytes());
        frames.extend(u32::try_from(part.len()).map_err(Error::other)?.to_be_bytes());
        frames.extend_from_slice(part);
    }
    Ok(frames)
}

fn take<'a>(input: &mut &'a [u8], at_most: usize) -> &'a [u8] {
    input.split_off(..at_most.min(input.len())).unwrap_or_default()
}

fn number(bytes: &[u8]) -> usize {
    bytes.first_chunk().map_or(0, |bytes| u32::from_be_bytes(*bytes) as usize)
}

fn too_large(what: &str, size: usize) -> Error {
    Error::other(format!("a {what} of {size} bytes is over the limit of {MAX_BODY}"))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    type Messages = Vec<(Channel, Vec<u8>)>;

    fn message(body: &[u8]) -> Vec<u8> {
        [&u32::try_from(body.len()).unwrap().to_be_bytes(), &[0, 0, 0, 1, 1, 0][..], body].concat()
    }

    fn frame(channel: u32, bytes: &[u8]) -> Vec<u8> {
        [&channel.to_be_bytes(), &u32::try_from(bytes.len()).unwrap().to_be_bytes(), bytes].concat()
    }

    /// The messages, and the error that ended them, if the bytes come in reads of this size.
    fn parse(bytes: &[u8], read: usize) -> (Messages, Option<String>) {
        let (mut parser, mut messages) = (Parser::default(), Vec::new());
        for mut input in bytes.chunks(read) {
            while let Some(next) = parser.next(&mut input).transpose() {
                match next {
                    Ok(message) => messages.push(message),
                    Err(error) => return (messages, Some(error.to_string())),
                }
            }
            assert!(input.is_empty() && parser.held() <= bytes.len());
        }
        (messages, None)
    }

    #[test]
    fn a_message_is_sent_as_its_header_and_its_whole_body() {
        let (large, empty) = (message(&[7; 5000]), message(&[]));
        let frames = [frame(1, &large[..10]), frame(1, &large[10..])].concat();
        assert_eq!(encode(Channel::Plugin, &large).unwrap(), frames);
        assert_eq!(encode(Channel::Runtime, &empty).unwrap(), frame(2, &empty));
    }

    #[test]
    fn each_limit_is_met_exactly_and_refused_before_the_bytes_come() {
        let largest = message(&vec![0; MAX_BODY]);
        assert_eq!(parse(&frame(1, &largest), 4096), (vec![(Channel::Plugin, largest)], None));
        let larger = message(&vec![0; MAX_BODY + 1]);
        assert!(parse(&frame(1, &larger)[..8], 1).1.unwrap().contains("a frame of"));
        assert!(parse(&frame(1, &larger[..10]), 1).1.unwrap().contains("a message of"));
        for stray in [frame(1, b""), frame(3, b"abc")] {
            assert_eq!(parse(&stray.repeat(64), 5), (vec![], None));
            assert!(parse(&stray.repeat(65), 5).1.unwrap().contains("mean nothing"));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(12), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn messages_survive_any_cutting_and_mixing_of_channels(
            bodies in [vec(vec(any::<u8>(), 0..200), 0..6), vec(vec(any::<u8>(), 0..200), 0..6)],
            cuts in vec((0..3usize, 0..120usize), 0..60),
            read in 1..300usize,
        ) {
            let sent = bodies.map(|bodies| Vec::from_iter(bodies.iter().map(|body| message(body))));
            let streams = [sent[0].concat(), sent[1].concat(), vec![0xff; 500]];
            let (mut left, mut bytes) = (streams.each_ref().map(Vec::as_slice), Vec::new());
            for (place, length) in cuts.into_iter().chain([(0, usize::MAX), (1, usize::MAX)]) {
                bytes.extend(frame([1, 2, 9][place], take(&mut left[place], length)));
            }
            let (messages, error) = parse(&bytes, read);
            let on = |channel| {
                let own = messages.iter().filter(|(own, _)| *own == channel);
                Vec::from_iter(own.map(|(_, message)| message.clone()))
            };
            prop_assert_eq!(([on(Channel::Plugin), on(Channel::Runtime)], error), (sent, None));
        }

        #[test]
        fn damaged_frames_mean_the_same_however_they_are_read(
            bodies in vec(vec(any::<u8>(), 0..30), 1..8),
            damage in vec((any::<usize>(), prop_oneof![0..4u8, any::<u8>()]), 1..6),
            read in 1..50usize,
        ) {
            let framed = bodies.iter().flat_map(|body| encode(Channel::Plugin, &message(body)));
            let mut bytes = Vec::from_iter(framed.flatten());
            for (place, byte) in damage {
                let length = bytes.len();
                bytes[place % length] = byte;
            }
            let whole = parse(&bytes, bytes.len());
            prop_assert!(whole.0.iter().all(|(_, one)| one.len() == HEADER + number(one)));
            prop_assert_eq!(parse(&bytes, read), whole);
        }
    }
}
