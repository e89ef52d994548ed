//! The node's processes.

use std::path::PathBuf;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal};

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub name: String,
}

/// Every process but the kernel's threads.
pub fn all() -> Vec<Process> {
    let pids = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter_map(find).collect()
}

pub fn find(pid: i32) -> Option<Process> {
    const KERNEL_THREAD: u64 = 0x20_0000;
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<&str> = rest.split(' ').collect();
    let process = Process { pid, parent: fields[1].parse().ok()?, name: name.into() };
    (fields[6].parse::<u64>().ok()? & KERNEL_THREAD == 0).then_some(process)
}

pub fn signal(pid: i32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

/// Runs a shell line that must succeed, and returns its output.
pub fn shell(line: &str) -> String {
    let output = Command::new("sh").args(["-ec", line]).output().unwrap();
    assert!(
        output.status.success(),
        "`{line}` failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn on_path(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|dir| dir.join(name))
        .find(|path| path.is_file())
}

/// A child that is killed when it is dropped.
pub struct Service(pub Child);

impl Service {
    pub fn start(command: &mut Command) -> Self {
        Self(
            command
                .spawn()
                .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program())),
        )
    }

    pub fn pid(&self) -> i32 {
        self.0.id().try_into().unwrap()
    }

    /// Panics with its log if it has exited.
    pub fn assert_running(&mut self, log: &std::path::Path) {
        let status = self.0.try_wait().unwrap();
        assert!(
            status.is_none(),
            "it ended with {status:?}: {}",
            std::fs::read_to_string(log).unwrap()
        );
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
