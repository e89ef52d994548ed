//! Mounts, with their options sorted into flags, propagation and file system data.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use davit_linux::mount::Attributes;
use libc::{
    MOUNT_ATTR__ATIME as ATIME, MOUNT_ATTR_NOATIME, MOUNT_ATTR_NODEV, MOUNT_ATTR_NODIRATIME,
};
use libc::{MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NOSYMFOLLOW, MOUNT_ATTR_RDONLY};
use libc::{MOUNT_ATTR_RELATIME, MOUNT_ATTR_STRICTATIME};
use nix::sched::CloneFlags;

use super::namespaces::{IdMaps, Namespaces};

/// Options that are mount attributes: the name, the bits that it decides, and their value.
/// Each also has a recursive form that starts with `r`.
pub const ATTRIBUTES: [(&str, u64, u64); 18] = [
    ("ro", MOUNT_ATTR_RDONLY, MOUNT_ATTR_RDONLY),
    ("rw", MOUNT_ATTR_RDONLY, 0),
    ("nosuid", MOUNT_ATTR_NOSUID, MOUNT_ATTR_NOSUID),
    ("suid", MOUNT_ATTR_NOSUID, 0),
    ("nodev", MOUNT_ATTR_NODEV, MOUNT_ATTR_NODEV),
    ("dev", MOUNT_ATTR_NODEV, 0),
    ("noexec", MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOEXEC),
    ("exec", MOUNT_ATTR_NOEXEC, 0),
    ("nodiratime", MOUNT_ATTR_NODIRATIME, MOUNT_ATTR_NODIRATIME),
    ("diratime", MOUNT_ATTR_NODIRATIME, 0),
    ("nosymfollow", MOUNT_ATTR_NOSYMFOLLOW, MOUNT_ATTR_NOSYMFOLLOW),
    ("symfollow", MOUNT_ATTR_NOSYMFOLLOW, 0),
    ("noatime", ATIME, MOUNT_ATTR_NOATIME),
    ("atime", ATIME, MOUNT_ATTR_RELATIME),
    ("relatime", ATIME, MOUNT_ATTR_RELATIME),
    ("norelatime", ATIME, MOUNT_ATTR_RELATIME),
    ("strictatime", ATIME, MOUNT_ATTR_STRICTATIME),
    ("nostrictatime", ATIME, MOUNT_ATTR_RELATIME),
];

const ATIME_MODES: [&str; 4] = ["noatime", "relatime", "strictatime", "nodiratime"];

/// Options of mount(8) that change nothing about a mount.
pub const IGNORED: [&str; 5] = ["defaults", "silent", "loud", "iversion", "noiversion"];

#[derive(Debug)]
pub struct Mount {
    pub destination: PathBuf,
    pub source: Source,
    /// For the mount itself.
    pub attributes: Attributes,
    /// Flags of a bind mount's source that go too, unless a user namespace has locked them.
    pub unwanted: u64,
    /// For it and all mounts beneath it; applied last.
    pub recursive: Attributes,
    /// `MS_*` propagation changes, in order.
    pub propagation: Vec<u64>,
    pub id_map: Option<IdMap>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Source {
    Bind {
        path: PathBuf,
        recursive: bool,
    },
    Filesystem {
        kind: String,
        device: String,
        data: Vec<String>,
        copy_up: bool,
    },
    /// The cgroup v2 tree, whichever version the bundle names.
    Cgroup,
    /// No new mount: the options change the one that is there.
    Remount,
}

#[derive(Debug)]
pub struct IdMap {
    /// `None` means the container's own user namespace.
    pub maps: Option<IdMaps>,
    pub recursive: bool,
}

impl Mount {
    pub fn new(
        spec: &oci_spec::runtime::Mount,
        bundle: &Path,
        root: &Path,
        selinux_label: Option<&str>,
        namespaces: &Namespaces,
    ) -> Result<Self> {
        // runc lets a destination be given as the host sees it.
        let destination = spec.destination().strip_prefix(root).unwrap_or(spec.destination());
        let mut mount = Self {
            destination: Path::new("/").join(destination),
            source: Source::Remount,
            attributes: Attributes::default(),
            unwanted: 0,
            recursive: Attributes::default(),
            propagation: Vec::new(),
            id_map: None,
        };
        let mut data: Vec<String> = spec
            .options()
            .iter()
            .flatten()
            .flat_map(|option| split(option))
            .map(str::to_owned)
            .collect();
        let sets_atime = data.iter().any(|option| ATIME_MODES.contains(&option.as_str()));
        data.retain(|option| !mount.absorb(option));
        let mut has = |flag: &str| data.extract_if(.., |option| option == flag).count() > 0;
        let (bind, rbind, remount) = (has("bind"), has("rbind"), has("remount"));
        let (idmap, ridmap, copy_up) = (has("idmap"), has("ridmap"), has("tmpcopyup"));

        let kind = spec.typ().as_deref().unwrap_or_default();
        mount.source = if remount {
            Source::Remount
        } else if bind || rbind || kind == "bind" {
            let path = bundle.join(spec.source().as_ref().context("a bind mount needs a source")?);
            Source::Bind { path, recursive: rbind }
        } else if matches!(kind, "cgroup" | "cgroup2") {
            Source::Cgroup
        } else {
            ensure!(!kind.is_empty(), "it has neither a type nor a bind option");
            let has_own = data.iter().any(|option| option.starts_with("context="));
            let label = selinux_label.filter(|_| matches!(kind, "tmpfs" | "devpts") && !has_own);
            data.extend(label.map(davit_linux::selinux::mount_option));
            let device = spec
                .source()
                .as_ref()
                .map_or(kind.into(), |path| path.to_string_lossy().into_owned());
            Source::Filesystem { kind: kind.to_owned(), device, data, copy_up }
        };

        if matches!(mount.source, Source::Bind { .. } | Source::Remount) {
            mount.replace_sources_flags(sets_atime);
        }

        let maps = IdMaps::new(spec.uid_mappings(), spec.gid_mappings())?;
        if maps.is_some() || idmap || ridmap {
            ensure!(
                matches!(mount.source, Source::Bind { .. }),
                "only bind mounts can be id-mapped"
            );
            ensure!(
                maps.is_some() || namespaces.has(CloneFlags::CLONE_NEWUSER),
                "an id-mapped mount needs mappings of its own or a user namespace"
            );
            mount.id_map = Some(IdMap { maps, recursive: ridmap });
        }
        Ok(mount)
    }

    /// Of a directory in which nothing can be run, written or opened as a device.
    pub fn read_only_bind(path: PathBuf, destination: PathBuf) -> Self {
        let set = MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC;
        Self {
            destination,
            source: Source::Bind { path, recursive: false },
            attributes: Attributes { set, clear: 0 },
            unwanted: 0,
            recursive: Attributes::default(),
            propagation: Vec::new(),
            id_map: None,
        }
    }

    pub fn is_writable_cgroup_tree(&self) -> bool {
        self.source == Source::Cgroup
            && self.destination == Path::new("/sys/fs/cgroup")
            && (self.attributes.set | self.recursive.set) & MOUNT_ATTR_RDONLY == 0
    }

    /// As with `MS_REMOUNT`, on which runc's callers count: options that name any flag replace all
    /// of the source's, but access times stay as they are unless a mode is named.
    fn replace_sources_flags(&mut self, sets_atime: bool) {
        let clear = &mut self.attributes.clear;
        if *clear == 0 {
            return;
        }
        let atime = ATIME | MOUNT_ATTR_NODIRATIME;
        *clear = *clear & !atime | MOUNT_ATTR_NOSYMFOLLOW | if sets_atime { atime } else { 0 };
        self.unwanted =
            MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC;
    }

    /// Takes in an option that is an attribute or a propagation, and says whether it was one.
    fn absorb(&mut self, option: &str) -> bool {
        let attribute = |name: &str| ATTRIBUTES.iter().find(|(known, ..)| *known == name);
        let (target, (_, mask, value)) = if let Some(found) = attribute(option) {
            (&mut self.attributes, found)
        } else if let Some(found) = option.strip_prefix('r').and_then(attribute) {
            (&mut self.recursive, found)
        } else {
            self.propagation.extend(propagation(option));
            return propagation(option).is_some() || IGNORED.contains(&option);
        };
        target.set = target.set & !mask | value;
        target.clear |= mask;
        true
    }
}

/// The `MS_*` flags for a word such as `rslave`.
pub fn propagation(name: &str) -> Option<u64> {
    let (name, recursive) = name.strip_prefix('r').map_or((name, 0), |name| (name, libc::MS_REC));
    let kind = match name {
        "private" => libc::MS_PRIVATE,
        "shared" => libc::MS_SHARED,
        "slave" => libc::MS_SLAVE,
        "unbindable" => libc::MS_UNBINDABLE,
        _ => return None,
    };
    Some(kind | recursive)
}

/// Splits at commas outside double quotes, as mount(2) would.
fn split(options: &str) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    let separates = move |c| {
        quoted ^= c == '"';
        c == ',' && !quoted
    };
    options.split(separates).filter(|option| !option.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::plan::tests::plan;

    fn planned(mount: Value) -> Result<Mount> {
        Ok(plan(|c| c["mounts"] = json!([mount]))?.root.mounts.remove(0))
    }

    #[test]
    fn later_options_win_and_recursive_ones_stand_apart() {
        let options = ["rbind", "ro", "rw", "nosuid", "rro", "relatime", "rslave"];
        let mount =
            planned(json!({"destination": "a", "source": "data", "options": options})).unwrap();
        assert_eq!(mount.source, Source::Bind { path: "/bundle/data".into(), recursive: true });
        assert_eq!(mount.attributes.set, MOUNT_ATTR_NOSUID);
        assert_eq!(mount.recursive.set, MOUNT_ATTR_RDONLY);
        assert_eq!(mount.propagation, [libc::MS_SLAVE | libc::MS_REC]);
    }

    #[test]
    fn other_options_go_to_the_file_system() {
        let options = ["nodev", "mode=755,size=1m", "context=\"a:s0:c1,c2\""];
        let mount =
            planned(json!({"destination": "/a", "type": "tmpfs", "options": options})).unwrap();
        let Source::Filesystem { data, .. } = mount.source else { panic!("{mount:?}") };
        assert_eq!(data, ["mode=755", "size=1m", "context=\"a:s0:c1,c2\""]);
    }

    #[test]
    fn an_id_map_needs_something_to_map_through() {
        let error =
            planned(json!({"destination": "/a", "source": "/b", "options": ["bind", "idmap"]}));
        assert!(format!("{:#}", error.unwrap_err()).contains("user namespace"));
    }
}
