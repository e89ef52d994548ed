//! The System V objects of a checkpoint, which CRIU makes again in the container's IPC namespace.

use std::fs::File;
use std::io::Write;
use std::str::FromStr;

use anyhow::{Context, Result};
use prost::Message;
use rustix::fs::{AtFlags, Mode, OFlags};

use super::Checkpoint;
use super::image::Kind;
use super::records::IpcLimits;
use crate::procfs::Proc;

impl Checkpoint {
    /// Fits the staged images to the IPC namespace that this process is in. CRIU insists on setting
    /// its limits, so it is given those that it has. The containers of a pod have each saved all of
    /// the pod's objects, and only the first to be restored brings them back.
    pub fn fit_to_ipc_namespace(&self, proc: &Proc, staged: &File) -> Result<()> {
        let id = self.ids.ipc;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let image = rustix::fs::openat(staged, format!("ipcns-var-{id}.img"), flags, Mode::RUSR)?;
        File::from(image).write_all(&Kind::IpcLimits.encode([limits(proc)?.encode_to_vec()])?)?;
        for kind in ["shm", "msg", "sem"] {
            let name = format!("ipcns-{kind}-{id}.img");
            let is_empty =
                || anyhow::Ok(proc.read(&format!("sysvipc/{kind}"))?.lines().count() <= 1);
            if self.images.names.contains(&name) && !is_empty()? {
                rustix::fs::unlinkat(staged, name, AtFlags::empty())?;
            }
        }
        Ok(())
    }
}

fn limits(proc: &Proc) -> Result<IpcLimits> {
    let sem = proc.read("sys/kernel/sem")?;
    Ok(IpcLimits {
        sem: sem.split_whitespace().map(str::parse).collect::<Result<_, _>>()?,
        msgmax: number(proc, "kernel/msgmax")?,
        msgmnb: number(proc, "kernel/msgmnb")?,
        msgmni: number(proc, "kernel/msgmni")?,
        auto_msgmni: 0,
        shmmax: number(proc, "kernel/shmmax")?,
        shmall: number(proc, "kernel/shmall")?,
        shmmni: number(proc, "kernel/shmmni")?,
        shm_rmid_forced: number(proc, "kernel/shm_rmid_forced")?,
        queues_max: number(proc, "fs/mqueue/queues_max")?,
        msg_max: number(proc, "fs/mqueue/msg_max")?,
        msgsize_max: number(proc, "fs/mqueue/msgsize_max")?,
    })
}

fn number<T: FromStr>(proc: &Proc, name: &str) -> Result<T> {
    let text = proc.read(&format!("sys/{name}"))?;
    text.trim().parse().ok().with_context(|| format!("the sysctl {name} is not a number"))
}
