//! What is stored about each pod and container: one small file each, replaced by rename.
//!
//! A file is `davit`, a version byte, a CRC-32 and a protobuf message. Protobuf keeps the
//! request exactly as it came, and lets a later release add fields. Never reuse a tag.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use davit_linux::error::found;
use davit_linux::file;
use davit_proto::{cri, shim};
use prost::Message;

const MAGIC: &[u8] = b"davit";
const VERSION: u8 = 1;

#[derive(Clone, PartialEq, Message)]
pub struct PodRecord {
    #[prost(message, required, tag = 1)]
    pub config: cri::PodSandboxConfig,
    #[prost(string, tag = 2)]
    pub handler: String,
    #[prost(int64, tag = 3)]
    pub created_at: i64,
    #[prost(string, tag = 4)]
    pub boot_id: String,
    #[prost(enumeration = "Phase", tag = 5)]
    pub phase: i32,
    #[prost(message, required, tag = 6)]
    pub cgroups: PodCgroups,
    #[prost(string, repeated, tag = 7)]
    pub ips: Vec<String>,
    /// The CNI attachment with ADD's result, as JSON.
    #[prost(bytes, tag = 8)]
    pub attachment: Vec<u8>,
    /// The version of the protocol that its shim speaks. Absent means 1.
    #[prost(uint32, tag = 9)]
    pub shim_version: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Phase {
    /// Not yet listed. A daemon that finds this rolls the pod back.
    Starting = 0,
    Ready = 1,
    NotReady = 2,
}

/// Where a pod's cgroups are.
#[derive(Clone, PartialEq, Message)]
pub struct PodCgroups {
    /// The name of the cgroup that holds the shim's and the containers'.
    #[prost(string, tag = 1)]
    pub parent: String,
    /// Whether davit made it, rather than the kubelet.
    #[prost(bool, tag = 2)]
    pub owned: bool,
    /// The slice in which it is a systemd scope, or empty.
    #[prost(string, tag = 3)]
    pub slice: String,
}

/// What precedes CNI's ADD. It is synced, so that no power cut can leak an address.
#[derive(Clone, PartialEq, Message)]
pub struct NetworkRecord {
    /// The CNI attachment, as JSON.
    #[prost(bytes, tag = 1)]
    pub attachment: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ContainerRecord {
    #[prost(string, tag = 1)]
    pub pod_id: String,
    /// The request without its environment, whose secrets stay off the disk.
    #[prost(message, required, tag = 2)]
    pub config: cri::ContainerConfig,
    #[prost(int64, tag = 3)]
    pub created_at: i64,
    #[prost(string, tag = 4)]
    pub boot_id: String,
    /// The image's name, id and `repository@digest` when the container was made.
    #[prost(string, tag = 5)]
    pub image_name: String,
    #[prost(string, tag = 6)]
    pub image_id: String,
    #[prost(string, tag = 7)]
    pub image_ref: String,
    /// The keys of the layers under its root and its image volumes.
    #[prost(string, repeated, tag = 8)]
    pub layers: Vec<String>,
    #[prost(message, required, tag = 9)]
    pub user: cri::LinuxContainerUser,
    #[prost(int32, tag = 10)]
    pub stop_signal: i32,
    #[prost(string, tag = 11)]
    pub log_path: String,
    /// Absent until it has been started.
    #[prost(message, optional, tag = 12)]
    pub status: Option<shim::Status>,
    /// Why its exit code is unknown, if it is.
    #[prost(string, tag = 13)]
    pub lost: String,
}

pub fn save(path: &Path, record: &impl Message) -> Result<()> {
    file::replace(path, &encode(record), 0o600).with_context(|| format!("write {}", path.display()))
}

pub fn save_synced(path: &Path, record: &impl Message) -> Result<()> {
    file::replace_synced(path, &encode(record), 0o600)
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

fn encode(record: &impl Message) -> Vec<u8> {
    let body = record.encode_to_vec();
    [MAGIC, &[VERSION], &crc32fast::hash(&body).to_le_bytes(), &body].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_cut_anywhere_is_set_aside() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("record");
        let record = PodRecord {
            handler: "runc".into(),
            ips: vec!["10.0.0.2".into()],
            ..Default::default()
        };
        save(&path, &record).unwrap();
        assert_eq!(load(&path).unwrap(), Some(record.clone()));
        for length in 0..encode(&record).len() {
            std::fs::write(&path, &encode(&record)[..length]).unwrap();
            assert_eq!(load::<PodRecord>(&path).unwrap(), None, "cut at {length}");
            assert!(!path.exists() && path.with_extension("torn").exists());
        }
    }

    #[test]
    fn a_newer_record_is_refused_untouched() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, b"davit\x02whatever comes").unwrap();
        assert!(load::<PodRecord>(file.path()).unwrap_err().to_string().contains("newer davit"));
        assert!(file.path().exists());
    }
}
