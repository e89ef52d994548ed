//! The codec against itself, and against damaged input.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tokio_util::codec::{Decoder as _, Encoder as _};

use super::*;
use crate::replay;
use crate::wire::Role;

fn frames() -> impl Strategy<Value = Vec<Frame>> {
    let id = || prop_oneof![9 => 1..10u32, 1 => 1..CONTROL];
    let role = prop::option::weighted(0.9, select(&Role::ALL[..]));
    let headers = (role, any::<Option<u16>>(), prop::option::of("[01]|.{0,40}"))
        .prop_map(|(role, port, request)| Headers { role, port, request });
    let frame = prop_oneof![
        4 => (id(), headers).prop_map(|(id, headers)| Frame::Open(id, headers)),
        4 => (id(), vec(any::<u8>(), 1..200)).prop_map(|(id, data)| Frame::Data(id, data.into())),
        1 => id().prop_map(Frame::Accept),
        1 => id().prop_map(Frame::End),
        1 => id().prop_map(Frame::Reset),
        1 => any::<u32>().prop_map(Frame::Ping),
    ];
    vec(frame, 1..30)
}

fn encode(frames: &[Frame]) -> Vec<u8> {
    let (mut encoder, mut bytes) = (Encoder::default(), BytesMut::new());
    frames.iter().for_each(|frame| encoder.encode(frame.clone(), &mut bytes).unwrap());
    bytes.into()
}

/// Decodes `bytes` as if they arrived `step` at a time.
fn decode(bytes: &[u8], step: usize) -> io::Result<Vec<Frame>> {
    let (mut decoder, mut input, mut frames) = (Decoder::default(), BytesMut::new(), Vec::new());
    for piece in bytes.chunks(step) {
        input.extend_from_slice(piece);
        while let Some(frame) = decoder.decode(&mut input)? {
            frames.push(frame);
        }
        assert!(input.len() < HEAD + limits::CONTROL_FRAME);
    }
    Ok(frames)
}

/// Joins neighbouring data of one stream, since frame boundaries mean nothing.
fn joined(mut frames: Vec<Frame>) -> Vec<Frame> {
    frames.dedup_by(|next, kept| match (next, kept) {
        (Frame::Data(a, more), Frame::Data(b, data)) if a == b => {
            *data = [&data[..], more].concat().into();
            true
        }
        _ => false,
    });
    frames
}

fn damage(mut bytes: Vec<u8>, changes: &[(Index, u8)]) -> Vec<u8> {
    changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
    bytes
}

fn control(kind: u8, flags: u8, body: &[u8]) -> Vec<u8> {
    let length = u32::try_from(body.len()).unwrap().to_be_bytes();
    [&[0x80, 3, 0, kind, flags], &length[1..], body].concat()
}

fn syn_stream(flags: u8, block: &[u8]) -> Vec<u8> {
    let block = headers::Deflater::default().deflate(block).unwrap();
    control(1, flags, &[&[0, 0, 0, 1, 0, 0, 0, 0, 0, 0], &block[..]].concat())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn frames_survive_being_cut_anywhere(frames in frames(), step in 1..300usize) {
        prop_assert_eq!(joined(decode(&encode(&frames), step).unwrap()), joined(frames));
    }

    #[test]
    fn damaged_input_means_the_same_however_it_is_cut(
        frames in frames(), changes in vec(any::<(Index, u8)>(), 1..4), step in 1..300usize,
    ) {
        let bytes = damage(encode(&frames), &changes);
        let meaning = |step| decode(&bytes, step).map(joined).ok();
        prop_assert_eq!(meaning(step), meaning(bytes.len()));
    }

    #[test]
    fn no_session_outlasts_its_client_or_answers_with_bad_frames(
        choice: u8, frames in frames(), changes in vec(any::<(Index, u8)>(), 0..2),
    ) {
        let input = [vec![choice], damage(encode(&frames), &changes)].concat();
        prop_assert!(decode(&replay::spdy(&input).unwrap(), 100).is_ok());
    }
}

#[test]
fn the_dictionary_is_the_one_that_peers_expect() {
    let adler32 = &encode(&[Frame::Accept(1)])[HEAD + 4 + 2..][..4];
    assert_eq!(adler32, [0xe3, 0xc6, 0xa7, 0xc2]);
}

#[test]
fn a_fin_on_a_control_frame_ends_the_stream() {
    let frames = decode(&syn_stream(1, &[0; 4]), 1).unwrap();
    assert_eq!(frames, [Frame::Open(1, Headers::default()), Frame::End(1)]);
}

#[test]
fn flow_control_and_unknown_frames_are_skipped() {
    let bytes = [encode(&[Frame::Probe]), control(9, 0, &[1; 8]), control(99, 0, b"?")].concat();
    assert_eq!(decode(&[bytes, encode(&[Frame::Goodbye])].concat(), 3).unwrap(), [Frame::Goodbye]);
}

#[test]
fn a_header_block_may_neither_inflate_past_the_limit_nor_lie_about_its_size() {
    assert!(decode(&syn_stream(0, &[0; limits::CONTROL_FRAME]), 100).is_ok());
    let lengths: [&[u8]; 2] = [&[0xff; 4], &[0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff]];
    for block in [&[0; limits::CONTROL_FRAME + 1][..], &[0; 100_000]].into_iter().chain(lengths) {
        assert!(decode(&syn_stream(0, block), 100).is_err());
    }
}

#[test]
fn a_data_stream_that_fills_up_without_its_error_stream_ends_the_session() {
    let headers = Headers { role: Some(Role::Data), port: Some(80), request: None };
    let mut frames = vec![Frame::Open(1, headers)];
    frames.resize(limits::CHUNKS_IN + 2, Frame::Data(1, "x".into()));
    let answer = replay::spdy(&[vec![2], encode(&frames)].concat()).unwrap();
    assert_eq!(decode(&answer, 100).unwrap()[0], Frame::Accept(1));
}
