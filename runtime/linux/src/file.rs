//! Small files that are replaced whole, and text as editors save it.

use std::fs::{DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

/// Replaces `path` by rename, so that a reader sees the old content or the new and never a part.
/// Writers of one path must not overlap. Nothing is synced.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    write_and_rename(path, content, mode, false)
}

/// As [`replace`], but the content survives a power cut once this returns.
pub fn replace_synced(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    write_and_rename(path, content, mode, true)?;
    path.parent().map_or(Ok(()), |dir| std::fs::File::open(dir)?.sync_all())
}

fn write_and_rename(path: &Path, content: &[u8], mode: u32, sync: bool) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let mut file =
        OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
    let written = file
        .write_all(content)
        .and_then(|()| if sync { file.sync_data() } else { Ok(()) })
        .and_then(|()| std::fs::rename(&draft, path));
    if written.is_err() {
        let _ = std::fs::remove_file(&draft);
    }
    written
}

/// Makes a directory, and any missing parents, that only its owner can enter.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Reads a text file as UTF-8, or as UTF-16 if its byte order mark says so, without the mark.
/// What is malformed becomes U+FFFD, as in Go's readers.
pub fn read_text(path: &Path) -> io::Result<Vec<u8>> {
    let bytes = std::fs::read(path)?;
    // A newline that a shell has appended to UTF-16 is half a character.
    Ok(encoding_rs::UTF_8.decode(&bytes).0.trim_end_matches(char::REPLACEMENT_CHARACTER).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn byte_order_marks_do_not_change_the_text() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("text");
        for saved in [&b"hi"[..], b"\xEF\xBB\xBFhi", b"\xFF\xFEh\0i\0", b"\xFE\xFF\0h\0i\n"] {
            replace(&path, saved, 0o600).unwrap();
            assert_eq!(read_text(&path).unwrap(), b"hi");
        }
    }
}
