//! The restored processes as the kernel has them, before they run. This holds even where CRIU reads
//! an image differently than we do, or a volume has changed since its paths were checked.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use davit_linux::mount;
use davit_linux::selinux;
use rustix::fs::{self, AtFlags, StatxFlags};
use rustix::stdio::{stderr, stdin, stdout};

use super::{Confinement, REFUSAL};
use crate::checkpoint::records::Credentials;
use crate::init::labels;

impl Confinement<'_> {
    /// `mounts` are the container's.
    pub fn check_processes(&self, pids: &[i32], mounts: &[mount::Entry]) -> Result<()> {
        let mounts = mounts.iter().map(|mount| mount.id).collect();
        for pid in pids {
            let dir = PathBuf::from(format!("/proc/{pid}"));
            let mut links = [entries(&dir.join("fd"))?, entries(&dir.join("map_files"))?].concat();
            for thread in entries(&dir.join("task"))? {
                let status = std::fs::read(thread.join("status"))?;
                let status = String::from_utf8_lossy(&status);
                if !field(&status, "State")?.starts_with('Z') {
                    self.check_thread(&thread, &status).context(REFUSAL)?;
                    links.extend(["root", "cwd", "exe"].map(|name| thread.join(name)));
                }
            }
            check_files(&links, &mounts).context(REFUSAL)?;
        }
        Ok(())
    }

    fn check_thread(&self, dir: &Path, status: &str) -> Result<()> {
        let filtered = field(status, "Seccomp")? == libc::SECCOMP_MODE_FILTER.to_string();
        ensure!(filtered || self.filter.is_none(), "a thread has come back without seccomp");
        if let Some(wanted) = &self.process.selinux_label {
            let (label, wanted) = (selinux::of_process(dir)?, selinux::canonical(wanted)?);
            ensure!(label == wanted, "a thread has come back as {label}, and not as {wanted}");
        }
        self.check_credentials(&credentials(dir, status)?).context("a restored thread")
    }
}

fn credentials(dir: &Path, status: &str) -> Result<Credentials> {
    let numbers = |name| {
        let each = field(status, name)?.split_whitespace().map(str::parse);
        anyhow::Ok(each.collect::<Result<Vec<u32>, _>>()?)
    };
    let ids = |name| <[u32; 4]>::try_from(numbers(name)?).ok().context("malformed ids");
    let set = |name| {
        let bits = u64::from_str_radix(field(status, name)?, 16)?;
        anyhow::Ok(vec![(bits & u64::from(u32::MAX)).try_into()?, (bits >> 32).try_into()?])
    };
    let ([uid, euid, suid, fsuid], [gid, egid, sgid, fsgid]) = (ids("Uid")?, ids("Gid")?);
    let label = labels::apparmor_enabled()
        .then(|| std::fs::read_to_string(dir.join("attr/apparmor/current")));
    // A profile's name is followed by its mode, in brackets.
    let name =
        |label: String| label.rsplit_once(" (").map_or(label.trim(), |(name, _)| name).into();
    Ok(Credentials {
        uid,
        euid,
        suid,
        fsuid,
        gid,
        egid,
        sgid,
        fsgid,
        groups: numbers("Groups")?,
        inheritable: set("CapInh")?,
        permitted: set("CapPrm")?,
        effective: set("CapEff")?,
        bounding: set("CapBnd")?,
        ambient: set("CapAmb")?,
        no_new_privs: field(status, "NoNewPrivs")?.parse()?,
        label: label.transpose()?.map(name),
        socket_label: None,
    })
}

/// The kernel escapes line ends in a thread's name, which therefore cannot forge a field.
fn field<'a>(status: &'a str, name: &str) -> Result<&'a str> {
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    Ok(value.with_context(|| format!("a thread's status has no {name}"))?.trim())
}

/// Whatever a process holds that has a name must lie in the container, or be one of our streams.
fn check_files(links: &[PathBuf], mounts: &BTreeSet<u64>) -> Result<()> {
    for link in links {
        let name = std::fs::read_link(link)?;
        let facts = fs::statx(
            fs::CWD,
            link,
            AtFlags::empty(),
            StatxFlags::BASIC_STATS | StatxFlags::MNT_ID,
        )?;
        let is_it = |stream| {
            fs::fstat(stream).is_ok_and(|stat| {
                (stat.st_dev, stat.st_ino)
                    == (fs::makedev(facts.stx_dev_major, facts.stx_dev_minor), facts.stx_ino)
            })
        };
        ensure!(
            mounts.contains(&facts.stx_mnt_id)
                || name.is_relative()
                || facts.stx_nlink == 0
                || name == Path::new("/[aio] (deleted)")
                || [stdin(), stdout(), stderr()].into_iter().any(is_it),
            "a process holds {name:?}, which is outside the container"
        );
    }
    Ok(())
}

fn entries(dir: &Path) -> Result<Vec<PathBuf>> {
    let list = || std::fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect();
    let paths: std::io::Result<_> = list();
    paths.with_context(|| format!("list {}", dir.display()))
}
