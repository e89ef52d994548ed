//! Paths inside an image or a container, reached only by descriptor.
//!
//! Whoever made the tree chose its symlinks, and may change them while we work. The kernel
//! therefore resolves every path as if the tree were `/` (`openat2` with `RESOLVE_IN_ROOT`), and
//! callers act on the descriptor that comes back, never on the path again.

mod copy;
mod measure;
mod remove;
mod visit;
mod walk;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

pub use copy::{copy_data, copy_tree};
pub use measure::{Measurement, Usage, measure_busy_tree, measure_tree};
pub use remove::{remove_directories, remove_tree};
pub use visit::visit_tree;

/// How many dangling symlinks one creation follows. The kernel's own limit is the same.
const MAX_LINKS: u32 = 40;

/// How often a look-up starts again because a rename or mount raced with a `..` in it.
const MAX_RACES: u32 = 1024;

/// A directory that no path given to it can leave.
#[derive(Debug)]
pub struct RootDir(OwnedFd);

#[derive(Clone, Copy)]
enum Kind {
    Directory,
    File,
}

impl RootDir {
    /// Opens a directory by a path that is itself trusted.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self(fs::open(path.as_ref(), flags, Mode::empty())?))
    }

    /// Opens an existing path with the given flags. Magic links, as in `/proc/self/fd`, fail.
    pub fn open_with(&self, path: impl AsRef<Path>, flags: OFlags) -> io::Result<OwnedFd> {
        let path = Some(path.as_ref()).filter(|path| !path.as_os_str().is_empty());
        let path = path.unwrap_or(Path::new("."));
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        for _ in 0..MAX_RACES {
            match fs::openat2(&self.0, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve) {
                Err(Errno::AGAIN) => {}
                result => return Ok(result?),
            }
        }
        Err(Errno::AGAIN.into())
    }

    /// Returns an `O_PATH` descriptor for whatever `path` leads to.
    pub fn resolve(&self, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
        self.open_with(path, OFlags::PATH)
    }

    /// Reads a regular file of at most `limit` bytes. A FIFO or a device is refused unopened.
    pub fn read(&self, path: impl AsRef<Path>, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open_file(path, limit)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Opens what [`Self::read`] would read. A larger file is [`io::ErrorKind::FileTooLarge`].
    pub fn open_file(&self, path: impl AsRef<Path>, limit: u64) -> io::Result<io::Take<File>> {
        let path = path.as_ref();
        require_regular(&self.resolve(path)?)?;
        let file = self.open_with(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
        require_regular(&file)?;
        if fs::fstat(&file)?.st_size.unsigned_abs() > limit {
            let message = format!("larger than the limit of {limit} bytes");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        Ok(File::from(file).take(limit))
    }

    /// Resolves `path`, first making it and its parents as directories (0755) if it is missing.
    /// A dangling symlink gets its target made, inside the tree.
    pub fn ensure_dir(&self, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
        self.ensure(path.as_ref(), Kind::Directory, &mut { MAX_LINKS })
    }

    /// As [`Self::ensure_dir`], but the last component is made as an empty file (0644).
    pub fn ensure_file(&self, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
        self.ensure(path.as_ref(), Kind::File, &mut { MAX_LINKS })
    }

    fn ensure(&self, path: &Path, kind: Kind, links: &mut u32) -> io::Result<OwnedFd> {
        let parent = match (self.resolve(path), path.parent()) {
            (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => parent,
            (result, _) => return result,
        };
        let dir = self.ensure(parent, Kind::Directory, links)?;
        let Some(name) = path.file_name() else { return self.resolve(path) };
        let made = match kind {
            Kind::Directory => fs::mkdirat(&dir, name, Mode::from(0o755)),
            Kind::File => fs::mknodat(&dir, name, FileType::RegularFile, Mode::from(0o644), 0),
        };
        match made {
            Err(Errno::EXIST) => {
                if let Ok(target) = fs::readlinkat(&dir, name, Vec::new()) {
                    *links = links.checked_sub(1).ok_or(Errno::LOOP)?;
                    let target = std::ffi::OsStr::from_bytes(target.as_bytes());
                    self.ensure(&parent.join(target), kind, links)?;
                }
            }
            other => other?,
        }
        self.resolve(path)
    }
}

fn require_regular(fd: &OwnedFd) -> io::Result<()> {
    match FileType::from_raw_mode(fs::fstat(fd)?.st_mode) {
        FileType::RegularFile => Ok(()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file")),
    }
}

impl From<OwnedFd> for RootDir {
    fn from(directory: OwnedFd) -> Self {
        Self(directory)
    }
}

impl AsFd for RootDir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// A tree to work in, beside a `secret` that must stay out of reach.
    fn tree() -> (tempfile::TempDir, RootDir) {
        let outer = tempfile::tempdir().unwrap();
        std::fs::create_dir(outer.path().join("root")).unwrap();
        std::fs::write(outer.path().join("secret"), "outside").unwrap();
        std::fs::write(outer.path().join("root/secret"), "inside").unwrap();
        let root = RootDir::open(outer.path().join("root")).unwrap();
        (outer, root)
    }

    #[test]
    fn links_and_dots_stop_at_the_root() {
        let (outer, root) = tree();
        symlink("../secret", outer.path().join("root/up")).unwrap();
        symlink("/secret", outer.path().join("root/absolute")).unwrap();
        for path in ["up", "absolute", "../secret", "/../../secret"] {
            assert_eq!(root.read(path, 100).unwrap(), b"inside", "{path}");
        }
    }

    #[test]
    fn a_dangling_link_gets_its_target_made_inside() {
        let (outer, root) = tree();
        root.ensure_dir("/etc").unwrap();
        symlink("../../run/resolve/conf", outer.path().join("root/etc/resolv.conf")).unwrap();
        root.ensure_file("/etc/resolv.conf").unwrap();
        assert!(outer.path().join("root/run/resolve/conf").is_file());
        assert!(!outer.path().join("run").exists());
    }

    #[test]
    fn a_link_loop_is_an_error() {
        let (outer, root) = tree();
        symlink("missing/../loop/x", outer.path().join("root/loop")).unwrap();
        let error = root.ensure_dir("loop").unwrap_err();
        assert_eq!(Errno::from_io_error(&error), Some(Errno::LOOP));
    }

    #[test]
    fn only_small_regular_files_are_read() {
        let (_outer, root) = tree();
        fs::mknodat(&root, "fifo", FileType::Fifo, Mode::from(0o644), 0).unwrap();
        assert_eq!(root.read("fifo", 100).unwrap_err().to_string(), "not a regular file");
        assert_eq!(root.read("secret", 5).unwrap_err().kind(), io::ErrorKind::FileTooLarge);
        assert_eq!(root.read("secret", 6).unwrap(), b"inside");
    }
}
