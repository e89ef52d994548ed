//! The cgroup v2 tree: making, reading, freezing, emptying and removing its nodes.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::PollFlags;
use rustix::fs::{Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::error::found;
use crate::process::poll_until;

/// How long processes get to die or freeze. Only one stuck in the kernel takes this long.
const PATIENCE: Duration = Duration::from_secs(10);

/// The place where cgroup v2 is mounted.
#[derive(Clone, Debug)]
pub struct Tree(PathBuf);

impl Tree {
    /// Finds the tree, which on a hybrid host is not at the usual place.
    pub fn find() -> Result<Self> {
        let is_v2 =
            |path| rustix::fs::statfs(path).is_ok_and(|fs| fs.f_type == libc::CGROUP2_SUPER_MAGIC);
        if let Some(path) =
            ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].into_iter().find(|path| is_v2(*path))
        {
            return Ok(Self(path.into()));
        }
        let mount = crate::mount::table()?.into_iter().find(|mount| mount.kind == "cgroup2");
        let mount = mount.context("cgroup v2 is not mounted, and davit does not use cgroup v1")?;
        Ok(Self(mount.point.into()))
    }

    /// The directory of the cgroup called `name`, such as `/kubepods/pod1`.
    pub fn path(&self, name: &Path) -> Result<PathBuf> {
        let mut path = self.0.clone();
        for component in name.components() {
            match component {
                Component::Normal(part) => path.push(part),
                Component::RootDir | Component::CurDir => {}
                _ => bail!("the cgroup path {name:?} may not contain \"..\""),
            }
        }
        Ok(path)
    }

    /// The tree's top.
    pub fn root(&self) -> Result<Cgroup> {
        Cgroup::open(&self.0).with_context(|| format!("open {}", self.0.display()))
    }

    /// Makes a cgroup and its parents, with every controller that can be handed down to it.
    pub fn create(&self, name: &Path) -> Result<Cgroup> {
        self.create_at(&self.path(name)?)
    }

    /// As [`Self::create`], given a [`Self::path`].
    pub fn create_at(&self, path: &Path) -> Result<Cgroup> {
        let context = || format!("create the cgroup {}", path.display());
        std::fs::create_dir_all(path).with_context(context)?;
        let cgroup = Cgroup::open(path).with_context(context)?;
        self.hand_controllers_down(&cgroup)?;
        Ok(cgroup)
    }

    /// Gives a cgroup every controller that its parents can pass on.
    pub fn hand_controllers_down(&self, cgroup: &Cgroup) -> Result<()> {
        let (offered, present) = (self.root()?.controllers()?, cgroup.controllers()?);
        let parents: Vec<&Path> =
            cgroup.path.ancestors().skip(1).take_while(|dir| dir.starts_with(&self.0)).collect();
        for controller in offered.iter().filter(|controller| !present.contains(controller)) {
            for parent in parents.iter().rev() {
                // A parent that holds processes, or is not ours, refuses. That matters only if a
                // limit needs the controller, and setting that limit will say so.
                let _ =
                    std::fs::write(parent.join("cgroup.subtree_control"), format!("+{controller}"));
            }
        }
        Ok(())
    }
}

/// The name of the cgroup that a process is in. `process` is a pid or `self`.
pub fn name_of(process: impl std::fmt::Display) -> Result<PathBuf> {
    let path = format!("/proc/{process}/cgroup");
    let text = std::fs::read_to_string(&path).with_context(|| format!("read {path}"))?;
    let name = text.lines().find_map(|line| line.strip_prefix("0::"));
    Ok(name.with_context(|| format!("{path} names no cgroup v2"))?.into())
}

/// One open cgroup.
#[derive(Debug)]
pub struct Cgroup {
    path: PathBuf,
    dir: OwnedFd,
}

impl Cgroup {
    /// Opens the cgroup at a [`Tree::path`].
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self { path: path.into(), dir: rustix::fs::open(path, flags, Mode::empty())? })
    }

    /// A second hold on it, which also outlasts its removal.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { path: self.path.clone(), dir: self.dir.try_clone()? })
    }

    /// Its directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Opens one of its files for reading.
    pub fn file(&self, name: &str) -> io::Result<File> {
        self.open_file(name, OFlags::RDONLY)
    }

    fn open_file(&self, name: &str, access: OFlags) -> io::Result<File> {
        Ok(rustix::fs::openat(&self.dir, name, access | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    /// Reads one of its files.
    pub fn read(&self, name: &str) -> io::Result<String> {
        read_all(&self.file(name)?)
    }

    /// Reads a file that holds one number. A missing file and `max` both give `None`.
    pub fn number(&self, name: &str) -> Option<u64> {
        self.read(name).ok()?.trim().parse().ok()
    }

    /// Writes one of its files.
    pub fn write(&self, name: &str, value: &str) -> Result<()> {
        let write = |file| Ok(rustix::io::write(file, value.as_bytes()).map(drop)?);
        let result = self.open_file(name, OFlags::WRONLY).and_then(write);
        result.with_context(|| format!("write {value:?} to {}/{name}", self.path.display()))
    }

    /// The controllers that it has.
    pub fn controllers(&self) -> Result<Vec<String>> {
        let text = self.read("cgroup.controllers").context("read cgroup.controllers")?;
        Ok(text.split_whitespace().map(str::to_owned).collect())
    }

    /// Whether any process is in it or beneath it.
    pub fn is_populated(&self) -> bool {
        self.read("cgroup.events").is_ok_and(|events| field(&events, "populated") == Some(1))
    }

    /// Whether its processes are frozen.
    pub fn is_frozen(&self) -> bool {
        self.read("cgroup.events").is_ok_and(|events| field(&events, "frozen") == Some(1))
    }

    /// Freezes or thaws its processes, and waits until that has happened.
    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        self.write("cgroup.freeze", if frozen { "1" } else { "0" })?;
        self.wait_for("frozen", frozen.into())
    }

    /// The processes in it and beneath it.
    pub fn pids(&self) -> Result<Vec<i32>> {
        let mut pids = Vec::new();
        let mut pending = vec![self.path.clone()];
        while let Some(path) = pending.pop() {
            let Some(cgroup) = found(Self::open(&path))? else { continue };
            // A threaded cgroup cannot be read; its processes are listed by its parent.
            let procs =
                cgroup.read("cgroup.procs").or_else(|error| match error.raw_os_error() {
                    Some(libc::EOPNOTSUPP | libc::ENOENT | libc::ENODEV) => Ok(String::new()),
                    _ => Err(error),
                })?;
            pids.extend(procs.lines().filter_map(|line| line.parse::<i32>().ok()));
            pending.extend(children(&cgroup.dir)?.iter().map(|child| path.join(child)));
        }
        pids.sort_unstable();
        Ok(pids)
    }

    /// Sends `SIGKILL` to every process in it and beneath it, with no race against forks.
    /// Having been removed meanwhile is fine.
    pub fn kill(&self) -> Result<()> {
        unless_removed(self.write("cgroup.kill", "1"))
    }

    /// As [`Self::kill`], given a [`Tree::path`]. Having no such cgroup is fine.
    pub fn kill_at(path: &Path) -> Result<()> {
        let cgroup =
            Self::open(path).with_context(|| format!("open the cgroup {}", path.display()));
        unless_removed(cgroup.and_then(|cgroup| cgroup.kill()))
    }

    /// Kills its processes, waits for them to go, and removes it with all beneath it.
    /// Having no such cgroup is fine.
    pub fn destroy(path: &Path) -> Result<()> {
        let context = || format!("remove the cgroup {}", path.display());
        match rustix::fs::rmdir(path) {
            Ok(()) | Err(Errno::NOENT | Errno::NODEV) => return Ok(()),
            Err(Errno::BUSY) => {}
            Err(error) => return Err(error).with_context(context),
        }
        let Some(cgroup) = found(Self::open(path))? else { return Ok(()) };
        let emptied = cgroup.kill().and_then(|()| unless_removed(cgroup.wait_for("populated", 0)));
        let removed = emptied.and_then(|()| {
            if rustix::fs::rmdir(path).is_err() {
                davit_rootdir::remove_directories(cgroup.dir)?;
                rustix::fs::rmdir(path)?;
            }
            Ok(())
        });
        // systemd may also get to the directory first.
        removed
            .or_else(|error| if path.exists() { Err(error) } else { Ok(()) })
            .with_context(context)
    }

    fn wait_for(&self, key: &str, value: u64) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        let events = self.file("cgroup.events")?;
        while field(&read_all(&events)?, key) != Some(value) {
            let changed = poll_until(events.as_fd(), PollFlags::PRI, deadline)?;
            ensure!(changed, "cgroup.events did not show \"{key} {value}\" within {PATIENCE:?}");
        }
        Ok(())
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.dir.as_fd()
    }
}

/// systemd removes a scope as soon as it is empty. Its files fail first, so the directory's
/// presence says nothing about such an error.
fn unless_removed(result: Result<()>) -> Result<()> {
    result.or_else(|error| match error.downcast_ref().and_then(io::Error::raw_os_error) {
        Some(libc::ENOENT | libc::ENODEV) => Ok(()),
        _ => Err(error),
    })
}

/// The value in a file of `key value` lines, such as `memory.events`.
pub fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

/// The value of `key=value` in a line of such pairs, as in `io.stat`.
pub fn pair<T: std::str::FromStr>(line: &str, key: &str) -> Option<T> {
    line.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
}

/// Reads a cgroup file from its start, which also re-arms `poll` on it.
pub fn read_all(file: &File) -> io::Result<String> {
    let mut text = Vec::new();
    let mut buffer = [0; 4096];
    loop {
        match rustix::io::pread(file, &mut buffer, text.len() as u64)? {
            0 => return String::from_utf8(text).map_err(io::Error::other),
            length => text.extend_from_slice(&buffer[..length]),
        }
    }
}

fn children(dir: &OwnedFd) -> io::Result<Vec<PathBuf>> {
    use std::os::unix::ffi::OsStrExt;
    let mut names = Vec::new();
    // Each directory in it is one more link, and most cgroups have none among their many files.
    if rustix::fs::fstat(dir)?.st_nlink == 2 {
        return Ok(names);
    }
    for entry in Dir::read_from(dir)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if entry.file_type() == FileType::Directory && name != b"." && name != b".." {
            names.push(std::ffi::OsStr::from_bytes(name).into());
        }
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_the_tree() {
        let tree = Tree("/cg".into());
        assert_eq!(tree.path("/a/./b/".as_ref()).unwrap(), Path::new("/cg/a/b"));
        assert!(tree.path("/a/../../b".as_ref()).is_err());
    }

    #[test]
    fn a_key_is_not_confused_with_a_longer_one() {
        assert_eq!(field("oom_kill 2\noom 3\n", "oom"), Some(3));
    }
}
