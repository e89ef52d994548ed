//! Whatever a SPDY client sends, its session must end without a panic.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    davit_stream::replay::spdy(input).unwrap();
});
