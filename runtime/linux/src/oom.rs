//! What the OOM killer has done.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::cgroup;

/// The file of a cgroup that counts its kills.
pub const EVENTS: &str = "memory.events";

/// How many processes it has killed in a cgroup and beneath it. `None` if that cannot be read.
pub fn kills_in(cgroup: &Path) -> Option<u64> {
    cgroup::field(&std::fs::read_to_string(cgroup.join(EVENTS)).ok()?, "oom_kill")
}

/// The cgroups of its victims, as far as the kernel's log still has them.
pub fn logged_victims() -> Vec<String> {
    let flags = OFlags::NONBLOCK.bits().cast_signed();
    let Ok(mut log) = File::options().read(true).custom_flags(flags).open("/dev/kmsg") else {
        return Vec::new();
    };
    let (mut record, mut victims) = (vec![0; 8192], Vec::new());
    loop {
        match log.read(&mut record) {
            Ok(length @ 1..) => {
                let text = String::from_utf8_lossy(&record[..length]);
                let rest = text.split_once(",task_memcg=").map(|(_, rest)| rest);
                victims.extend(rest.and_then(|rest| rest.split(',').next()).map(String::from));
            }
            // Records were overwritten while we read.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::PIPE) => {}
            _ => return victims,
        }
    }
}
