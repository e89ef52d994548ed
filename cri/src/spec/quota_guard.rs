//! Keeping a container under its disk quota.
//!
//! The kernel lets a file's owner move it to any project, unless that owner is in a user namespace.
//! That would lift the container's own cap, and could fill another's. So its seccomp profile is
//! changed to refuse those calls, and it gets a profile if it has none.

use anyhow::Result;
use davit_linux::quota::ESCAPES;
use serde_json::{Value, json};

use super::oci::Seccomp;
use super::seccomp::{ALLOW, DENY, architectures};
use super::{Spec, to_value};
use crate::fault::require;
use crate::host::Host;

/// Linux 6.17 has it do by a path what the `ioctl`s do.
const BY_PATH: &str = "file_setattr";

impl Spec {
    pub fn guard_quota(mut self, host: &Host) -> Result<Self> {
        if self.linux.uid_mappings.is_none() {
            let none =
                json!({"defaultAction": ALLOW, "architectures": architectures(host.architecture)});
            let profile = self.linux.seccomp.as_ref().map(to_value).transpose()?.unwrap_or(none);
            self.linux.seccomp = Some(Seccomp::Raw(guard(profile)?));
        }
        Ok(self)
    }
}

/// In libseccomp a rule without conditions wins over one that has them, so denials cannot be added on
/// top. The rule that allows `ioctl` is replaced by some that allow all its other requests.
fn guard(mut profile: Value) -> Result<Value> {
    require!(profile.is_object(), InvalidArgument, "the seccomp profile is no JSON object");
    let permits = |action: &Value| action == ALLOW || action == "SCMP_ACT_LOG";
    let mut rules = profile["syscalls"].as_array().cloned().unwrap_or_default();
    let mut named = Vec::new();
    for rule in rules.iter_mut().filter(|rule| rule["names"].is_array()) {
        let (is_open, is_plain) =
            (permits(&rule["action"]), rule["args"].as_array().is_none_or(Vec::is_empty));
        let mut names = rule["names"].as_array().cloned().unwrap_or_default();
        let has_ioctl = names.iter().any(|name| name == "ioctl");
        require!(
            !has_ioctl || (is_plain && rule["action"] != "SCMP_ACT_NOTIFY"),
            FailedPrecondition,
            "a disk limit cannot be enforced under a seccomp profile that decides on ioctl case by case"
        );
        named.extend(has_ioctl.then(|| rule["action"].clone()));
        names.retain(|name| !is_open || (name != "ioctl" && name != BY_PATH));
        rule["names"] = names.into();
    }
    rules.retain(|rule| rule["names"] != json!([]));

    let ioctl = |action: &Value, mask: u32, value: u32| {
        let args =
            json!([{"index": 1, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}]);
        json!({"names": ["ioctl"], "action": action, "args": args})
    };
    if permits(&profile["defaultAction"]) {
        rules.extend(ESCAPES.map(|request| ioctl(&DENY.into(), u32::MAX, request)));
        rules.push(json!({"names": [BY_PATH], "action": DENY, "errnoRet": libc::ENOSYS}));
    } else if let Some(action) = named.first().filter(|action| permits(action)) {
        rules.extend(
            all_but(&ESCAPES, 0, 0).into_iter().map(|(mask, value)| ioctl(action, mask, value)),
        );
    }
    profile["syscalls"] = rules.into();
    Ok(profile)
}

/// Masks and values that match exactly the numbers which are not `excluded`, among those that match
/// this mask of leading bits. The kernel reads only the lower half of the register.
fn all_but(excluded: &[u32], mask: u32, value: u32) -> Vec<(u32, u32)> {
    if !excluded.iter().any(|number| number & mask == value) {
        return vec![(mask, value)];
    }
    let Some(bit) = (1_u32 << 31).checked_shr(mask.count_ones()) else { return Vec::new() };
    [value, value | bit].into_iter().flat_map(|half| all_but(excluded, mask | bit, half)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rules_match_every_request_but_the_escapes() {
        let rules = all_but(&ESCAPES, 0, 0);
        let matched: u64 = rules.iter().map(|(mask, _)| 1 << mask.count_zeros()).sum();
        assert_eq!(matched, (1 << 32) - 3);
        for request in ESCAPES {
            assert!(rules.iter().all(|(mask, value)| request & mask != *value));
        }
    }

    #[test]
    fn a_profile_gains_no_call_and_one_that_cannot_be_guarded_is_refused() {
        let profile = |rule: Value| json!({"defaultAction": DENY, "syscalls": [rule]});
        let without = profile(json!({"names": ["read"], "action": ALLOW}));
        assert_eq!(guard(without.clone()).unwrap(), without);
        let by_path = profile(json!({"names": ["read", BY_PATH], "action": ALLOW}));
        assert_eq!(guard(by_path).unwrap(), without);
        let choosy = json!({"names": ["ioctl"], "action": ALLOW, "args": [{"index": 0}]});
        assert!(guard(profile(choosy)).unwrap_err().to_string().contains("case by case"));
    }
}
