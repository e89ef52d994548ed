//! Which namespaces are made, which are joined, and how ids map.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use nix::sched::CloneFlags;
use oci_spec::runtime::{Linux, LinuxIdMapping};

/// `nix` has no name for this flag.
pub const CLONE_NEWTIME: CloneFlags = CloneFlags::from_bits_retain(libc::CLONE_NEWTIME);

/// Every kind of namespace, with its name under `/proc/PID/ns`.
pub const KINDS: [(CloneFlags, &str); 8] = [
    (CloneFlags::CLONE_NEWUSER, "user"),
    (CloneFlags::CLONE_NEWIPC, "ipc"),
    (CloneFlags::CLONE_NEWUTS, "uts"),
    (CloneFlags::CLONE_NEWNET, "net"),
    (CloneFlags::CLONE_NEWPID, "pid"),
    (CloneFlags::CLONE_NEWCGROUP, "cgroup"),
    (CLONE_NEWTIME, "time"),
    (CloneFlags::CLONE_NEWNS, "mnt"),
];

#[derive(Debug)]
pub struct Namespaces {
    pub new: CloneFlags,
    pub joined: Vec<(CloneFlags, PathBuf)>,
    /// The mappings of a new user namespace.
    pub ids: Option<IdMaps>,
    /// The content of `timens_offsets`.
    pub time_offsets: String,
}

/// The contents of `uid_map` and `gid_map`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IdMaps {
    pub uids: String,
    pub gids: String,
}

impl Namespaces {
    pub fn new(linux: &Linux) -> Result<Self> {
        let mut plan = Self {
            new: CloneFlags::empty(),
            joined: Vec::new(),
            ids: None,
            time_offsets: String::new(),
        };
        for namespace in linux.namespaces().iter().flatten() {
            let kind = CloneFlags::from_bits_retain(namespace.typ() as i32);
            ensure!(!plan.has(kind), "the {} namespace is listed twice", namespace.typ());
            match namespace.path() {
                Some(path) if path.is_absolute() => plan.joined.push((kind, path.clone())),
                Some(path) => bail!("the namespace path {path:?} is not absolute"),
                None => plan.new |= kind,
            }
        }

        let ids = IdMaps::new(linux.uid_mappings(), linux.gid_mappings())?;
        if plan.new.contains(CloneFlags::CLONE_NEWUSER) {
            ensure!(ids.is_some(), "a new user namespace needs uidMappings and gidMappings");
            plan.ids = ids;
        } else if ids.is_some() && !plan.has(CloneFlags::CLONE_NEWUSER) {
            bail!("uidMappings and gidMappings need a user namespace");
        }

        for (clock, offset) in linux.time_offsets().iter().flatten() {
            ensure!(plan.new.contains(CLONE_NEWTIME), "timeOffsets need a new time namespace");
            ensure!(
                matches!(clock.as_str(), "monotonic" | "boottime"),
                "unknown clock {clock:?} in timeOffsets"
            );
            let (seconds, nanos) = (offset.secs().unwrap_or(0), offset.nanosecs().unwrap_or(0));
            plan.time_offsets += &format!("{clock} {seconds} {nanos}\n");
        }
        Ok(plan)
    }

    /// The kinds that are new or joined.
    pub fn all(&self) -> CloneFlags {
        self.joined.iter().fold(self.new, |all, (kind, _)| all | *kind)
    }

    pub fn has(&self, kind: CloneFlags) -> bool {
        self.all().contains(kind)
    }
}

type Mappings = Option<Vec<LinuxIdMapping>>;

impl IdMaps {
    /// `None` if neither list has an entry.
    pub fn new(uids: &Mappings, gids: &Mappings) -> Result<Option<Self>> {
        let text = |list: &Mappings| {
            let line =
                |m: &LinuxIdMapping| format!("{} {} {}\n", m.container_id(), m.host_id(), m.size());
            list.iter().flatten().map(line).collect::<String>()
        };
        let maps = Self { uids: text(uids), gids: text(gids) };
        ensure!(
            maps.uids.is_empty() == maps.gids.is_empty(),
            "uidMappings and gidMappings go together"
        );
        Ok((!maps.uids.is_empty()).then_some(maps))
    }
}

/// The ranges in a `uid_map` or `gid_map`: first id inside, first id outside, length.
pub fn ranges(map: &str) -> impl Iterator<Item = [u32; 3]> {
    map.lines().filter_map(|line| {
        let numbers: Vec<u32> = line.split_whitespace().filter_map(|n| n.parse().ok()).collect();
        numbers.try_into().ok()
    })
}

/// What an id inside a user namespace is outside it.
pub fn outside_id(map: &str, id: u32) -> Option<u32> {
    ranges(map).find_map(|[inside, outside, length]| {
        outside.checked_add(id.checked_sub(inside).filter(|offset| *offset < length)?)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::plan::tests::refusal;

    #[test]
    fn ids_translate_only_within_their_range() {
        let map = "   0 1000 1\n1 100000 10\n";
        let outside = [0, 1, 10, 11].map(|id| outside_id(map, id));
        assert_eq!(outside, [Some(1000), Some(100_000), Some(100_009), None]);
    }

    #[test]
    fn contradictions_are_refused() {
        let with = |list| refusal(|c| c["linux"]["namespaces"] = list);
        assert!(with(json!([{"type": "pid"}, {"type": "pid"}])).contains("twice"));
        assert!(with(json!([{"type": "user"}])).contains("needs uidMappings"));
        assert!(with(json!([{"type": "ipc", "path": "ipc"}])).contains("not absolute"));
    }
}
