//! From an OCI seccomp profile to classic BPF, with libseccomp as the compiler.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek};

use anyhow::{Context, Result, bail, ensure};
use libseccomp::{
    ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall,
};
use oci_spec::runtime::{Arch, LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg};
use oci_spec::runtime::{LinuxSeccompFilterFlag, LinuxSeccompOperator, LinuxSyscall};
use rustix::fs::MemfdFlags;

use super::bpf::{IF_ABOVE, IF_EQUAL, LOAD, RETURN, instruction};
use super::newer::{self, STAND_IN, X32_BIT};
use super::{Filter, Options};

pub fn library_version() -> String {
    libseccomp::ScmpVersion::current().map(|version| version.to_string()).unwrap_or_default()
}

pub fn compile(profile: &serde_json::Value) -> Result<Filter> {
    let profile: LinuxSeccomp = crate::config::typed(profile.clone())?;
    let rules = profile.syscalls().as_deref().unwrap_or_default();
    let default = action(profile.default_action(), profile.default_errno_ret())?;
    ensure!(default != ScmpAction::Notify, "SCMP_ACT_NOTIFY cannot be used as default action");

    let mut architectures = vec![ScmpArch::native()];
    for listed in profile.architectures().iter().flatten() {
        match listed.to_string().parse().with_context(|| format!("architecture {listed}"))? {
            ScmpArch::Native => {}
            known if architectures.contains(&known) => {}
            other => architectures.push(other),
        }
    }
    let mut context = new_context(default, &architectures)?;
    // A binary tree instead of a list, which pays for the long profiles that engines ship.
    if rules.iter().map(|rule| rule.names().len()).sum::<usize>() > 32 {
        context.set_ctl_optimize(2)?;
    }
    rules.iter().try_for_each(|rule| add_rule(&mut context, rule, rule.names(), default))?;

    let permissive = matches!(default, ScmpAction::Allow | ScmpAction::Log | ScmpAction::Trace(_));
    let mut program = Vec::new();
    for &architecture in &architectures {
        program.extend(rules_for_newer_calls(architecture, rules, default)?);
    }
    if !permissive {
        program.extend(enosys_for_newer_calls(&architectures, rules));
    }
    program.extend(export(&context)?);
    Ok(Filter { program, options: options(&profile, rules)? })
}

/// It always has the native architecture.
fn new_context(default: ScmpAction, architectures: &[ScmpArch]) -> Result<ScmpFilterContext> {
    let mut context = ScmpFilterContext::new(default)?;
    for &other in architectures.iter().filter(|listed| **listed != ScmpArch::native()) {
        context.add_arch(other).with_context(|| format!("architecture {other:?}"))?;
    }
    Ok(context)
}

/// A program that answers EPERM to every call but these.
pub fn allow_only(calls: &[&str]) -> Result<Vec<u64>> {
    let mut context = ScmpFilterContext::new(ScmpAction::Errno(libc::EPERM))?;
    for name in calls {
        context.add_rule(ScmpAction::Allow, ScmpSyscall::from_name(name)?)?;
    }
    export(&context)
}

fn action(action: LinuxSeccompAction, errno: Option<u32>) -> Result<ScmpAction> {
    let errno = errno.map_or(Ok(1), u16::try_from).context("errnoRet")?;
    Ok(match action {
        LinuxSeccompAction::ScmpActKill | LinuxSeccompAction::ScmpActKillThread => {
            ScmpAction::KillThread
        }
        LinuxSeccompAction::ScmpActKillProcess => ScmpAction::KillProcess,
        LinuxSeccompAction::ScmpActTrap => ScmpAction::Trap,
        LinuxSeccompAction::ScmpActErrno => ScmpAction::Errno(errno.into()),
        LinuxSeccompAction::ScmpActNotify => ScmpAction::Notify,
        LinuxSeccompAction::ScmpActTrace => ScmpAction::Trace(errno),
        LinuxSeccompAction::ScmpActLog => ScmpAction::Log,
        LinuxSeccompAction::ScmpActAllow => ScmpAction::Allow,
    })
}

fn add_rule(
    context: &mut ScmpFilterContext,
    rule: &LinuxSyscall,
    names: &[String],
    default: ScmpAction,
) -> Result<()> {
    let action = action(rule.action(), rule.errno_ret())?;
    if action == default {
        return Ok(());
    }
    let args = rule.args().as_deref().unwrap_or_default();
    let conditions: Vec<_> = args.iter().map(condition).collect::<Result<_>>()?;
    // Conditions must all hold, unless two test one argument: runc then makes each a rule.
    let repeats = args.iter().any(|a| args.iter().filter(|b| a.index() == b.index()).count() > 1);
    let alternatives = if repeats { conditions.chunks(1).collect() } else { vec![&conditions[..]] };
    for name in names {
        // The listener is handed over with these, and nobody could yet answer for them.
        if action == ScmpAction::Notify && matches!(name.as_str(), "write" | "sendmsg") {
            bail!("SCMP_ACT_NOTIFY cannot be used for the {name} syscall");
        }
        // Profiles name calls of other architectures and newer kernels.
        let Ok(syscall) = ScmpSyscall::from_name(name) else { continue };
        for conditions in &alternatives {
            context
                .add_rule_conditional(action, syscall, conditions)
                .with_context(|| format!("the rule for {name}"))?;
        }
    }
    Ok(())
}

fn condition(arg: &LinuxSeccompArg) -> Result<ScmpArgCompare> {
    let index = u32::try_from(arg.index()).ok().filter(|index| *index < 6);
    let (operator, value) = match arg.op() {
        LinuxSeccompOperator::ScmpCmpNe => (ScmpCompareOp::NotEqual, arg.value()),
        LinuxSeccompOperator::ScmpCmpLt => (ScmpCompareOp::Less, arg.value()),
        LinuxSeccompOperator::ScmpCmpLe => (ScmpCompareOp::LessOrEqual, arg.value()),
        LinuxSeccompOperator::ScmpCmpEq => (ScmpCompareOp::Equal, arg.value()),
        LinuxSeccompOperator::ScmpCmpGe => (ScmpCompareOp::GreaterEqual, arg.value()),
        LinuxSeccompOperator::ScmpCmpGt => (ScmpCompareOp::Greater, arg.value()),
        LinuxSeccompOperator::ScmpCmpMaskedEq => {
            (ScmpCompareOp::MaskedEqual(arg.value()), arg.value_two().unwrap_or(0))
        }
    };
    Ok(ScmpArgCompare::new(
        index.context("a system call has only arguments 0 to 5")?,
        operator,
        value,
    ))
}

fn options(profile: &LinuxSeccomp, rules: &[LinuxSyscall]) -> Result<Options> {
    let mut options = Options::default();
    if rules.iter().any(|rule| rule.action() == LinuxSeccompAction::ScmpActNotify) {
        let path =
            profile.listener_path().clone().context("SCMP_ACT_NOTIFY needs a listenerPath")?;
        options.listener = Some((path, profile.listener_metadata().clone().unwrap_or_default()));
        options.flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    }
    // As with runc, a profile that names no flags does not ask for speculation mitigations.
    for flag in
        profile.flags().as_deref().unwrap_or(&[LinuxSeccompFilterFlag::SeccompFilterFlagSpecAllow])
    {
        options.flags |= match flag {
            LinuxSeccompFilterFlag::SeccompFilterFlagLog => libc::SECCOMP_FILTER_FLAG_LOG,
            LinuxSeccompFilterFlag::SeccompFilterFlagSpecAllow => {
                libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW
            }
            LinuxSeccompFilterFlag::SeccompFilterFlagWaitKillableRecv
                if options.listener.is_some() =>
            {
                libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
            }
            // With one thread there is nothing to synchronise, and with no listener nobody waits.
            _ => 0,
        };
    }
    Ok(options)
}

fn export(context: &ScmpFilterContext) -> Result<Vec<u64>> {
    let mut file = File::from(rustix::fs::memfd_create("seccomp", MemfdFlags::CLOEXEC)?);
    context.export_bpf(&file)?;
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(super::instructions(&bytes))
}

/// An architecture's token, and where its ordinary numbers end. x32's and Arm's own lie beyond.
fn numbering(architecture: ScmpArch) -> Option<(u32, u32)> {
    let (token, end) = match architecture {
        ScmpArch::X8664 => (Arch::ScmpArchX86_64, X32_BIT - 1),
        ScmpArch::X32 => (Arch::ScmpArchX86_64, X32_BIT + 511),
        ScmpArch::X86 => (Arch::ScmpArchX86, u32::MAX),
        ScmpArch::Aarch64 => (Arch::ScmpArchAarch64, u32::MAX),
        ScmpArch::Arm => (Arch::ScmpArchArm, 0xe_ffff),
        ScmpArch::Riscv64 => (Arch::ScmpArchRiscv64, u32::MAX),
        ScmpArch::Ppc64Le => (Arch::ScmpArchPpc64le, u32::MAX),
        _ => return None,
    };
    Some((token as u32, end))
}

/// A prefix that decides the calls which the profile names and libseccomp does not know.
fn rules_for_newer_calls(
    architecture: ScmpArch,
    rules: &[LinuxSyscall],
    default: ScmpAction,
) -> Result<Vec<u64>> {
    let Some((token, _)) = numbering(architecture) else { return Ok(Vec::new()) };
    let mut calls = BTreeMap::<u32, Vec<_>>::new();
    for rule in rules {
        let action = action(rule.action(), rule.errno_ret())?;
        let numbers = rule.names().iter().filter_map(|name| newer::number(name, architecture));
        for number in numbers.filter(|_| action != default) {
            calls.entry(number).or_default().push((rule, action));
        }
    }
    let decide = |(number, rules): (u32, Vec<(&LinuxSyscall, ScmpAction)>)| {
        // As in libseccomp, the first rule without conditions overrides all others.
        let outright =
            rules.iter().find(|(rule, _)| rule.args().as_ref().is_none_or(Vec::is_empty));
        if let Some((_, action)) = outright {
            return Ok((number, vec![instruction(RETURN, 0, 0, verdict(*action)?)]));
        }
        let (mut context, names) = (new_context(default, &[architecture])?, [STAND_IN.into()]);
        rules.iter().try_for_each(|(rule, _)| add_rule(&mut context, rule, &names, default))?;
        Ok((number, newer::as_stand_in(export(&context)?, architecture)))
    };
    Ok(newer::dispatch(token, calls.into_iter().map(decide).collect::<Result<_>>()?))
}

/// An action as a filter returns it.
fn verdict(action: ScmpAction) -> Result<u32> {
    Ok(match action {
        ScmpAction::KillProcess => libc::SECCOMP_RET_KILL_PROCESS,
        ScmpAction::KillThread => libc::SECCOMP_RET_KILL_THREAD,
        ScmpAction::Trap => libc::SECCOMP_RET_TRAP,
        ScmpAction::Notify => libc::SECCOMP_RET_USER_NOTIF,
        ScmpAction::Errno(errno) => libc::SECCOMP_RET_ERRNO | errno.cast_unsigned(),
        ScmpAction::Trace(value) => libc::SECCOMP_RET_TRACE | u32::from(value),
        ScmpAction::Log => libc::SECCOMP_RET_LOG,
        ScmpAction::Allow => libc::SECCOMP_RET_ALLOW,
        other => bail!("unknown action {other:?}"),
    })
}

/// A prefix that answers ENOSYS for calls numbered above all that the profile names. A C library
/// that tries a new call falls back to an old one on ENOSYS, but gives up on EPERM.
fn enosys_for_newer_calls(architectures: &[ScmpArch], rules: &[LinuxSyscall]) -> Vec<u64> {
    let mut program = Vec::new();
    for &architecture in architectures {
        let Some((token, end)) = numbering(architecture) else { continue };
        let numbers = rules.iter().flat_map(LinuxSyscall::names).filter_map(|name| {
            let known = ScmpSyscall::from_name_by_arch(name, architecture).ok();
            let known = known.and_then(|call| u32::try_from(i32::from(call)).ok());
            known.or_else(|| newer::number(name, architecture))
        });
        let Some(newest) = numbers.filter(|number| *number <= end).max() else { continue };
        program.extend([
            instruction(LOAD, 0, 0, 4),
            instruction(IF_EQUAL, 0, 4, token),
            instruction(LOAD, 0, 0, 0),
            instruction(IF_ABOVE, 0, 2, newest),
            instruction(IF_ABOVE, 1, 0, end),
            instruction(RETURN, 0, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        ]);
    }
    program
}
