//! Kernel parameters. Only those that belong to one of the container's namespaces are allowed;
//! any other would change the host.

use anyhow::{Result, bail, ensure};
use nix::sched::CloneFlags;

const IPC: [&str; 8] =
    ["msgmax", "msgmnb", "msgmni", "sem", "shmall", "shmmax", "shmmni", "shm_rmid_forced"];

#[derive(Debug, PartialEq, Eq)]
pub struct Sysctl {
    /// The path below `/proc/sys`.
    pub path: String,
    pub value: String,
    /// The namespace that it belongs to.
    pub namespace: CloneFlags,
}

impl Sysctl {
    /// Plans one parameter for a container that has the namespaces `private`.
    pub fn new(key: &str, value: &str, private: CloneFlags) -> Result<Self> {
        let path = davit_linux::sysctl::path(key)?;
        let parts: Vec<&str> = path.split('/').collect();
        let (namespace, name) = match parts.as_slice() {
            ["kernel", name] if IPC.contains(name) => (CloneFlags::CLONE_NEWIPC, "IPC"),
            ["fs", "mqueue", _] => (CloneFlags::CLONE_NEWIPC, "IPC"),
            ["net", _, ..] => (CloneFlags::CLONE_NEWNET, "network"),
            ["kernel", "domainname"] => (CloneFlags::CLONE_NEWUTS, "UTS"),
            ["user", _] => (CloneFlags::CLONE_NEWUSER, "user"),
            _ => bail!("sysctl {key:?} is not in a separate kernel namespace"),
        };
        ensure!(
            private.contains(namespace),
            "sysctl {key:?} is not allowed in the host's {name} namespace"
        );
        Ok(Self { path, value: value.to_owned(), namespace })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_spellings_reach_an_interface_with_a_dot() {
        for key in ["net/ipv4/conf/eth0.1/rp_filter", "net.ipv4.conf.eth0/1.rp_filter"] {
            let sysctl = Sysctl::new(key, "1", CloneFlags::CLONE_NEWNET).unwrap();
            assert_eq!(sysctl.path, "net/ipv4/conf/eth0.1/rp_filter");
        }
    }

    #[test]
    fn nothing_reaches_a_parameter_of_the_host() {
        for key in
            ["kernel.core_pattern", "net/../kernel/core_pattern", "net.//.kernel.x", "kernel.sem"]
        {
            assert!(Sysctl::new(key, "1", CloneFlags::CLONE_NEWNET).is_err(), "{key}");
        }
    }
}
