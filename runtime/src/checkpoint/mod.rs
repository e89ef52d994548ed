//! A checkpoint's images, as a restore reads them.
//!
//! Left to itself, CRIU would rebuild the mounts, namespaces and cgroups that its images describe.
//! Here it never sees those. The runtime builds the container from `config.json` as it does for
//! `run`, and [`stage`] shows CRIU a checkpoint of mere processes, which join that container.

pub mod confine;
mod file_records;
mod files;
mod image;
mod ipc;
mod records;
pub mod stage;
mod tmpfs;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::BufReader;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use davit_linux::mount;
use prost::Message;

use crate::streams;
use files::Files;
use image::{Images, Kind};
use records::{Ids, Inventory, PageMap, Run};

/// runc's name, in the images, for a PID namespace that the container only joins.
pub const SHARED_PIDS: &str = "extRootPidNS";

pub struct Checkpoint {
    images: Images,
    inventory: Inventory,
    /// The first is the container's first.
    processes: Vec<records::Process>,
    /// The first process's, whose namespaces all the others share.
    ids: Ids,
    mounts: Vec<records::Mount>,
    pub files: Files,
    /// What its descriptors 0 to 2 were.
    pub streams: Vec<String>,
    /// If it is not trusted and its container is not root's: the only uid and gid that one of its
    /// files may confer.
    pub sole_user: Option<(u32, u32)>,
}

impl Checkpoint {
    pub fn read(dir: &Path) -> Result<Self> {
        let images = Images::open(dir)?;
        let inventory: Inventory = images.one("inventory.img", Kind::Inventory)?;
        ensure!(inventory.version == 2, "its format has the unknown version {}", inventory.version);
        let processes: Vec<records::Process> = images.all("pstree.img", Kind::Processes)?;
        let first = processes.first().context("it has no process")?;
        let ids: Ids = images.one(&format!("ids-{}.img", first.pid), Kind::Ids)?;
        for pid in processes.iter().map(|process| process.pid) {
            // A zombie has none.
            let other = images.all::<Ids>(&format!("ids-{pid}.img"), Kind::Ids)?;
            let kinds =
                |ids: &Ids| [ids.pid, ids.net, ids.ipc, ids.uts, ids.mnt, ids.user, ids.time];
            ensure!(
                other.iter().all(|other| kinds(other) == kinds(&ids)),
                "process {pid} has a namespace of its own making, which cannot be restored"
            );
        }
        for process in &processes {
            let name = format!("pagemap-{}.img", process.pid);
            if images.names.contains(&name) {
                check_pages(&images, &name).with_context(|| format!("check {name}"))?;
            }
        }
        let streams = serde_json::from_slice::<Vec<String>>(&images.read(streams::FILE)?);
        Ok(Self {
            mounts: images.all(&format!("mountpoints-{}.img", ids.mnt), Kind::Mounts)?,
            files: Files::read(&images)?,
            streams: streams.context(streams::FILE)?.into_iter().take(3).collect(),
            sole_user: None,
            images,
            inventory,
            processes,
            ids,
        })
    }

    /// Of its processes and threads, as they see it.
    pub fn highest_pid(&self) -> u32 {
        let each = self.processes.iter();
        each.flat_map(|process| process.threads.iter().copied().chain([process.pid]))
            .max()
            .unwrap_or(0)
    }

    /// The mode comes last, as a change of owner clears its set-id bits.
    fn set_owner_and_mode(&self, file: &File, uid: u32, gid: u32, mode: u32) -> Result<()> {
        let confers = |bit, id, own| mode & bit != 0 && id != own;
        let changes_ids = |(user, group)| confers(0o4000, uid, user) || confers(0o2000, gid, group);
        ensure!(
            !self.sole_user.is_some_and(changes_ids) || file.metadata()?.is_dir(),
            "a checkpoint cannot grant a set-id file of another user"
        );
        std::os::unix::fs::fchown(file, Some(uid), Some(gid))?;
        Ok(rustix::fs::fchmod(file, (mode & 0o7777).into())?)
    }

    /// Refuses to go on without a mount that the processes had, and whose files they would miss.
    /// What the kernel's own file systems show differs between hosts.
    pub fn check_mounts(&self, made: &[mount::Entry]) -> Result<()> {
        let made: BTreeSet<_> = made.iter().map(|made| made.point.as_str()).collect();
        for point in self.mounts.iter().map(|mount| as_path(&mount.point)) {
            ensure!(
                made.contains(&*point.to_string_lossy())
                    || ["/proc", "/sys", "/dev/console"].iter().any(|top| point.starts_with(top)),
                "the checkpoint has a mount at {point:?}, which config.json does not make"
            );
        }
        Ok(())
    }
}

/// CRIU never stops trying to read pages that are not there.
fn check_pages(images: &Images, map: &str) -> Result<()> {
    const PRESENT: u32 = 1 << 2;
    let mut map = BufReader::new(images.file(map)?);
    Kind::PageMap.skip_heading(&mut map)?;
    let head = PageMap::decode(&image::next_record(&mut map)?.context("it is empty")?[..])?;
    let name = format!("pages-{}.img", head.pages);
    let size = images.file(&name)?.get_ref().metadata()?.len();
    let mut left = size / rustix::param::page_size() as u64;
    while let Some(record) = image::next_record(&mut map)? {
        let run = Run::decode(&record[..])?;
        let pages = if run.flags & PRESENT == 0 { 0 } else { run.pages.into() };
        left = left.checked_sub(pages).with_context(|| format!("{name} is cut short"))?;
    }
    Ok(())
}

fn as_path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}
