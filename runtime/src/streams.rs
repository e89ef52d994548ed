//! The standard streams that a container got from outside. A checkpoint only names them, and a
//! restore puts its own in their place.

use std::fs::File;
use std::os::fd::BorrowedFd;

use anyhow::Result;
use davit_linux::mount::{self, Attributes};
use davit_linux::spawn;
use rustix::fs::{AtFlags, FileType, StatVfsMountFlags, StatxFlags};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stderr, stdin, stdout};

use crate::init::devices;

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

/// Where the host's `/dev/null` is to stand in for one of these streams, swaps it for a read-only
/// view, through which root cannot chmod it.
pub fn shield_null(names: &[String]) -> Result<()> {
    let streams =
        [stdin(), stdout(), stderr()].into_iter().zip([dup2_stdin, dup2_stdout, dup2_stderr]);
    for ((stream, replace), name) in streams.zip(names) {
        if is_external(name) && devices::is_null(&rustix::fs::fstat(stream)?) {
            let view = mount::clone_tree(devices::host_null()?, false)?;
            Attributes::READ_ONLY.apply(&view, false)?;
            replace(File::options().read(true).write(true).open(spawn::path_of(&view))?)?;
        }
    }
    Ok(())
}

/// What CRIU calls a pipe, a FIFO, a file or such a view.
fn name(fd: BorrowedFd<'_>) -> Option<String> {
    const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID;
    let facts = rustix::fs::statx(fd, c"", AtFlags::EMPTY_PATH, wanted).ok()?;
    let file = || format!("file[{:x}:{:x}]", facts.stx_mnt_id, facts.stx_ino);
    let is_view =
        || rustix::fs::fstatvfs(fd).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::RDONLY));
    match FileType::from_raw_mode(facts.stx_mode.into()) {
        FileType::Fifo if rustix::fs::fstatfs(fd).ok()?.f_type == PIPEFS_MAGIC => {
            Some(format!("pipe:[{}]", facts.stx_ino))
        }
        FileType::Fifo | FileType::RegularFile => Some(file()),
        FileType::CharacterDevice => is_view().then(file),
        _ => None,
    }
}
