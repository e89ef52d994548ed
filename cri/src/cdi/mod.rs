//! The Container Device Interface: files in which a device's vendor says what a container needs
//! in order to use it. They are read when a container asks for a device, so nothing is watched.

mod edits;
mod file;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::Result;
use davit_proto::cri::ContainerConfig;

use self::file::{Device, Specification};
use crate::fault::{fault, require};
use crate::spec;

const ANNOTATION_PREFIX: &str = "cdi.k8s.io/";

/// In the order of their edits, of which a later one overrides an earlier.
pub type Names = Vec<String>;

/// The devices that a container names: those of its field, and then those of its annotations.
pub fn names(config: &ContainerConfig) -> Names {
    let annotations =
        config.annotations.iter().filter(|(key, _)| key.starts_with(ANNOTATION_PREFIX));
    let annotated = annotations.flat_map(|(_, names)| names.split(','));
    let listed = config.cdi_devices.iter().map(|device| device.name.as_str());
    let mut seen = BTreeSet::new();
    listed
        .chain(annotated)
        .map(str::trim)
        .filter(|name| seen.insert(*name))
        .map(Into::into)
        .collect()
}

/// What those devices need, in a container that runs as this uid and gid. Blocks.
pub fn edits(dirs: &[PathBuf], names: &Names, user: (u32, u32)) -> Result<spec::Edits> {
    let catalog = Catalog::read(dirs)?;
    let (mut edits, mut used) = (spec::Edits::default(), BTreeSet::new());
    for name in names {
        let (source, device) = catalog.find(name)?;
        if used.insert(&source.path) {
            source.specification.container_edits.add_to(&mut edits, user)?;
        }
        device.container_edits.add_to(&mut edits, user)?;
    }
    edits.drop_covered_mounts();
    Ok(edits)
}

struct Catalog<'a> {
    dirs: &'a [PathBuf],
    /// By directory, and then by name.
    sources: Vec<Source>,
    /// For each full name, the places of the sources that define it, and its place in each.
    places: HashMap<String, Vec<(usize, usize)>>,
    /// One vendor's broken file must not block another's devices, so it only explains a missing
    /// one.
    problems: String,
}

struct Source {
    path: PathBuf,
    specification: Specification,
}

impl<'a> Catalog<'a> {
    /// A shortage is an error, or a device would be taken from a file that another overrides.
    fn read(dirs: &'a [PathBuf]) -> Result<Self> {
        let (sources, places, problems) = Default::default();
        let mut catalog = Self { dirs, sources, places, problems };
        for dir in dirs {
            let entries = match std::fs::read_dir(dir).map_err(anyhow::Error::from) {
                Err(error) if is_shortage(&error) => {
                    return Err(error.context(format!("list {dir:?}")));
                }
                entries => entries.into_iter().flatten().flatten(),
            };
            let paths: BTreeSet<PathBuf> = entries.map(|entry| entry.path()).collect();
            for path in paths.into_iter().filter(|path| is_specification(path)) {
                match Specification::read(&path) {
                    Ok(specification) => catalog.add(Source { path, specification }),
                    Err(error) if is_shortage(&error) => {
                        return Err(error.context(format!("read {path:?}")));
                    }
                    Err(error) => {
                        let error = davit_linux::error::describe(&error);
                        tracing::warn!(?path, error, "passing over a CDI file");
                        catalog.problems += &format!("; {} is unusable: {error}", path.display());
                    }
                }
            }
        }
        Ok(catalog)
    }

    fn add(&mut self, source: Source) {
        let Specification { kind, devices, .. } = &source.specification;
        for (place, device) in devices.iter().enumerate() {
            let places = self.places.entry(format!("{kind}={}", device.name)).or_default();
            places.push((self.sources.len(), place));
        }
        self.sources.push(source);
    }

    /// A later directory overrides an earlier one. Within one, nothing says which file is right.
    fn find(&self, name: &str) -> Result<(&Source, &Device)> {
        let has_form = name.contains('=');
        require!(has_form, InvalidArgument, "the CDI device {name:?} is not vendor/class=name");
        let at = |&(source, device): &(usize, usize)| {
            let source = &self.sources[source];
            (source, &source.specification.devices[device])
        };
        let mut found: Vec<_> = self.places.get(name).into_iter().flatten().map(at).collect();
        for ((one, _), (other, _)) in found.iter().zip(found.iter().skip(1)) {
            let (one, other) = (&one.path, &other.path);
            require!(
                one == other || one.parent() != other.parent(),
                InvalidArgument,
                "unresolvable CDI device {name:?}: both {one:?} and {other:?} define it"
            );
        }
        found.pop().ok_or_else(|| {
            let Self { dirs, problems, .. } = self;
            fault!(
                InvalidArgument,
                "unresolvable CDI device {name:?}: no file in {dirs:?} defines it{problems}"
            )
        })
    }
}

fn is_shortage(error: &anyhow::Error) -> bool {
    let errno = error.downcast_ref().and_then(std::io::Error::raw_os_error);
    matches!(errno, Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

fn is_specification(path: &Path) -> bool {
    let name = path.as_os_str().as_encoded_bytes();
    (name.ends_with(b".json") || name.ends_with(b".yaml")) && !path.is_dir()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_directory_wins_two_files_in_one_conflict_and_an_invalid_one_counts_for_nothing() {
        let home = tempfile::tempdir().unwrap();
        let dirs = ["low", "high"].map(|name| home.path().join(name));
        dirs.iter().for_each(|dir| std::fs::create_dir(dir).unwrap());
        for (file, [one, other], rest) in [
            ("low/1.yaml", ["a", "b"], ""),
            ("high/2.yaml", ["a", "c"], ""),
            ("high/3.yaml", ["c", "e"], ""),
            ("high/4.yaml", ["b", "d"], "odd: 1"),
            ("high/5.yml", ["b", "e"], ""),
        ] {
            let device = |name| format!("{{name: {name}, containerEdits: {{env: [A={file}]}}}}");
            let text = format!("kind: a/b\ndevices: [{}, {}]\n{rest}", device(one), device(other));
            std::fs::write(home.path().join(file), text).unwrap();
        }
        for (name, words) in [
            ("a", "A=high/2.yaml"),
            ("b", "A=low/1.yaml"),
            ("c", "3.yaml\" define it"),
            ("d", "4.yaml is unusable: the field \"odd\" is unknown"),
            ("e", "A=high/3.yaml"),
        ] {
            let found = edits(&dirs, &vec![format!("a/b={name}")], (0, 0));
            let found = found.map_or_else(|error| error.to_string(), |edits| edits.env.concat());
            assert!(found.contains(words), "{name}: {found}");
        }
    }
}
