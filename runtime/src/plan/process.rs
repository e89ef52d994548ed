//! The process to run: its program, identity and personal limits.

use std::ffi::CString;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use oci_spec::runtime::{self as oci, IOPriorityClass, LinuxSchedulerFlag, LinuxSchedulerPolicy};
use rustix::process::{Resource, Rlimit};
use rustix::thread::CapabilitySet;

use crate::sys::SchedAttr;
use crate::{config, log};

#[derive(Debug)]
pub struct Process {
    /// Empty only if the bundle has no process.
    pub args: Vec<CString>,
    /// Each key once.
    pub env: Vec<CString>,
    pub cwd: PathBuf,
    pub terminal: bool,
    /// Rows and columns.
    pub console_size: Option<(u16, u16)>,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub umask: Option<u32>,
    pub capabilities: Capabilities,
    pub no_new_privileges: bool,
    pub rlimits: Vec<(Resource, Rlimit)>,
    pub oom_score_adj: Option<i32>,
    pub apparmor_profile: Option<String>,
    pub selinux_label: Option<String>,
    pub scheduler: Option<SchedAttr>,
    pub io_priority: Option<i64>,
    /// For `exec`: the CPUs before and after it joins the cgroup.
    pub initial_cpus: Vec<usize>,
    pub final_cpus: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub bounding: CapabilitySet,
    pub effective: CapabilitySet,
    pub permitted: CapabilitySet,
    pub inheritable: CapabilitySet,
    pub ambient: CapabilitySet,
}

impl Process {
    pub fn new(spec: config::Process) -> Result<Self> {
        ensure!(!spec.args.is_empty(), "process.args must not be empty");
        Self::plan(spec)
    }

    /// What holds the namespaces of a bundle without a process, which can be created but not run.
    pub fn absent() -> Result<Self> {
        Self::plan(config::typed(serde_json::json!({"cwd": "/", "noNewPrivileges": true}))?)
    }

    fn plan(spec: config::Process) -> Result<Self> {
        ensure!(spec.cwd.is_absolute(), "process.cwd must be an absolute path, not {:?}", spec.cwd);
        let user = &spec.user;
        let groups = user.additional_gids().clone().unwrap_or_default();
        // The kernel reads this id as "leave unchanged", which would leave the process root.
        ensure!(
            [user.uid(), user.gid()].iter().chain(&groups).all(|id| *id != u32::MAX),
            "process.user has the invalid id {}",
            u32::MAX
        );
        let size = spec.console_size.map(|size| {
            Ok::<_, std::num::TryFromIntError>((
                size.height().try_into()?,
                size.width().try_into()?,
            ))
        });
        let cpus = |list| super::number_list(list).context("process.execCPUAffinity");
        let mut env: Vec<_> = spec.env.into_iter().map(String::into_bytes).collect();
        for entry in &spec.env_base64 {
            let decoded = base64::prelude::BASE64_STANDARD.decode(entry);
            env.push(decoded.ok().context("process.envBase64 is not base64")?);
        }
        Ok(Self {
            args: davit_linux::spawn::c_strings(&spec.args)
                .ok()
                .context("process.args contains a NUL byte")?,
            env: environment(env)?,
            cwd: spec.cwd,
            terminal: spec.terminal,
            console_size: size.transpose().context("process.consoleSize")?,
            uid: user.uid(),
            gid: user.gid(),
            groups,
            umask: user.umask().map(|umask| umask & 0o777),
            capabilities: Capabilities::new(&spec.capabilities),
            no_new_privileges: spec.no_new_privileges,
            rlimits: spec.rlimits.iter().map(rlimit).collect::<Result<_>>()?,
            oom_score_adj: spec.oom_score_adj,
            apparmor_profile: spec.apparmor_profile,
            selinux_label: spec.selinux_label,
            scheduler: spec.scheduler.as_ref().map(scheduler).transpose()?,
            io_priority: spec.io_priority.as_ref().map(io_priority).transpose()?,
            initial_cpus: cpus(&spec.exec_cpu_affinity.initial)?,
            final_cpus: cpus(&spec.exec_cpu_affinity.r#final)?,
        })
    }
}

impl Capabilities {
    /// The specification asks only for a warning where a capability cannot be granted.
    fn new(spec: &config::Capabilities) -> Self {
        let mut unknown = Vec::new();
        let mut set = |names: &[String]| {
            let mut bits = 0;
            for name in names {
                match name.parse::<caps::Capability>() {
                    Ok(capability) => bits |= capability.bitmask(),
                    Err(_) if unknown.contains(name) => {}
                    Err(_) => unknown.push(name.clone()),
                }
            }
            CapabilitySet::from_bits_retain(bits)
        };
        let (bounding, effective) = (set(&spec.bounding), set(&spec.effective));
        let (permitted, inheritable) = (set(&spec.permitted), set(&spec.inheritable));
        let (ambient, raisable) = (set(&spec.ambient), permitted & inheritable);
        if !unknown.is_empty() {
            log::warn(format_args!("ignoring unknown or unavailable capabilities: {unknown:?}"));
        }
        for (name, _) in (ambient - raisable).iter_names() {
            log::warn(format_args!(
                "can't raise ambient capability CAP_{name}: it must also be permitted and inheritable"
            ));
        }
        Self { bounding, effective, permitted, inheritable, ambient: ambient & raisable }
    }
}

/// Keeps the last value of each key. Errors name the key alone, as the value may be a secret.
fn environment(entries: Vec<Vec<u8>>) -> Result<Vec<CString>> {
    let mut keys = std::collections::BTreeSet::new();
    let mut env = Vec::new();
    for entry in entries.iter().rev() {
        let key = match entry.iter().position(|byte| *byte == b'=') {
            None => bail!("invalid environment variable: missing '='"),
            Some(0) => bail!("invalid environment variable: name cannot be empty"),
            Some(end) => &entry[..end],
        };
        if keys.insert(key) {
            let nul = || {
                format!(
                    "invalid environment variable {:?}: contains a NUL byte",
                    String::from_utf8_lossy(key)
                )
            };
            env.push(CString::new(entry.clone()).ok().with_context(nul)?);
        }
    }
    env.reverse();
    Ok(env)
}

fn rlimit(spec: &oci::PosixRlimit) -> Result<(Resource, Rlimit)> {
    use oci::PosixRlimitType as Kind;
    ensure!(spec.soft() <= spec.hard(), "the soft {} is above the hard one", spec.typ());
    let resource = match spec.typ() {
        Kind::RlimitAs => Resource::As,
        Kind::RlimitCore => Resource::Core,
        Kind::RlimitCpu => Resource::Cpu,
        Kind::RlimitData => Resource::Data,
        Kind::RlimitFsize => Resource::Fsize,
        Kind::RlimitLocks => Resource::Locks,
        Kind::RlimitMemlock => Resource::Memlock,
        Kind::RlimitMsgqueue => Resource::Msgqueue,
        Kind::RlimitNice => Resource::Nice,
        Kind::RlimitNofile => Resource::Nofile,
        Kind::RlimitNproc => Resource::Nproc,
        Kind::RlimitRss => Resource::Rss,
        Kind::RlimitRtprio => Resource::Rtprio,
        Kind::RlimitRttime => Resource::Rttime,
        Kind::RlimitSigpending => Resource::Sigpending,
        Kind::RlimitStack => Resource::Stack,
    };
    Ok((resource, Rlimit { current: Some(spec.soft()), maximum: Some(spec.hard()) }))
}

fn scheduler(spec: &oci::Scheduler) -> Result<SchedAttr> {
    let policy = match spec.policy() {
        LinuxSchedulerPolicy::SchedOther => 0,
        LinuxSchedulerPolicy::SchedFifo => 1,
        LinuxSchedulerPolicy::SchedRr => 2,
        LinuxSchedulerPolicy::SchedBatch => 3,
        LinuxSchedulerPolicy::SchedIso => 4,
        LinuxSchedulerPolicy::SchedIdle => 5,
        LinuxSchedulerPolicy::SchedDeadline => 6,
    };
    let flags = spec.flags().iter().flatten().map(|flag| match flag {
        LinuxSchedulerFlag::SchedResetOnFork => 0x01,
        LinuxSchedulerFlag::SchedFlagReclaim => 0x02,
        LinuxSchedulerFlag::SchedFlagDLOverrun => 0x04,
        LinuxSchedulerFlag::SchedFlagKeepPolicy => 0x08,
        LinuxSchedulerFlag::SchedFlagKeepParams => 0x10,
        LinuxSchedulerFlag::SchedFlagUtilClampMin => 0x20,
        LinuxSchedulerFlag::SchedFlagUtilClampMax => 0x40,
    });
    let nice = spec.nice().unwrap_or(0);
    ensure!((-20..=19).contains(&nice), "invalid scheduler.nice: {nice} is not within -20 to 19");
    Ok(SchedAttr {
        policy,
        flags: flags.fold(0, |all, flag| all | flag),
        nice,
        priority: spec.priority().unwrap_or(0).try_into().context("invalid scheduler.priority")?,
        runtime: spec.runtime().unwrap_or(0),
        deadline: spec.deadline().unwrap_or(0),
        period: spec.period().unwrap_or(0),
        ..SchedAttr::default()
    })
}

fn io_priority(spec: &oci::LinuxIOPriority) -> Result<i64> {
    ensure!(
        (0..=7).contains(&spec.priority()),
        "invalid ioPriority.priority: {} is not within 0 to 7",
        spec.priority()
    );
    let class = match spec.class() {
        IOPriorityClass::IoprioClassRt => 1,
        IOPriorityClass::IoprioClassBe => 2,
        IOPriorityClass::IoprioClassIdle => 3,
    };
    Ok(class << 13 | spec.priority())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::plan::tests::{plan, refusal};

    #[test]
    fn the_last_value_of_a_variable_wins() {
        let plan = plan(|c| c["process"]["env"] = json!(["A=1", "B=", "A=2=3"])).unwrap();
        assert_eq!(plan.process.env, [c"B=", c"A=2=3"]);
    }

    #[test]
    fn variables_that_are_not_text_arrive_as_bytes() {
        let plan = plan(|c| c["process"]["envBase64"] = json!(["Qj3/"])).unwrap();
        assert_eq!(plan.process.env, [c"B=\xff"]);
    }

    #[test]
    fn a_bad_variable_is_named_but_not_shown() {
        let message = refusal(|c| c["process"]["env"] = json!(["TOKEN=hunter\u{0}2"]));
        assert!(message.contains("TOKEN") && !message.contains("hunter"), "{message}");
    }

    #[test]
    fn an_id_out_of_range_never_becomes_root() {
        for uid in [json!(u32::MAX), json!(1u64 << 32), json!(-1)] {
            refusal(|c| c["process"]["user"] = json!({"uid": uid, "gid": 0}));
        }
    }

    #[test]
    fn every_capability_keeps_its_bit() {
        for capability in caps::all() {
            let sets = json!({"bounding": [capability.to_string()]});
            let planned =
                plan(|c| c["process"]["capabilities"] = sets).unwrap().process.capabilities;
            assert_eq!(planned.bounding.bits(), capability.bitmask(), "{capability}");
            assert!(planned.ambient.is_empty() && planned.inheritable.is_empty());
        }
    }
}
