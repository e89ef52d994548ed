//! The standard streams that a container got from outside. A checkpoint only names them, and a
//! restore puts its own in their place.

use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, FileType, StatxFlags};
use rustix::stdio::{stderr, stdin, stdout};

/// The file beside CRIU's images that holds the three names, as it does for runc.
pub const FILE: &str = "descriptors.json";

/// The names of this process's.
pub fn own() -> Vec<String> {
    [stdin(), stdout(), stderr()].map(|fd| name(fd).unwrap_or("/dev/null".into())).into()
}

/// The pipes that a process has as its streams now, for a container that has no record of its own.
pub fn pipes_of(pid: i32) -> Vec<String> {
    let link = |fd| std::fs::read_link(format!("/proc/{pid}/fd/{fd}")).unwrap_or_default();
    (0..3).map(|fd| link(fd).to_string_lossy().into_owned()).collect()
}

/// Whether a stream of this name is to be replaced. The others are opened inside the container.
pub fn is_external(name: &str) -> bool {
    name.starts_with("pipe:[") || name.starts_with("file[")
}

/// What CRIU calls a pipe, a FIFO or a file.
fn name(fd: BorrowedFd<'_>) -> Option<String> {
    const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID;
    let facts = rustix::fs::statx(fd, c"", AtFlags::EMPTY_PATH, wanted).ok()?;
    match FileType::from_raw_mode(facts.stx_mode.into()) {
        FileType::Fifo if rustix::fs::fstatfs(fd).ok()?.f_type == PIPEFS_MAGIC => {
            Some(format!("pipe:[{}]", facts.stx_ino))
        }
        FileType::Fifo | FileType::RegularFile => {
            Some(format!("file[{:x}:{:x}]", facts.stx_mnt_id, facts.stx_ino))
        }
        _ => None,
    }
}
