//! What CRIU opens for the processes. It does so as root, so each must be something that they
//! could have opened themselves.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use davit_linux::error::found;
use prost::Message;
use rustix::fs::OFlags;
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::paths::Paths;
use super::{Confinement, REFUSAL};
use crate::checkpoint::file_records::{self as records, File, InetSocket, Memory, UnixSocket};
use crate::checkpoint::image::Kind;
use crate::checkpoint::{Checkpoint, as_path};
use crate::{init, streams};

/// The numbers of files that CRIU opens with other flags than their own, and those flags.
type Reopenings = BTreeSet<(u64, u32)>;

impl Confinement<'_> {
    /// For a child inside the new container, which gives up its privileges here.
    pub fn check_files(&self, checkpoint: &Checkpoint) -> Result<()> {
        let (mapped, open_ports) = (mappings(checkpoint)?, first_open_port()?);
        self.act_as_container()?;
        let mut checker = Checker {
            confinement: self,
            checkpoint,
            paths: Paths::new(checkpoint)?,
            open_ports,
            names: BTreeMap::new(),
            reopenings: mapped,
        };
        checker.check_all().context(REFUSAL)
    }

    fn act_as_container(&self) -> Result<()> {
        let process = self.process;
        let mut held = if process.uid == 0 { self.reachable } else { process.capabilities.ambient };
        // Whoever can become any user can open any user's files.
        if held.contains(CapabilitySet::SETUID) {
            held |= CapabilitySet::DAC_OVERRIDE;
        }
        init::take_ids(process)?;
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: held, permitted: held, inheritable: none };
        rustix::thread::set_capabilities(None, sets).context("take the container's capabilities")
    }

    fn require(&self, any_of: CapabilitySet, what: &str) -> Result<()> {
        let name = any_of.iter_names().next().map_or("", |(name, _)| name);
        ensure!(self.reachable.intersects(any_of), "it holds {what}, which needs CAP_{name}");
        Ok(())
    }
}

struct Checker<'a> {
    confinement: &'a Confinement<'a>,
    checkpoint: &'a Checkpoint,
    paths: Paths<'a>,
    /// The lowest port that anyone may bind.
    open_ports: u32,
    names: BTreeMap<u64, Vec<u8>>,
    reopenings: Reopenings,
}

impl Checker<'_> {
    fn check_all(&mut self) -> Result<()> {
        let files = &self.checkpoint.files;
        files.ghosts.values().try_for_each(|path| self.paths.check_file(path, 0))?;
        files.encoded.iter().try_for_each(|record| self.check(File::decode(&record[..])?))?;
        self.reopenings.iter().try_for_each(|(id, flags)| {
            let name =
                self.names.get(id).with_context(|| format!("it has no path for file {id}"))?;
            self.paths.check_file(as_path(name), *flags)
        })
    }

    fn check(&mut self, file: File) -> Result<()> {
        match file.kind {
            records::PATH => self.check_path(Message::decode(&file.path.unwrap_or_default()[..])?),
            records::FIFO => {
                let path = file.fifo.and_then(|fifo| fifo.path).context("a FIFO has no path")?;
                self.reopenings.insert((path.into(), OFlags::RDWR.bits()));
                Ok(())
            }
            records::TERMINAL => {
                let terminal = file.terminal.unwrap_or_default();
                let path = terminal.path.context("a terminal has no path")?;
                self.reopenings.insert((path.into(), terminal.flags));
                Ok(())
            }
            records::INOTIFY => {
                file.inotify.iter().flat_map(|it| &it.watches).try_for_each(|watch| {
                    let path = watch.handle.as_ref().and_then(|handle| handle.path.as_deref());
                    self.paths
                        .check_file(as_path(path.context("it watches a file by its handle")?), 0)
                })
            }
            records::UNIX_SOCKET => {
                self.paths.check_socket(&UnixSocket::decode(&file.unix.unwrap_or_default()[..])?)
            }
            records::INET_SOCKET => self.check_socket(&file.inet.unwrap_or_default()),
            records::PACKET_SOCKET => {
                self.confinement.require(CapabilitySet::NET_RAW, "a packet socket")
            }
            records::TUN => self.confinement.require(CapabilitySet::NET_ADMIN, "a TUN device"),
            kind if records::HARMLESS.contains(&kind) => Ok(()),
            kind => bail!("it holds a descriptor of CRIU's type {kind}, which is not allowed"),
        }
    }

    fn check_path(&mut self, file: records::Path) -> Result<()> {
        let is_it = |name: &String| streams::is_external(name) && name.as_bytes() == file.name;
        if !(file.external && self.checkpoint.streams.iter().any(is_it)) {
            self.paths.check_file(as_path(&file.name), file.flags)?;
        }
        let earlier = self.names.insert(file.id.into(), file.name);
        ensure!(earlier.is_none(), "it has two files with the number {}", file.id);
        Ok(())
    }

    fn check_socket(&self, socket: &InetSocket) -> Result<()> {
        let require = |any_of, what: &str| self.confinement.require(any_of, what);
        if ![libc::SOCK_STREAM, libc::SOCK_DGRAM].contains(&socket.kind.cast_signed()) {
            return require(CapabilitySet::NET_RAW, "a raw socket");
        }
        if socket.options.as_ref().is_some_and(|options| options.mark != 0) {
            require(CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW, "a marked socket")?;
        }
        if (1..self.open_ports).contains(&socket.port) {
            require(CapabilitySet::NET_BIND_SERVICE, &format!("port {}", socket.port))?;
        }
        Ok(())
    }
}

fn mappings(checkpoint: &Checkpoint) -> Result<Reopenings> {
    const PRIVATE_FILE: u32 = 1 << 6;
    const SHARED_FILE: u32 = 1 << 7;
    const MEMFD: u32 = 1 << 14;
    let mut all = Reopenings::new();
    for process in &checkpoint.processes {
        let memory: Vec<Memory> =
            checkpoint.images.all(&format!("mm-{}.img", process.pid), Kind::Memory)?;
        let areas = memory.iter().flat_map(|memory| &memory.areas);
        for area in areas
            .filter(|area| area.kind & (PRIVATE_FILE | SHARED_FILE) != 0 && area.kind & MEMFD == 0)
        {
            let most = if area.kind & SHARED_FILE == 0 { OFlags::RDONLY } else { OFlags::RDWR };
            all.insert((area.file, area.flags.unwrap_or(most.bits())));
        }
    }
    Ok(all)
}

/// That of the network namespace that this process is in.
fn first_open_port() -> Result<u32> {
    let text = found(std::fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start"))?;
    Ok(text.and_then(|text| text.trim().parse().ok()).unwrap_or(1024))
}
