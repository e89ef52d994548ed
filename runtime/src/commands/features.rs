//! `features`: what this runtime implements, in the OCI's format.

use anyhow::Result;
use serde_json::json;

use crate::hooks::Stage;
use crate::plan::mounts::{ATTRIBUTES, IGNORED};
use crate::state::OCI_VERSION;

pub fn features() -> Result<()> {
    let propagation = ["private", "shared", "slave", "unbindable", "bind", "idmap"];
    let both_forms = ATTRIBUTES.iter().map(|(name, ..)| *name).chain(propagation);
    let mut mount_options: Vec<String> =
        both_forms.flat_map(|name| [name.into(), format!("r{name}")]).collect();
    let others = [
        "remount",
        "tmpcopyup",
        "sync",
        "async",
        "dirsync",
        "lazytime",
        "nolazytime",
        "mand",
        "nomand",
    ];
    mount_options.extend(others.into_iter().chain(IGNORED).map(String::from));
    let known = caps::all();
    let capabilities = (0..64).filter_map(|index| known.iter().find(|one| one.index() == index));

    let prefixed = |prefix: &str, names: &str| {
        names.split(' ').map(|name| format!("{prefix}{name}")).collect::<Vec<_>>()
    };
    let flags = prefixed("SECCOMP_FILTER_FLAG_", "TSYNC SPEC_ALLOW LOG WAIT_KILLABLE_RECV");
    let features = json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": OCI_VERSION,
        "hooks": Stage::ALL.map(Stage::name),
        "mountOptions": mount_options,
        "linux": {
            "namespaces": ["cgroup", "ipc", "mount", "network", "pid", "time", "user", "uts"],
            "capabilities": capabilities.map(ToString::to_string).collect::<Vec<_>>(),
            "cgroup": {"v1": false, "v2": true, "systemd": true, "systemdUser": true, "rdma": true},
            "seccomp": {
                "enabled": true,
                "actions": prefixed("SCMP_ACT_", "ALLOW ERRNO KILL KILL_PROCESS KILL_THREAD LOG NOTIFY TRACE TRAP"),
                "operators": prefixed("SCMP_CMP_", "EQ GE GT LE LT MASKED_EQ NE"),
                "archs": prefixed("SCMP_ARCH_", "AARCH64 ARM PPC64LE RISCV64 X32 X86 X86_64"),
                "knownFlags": flags,
                "supportedFlags": flags,
            },
            "apparmor": {"enabled": true},
            "selinux": {"enabled": true},
            "intelRdt": {"enabled": true, "schemata": true, "monitoring": true},
            "memoryPolicy": {
                "modes": prefixed("MPOL_", "BIND DEFAULT INTERLEAVE LOCAL PREFERRED PREFERRED_MANY WEIGHTED_INTERLEAVE"),
                "flags": prefixed("MPOL_F_", "NUMA_BALANCING RELATIVE_NODES STATIC_NODES"),
            },
            "mountExtensions": {"idmap": {"enabled": true}},
            "netDevices": {"enabled": true},
        },
        "annotations": {"io.github.seccomp.libseccomp.version": crate::seccomp::library_version()},
    });
    super::print(format_args!("{features:#}"))
}
