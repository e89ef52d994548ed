//! `reaper`, a hidden command: the first process of a pod's shared PID namespace.
//!
//! The pod's containers can see it as `/proc/1`, and with `CAP_SYS_PTRACE` take it over. So it
//! keeps nothing worth having: an empty root, no descriptor of the host, no privilege, and no
//! system call but read, write, close and exit.

use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use davit_linux::mount;
use davit_rootdir::RootDir;
use nix::sched::CloneFlags;
use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::channel::{Channel, Request};
use crate::{init, seccomp, sys};

/// The id that pause images use. Every Kubernetes user namespace maps it.
const NOBODY: u32 = 65535;

/// All that it needs to report to `pod`, hang up, wait and end.
const CALLS: [&str; 4] = ["write", "close", "read", "exit_group"];

/// Standard error is the channel to `pod`, which fails unless it hears that the reaper is confined.
/// Standard input ends when the pod's keeper dies, and takes the namespace with it.
pub fn reaper() -> Result<()> {
    ensure!(
        std::process::id() == 1,
        "the reaper runs only as the first process of a PID namespace"
    );
    let channel = Channel::from(rustix::io::dup(std::io::stderr())?);
    if let Err(error) = confine(&channel).context("confine the pod's reaper") {
        channel.fail(&error)
    }
    drop(channel);
    while rustix::io::read(rustix::stdio::stdin(), &mut [0]) != Ok(0) {}
    sys::exit(0)
}

fn confine(channel: &Channel) -> Result<()> {
    thread::set_name(c"davit-reaper")?;
    sys::reap_automatically();
    enter_empty_root().context("give it an empty root")?;
    drop_privileges().context("drop its privileges")?;
    sys::close_from(1, &[channel.as_fd()])?;
    // Seccomp's strict mode would be simpler, but is refused on a node that runs under a filter.
    sys::load_seccomp(&seccomp::allow_only(&CALLS)?, 0).context("load its seccomp filter")?;
    channel.tell(&Request::Parked)
}

fn enter_empty_root() -> Result<()> {
    nix::sched::unshare(CloneFlags::CLONE_NEWNS)?;
    let host = RootDir::open("/")?;
    mount::set_propagation(&host, libc::MS_PRIVATE | libc::MS_REC)?;
    let empty = mount::new_filesystem("tmpfs", "empty", &["ro", "mode=555"])?;
    mount::attach(&empty, RootDir::open("/proc")?)?;
    init::root::pivot(&empty.into())
}

fn drop_privileges() -> Result<()> {
    let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
    thread::set_thread_groups(&[])?;
    // A user namespace too small for that id leaves it as that namespace's powerless root.
    match thread::set_thread_res_gid(gid, gid, gid)
        .and_then(|()| thread::set_thread_res_uid(uid, uid, uid))
    {
        Err(rustix::io::Errno::INVAL) => {}
        result => result?,
    }
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    thread::set_no_new_privs(true)?;
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
