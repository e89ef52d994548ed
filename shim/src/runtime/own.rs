//! Our own runtime, which the daemon replaces when another has been installed.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use davit_linux::spawn::{Spawn, path_of};
use rustix::fs::fstat;
use rustix::io::{DupFlags, dup3};

use super::files::new_in_memory;
use crate::lock;
use crate::reaper::Reaper;

pub const NAME: &str = "davit-runtime";

/// The interface of a runtime that does not tell its own.
const FIRST_INTERFACE: u32 = 1;

/// A protected view of `davit-runtime`, and the version of its interface.
pub struct Own(Mutex<(OwnedFd, u32)>);

impl Own {
    /// The runtime that started us is the one that we inherit, and has left word in our arguments.
    pub fn inherited(program: OwnedFd) -> Self {
        let told = crate::told("--runtime-interface=").next();
        Self(Mutex::new((program, told.unwrap_or(FIRST_INTERFACE))))
    }

    pub fn path(&self) -> PathBuf {
        path_of(&lock(&self.0).0)
    }

    /// Whether it has `--log-pid`.
    pub fn logs_pids(&self) -> bool {
        lock(&self.0).1 > FIRST_INTERFACE
    }

    /// Whether it has `run --hold`.
    pub fn holds(&self) -> bool {
        lock(&self.0).1 >= 3
    }

    /// Takes another, unless that might not understand our calls or our containers' state. Returns
    /// why it was declined. After an error it may be offered again.
    pub async fn replace(&self, offered: OwnedFd, reaper: &Reaper) -> Result<Option<String>> {
        let identity = |program: &OwnedFd| fstat(program).map(|stat| (stat.st_dev, stat.st_ino));
        if identity(&offered)? == identity(&lock(&self.0).0)? {
            return Ok(None);
        }
        let theirs = interface_of(&offered, reaper).await?;
        let (program, ours) = &mut *lock(&self.0);
        if theirs < *ours {
            return Ok(Some(format!(
                "the pod keeps its {NAME}, whose interface has version {ours}: \
                 the one that is installed has {theirs}"
            )));
        }
        // Under the same number, where the daemon looks to see which one we have.
        dup3(offered, program, DupFlags::CLOEXEC)?;
        *ours = theirs;
        Ok(None)
    }
}

async fn interface_of(program: &OwnedFd, reaper: &Reaper) -> Result<u32> {
    let (output, watch) = (new_in_memory()?, reaper.watch());
    let args = [NAME.into(), "interface".into()];
    let spawn =
        Spawn { program: &path_of(program), args: &args, env: &[], fds: &[output.as_fd(); 3] };
    let mut child = watch.claim(spawn.start().with_context(|| format!("run the new {NAME}"))?)?;
    let exit = tokio::time::timeout(Duration::from_secs(5), child.exit()).await;
    match exit.with_context(|| format!("ask the new {NAME} for its interface"))?.code {
        0 => {}
        // It knows no such command.
        1 => return Ok(FIRST_INTERFACE),
        code => anyhow::bail!("the new {NAME} exited with code {code}"),
    }
    let mut text = [0; 16];
    let length = output.read_at(&mut text, 0)?;
    Ok(String::from_utf8_lossy(&text[..length]).trim().parse().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    /// `false` answers as a runtime of the first interface does.
    #[tokio::test]
    async fn a_runtime_is_taken_unless_its_interface_is_older() {
        let (reaper, open) = (Reaper::start().unwrap(), |path| File::open(path).unwrap().into());
        // The test harness has other threads, which take SIGCHLD.
        let own = reaper.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_millis(1)).await;
                own.reap();
            }
        });
        for (interface, kept) in [(2, "/bin/true"), (1, "/bin/false")] {
            let own = Own(Mutex::new((open("/bin/true"), interface)));
            let declined = own.replace(open("/bin/false"), &reaper).await.unwrap();
            assert_eq!(declined.is_some(), interface == 2);
            assert_eq!(own.path().canonicalize().unwrap(), std::fs::canonicalize(kept).unwrap());
        }
    }
}
