//! The container's `/dev`.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use davit_linux::mount;
use davit_rootdir::RootDir;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;

use crate::plan::devices::Node;

const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// runc adds this link where the kernel has the file.
const CORE: (&str, &str) = ("core", "/proc/kcore");

/// Makes the nodes and the usual links. A user namespace cannot make nodes, and binds the host's.
pub fn create(root: &RootDir, nodes: &[Node], user_namespace: bool) -> Result<()> {
    if nodes.is_empty() {
        return Ok(());
    }
    // The host's ptmx would open terminals of the host.
    for node in nodes.iter().filter(|node| node.path.as_os_str() != "/dev/ptmx") {
        let made = if user_namespace && node.kind != FileType::Fifo {
            bind(root, node)
        } else {
            make(root, node)
        };
        made.with_context(|| format!("create the device {:?}", node.path))?;
    }
    let dev = root.ensure_dir("/dev")?;
    let core = Some(CORE).filter(|(_, target)| fs::stat(*target).is_ok());
    for (name, target) in LINKS.into_iter().chain(core) {
        match fs::symlinkat(target, &dev, name) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => {
                return Err(error).with_context(|| format!("create the link /dev/{name}"));
            }
        }
    }
    Ok(())
}

fn make(root: &RootDir, node: &Node) -> Result<()> {
    let (parent, name) = node.path.parent().zip(node.path.file_name()).context("it has no name")?;
    let dir = root.ensure_dir(parent)?;
    match fs::mknodat(&dir, name, node.kind, Mode::from(node.mode), node.number) {
        Ok(()) => {}
        // The bundle has mounted something there, or has no /dev of its own.
        Err(Errno::EXIST) => return Ok(()),
        Err(Errno::PERM) => return bind(root, node),
        Err(error) => return Err(error.into()),
    }
    if (node.uid, node.gid) != (0, 0) {
        // A shared volume could swap the name meanwhile, so the owner changes by descriptor.
        let made = fs::openat(
            &dir,
            name,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        ensure!(
            is_device(&fs::fstat(&made)?, node.kind, node.number),
            "it was replaced while being made"
        );
        fs::chownat(
            &made,
            c"",
            Some(Uid::from_raw(node.uid)),
            Some(Gid::from_raw(node.gid)),
            AtFlags::EMPTY_PATH,
        )?;
    }
    Ok(())
}

fn bind(root: &RootDir, node: &Node) -> Result<()> {
    let open = |path: &std::path::Path| {
        let source = fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        is_device(&fs::fstat(&source).ok()?, node.kind, node.number).then_some(source)
    };
    // Where the container's name for it is not the host's, udev's index by number still finds it.
    let class = if node.kind == FileType::BlockDevice { "block" } else { "char" };
    let numbered = format!("/dev/{class}/{}:{}", fs::major(node.number), fs::minor(node.number));
    let source = open(&node.path)
        .or_else(|| open(numbered.as_ref()))
        .context("the host has no such device to bind")?;
    Ok(mount::attach(mount::clone_tree(source, false)?, root.ensure_file(&node.path)?)?)
}

pub fn is_device(stat: &Stat, kind: FileType, number: u64) -> bool {
    FileType::from_raw_mode(stat.st_mode) == kind
        && (kind == FileType::Fifo || stat.st_rdev == number)
}

pub fn is_null(stat: &Stat) -> bool {
    is_device(stat, FileType::CharacterDevice, fs::makedev(1, 3))
}

/// The host's `/dev/null`, checked to be that device. Only valid before the root changes.
pub fn host_null() -> Result<OwnedFd> {
    let null = fs::open("/dev/null", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    ensure!(is_null(&fs::fstat(&null)?), "the host's /dev/null is not the null device");
    Ok(null)
}

/// Swaps the host's `/dev/null` for the container's, or root could chmod it through `/dev/stdin`.
pub fn reopen_null_stdio(root: &RootDir) -> Result<()> {
    use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stderr, stdin, stdout};
    let checked = |fd: OwnedFd| {
        ensure!(is_null(&fs::fstat(&fd)?), "it is not the null device");
        Ok(fd)
    };
    let open = || {
        checked(root.resolve("/dev/null")?)?;
        checked(root.open_with("/dev/null", OFlags::RDWR | OFlags::NOCTTY)?)
    };
    for (stream, replace) in
        [stdin(), stdout(), stderr()].into_iter().zip([dup2_stdin, dup2_stdout, dup2_stderr])
    {
        if is_null(&fs::fstat(stream)?) {
            replace(open().context("open the container's /dev/null")?)?;
        }
    }
    Ok(())
}
