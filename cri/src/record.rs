//! How pods, networks and containers are stored: one small file each, replaced by rename.
//!
//! A file is `davit`, a version byte, a CRC-32 and a protobuf message. Protobuf keeps the
//! request exactly as it came, and lets a later release add fields. Never reuse a tag.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use davit_linux::error::found;
use davit_linux::file;
use prost::Message;

const MAGIC: &[u8] = b"davit";
const VERSION: u8 = 3;

/// The oldest version whose readers understand a record. A record has no higher one than it needs,
/// so that a node which uses nothing new can go back to an earlier release.
#[derive(Clone, Copy)]
pub enum Version {
    First = 1,
    /// That of a pod in a sandboxed runtime, or of a container that starts from a checkpoint.
    Second = 2,
    /// That of a pod with SELinux labels.
    Third = 3,
}

pub fn save(version: Version, path: &Path, record: &impl Message) -> Result<()> {
    file::replace(path, &encode(version, record), 0o600)
        .with_context(|| format!("write {}", path.display()))
}

pub fn save_synced(path: &Path, record: &impl Message) -> Result<()> {
    file::replace_synced(path, &encode(Version::First, record), 0o600)
        .with_context(|| format!("write {}", path.display()))
}

/// Reads a record. A torn one is renamed aside, and reads as absent. One from a newer release is
/// an error, and is left as it is.
pub fn load<R: Message + Default>(path: &Path) -> Result<Option<R>> {
    let record = read(path)?;
    if record.is_none() {
        set_aside(path);
    }
    Ok(record)
}

/// Renames a record that could not be read, if it is there at all.
pub fn set_aside(path: &Path) {
    if std::fs::rename(path, path.with_extension("torn")).is_ok() {
        tracing::warn!(?path, "set a torn record aside");
    }
}

/// As [`load`], but changes nothing.
pub fn read<R: Message + Default>(path: &Path) -> Result<Option<R>> {
    let Some(bytes) =
        found(std::fs::read(path)).with_context(|| format!("read {}", path.display()))?
    else {
        return Ok(None);
    };
    if let Some([version, a, b, c, d, body @ ..]) = bytes.strip_prefix(MAGIC) {
        ensure!(
            *version <= VERSION,
            "{} has version {version}, from a newer davit; this one reads up to {VERSION}",
            path.display()
        );
        if crc32fast::hash(body).to_le_bytes() == [*a, *b, *c, *d]
            && let Ok(record) = R::decode(body)
        {
            return Ok(Some(record));
        }
    }
    Ok(None)
}

fn encode(version: Version, record: &impl Message) -> Vec<u8> {
    let body = record.encode_to_vec();
    [MAGIC, &[version as u8], &crc32fast::hash(&body).to_le_bytes(), &body].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_cut_anywhere_is_set_aside() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("record");
        let record = String::from("a message of one field");
        save(Version::First, &path, &record).unwrap();
        assert_eq!(load(&path).unwrap(), Some(record.clone()));
        for length in 0..encode(Version::First, &record).len() {
            std::fs::write(&path, &encode(Version::First, &record)[..length]).unwrap();
            assert_eq!(load::<String>(&path).unwrap(), None, "cut at {length}");
            assert!(!path.exists() && path.with_extension("torn").exists());
        }
    }

    #[test]
    fn a_newer_record_is_refused_untouched() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, b"davit\x04whatever comes").unwrap();
        assert!(load::<String>(file.path()).unwrap_err().to_string().contains("newer davit"));
        assert!(file.path().exists());
    }
}
