//! Mounts that exist only in a child's private mount namespace, and listings of what is in them.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Metadata};
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use davit_image::{Digest, Gated};
use tempfile::TempDir;

pub struct Mount {
    holder: Child,
    /// The way in, through the holder's `/proc/PID/root`.
    pub root: PathBuf,
    _dir: TempDir,
}

impl Mount {
    pub fn overlay(store: &Path, lowers: &[PathBuf]) -> Self {
        Self::stack(store, &format!("{},xino=off", joined(store, lowers, ":")))
    }

    pub fn gated(store: &Path, gated: &Gated) -> Self {
        let (lowers, data) = (joined(store, &gated.layers, ":"), joined(store, &gated.data, "::"));
        Self::stack(store, &format!("{lowers}::{data},{}", Gated::OPTIONS))
    }

    /// `lowers` may be followed by further options.
    fn stack(store: &Path, lowers: &str) -> Self {
        // The upper directory is on tmpfs, because unmounting syncs its file system.
        Self::new(
            store,
            &format!(
                "mount -t tmpfs none $0; mkdir $0/root $0/upper $0/work
             LIBMOUNT_FORCE_MOUNT2=always mount -t overlay none $0/root \
                 -o lowerdir={lowers},upperdir=$0/upper,workdir=$0/work"
            ),
        )
    }

    pub fn tmpfs(size: &str) -> Self {
        Self::new(
            Path::new("/"),
            &format!("mkdir $0/root; mount -t tmpfs -o size={size} none $0/root"),
        )
    }

    fn new(from: &Path, script: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut holder = Command::new("unshare")
            .args(["--mount", "--propagation=private", "sh", "-ec"])
            .arg(format!("{script}; echo mounted; exec cat"))
            .arg(dir.path())
            .current_dir(from)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("cannot run unshare");
        let mut line = String::new();
        BufReader::new(holder.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "mounted\n", "`{script}` failed");
        let root = format!("/proc/{}/root{}/root", holder.id(), dir.path().display()).into();
        Self { holder, root, _dir: dir }
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.root.join(path)).unwrap()
    }

    pub fn stat(&self, path: &str) -> Metadata {
        fs::symlink_metadata(self.root.join(path)).unwrap()
    }

    /// Permission bits and owner.
    pub fn owned(&self, path: &str) -> (u32, u32) {
        (self.stat(path).mode() & 0o7777, self.stat(path).uid())
    }

    pub fn tree(&self) -> Tree {
        Tree::of(&self.root)
    }

    /// Every path, joined by spaces.
    pub fn paths(&self) -> String {
        self.tree().0.into_keys().collect::<Vec<_>>().join(" ")
    }
}

fn joined(store: &Path, dirs: &[PathBuf], between: &str) -> String {
    let short = |dir: &PathBuf| dir.strip_prefix(store).unwrap().to_str().unwrap().to_owned();
    dirs.iter().map(short).collect::<Vec<_>>().join(between)
}

impl Drop for Mount {
    fn drop(&mut self) {
        drop(self.holder.stdin.take());
        self.holder.wait().unwrap();
    }
}

/// Every path under a directory, with all there is to know about its file.
#[derive(Debug, Default, PartialEq)]
pub struct Tree(pub BTreeMap<String, Facts>);

#[derive(Clone, Debug, PartialEq)]
pub struct Facts {
    pub mode: String,
    pub owner: (u32, u32),
    pub mtime: (i64, i64),
    /// A digest, a symlink's text or a device number.
    pub content: String,
    pub xattrs: BTreeMap<String, Vec<u8>>,
    /// The first path that names the same file.
    pub first_name: String,
}

impl Tree {
    pub fn of(root: &Path) -> Self {
        let mut tree = Self::default();
        tree.add(root, root, &mut HashMap::new());
        tree
    }

    /// Only the paths, so that no file is read.
    pub fn paths(dir: &Path) -> Vec<PathBuf> {
        let below = |entry: fs::DirEntry| {
            let is_dir = entry.file_type().unwrap().is_dir();
            [vec![entry.path()], if is_dir { Self::paths(&entry.path()) } else { Vec::new() }]
                .concat()
        };
        fs::read_dir(dir).unwrap().flat_map(|entry| below(entry.unwrap())).collect()
    }

    fn add(&mut self, root: &Path, dir: &Path, names: &mut HashMap<(u64, u64), String>) {
        let mut paths: Vec<_> = fs::read_dir(dir).unwrap().map(|one| one.unwrap().path()).collect();
        paths.sort();
        for path in paths {
            let name =
                path.strip_prefix(root).unwrap().as_os_str().as_bytes().escape_ascii().to_string();
            let stat =
                fs::symlink_metadata(&path).unwrap_or_else(|error| panic!("{name}: {error}"));
            let content = match stat.file_type() {
                kind if kind.is_file() => Digest::of(&fs::read(&path).unwrap()).to_string(),
                kind if kind.is_symlink() => fs::read_link(&path).unwrap().display().to_string(),
                _ => stat.rdev().to_string(),
            };
            let first_name = match stat.is_dir() {
                true => name.clone(),
                false => names.entry((stat.dev(), stat.ino())).or_insert(name.clone()).clone(),
            };
            let (mode, owner) = (format!("{:o}", stat.mode()), (stat.uid(), stat.gid()));
            let (mtime, xattrs) = ((stat.mtime(), stat.mtime_nsec()), xattrs(&path));
            self.0.insert(name, Facts { mode, owner, mtime, content, xattrs, first_name });
            if stat.is_dir() {
                self.add(root, &path, names);
            }
        }
    }
}

pub fn xattrs(path: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut buffer = [0; 4096];
    let length = rustix::fs::llistxattr(path, &mut buffer).unwrap();
    let names = String::from_utf8(buffer[..length].to_vec()).unwrap();
    let read = |name: &str| {
        let length = rustix::fs::lgetxattr(path, name, &mut buffer).unwrap();
        (name.to_owned(), buffer[..length].to_vec())
    };
    names.split_terminator('\0').filter(|name| *name != "security.selinux").map(read).collect()
}
