//! Any text is refused as a layer's index, or becomes a file system of whole blocks.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    if let Ok(image) = davit_image::metadata_of_index("layer", text) {
        assert_eq!(image.len() % 4096, 0);
    }
});
