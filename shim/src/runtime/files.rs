//! The files of one runtime call. Our own runtime's are in memory, so that an exec needs no space,
//! and a start that finds none can say so. Any other's are in the bundle, as under containerd.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use davit_proto::shim::report::Report;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::spare;

pub struct Files {
    /// The files in the bundle that are named after this are removed when the call ends.
    scratch: PathBuf,
    pub log: PathBuf,
    /// Without one, the runtime logs the pid.
    pub pid: Option<PathBuf>,
    /// The log, and then the process, if they are in memory.
    in_memory: Vec<File>,
}

impl Files {
    pub fn in_bundle(scratch: PathBuf) -> Self {
        let (log, pid) = (scratch.with_extension("log"), Some(scratch.with_extension("pid")));
        Self { scratch, log, pid, in_memory: Vec::new() }
    }

    pub fn in_memory(scratch: PathBuf) -> Result<Self> {
        let log = new_in_memory()?;
        Ok(Self { scratch, log: path_for_others(&log), pid: None, in_memory: vec![log] })
    }

    pub fn console(&self) -> PathBuf {
        self.scratch.with_extension("tty")
    }

    /// Where a sandbox says which pid a process has inside it. The caller must remove it.
    pub fn inner_pid(&self) -> PathBuf {
        self.scratch.with_extension("inner")
    }

    pub fn write_process(&mut self, process: &[u8]) -> Result<PathBuf> {
        if self.in_memory.is_empty() {
            let path = self.scratch.with_extension("json");
            std::fs::write(&path, process).with_context(|| format!("write {}", path.display()))?;
            return Ok(path);
        }
        let mut file = new_in_memory()?;
        io::Write::write_all(&mut file, process).context("write the process")?;
        let path = path_for_others(&file);
        self.in_memory.push(file);
        Ok(path)
    }

    /// Whether a runtime that keeps its files in the bundle may have failed for want of space. It
    /// could then not log that, and has freed what it had written.
    pub fn may_lack_space(&self) -> bool {
        let bundle = self.scratch.parent().filter(|_| self.in_memory.is_empty());
        // A file system without limits has no blocks or inodes at all.
        bundle.and_then(|bundle| rustix::fs::statvfs(bundle).ok()).is_some_and(|room| {
            (room.f_blocks > 0 && room.f_bavail.saturating_mul(room.f_frsize) < 64 << 10)
                || (room.f_files > 0 && room.f_favail < 8)
        })
    }

    /// What the runtime has logged so far.
    pub fn report(&self) -> Report {
        let read = match self.in_memory.first() {
            Some(log) => Report::read(log, 0),
            None => spare::with(|| Report::read(&File::open(&self.log)?, 0)),
        };
        // A wrapper may know nothing of the log.
        read.unwrap_or_default()
    }

    /// That of the process which the runtime has started.
    pub fn read_pid(&self) -> Result<i32> {
        let Some(path) = &self.pid else {
            return self.report().pid.context("the runtime logged no pid");
        };
        let mut text = String::new();
        spare::with(|| {
            io::Read::read_to_string(&mut io::Read::take(File::open(path)?, 64), &mut text)
        })
        .context("read the pid file")?;
        text.trim().parse().context("the pid file holds no number")
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        let all = ["tty", "log", "pid", "json"];
        for extension in if self.in_memory.is_empty() { &all[..] } else { &all[..1] } {
            let _ = std::fs::remove_file(self.scratch.with_extension(extension));
        }
    }
}

pub fn new_in_memory() -> Result<File> {
    Ok(memfd_create("call", MemfdFlags::CLOEXEC).context("create a file in memory")?.into())
}

/// What a program has written to such a file, up to a limit.
pub fn start_of(file: &File, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len().min(limit).try_into()?];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

/// A path by which another process reaches what one of our descriptors refers to.
pub fn path_for_others(fd: &impl AsRawFd) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), fd.as_raw_fd()).into()
}
