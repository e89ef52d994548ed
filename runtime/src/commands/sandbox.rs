//! `sandbox` and `sandbox-root`, both hidden: the program of the container that a sandboxed runtime
//! starts first, and a root in which it can run. They stand in for a pause image.

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{SigSet, Signal};

use crate::sys;

/// Where the program is in its root.
const PROGRAM: &str = "davit-runtime";

/// Does nothing until it is asked to end, as at the node's shutdown. As the first process of a PID
/// namespace it inherits orphans, but gVisor does not shield it from signals as Linux would.
pub fn idle() -> Result<()> {
    sys::reap_automatically();
    SigSet::all().thread_block()?;
    Ok(SigSet::from(Signal::SIGTERM).wait().map(drop)?)
}

/// Copies this program into a directory, with the libraries that it needs if it is not static.
/// Each pod gets a copy, so that no file is shared between sandboxes.
pub fn furnish(words: &[OsString]) -> Result<()> {
    let [root] = words else { bail!("name one directory") };
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let copy = |from: &Path, to: &Path| {
        let to = Path::new(root).join(to.strip_prefix("/").unwrap_or(to));
        let copy = || {
            to.parent().map(std::fs::create_dir_all).transpose()?;
            std::io::copy(&mut File::open(from)?, &mut File::create(&to)?)?;
            std::fs::set_permissions(&to, Permissions::from_mode(0o555))
        };
        copy().with_context(|| format!("write {}", to.display()))
    };
    copy("/proc/self/exe".as_ref(), PROGRAM.as_ref())?;
    sys::libraries().iter().try_for_each(|library| copy(library, library))
}
