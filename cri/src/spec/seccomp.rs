//! The default seccomp profile.

use std::collections::BTreeSet;

use serde::Serialize;

/// The calls that are allowed whatever their arguments, in sections by the capability they need.
const ALLOWED: &str = include_str!("seccomp-allowed.txt");

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Filter {
    default_action: &'static str,
    architectures: &'static [&'static str],
    syscalls: Vec<Rule>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Rule {
    names: BTreeSet<&'static str>,
    action: &'static str,
    errno_ret: Option<i32>,
    args: Option<[Comparison; 1]>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Comparison {
    index: u8,
    op: &'static str,
    value: u64,
    value_two: u64,
}

pub const ALLOW: &str = "SCMP_ACT_ALLOW";
pub const DENY: &str = "SCMP_ACT_ERRNO";

fn rule(name: &'static str, action: &'static str) -> Rule {
    Rule { names: [name].into(), action, errno_ret: None, args: None }
}

/// One that is quick to compile, to show that filters work.
pub fn trial() -> Filter {
    Filter { default_action: ALLOW, architectures: &[], syscalls: vec![rule("reboot", DENY)] }
}

pub fn default(capabilities: &BTreeSet<String>, architecture: &str) -> Filter {
    let allow_if = |name, op, value| Rule {
        args: Some([Comparison { index: 0, op, value, value_two: 0 }]),
        ..rule(name, ALLOW)
    };
    let mut rules = vec![Rule { names: allowed(capabilities), ..rule("", ALLOW) }];
    // Querying it, and the plain, 32-bit and old-uname domains. Not switching off ASLR.
    rules.extend(
        [0xffff_ffff, 0, 0x8, 0x2_0000, 0x2_0008]
            .map(|domain| allow_if("personality", "SCMP_CMP_EQ", domain)),
    );
    // Every family but the kernel's crypto interface and vsock, which no namespace contains. The
    // family is an int, so a larger number must not pass as "above vsock".
    let (algorithms, vsock, end) = (38, 40, 46);
    rules.push(allow_if("socket", "SCMP_CMP_LT", algorithms));
    rules.extend(
        [algorithms + 1]
            .into_iter()
            .chain(vsock + 1..end)
            .map(|family| allow_if("socket", "SCMP_CMP_EQ", family)),
    );
    if !capabilities.contains("SYS_ADMIN") {
        let namespaces = libc::CLONE_NEWNS
            | libc::CLONE_NEWCGROUP
            | libc::CLONE_NEWUTS
            | libc::CLONE_NEWIPC
            | libc::CLONE_NEWUSER
            | libc::CLONE_NEWPID
            | libc::CLONE_NEWNET;
        rules.push(allow_if("clone", "SCMP_CMP_MASKED_EQ", namespaces.unsigned_abs().into()));
        // Its flags are in memory, where a filter cannot look. ENOSYS sends libc back to clone.
        rules.push(Rule { errno_ret: Some(libc::ENOSYS), ..rule("clone3", DENY) });
    }
    Filter { default_action: DENY, architectures: architectures(architecture), syscalls: rules }
}

/// Those whose programs a host of this one runs.
pub fn architectures(host: &str) -> &'static [&'static str] {
    match host {
        "x86_64" => &["SCMP_ARCH_X86_64", "SCMP_ARCH_X86"],
        "aarch64" => &["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"],
        _ => &[],
    }
}

fn allowed(capabilities: &BTreeSet<String>) -> BTreeSet<&'static str> {
    let (mut names, mut granted) = (BTreeSet::new(), true);
    for line in ALLOWED.lines().filter(|line| !line.starts_with('#')) {
        match line.strip_prefix('[').and_then(|line| line.strip_suffix(']')) {
            Some(needs) => {
                granted = needs.split(' ').any(|capability| capabilities.contains(capability))
            }
            None => names.extend(line.split_whitespace().filter(|_| granted)),
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capability_opens_the_calls_that_it_governs_and_no_others() {
        let with = |capability: &str| allowed(&[capability.to_owned()].into());
        assert!(with("KILL").contains("read") && !with("KILL").contains("mount"));
        assert!(with("SYS_ADMIN").contains("mount") && !with("SYS_ADMIN").contains("reboot"));
        assert!(with("BPF").contains("bpf") && !with("BPF").contains("keyctl"));
    }

    #[test]
    fn every_section_names_real_capabilities() {
        let sections: Vec<_> =
            ALLOWED.lines().filter_map(|line| line.strip_prefix('[')?.strip_suffix(']')).collect();
        assert!(!sections.is_empty());
        for name in sections.iter().flat_map(|needs| needs.split(' ')) {
            assert!(format!("CAP_{name}").parse::<caps::Capability>().is_ok(), "{name}");
        }
    }
}
