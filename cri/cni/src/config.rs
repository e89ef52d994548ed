//! Finds and reads the network's configuration.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Error;
use crate::plugin::Plugin;
use crate::version::Version;

const MAX_BYTES: u64 = 1 << 20;

/// A named chain of plugins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub(crate) name: String,
    pub(crate) version: Version,
    pub(crate) disable_gc: bool,
    pub(crate) plugins: Vec<Plugin>,
}

impl Network {
    /// The name that the configuration gives it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where its host-local plugin, if it has one, keeps a file for each address in use. The
    /// file's first line is the pod's id.
    pub fn lease_dir(&self) -> Option<PathBuf> {
        let ipam = self
            .plugins
            .iter()
            .filter_map(Plugin::ipam)
            .find(|ipam| ipam.name() == "host-local")?;
        let dir = ipam.text("dataDir").unwrap_or_else(|| "/var/lib/cni/networks".into());
        Some(Path::new(&dir).join(&self.name))
    }

    /// Reads the first file by name. A broken one is never skipped: pods would silently join
    /// another network, perhaps one that enforces no policy.
    pub(crate) fn load(dir: &Path) -> Result<Self, Error> {
        let files = files_in(dir, &["conf", "conflist", "json"])?;
        let path = files.first().ok_or_else(|| Error::NoConfig { dir: dir.into() })?;
        let fields = read_object(path)?;
        let mut network = Self::without_plugins(&fields).map_err(blame(path))?;
        if has_extension(path, &["conflist"]) {
            network.plugins = inline_plugins(&fields).map_err(blame(path))?;
            if !flag(&fields, "loadOnlyInlinedPlugins").map_err(blame(path))? {
                network.plugins.extend(drop_in_plugins(&dir.join(&network.name))?);
            }
        } else if fields.contains_key("plugins") && !fields.contains_key("type") {
            return Err(blame(path)("a list of plugins belongs in a .conflist file"));
        } else {
            network.plugins.push(Plugin::try_from(fields).map_err(blame(path))?);
        }
        if network.plugins.is_empty() {
            return Err(blame(path)("it lists no plugins"));
        }
        Ok(network)
    }

    fn without_plugins(fields: &Map<String, Value>) -> Result<Self, String> {
        let name: String = field(fields, "name")?;
        check_name("\"name\"", &name)?;
        let mut offered: Vec<String> = field(fields, "cniVersions")?;
        offered.push(field(fields, "cniVersion")?);
        offered.retain(|version| !version.is_empty());
        let version = Version::choose(&offered)?;
        Ok(Self { name, version, disable_gc: flag(fields, "disableGC")?, plugins: Vec::new() })
    }
}

/// The specification's rule for network names and container ids. Plugins make paths of both.
pub(crate) fn check_name(what: &str, name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    if name.is_empty() {
        Err(format!("{what} is missing"))
    } else if name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(allowed) {
        Ok(())
    } else {
        Err(format!("{what} is {name:?}: use a letter or digit, then also '_', '.' or '-'"))
    }
}

/// Reads one field as Go would: its name may be in any case, and null is the type's zero.
pub(crate) fn field<T: DeserializeOwned>(
    fields: &Map<String, Value>,
    key: &str,
) -> Result<T, String> {
    let spellings = fields.iter().filter(|(name, _)| davit_lenient::spells(name, key));
    let mut spellings = spellings.map(|(name, value)| (name.clone(), value.clone())).collect();
    davit_lenient::typed(davit_lenient::take(&mut spellings, key))
        .map_err(|error| format!("{key:?}: {error}"))
}

/// Reads a boolean, which older versions of the specification wrote as a string.
fn flag(fields: &Map<String, Value>, key: &str) -> Result<bool, String> {
    let word = field::<String>(fields, key).ok().and_then(|word| word.to_lowercase().parse().ok());
    word.map_or_else(|| field(fields, key), Ok)
}

fn inline_plugins(fields: &Map<String, Value>) -> Result<Vec<Plugin>, String> {
    let plugins: Vec<Map<String, Value>> = field(fields, "plugins")?;
    let parse = |(n, fields)| Plugin::try_from(fields).map_err(|why| format!("plugin {n}: {why}"));
    (1..).zip(plugins).map(parse).collect()
}

/// The plugins that others append to a list, one to a file in a directory named for the network.
fn drop_in_plugins(dir: &Path) -> Result<Vec<Plugin>, Error> {
    let read = |path: &PathBuf| Plugin::try_from(read_object(path)?).map_err(blame(path));
    files_in(dir, &["conf"])?.iter().map(read).collect()
}

/// The files with these extensions, sorted. A directory that is not there has none.
fn files_in(dir: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>, Error> {
    use io::ErrorKind::{NotADirectory, NotFound};
    let entries = match fs::read_dir(dir) {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(Vec::new()),
        entries => entries.map_err(blame(dir))?,
    };
    let paths: io::Result<Vec<_>> = entries.map(|entry| Ok(entry?.path())).collect();
    let mut paths = paths.map_err(blame(dir))?;
    paths.retain(|path| has_extension(path, extensions) && !path.is_dir());
    paths.sort();
    Ok(paths)
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|wanted| found == *wanted))
}

fn read_object(path: &Path) -> Result<Map<String, Value>, Error> {
    // Opening a FIFO would block for good.
    let metadata = fs::metadata(path).map_err(blame(path))?;
    if !metadata.is_file() {
        return Err(blame(path)("it is not a regular file"));
    }
    if metadata.len() > MAX_BYTES {
        return Err(blame(path)(format!("it is over the limit of {MAX_BYTES} bytes")));
    }
    let text = davit_linux::file::read_text(path).map_err(blame(path))?;
    davit_lenient::parse(&text).map_err(blame(path))
}

fn blame<Cause: ToString>(path: &Path) -> impl Fn(Cause) -> Error {
    move |cause| Error::Config { path: path.into(), cause: cause.to_string() }
}
