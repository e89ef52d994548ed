//! `reaper`, a hidden command: the first process of a pod's shared PID namespace.
//!
//! The pod's containers can see it as `/proc/1`, and with `CAP_SYS_PTRACE` take it over. So it
//! keeps nothing worth having: an empty root, no descriptor of the host, no privilege, and no
//! system call but read, write, close and exit. Under SELinux it has the pod's labels.

use std::ffi::OsString;
use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use davit_linux::{mount, selinux};
use davit_rootdir::RootDir;
use nix::sched::CloneFlags;
use rustix::fs::OFlags;
use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::channel::{Channel, Request};
use crate::procfs::Proc;
use crate::{init, seccomp, sys};

/// The id that pause images use. Every Kubernetes user namespace maps it.
const NOBODY: u32 = 65535;

/// All that it needs to report to `pod`, hang up, wait and end.
const CALLS: [&str; 4] = ["write", "close", "read", "exit_group"];

/// Standard error is the channel to `pod`, which fails unless it hears that the reaper is confined.
/// Standard input ends when the pod's keeper dies, and takes the namespace with it. `labels`
/// are its own and its root's, if it has any.
pub fn reaper(labels: &[OsString]) -> Result<()> {
    ensure!(
        std::process::id() == 1,
        "the reaper runs only as the first process of a PID namespace"
    );
    let channel = Channel::from(rustix::io::dup(std::io::stderr())?);
    if let Err(error) = confine(&channel, labels).context("confine the pod's reaper") {
        channel.fail(&error)
    }
    drop(channel);
    while rustix::io::read(rustix::stdio::stdin(), &mut [0]) != Ok(0) {}
    sys::exit(0)
}

fn confine(channel: &Channel, labels: &[OsString]) -> Result<()> {
    let [own, roots] = [0, 1].map(|place| labels.get(place).and_then(|label| label.to_str()));
    let open = |_| anyhow::Ok(Proc::open()?.file("thread-self/attr/current", OFlags::WRONLY)?);
    let attribute = own.map(open).transpose().context("open its SELinux attribute")?;
    thread::set_name(c"davit-reaper")?;
    sys::reap_automatically();
    enter_empty_root(roots).context("give it an empty root")?;
    drop_privileges().context("drop its privileges")?;
    let kept = [channel.as_fd()].into_iter().chain(attribute.as_ref().map(AsFd::as_fd));
    sys::close_from(1, &Vec::from_iter(kept))?;
    // Seccomp's strict mode would be simpler, but is refused on a node that runs under a filter.
    sys::load_seccomp(&seccomp::allow_only(&CALLS)?, 0).context("load its seccomp filter")?;
    channel.tell(&Request::Parked)?;
    // This comes last, as the pod's label may not write to the channel.
    if let Some((attribute, label)) = attribute.zip(own) {
        rustix::io::write(attribute, label.as_bytes())
            .with_context(|| format!("take the SELinux label {label}"))?;
    }
    Ok(())
}

fn enter_empty_root(label: Option<&str>) -> Result<()> {
    nix::sched::unshare(CloneFlags::CLONE_NEWNS)?;
    let host = RootDir::open("/")?;
    mount::set_propagation(&host, libc::MS_PRIVATE | libc::MS_REC)?;
    let label = label.map(selinux::mount_option);
    let options = Vec::from_iter(["ro", "mode=555"].into_iter().chain(label.as_deref()));
    let empty = mount::new_filesystem("tmpfs", "empty", &options)?;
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
