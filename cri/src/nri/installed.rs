//! Plugins that are installed as programs, and that the daemon starts itself.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use davit_linux::error::found;
use davit_linux::spawn::Spawn;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, waitpid};

use super::plugin::full_name;
use crate::task;

const MAX_CONFIG: u64 = 1 << 20;

/// One that has been started.
pub struct Installed {
    pub config: String,
    pub socket: UnixStream,
    pub child: Child,
}

/// Its processes are killed when this is dropped.
pub struct Child(Pid);

impl Child {
    /// Nobody else reaps it, so its pid is still its own.
    pub fn kill(&self) {
        let _ = kill_process_group(self.0, Signal::KILL);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
        let pid = self.0;
        tokio::spawn(task::blocking(move || Ok(waitpid(Some(pid), WaitOptions::empty())?)));
    }
}

/// The programs in a directory, in order. Blocks.
pub fn find(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = found(std::fs::read_dir(dir))?.into_iter().flatten();
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    let is_other =
        |file: std::fs::Metadata| !file.is_file() || file.permissions().mode() & 0o111 == 0;
    paths.retain(|path| !path.metadata().is_ok_and(is_other));
    paths.sort();
    Ok(paths)
}

/// `name` is that of its file. Blocks.
pub fn start(program: &Path, name: &str, config_dir: &Path) -> Result<Installed> {
    let (index, own_name) = name.split_once('-').context("its name is not NN-name")?;
    full_name(index, own_name)?;
    let mut magic = Vec::new();
    File::open(program)?.take(4).read_to_end(&mut magic)?;
    ensure!(magic != b"\0asm", "it is a WebAssembly plugin, and davit runs only native programs");
    let config = read_config([name, own_name].map(|name| config_dir.join(format!("{name}.conf"))))?;

    let (socket, theirs) = UnixStream::pair()?;
    socket.set_nonblocking(true)?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let env = [("NAME", own_name), ("IDX", index), ("SOCKET", "3")]
        .map(|(key, value)| format!("NRI_PLUGIN_{key}={value}").into());
    let fds = [null.as_fd(), null.as_fd(), null.as_fd(), theirs.as_fd()];
    let pid = Spawn { program, args: &[program.into()], env: &env, fds: &fds }.start();
    let child = Child(Pid::from_raw(pid.context("start it")?).context("it has no pid")?);
    Ok(Installed { config, socket, child })
}

/// The first of these that exists.
fn read_config(paths: [PathBuf; 2]) -> Result<String> {
    for path in paths {
        let read = || {
            let Some(file) = found(path.metadata())? else { return Ok(None) };
            ensure!(file.is_file(), "it is not a regular file");
            ensure!(file.len() <= MAX_CONFIG, "it is over the limit of {MAX_CONFIG} bytes");
            Ok(Some(String::from_utf8(davit_linux::file::read_text(&path)?)?))
        };
        if let Some(text) = read().with_context(|| format!("read {}", path.display()))? {
            return Ok(text);
        }
    }
    Ok(String::new())
}
