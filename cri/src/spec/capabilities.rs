//! The capabilities that a container gets.

use std::collections::BTreeSet;

use anyhow::Result;
use davit_proto::cri::LinuxContainerSecurityContext;

use super::oci::Capabilities;
use crate::fault::require;
use crate::host::Host;

/// containerd's and Docker's set, which images are built to expect.
const DEFAULT: [&str; 14] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "NET_RAW",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

/// Names without `CAP_`.
pub struct Granted {
    pub all: BTreeSet<String>,
    /// Those that a user other than root keeps too.
    ambient: BTreeSet<String>,
}

impl Granted {
    /// In order: add ALL, drop ALL, the named additions, the named drops.
    pub fn new(
        security: &LinuxContainerSecurityContext,
        host: &Host,
        user_namespace: bool,
    ) -> Result<Self> {
        let known: BTreeSet<String> =
            caps::all().iter().map(|capability| plain(&capability.to_string())).collect();
        let available = if user_namespace { &known } else { &host.capabilities };
        let asked = security.capabilities.clone().unwrap_or_default();
        let names = |list: &[String]| {
            let mut names: BTreeSet<String> = list.iter().map(|name| plain(name)).collect();
            (names.remove("ALL"), names)
        };
        let ((add_all, added), (drop_all, dropped)) =
            (names(&asked.add_capabilities), names(&asked.drop_capabilities));
        let (_, mut ambient) = names(&asked.add_ambient_capabilities);
        // Other runtimes pass over a name that they do not know, and charts rely on that.
        ambient.retain(|name| known.contains(name) && !dropped.contains(name));

        let mut all = match (security.privileged, add_all, drop_all) {
            (true, ..) => return Ok(Self { all: available.clone(), ambient }),
            (_, _, true) => BTreeSet::new(),
            (_, true, _) => available.clone(),
            _ => DEFAULT
                .into_iter()
                .map(String::from)
                .filter(|name| available.contains(name))
                .collect(),
        };
        all.extend(added.intersection(&known).chain(&ambient).cloned());
        all.retain(|name| !dropped.contains(name));
        let lacking: Vec<_> = all.difference(available).collect();
        require!(
            lacking.is_empty(),
            FailedPrecondition,
            "cannot grant {lacking:?}, which davit itself lacks on this host"
        );
        Ok(Self { all, ambient })
    }

    /// Nothing is inheritable unless it is ambient, or a file's capabilities could raise it.
    pub fn sets(&self) -> Capabilities {
        let list = |names: &BTreeSet<String>| {
            names.iter().map(|name| format!("CAP_{name}")).collect::<Vec<_>>()
        };
        let (all, ambient) = (list(&self.all), list(&self.ambient));
        Capabilities {
            bounding: all.clone(),
            effective: all.clone(),
            permitted: all,
            inheritable: ambient.clone(),
            ambient,
        }
    }
}

fn plain(name: &str) -> String {
    let upper = name.to_ascii_uppercase();
    upper.strip_prefix("CAP_").unwrap_or(&upper).into()
}
