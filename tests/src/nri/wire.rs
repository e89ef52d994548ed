//! A plugin's end of the connection: ttrpc messages in the frames of two channels. It shares no code
//! with the daemon's end, and accepts no more than a Go plugin does.

use std::io::{BufReader, Read};
use std::os::unix::net::UnixStream;

/// The channel on which the daemon calls the plugin.
pub const TO_PLUGIN: u32 = 1;
/// The channel on which the plugin calls the daemon.
pub const TO_DAEMON: u32 = 2;

pub const REQUEST: u8 = 1;
pub const RESPONSE: u8 = 2;

const HEADER: usize = 10;
const LARGEST_BODY: usize = 4 << 20;
/// Go reads and writes each channel through a buffer of this size.
const BUFFER: usize = 4096;

#[derive(prost::Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub service: String,
    #[prost(string, tag = "2")]
    pub method: String,
    #[prost(bytes, tag = "3")]
    pub payload: Vec<u8>,
}

#[derive(prost::Message)]
pub struct Response {
    #[prost(message, tag = "1")]
    pub status: Option<Status>,
    #[prost(bytes, tag = "2")]
    pub payload: Vec<u8>,
}

#[derive(Clone, prost::Message)]
pub struct Status {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}

pub fn frame(channel: u32, bytes: &[u8]) -> Vec<u8> {
    [&channel.to_be_bytes()[..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

pub fn header(length: usize, stream: u32, kind: u8) -> Vec<u8> {
    [&(length as u32).to_be_bytes()[..], &stream.to_be_bytes(), &[kind, 0]].concat()
}

/// A message in frames as Go cuts it: one buffer's worth, and then the rest.
pub fn framed(channel: u32, stream: u32, kind: u8, body: &[u8]) -> Vec<u8> {
    let whole = [&header(body.len(), stream, kind), body].concat();
    let (first, rest) = whole.split_at(whole.len().min(BUFFER));
    let parts = [first, rest].into_iter().filter(|part| !part.is_empty());
    parts.map(|part| frame(channel, part)).collect::<Vec<_>>().concat()
}

#[derive(Debug, PartialEq)]
pub struct Message {
    pub channel: u32,
    pub stream: u32,
    pub kind: u8,
    pub body: Vec<u8>,
}

pub struct Reader {
    socket: BufReader<UnixStream>,
    /// What each channel has brought of its next messages.
    unread: [Vec<u8>; 2],
}

impl Reader {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket: BufReader::with_capacity(64 << 10, socket), unread: Default::default() }
    }

    /// `None` at the end of the connection. An error says what a Go plugin would have choked on.
    pub fn receive(&mut self) -> Result<Option<Message>, String> {
        loop {
            for (channel, unread) in (TO_PLUGIN..).zip(&mut self.unread) {
                if unread.len() >= HEADER && number(unread) as usize > LARGEST_BODY {
                    return Err(format!("a message of {} bytes", number(unread)));
                }
                if lacking(unread) == 0 {
                    let rest = unread.split_off(HEADER + number(unread) as usize);
                    let mut head = std::mem::replace(unread, rest);
                    let (stream, kind, body) =
                        (number(&head[4..]), head[8], head.split_off(HEADER));
                    return Ok(Some(Message { channel, stream, kind, body }));
                }
            }
            let mut head = [0; 8];
            let Ok(()) = self.socket.read_exact(&mut head) else { return Ok(None) };
            let (channel, length) = (number(&head), number(&head[4..]) as usize);
            let unread = self.unread.get_mut(channel.wrapping_sub(TO_PLUGIN) as usize);
            let unread = unread.ok_or(format!("a frame on channel {channel}"))?;
            // A frame must fit the read that is waiting for it.
            let room = lacking(unread).max(BUFFER);
            if length == 0 || length > room {
                return Err(format!("a frame of {length} bytes for a read of {room}"));
            }
            let had = unread.len();
            unread.resize(had + length, 0);
            let Ok(()) = self.socket.read_exact(&mut unread[had..]) else { return Ok(None) };
        }
    }
}

/// How many bytes are missing from the header, or else from the body.
fn lacking(unread: &[u8]) -> usize {
    let wanted = if unread.len() < HEADER { HEADER } else { HEADER + number(unread) as usize };
    wanted.saturating_sub(unread.len())
}

fn number(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(bytes[..4].try_into().unwrap())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn read(frames: &[&[u8]]) -> Result<Option<Message>, String> {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        frames.iter().for_each(|bytes| ours.write_all(&frame(TO_PLUGIN, bytes)).unwrap());
        drop(ours);
        Reader::new(theirs).receive()
    }

    #[test]
    fn a_long_message_is_taken_only_if_its_header_comes_apart_and_no_frame_is_empty() {
        let (head, body) = (header(5000, 3, REQUEST), vec![7; 5000]);
        let whole = Message { channel: TO_PLUGIN, stream: 3, kind: REQUEST, body: body.clone() };
        assert_eq!(read(&[&head, &body]), Ok(Some(whole)));
        assert!(read(&[&[&head[..], &body].concat()]).unwrap_err().contains("5010 bytes"));
        assert!(read(&[&head, &[], &body]).unwrap_err().contains(" 0 bytes"));
    }
}
