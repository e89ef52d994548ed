//! A pod's network sysctls. They are set after CNI's ADD, as on containerd: some name an interface
//! that ADD makes, and the pod's values win over a plugin's.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use davit_linux::sysctl;
use nix::sched::{CloneFlags, setns};

use crate::fault::{Code, WithCode, fault};
use crate::request::{IdRanges, PodRequest};
use crate::task;

const LOW_PORTS: &str = "net/ipv4/ip_unprivileged_port_start";
const PING_GROUPS: &str = "net/ipv4/ping_group_range";

/// Paths below `/proc/sys` with their values, in the order in which they are written.
#[derive(Default)]
pub struct NetworkSysctls(Vec<(String, String)>);

impl NetworkSysctls {
    /// As on containerd, low ports and ping need no capability in a network of one's own. A user
    /// namespace has too few groups for the second.
    pub(super) fn defaults(user: Option<IdRanges>) -> Self {
        let ping = user.is_none().then_some((PING_GROUPS, "0 2147483647"));
        let defaults = [(LOW_PORTS, "0")].into_iter().chain(ping);
        Self(defaults.map(|(path, value)| (path.into(), value.into())).collect())
    }

    /// Takes a parameter if it is one of the network's, and says whether it did.
    pub(super) fn take(&mut self, key: &str, value: &str, user: Option<IdRanges>) -> Result<bool> {
        let path = sysctl::path(key).code(Code::InvalidArgument)?;
        if !path.starts_with("net/") {
            return Ok(false);
        }
        let value = match user.filter(|_| path == PING_GROUPS) {
            Some(ids) => groups_on_host(value, ids).ok_or_else(|| {
                fault!(InvalidArgument, "sysctl {key:?}: {value:?} is no range of the pod's groups")
            })?,
            None => value.into(),
        };
        if [LOW_PORTS, PING_GROUPS].contains(&&*path) {
            self.0.retain(|(known, _)| *known != path);
        }
        self.0.push((path, value));
        Ok(true)
    }

    /// `/proc/sys/net` shows the namespace of the thread that looks. Blocks.
    pub(super) fn set(&self, namespace: &Path) -> Result<()> {
        task::on_own_thread(|| {
            setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET)
                .context("enter the pod's network")?;
            self.0.iter().try_for_each(|(path, value)| {
                let file = File::options().write(true).open(Path::new("/proc/sys").join(path));
                // In one write, since the kernel passes over what a second one would add.
                let written = file.and_then(|mut file| file.write(value.as_bytes()));
                written.map(drop).with_context(|| format!("write {value:?} to /proc/sys/{path}"))
            })
        })
    }
}

/// What a sandboxed runtime is asked to set in its own kernel, by the usual names.
pub(super) fn for_guest(pod: &PodRequest) -> BTreeMap<String, String> {
    let defaults = NetworkSysctls::defaults(None).0.into_iter().filter(|_| pod.isolation.network);
    let asked = pod.config.linux.iter().flat_map(|linux| linux.sysctls.clone());
    defaults.map(|(path, value)| (path.replace('/', "."), value)).chain(asked).collect()
}

/// The kernel reads group ids as the writer's, and the daemon is outside the pod's user namespace.
fn groups_on_host(range: &str, IdRanges { gids, .. }: IdRanges) -> Option<String> {
    let on_host = |gid: &str| {
        let gid = gid.parse::<u32>().ok().filter(|gid| *gid < gids.length)?;
        gids.host_id.checked_add(gid)
    };
    let [low, high] = range.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    Some(format!("{} {}", on_host(low)?, on_host(high)?))
}
