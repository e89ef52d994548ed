//! What CRIU opens for the processes. It does so as root, so each must be something that they
//! could have opened themselves.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use davit_linux::error::found;
use davit_rootdir::RootDir;
use prost::Message;
use rustix::fs::{self, Access, AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::{Confinement, REFUSAL};
use crate::checkpoint::file_records::{self as records, File, UnixSocket};
use crate::checkpoint::files::Files;
use crate::checkpoint::{Checkpoint, as_path};
use crate::{init, streams};

/// The entries of `/proc/PID` that lead elsewhere. While it is restored, a process holds descriptors
/// of the host.
const LINKS_IN_PROC: [&str; 6] = ["fd", "map_files", "root", "cwd", "exe", "ns"];

impl Confinement<'_> {
    pub(super) fn check_kinds_of_files(&self, files: &Files) -> Result<()> {
        ensure!(files.links.is_empty(), "it was made with --link-remap");
        for record in &files.encoded {
            let file = File::decode(&record[..])?;
            let is_raw = |kind| ![libc::SOCK_STREAM, libc::SOCK_DGRAM].contains(&kind);
            let (what, needed) = match file.kind {
                records::INET_SOCKET
                    if file.inet.is_some_and(|it| is_raw(it.kind.cast_signed())) =>
                {
                    ("a raw socket", CapabilitySet::NET_RAW)
                }
                records::PACKET_SOCKET => ("a packet socket", CapabilitySet::NET_RAW),
                records::TUN => ("a TUN device", CapabilitySet::NET_ADMIN),
                kind if records::HARMLESS.contains(&kind) => continue,
                kind => bail!("it holds a descriptor of CRIU's type {kind}, which is not allowed"),
            };
            let name = needed.iter_names().next().map_or("", |(name, _)| name);
            ensure!(self.reachable.contains(needed), "it holds {what}, which needs CAP_{name}");
        }
        Ok(())
    }

    /// For a child inside the new container, which gives up its privileges here.
    pub fn check_paths(&self, checkpoint: &Checkpoint) -> Result<()> {
        let first_open_port = first_open_port()?;
        self.act_as_container()?;
        let ghosts: BTreeSet<_> = checkpoint.files.ghosts.values().map(AsRef::as_ref).collect();
        let paths = Paths {
            root: RootDir::open("/")?,
            pids: checkpoint.pids(),
            ghosts: &ghosts,
            checkpoint,
        };
        let check = |record: &Vec<u8>| {
            let file = File::decode(&record[..])?;
            let port = file.inet.as_ref().map_or(0, |socket| socket.port);
            ensure!(
                !(1..first_open_port).contains(&port)
                    || self.reachable.contains(CapabilitySet::NET_BIND_SERVICE),
                "it holds port {port}, which needs CAP_NET_BIND_SERVICE"
            );
            paths.check(file)
        };
        ghosts
            .iter()
            .try_for_each(|path| paths.check_file(path, OFlags::empty()))
            .context(REFUSAL)?;
        checkpoint.files.encoded.iter().try_for_each(check).context(REFUSAL)
    }

    fn act_as_container(&self) -> Result<()> {
        let sets = &self.process.capabilities;
        let mut held = if self.process.uid == 0 { self.reachable } else { sets.ambient };
        // Whoever can become any user can open any user's files.
        held.set(
            CapabilitySet::DAC_OVERRIDE,
            held.intersects(CapabilitySet::SETUID | CapabilitySet::DAC_OVERRIDE),
        );
        init::take_ids(self.process)?;
        let sets = CapabilitySets {
            effective: held,
            permitted: held,
            inheritable: CapabilitySet::empty(),
        };
        rustix::thread::set_capabilities(None, sets).context("take the container's capabilities")
    }
}

/// That of the network namespace that this process is in.
fn first_open_port() -> Result<u32> {
    let text = found(std::fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start"))?;
    Ok(text.and_then(|text| text.trim().parse().ok()).unwrap_or(1024))
}

struct Paths<'a> {
    root: RootDir,
    pids: BTreeSet<u32>,
    ghosts: &'a BTreeSet<&'a Path>,
    checkpoint: &'a Checkpoint,
}

impl Paths<'_> {
    fn check(&self, file: File) -> Result<()> {
        match file.kind {
            records::PATH => {
                let file = records::Path::decode(&file.path.unwrap_or_default()[..])?;
                let is_it =
                    |name: &String| streams::is_external(name) && name.as_bytes() == file.name;
                if file.external && self.checkpoint.streams.iter().any(is_it) {
                    return Ok(());
                }
                self.check_file(as_path(&file.name), OFlags::from_bits_retain(file.flags))
            }
            records::UNIX_SOCKET => {
                self.check_socket(UnixSocket::decode(&file.unix.unwrap_or_default()[..])?)
            }
            records::INOTIFY => {
                file.inotify.unwrap_or_default().watches.iter().try_for_each(|watch| {
                    let path = watch.handle.as_ref().and_then(|handle| handle.path.as_deref());
                    self.check_file(
                        as_path(path.context("it watches a file by its handle")?),
                        OFlags::RDONLY,
                    )
                })
            }
            _ => Ok(()),
        }
    }

    fn check_file(&self, path: &Path, flags: OFlags) -> Result<()> {
        let check = || {
            ensure!(is_plain(path), "it is not a plain path");
            ensure!(!flags.intersects(OFlags::CREATE | OFlags::TRUNC), "its flags would change it");
            if self.is_own_in_proc(path) {
                return Ok(());
            }
            let dir = path.parent().unwrap_or(path);
            if self.ghosts.contains(path) {
                return may_write_in(&self.open(dir, OFlags::PATH)?);
            }
            // A terminal appears only when its master is opened.
            if fs::fstatfs(self.open(dir, OFlags::PATH)?)?.f_type == libc::DEVPTS_SUPER_MAGIC {
                return Ok(());
            }
            self.try_out(path, flags)
        };
        check().with_context(|| format!("the container may not open {path:?}"))
    }

    /// Such a file does not exist yet.
    fn is_own_in_proc(&self, path: &Path) -> bool {
        let Some(rest) = path.to_str().and_then(|path| path.strip_prefix("/proc/")) else {
            return false;
        };
        let parts: Vec<_> = rest.split('/').collect();
        let dead =
            |pid| self.checkpoint.files.of_dead_processes.iter().any(|remap| remap.content == pid);
        parts[0].parse().is_ok_and(|pid| self.pids.contains(&pid) || dead(pid))
            && self
                .open(Path::new("/proc"), OFlags::PATH)
                .is_ok_and(|dir| crate::procfs::is_procfs(&dir).unwrap_or(false))
            && !parts[..parts.len() - 1].iter().any(|part| LINKS_IN_PROC.contains(part))
            && !parts.last().is_some_and(|last| LINKS_IN_PROC[2..5].contains(last))
    }

    fn try_out(&self, path: &Path, flags: OFlags) -> Result<()> {
        let file = self.open(path, OFlags::PATH)?;
        let stat = fs::fstat(&file)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        // A directory may be a process's working one, which it need not be able to list.
        let access = match flags & OFlags::ACCMODE {
            _ if flags.contains(OFlags::PATH) || kind.is_dir() => return Ok(()),
            OFlags::RDONLY => Access::READ_OK,
            OFlags::WRONLY => Access::WRITE_OK,
            _ => Access::READ_OK | Access::WRITE_OK,
        };
        let is_kernels =
            [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC].contains(&fs::fstatfs(&file)?.f_type);
        if is_kernels {
            // Many of these ask for a capability when they are opened.
            return self.open(path, flags & OFlags::ACCMODE | OFlags::NONBLOCK).map(drop);
        }
        // An owner may have changed the mode since, and could change it back.
        if stat.st_uid == rustix::process::geteuid().as_raw() {
            return Ok(());
        }
        Ok(fs::accessat(&self.root, path, access, AtFlags::EACCESS)?)
    }

    /// CRIU removes any socket of this name, binds it and sets its owner.
    fn check_socket(&self, socket: UnixSocket) -> Result<()> {
        ensure!(socket.roles == 0, "it holds a Unix socket whose peer is outside the container");
        let name = as_path(socket.name.split(|byte| *byte == 0).next().unwrap_or_default());
        if name.as_os_str().is_empty() {
            return Ok(());
        }
        let path = as_path(&socket.dir).join(name);
        let check = || {
            ensure!(path.is_absolute(), "it has no directory");
            self.root.resolve(as_path(&socket.dir))?;
            let dir = self.root.resolve(path.parent().context("it has no name")?)?;
            ensure!(!crate::procfs::is_procfs(&dir)?, "it is in /proc");
            let there = found(self.root.open_with(&path, OFlags::PATH | OFlags::NOFOLLOW))?;
            let kind =
                there.map(fs::fstat).transpose()?.map(|stat| FileType::from_raw_mode(stat.st_mode));
            ensure!(kind.is_none_or(FileType::is_socket), "another file has that name");
            may_write_in(&dir)
        };
        check().with_context(|| format!("the container may not bind the socket {path:?}"))
    }

    /// The kernel told CRIU each path, and so it has no symlink in it.
    fn open(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let (flags, resolve) = (flags | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
        Ok(fs::openat2(&self.root, path, flags, Mode::empty(), resolve)?)
    }
}

/// Whether it is absolute, and spelt as the kernel would spell it.
fn is_plain(path: &Path) -> bool {
    let spelt: std::path::PathBuf =
        path.components().filter(|part| *part != Component::ParentDir).collect();
    path.is_absolute()
        && spelt.as_os_str() == path
        && !path.as_os_str().as_encoded_bytes().contains(&0)
}

fn may_write_in(dir: &OwnedFd) -> Result<()> {
    Ok(fs::accessat(dir, c".", Access::WRITE_OK, AtFlags::EACCESS)?)
}
