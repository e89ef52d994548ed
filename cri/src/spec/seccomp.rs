//! Choosing a container's seccomp profile, and the default one.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use davit_proto::cri::security_profile::ProfileType;
use davit_proto::cri::{LinuxContainerSecurityContext, SecurityProfile};
use serde_json::{Value, json};

use crate::fault::{Code, WithCode, fault, require};

/// The calls that are allowed whatever their arguments, in sections by the capability they need.
const ALLOWED: &str = include_str!("seccomp-allowed.txt");

const MAX_PROFILE: u64 = 4 << 20;

/// What a profile message asks for or, without one, the string that it replaced.
pub fn choice<'a>(
    message: Option<&'a SecurityProfile>,
    older: &'a str,
) -> Result<Option<(ProfileType, &'a str)>> {
    if let Some(SecurityProfile { profile_type, localhost_ref }) = message {
        let kind = ProfileType::try_from(*profile_type)
            .map_err(|_| fault!(InvalidArgument, "unknown profile type {profile_type}"))?;
        require!(
            localhost_ref.is_empty() != (kind == ProfileType::Localhost),
            InvalidArgument,
            "localhost_ref must be set for a Localhost profile, and for no other"
        );
        return Ok(Some((kind, localhost_ref)));
    }
    Ok(Some(match (older, older.strip_prefix("localhost/")) {
        ("", _) => return Ok(None),
        ("unconfined", _) => (ProfileType::Unconfined, ""),
        ("runtime/default" | "docker/default", _) => (ProfileType::RuntimeDefault, ""),
        (_, Some(name)) => (ProfileType::Localhost, name),
        _ => return Err(fault!(InvalidArgument, "unknown profile {older:?}")),
    }))
}

/// The OCI `linux.seccomp`. Asking for nothing gets none, and so does a privileged container.
pub fn profile(
    security: &LinuxContainerSecurityContext,
    capabilities: &BTreeSet<String>,
) -> Result<Option<Value>> {
    match choice(security.seccomp.as_ref(), &security.seccomp_profile_path)?
        .filter(|_| !security.privileged)
    {
        None | Some((ProfileType::Unconfined, _)) => Ok(None),
        Some((ProfileType::RuntimeDefault, _)) => Ok(Some(default(capabilities))),
        Some((ProfileType::Localhost, path)) => {
            let path = Path::new(path.strip_prefix("localhost/").unwrap_or(path));
            read(path)
                .map(Some)
                .with_context(|| format!("the seccomp profile {path:?}"))
                .code(Code::InvalidArgument)
        }
    }
}

fn read(path: &Path) -> Result<Value> {
    anyhow::ensure!(path.is_absolute(), "its path is not absolute");
    let metadata = path.metadata()?;
    anyhow::ensure!(
        metadata.is_file() && metadata.len() <= MAX_PROFILE,
        "it is not a file of at most {MAX_PROFILE} bytes"
    );
    let profile: Value = serde_json::from_slice(&davit_linux::file::read_text(path)?)?;
    anyhow::ensure!(profile["defaultAction"].is_string(), "it has no defaultAction");
    Ok(profile)
}

fn default(capabilities: &BTreeSet<String>) -> Value {
    let allow_if = |name: &str, op: &str, value: u64, second: u64| json!({"names": [name], "action": "SCMP_ACT_ALLOW", "args": [{"index": 0, "op": op, "value": value, "valueTwo": second}]});
    let mut rules = vec![json!({"names": allowed(capabilities), "action": "SCMP_ACT_ALLOW"})];
    // Querying it, and the plain, 32-bit and old-uname domains. Not switching off ASLR.
    rules.extend(
        [0xffff_ffff, 0, 0x8, 0x2_0000, 0x2_0008]
            .map(|domain| allow_if("personality", "SCMP_CMP_EQ", domain, 0)),
    );
    // Every family but the kernel's crypto interface and vsock, which no namespace contains. The
    // family is an int, so a larger number must not pass as "above vsock".
    let (algorithms, vsock, end) = (38, 40, 46);
    rules.push(allow_if("socket", "SCMP_CMP_LT", algorithms, 0));
    rules.extend(
        [algorithms + 1]
            .into_iter()
            .chain(vsock + 1..end)
            .map(|family| allow_if("socket", "SCMP_CMP_EQ", family, 0)),
    );
    if !capabilities.contains("SYS_ADMIN") {
        let namespaces = libc::CLONE_NEWNS
            | libc::CLONE_NEWCGROUP
            | libc::CLONE_NEWUTS
            | libc::CLONE_NEWIPC
            | libc::CLONE_NEWUSER
            | libc::CLONE_NEWPID
            | libc::CLONE_NEWNET;
        rules.push(allow_if("clone", "SCMP_CMP_MASKED_EQ", namespaces.unsigned_abs().into(), 0));
        // Its flags are in memory, where a filter cannot look. ENOSYS sends libc back to clone.
        rules.push(
            json!({"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::ENOSYS}),
        );
    }
    let architectures: &[&str] = match std::env::consts::ARCH {
        "x86_64" => &["SCMP_ARCH_X86_64", "SCMP_ARCH_X86"],
        "aarch64" => &["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"],
        _ => &[],
    };
    json!({"defaultAction": "SCMP_ACT_ERRNO", "architectures": architectures, "syscalls": rules})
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
