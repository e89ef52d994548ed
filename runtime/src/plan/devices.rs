//! Device nodes to make, and the rules that say which devices may be used.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use oci_spec::runtime::{Linux, LinuxDeviceCgroup, LinuxDeviceType, LinuxResources};
use rustix::fs::FileType;

/// The character devices that every container has.
const STANDARD: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];

// The kernel's `BPF_DEVCG_*` values.
pub const BLOCK: u32 = 1;
pub const CHARACTER: u32 = 2;
pub const MKNOD: u32 = 1;
pub const READ: u32 = 2;
pub const WRITE: u32 = 4;
pub const ANY_ACCESS: u32 = MKNOD | READ | WRITE;

#[derive(Debug)]
pub struct Node {
    pub path: PathBuf,
    pub kind: FileType,
    pub number: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

/// For each kind of access the last matching rule decides. With none, it is denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    pub allow: bool,
    /// `None` matches all, here and in the numbers.
    pub kind: Option<u32>,
    pub major: Option<u32>,
    pub minor: Option<u32>,
    pub access: u32,
}

/// The bundle's devices, then the standard ones that it does not replace.
pub fn nodes(linux: &Linux) -> Result<Vec<Node>> {
    let mut nodes = Vec::new();
    for device in linux.devices().iter().flatten() {
        let path = device.path().clone();
        let kind = match device.typ() {
            LinuxDeviceType::B => FileType::BlockDevice,
            LinuxDeviceType::C | LinuxDeviceType::U => FileType::CharacterDevice,
            LinuxDeviceType::P => FileType::Fifo,
            LinuxDeviceType::A => bail!("the device {path:?} needs a type of b, c, u or p"),
        };
        let numbers = u32::try_from(device.major()).ok().zip(u32::try_from(device.minor()).ok());
        let (major, minor) =
            numbers.with_context(|| format!("the device {path:?} has an invalid number"))?;
        let (uid, gid) = (device.uid().unwrap_or(0), device.gid().unwrap_or(0));
        let mode = device.file_mode().unwrap_or(0o666) & 0o7777;
        nodes.push(Node { path, kind, number: rustix::fs::makedev(major, minor), mode, uid, gid });
    }
    for (name, major, minor) in STANDARD {
        let path = PathBuf::from("/dev").join(name);
        if nodes.iter().all(|node| node.path != path) {
            let number = rustix::fs::makedev(major, minor);
            nodes.push(Node {
                path,
                kind: FileType::CharacterDevice,
                number,
                mode: 0o666,
                uid: 0,
                gid: 0,
            });
        }
    }
    Ok(nodes)
}

/// The bundle's rules, then those that every container needs. As with runc, making a node is
/// always allowed, since opening it is what the rules control.
pub fn rules(resources: &LinuxResources) -> Result<Vec<Rule>> {
    let mut rules: Vec<Rule> =
        resources.devices().iter().flatten().map(rule).collect::<Result<_>>()?;
    let allow = |kind, major, minor, access| Rule { allow: true, kind, major, minor, access };
    let character = |major, minor| allow(Some(CHARACTER), Some(major), minor, ANY_ACCESS);
    rules.push(allow(None, None, None, MKNOD));
    rules.extend(STANDARD.map(|(_, major, minor)| character(major, Some(minor))));
    // /dev/ptmx and /dev/pts/*.
    rules.extend([character(5, Some(2)), character(136, None)]);
    // /dev/net/tun, which VPNs make for themselves. Using it still takes CAP_NET_ADMIN.
    rules.push(character(10, Some(200)));
    Ok(rules)
}

fn rule(spec: &LinuxDeviceCgroup) -> Result<Rule> {
    let kind = match spec.typ() {
        None | Some(LinuxDeviceType::A) => None,
        Some(LinuxDeviceType::B) => Some(BLOCK),
        Some(LinuxDeviceType::C | LinuxDeviceType::U) => Some(CHARACTER),
        Some(LinuxDeviceType::P) => bail!("a device rule cannot name a FIFO"),
    };
    let number = |number: Option<i64>| {
        let number = number
            .filter(|number| *number != -1)
            .map(|number| i32::try_from(number).and_then(u32::try_from));
        number.transpose().context("a device rule has an invalid number")
    };
    let mut access = 0;
    for letter in spec.access().as_deref().unwrap_or("rwm").chars() {
        access |= match letter {
            'r' => READ,
            'w' => WRITE,
            'm' => MKNOD,
            _ => {
                crate::log::warn(format_args!("ignoring the unknown device access {letter:?}"));
                0
            }
        };
    }
    Ok(Rule {
        allow: spec.allow(),
        kind,
        major: number(spec.major())?,
        minor: number(spec.minor())?,
        access,
    })
}
