//! The resize stream: a run of JSON objects that need not line up with frames.

use std::io;

use crate::limits;
use crate::process::Size;
use crate::wire::malformed;

/// Holds the start of an object until its end arrives.
#[derive(Default)]
pub struct Sizes(Vec<u8>);

impl Sizes {
    /// The last size that `data` completes.
    pub fn push(&mut self, data: &[u8]) -> io::Result<Option<Size>> {
        let mut last = None;
        let mut data = data;
        while !data.is_empty() {
            let room = limits::SIZE_OBJECT - self.0.len();
            if room == 0 {
                return Err(malformed("a terminal size is too long"));
            }
            let (piece, rest) = data.split_at(room.min(data.len()));
            self.0.extend_from_slice(piece);
            last = self.take_complete()?.or(last);
            data = rest;
        }
        Ok(last)
    }

    fn take_complete(&mut self) -> io::Result<Option<Size>> {
        let mut last = None;
        let mut objects = serde_json::Deserializer::from_slice(&self.0).into_iter();
        for object in &mut objects {
            match object {
                Ok(size) => last = Some(size),
                Err(error) if error.is_eof() => break,
                Err(error) => return Err(malformed(error)),
            }
        }
        let used = objects.byte_offset();
        self.0.drain(..used);
        Ok(last)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_last_size_wins_however_the_run_is_cut(
            run in prop::collection::vec(any::<(u16, u16)>(), 1..80),
            cut in 1..2000usize,
        ) {
            let object = |(w, h): &(u16, u16)| format!("{{\"Width\":{w},\"Height\":{h}}}\n");
            let text: String = run.iter().map(object).collect();
            let mut sizes = Sizes::default();
            let seen: Vec<_> =
                text.as_bytes().chunks(cut).filter_map(|piece| sizes.push(piece).unwrap()).collect();
            prop_assert_eq!(seen.last().map(|size| (size.width, size.height)), run.last().copied());
        }
    }

    #[test]
    fn names_may_be_lower_case() {
        let size = Sizes::default().push(br#"{"height":2,"width":1}"#).unwrap();
        assert_eq!(size, Some(Size { width: 1, height: 2 }));
    }

    #[test]
    fn an_endless_or_invalid_object_is_refused() {
        let endless = format!("{{\"{}", "x".repeat(limits::SIZE_OBJECT));
        for text in [&endless, r#"{"Width":65536}"#, "}"] {
            assert!(Sizes::default().push(text.as_bytes()).is_err(), "{text}");
        }
    }
}
