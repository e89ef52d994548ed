//! Who the process is and what it may do: ids, capabilities and rlimits.

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::plan::process::{Capabilities, Process};

/// Becomes the root of the user namespace. Until then our ids mean nothing in it.
pub fn become_root() -> Result<()> {
    set_ids(0, 0).context("become root in the user namespace, which must map id 0")
}

/// Takes the workload's identity. `keep_admin` holds on to `CAP_SYS_ADMIN` for loading seccomp.
pub fn become_user(process: &Process, keep_admin: bool) -> Result<()> {
    let capabilities = &process.capabilities;
    for capability in each(!capabilities.bounding) {
        match thread::remove_capability_from_bounding_set(capability) {
            // Past the last one that this kernel knows.
            Err(Errno::INVAL) => break,
            result => result.context("drop the bounding capabilities")?,
        }
    }

    take_ids(process)?;
    set_capabilities(capabilities, keep_admin && !process.no_new_privileges)?;
    thread::clear_ambient_capability_set()?;
    for capability in each(capabilities.ambient) {
        thread::configure_capability_in_ambient_set(capability, true)
            .context("raise an ambient capability")?;
    }
    if process.no_new_privileges {
        thread::set_no_new_privs(true).context("set no_new_privs")?;
    }
    Ok(())
}

/// Takes the workload's ids, and keeps the permitted capabilities.
pub fn take_ids(process: &Process) -> Result<()> {
    let groups: Vec<Gid> = process.groups.iter().copied().map(Gid::from_raw).collect();
    match thread::set_thread_groups(&groups) {
        // An unprivileged user namespace has to leave the groups as they are.
        Err(Errno::PERM) if groups.is_empty() => {}
        result => result.context("set the supplementary groups")?,
    }
    thread::set_keep_capabilities(true)?;
    set_ids(process.uid, process.gid)
        .with_context(|| format!("become user {}:{}", process.uid, process.gid))?;
    Ok(thread::set_keep_capabilities(false)?)
}

pub fn set_capabilities(wanted: &Capabilities, keep_admin: bool) -> Result<()> {
    let extra = if keep_admin { CapabilitySet::SYS_ADMIN } else { CapabilitySet::empty() };
    let sets = CapabilitySets {
        effective: wanted.effective | extra,
        permitted: wanted.permitted | extra,
        inheritable: wanted.inheritable,
    };
    thread::set_capabilities(None, sets).with_context(|| {
        let lacking = thread::capabilities(None)
            .map_or(CapabilitySet::empty(), |held| sets.permitted - held.permitted);
        match lacking.iter_names().next() {
            Some((name, _)) => format!("grant CAP_{name}, which the runtime itself lacks"),
            None => "set the capabilities".into(),
        }
    })
}

pub fn set_rlimits(process: &Process) -> Result<()> {
    process.rlimits.iter().try_for_each(|(resource, limit)| {
        rustix::process::setrlimit(*resource, *limit)
            .with_context(|| format!("set the rlimit {resource:?}"))
    })
}

fn set_ids(uid: u32, gid: u32) -> rustix::io::Result<()> {
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    // A change of ids resets this to the host's `fs.suid_dumpable`.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
}

fn each(set: CapabilitySet) -> impl Iterator<Item = CapabilitySet> {
    (0..64)
        .map(|bit| CapabilitySet::from_bits_retain(1 << bit))
        .filter(move |one| set.bits() & one.bits() != 0)
}
