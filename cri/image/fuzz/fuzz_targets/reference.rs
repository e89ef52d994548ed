//! Any text is refused, or has a full form that means the same and is safe in a URL.

#![no_main]

use davit_image::Reference;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(reference) = text.parse::<Reference>() else { return };
    let full = reference.to_string();
    assert_eq!(full.parse::<Reference>().ok(), Some(reference));
    assert!(full.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@[]".contains(&byte)));
    assert!(!full.split('/').any(|component| matches!(component, "" | "." | "..")));
});
