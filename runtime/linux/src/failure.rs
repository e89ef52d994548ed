//! Named points at which a test can make a debug build crash, fail or stall. A release build has
//! none.
//!
//! `DAVIT_FAILURE_POINTS` names a directory. Each point that is reached adds its name to the file
//! `reached` there, and then looks for a file of its own:
//!
//! | File | Effect |
//! |---|---|
//! | `NAME.crash` | The file is removed, and the process kills itself |
//! | `NAME.fail` | The file is removed, and the point returns an error |
//! | `NAME.stall` | The file becomes `NAME.stalled`, and the point waits until that is removed |

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

fn directory() -> Option<PathBuf> {
    if cfg!(debug_assertions) {
        std::env::var_os("DAVIT_FAILURE_POINTS").map(Into::into)
    } else {
        None
    }
}

/// Whether [`point`] can do anything, such as block.
pub fn is_armed() -> bool {
    directory().is_some()
}

/// Does what a test has asked for at this point.
pub fn point(name: impl std::fmt::Display) -> io::Result<()> {
    let Some(dir) = directory() else { return Ok(()) };
    let mut reached =
        std::fs::File::options().create(true).append(true).open(dir.join("reached"))?;
    reached.write_all(format!("{name}\n").as_bytes())?;

    let file = |kind: &str| dir.join(format!("{name}.{kind}"));
    if std::fs::remove_file(file("crash")).is_ok() {
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)?;
    }
    if std::fs::remove_file(file("fail")).is_ok() {
        return Err(io::Error::other(format!("injected failure {name}")));
    }
    if std::fs::rename(file("stall"), file("stalled")).is_ok() {
        while file("stalled").exists() {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
    Ok(())
}
