//! Reading the settings: the file, then its drop-ins by name, then the flags. A later one wins.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use davit_linux::error::found;
use serde::Deserialize;
use serde_json::{Value, json};
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::flags::Settings;
use super::{Config, containerd, spelling};

const DEFAULT_FILE: &str = "/etc/davit/config.toml";

/// The flags of `davit serve`, which also name the file.
#[derive(Clone, Debug, Default)]
pub struct Sources(pub Settings);

/// A file, or a flag written as a line of one.
struct Document {
    name: String,
    text: String,
}

impl Sources {
    pub fn read(&self) -> Result<Config> {
        self.read_without(Path::new(""))
    }

    /// As if this drop-in were not there.
    pub fn read_without(&self, drop_in: &Path) -> Result<Config> {
        let mut documents = self.files(drop_in)?;
        documents.extend(self.flags());
        let mut config = Config { sources: self.clone(), ..merge(&documents)? };
        config.settle()?;
        Ok(config)
    }

    pub fn main_file(&self) -> Result<PathBuf> {
        Ok(std::path::absolute(self.0.config.as_deref().unwrap_or(DEFAULT_FILE.as_ref()))?)
    }

    /// A file that was named must exist. The default one need not.
    fn files(&self, but: &Path) -> Result<Vec<Document>> {
        let main = self.main_file()?;
        let mut paths = drop_ins(&main.with_extension("d"))?;
        paths.retain(|path| path != but);
        if self.0.config.is_some() || !matches!(main.try_exists(), Ok(false)) {
            paths.insert(0, main);
        }
        paths.iter().map(|path| Document::read(path)).collect()
    }

    fn flags(&self) -> Vec<Document> {
        let flags = &self.0;
        [
            ("--listen", "listen", json!(flags.listen)),
            ("--root", "root", json!(flags.root)),
            ("--state", "state", json!(flags.state)),
            ("--cni-conf-dir", "cni_conf_dir", json!(flags.cni_conf_dir)),
            ("--cni-bin-dir", "cni_bin_dirs", json!(flags.cni_bin_dir)),
            ("--registry-config-dir", "registry_config_dirs", json!(flags.registry_config_dir)),
            ("--cgroup-driver", "cgroup_driver", json!(flags.cgroup_driver)),
            ("--metrics-address", "metrics_address", json!(flags.metrics_address)),
            ("--log-level", "log_level", json!(flags.log_level)),
            ("--log-format", "log_format", json!(flags.log_format)),
        ]
        .into_iter()
        .filter(|(_, _, value)| *value != Value::Null && *value != json!([]))
        .map(|(flag, key, value)| Document { name: flag.into(), text: format!("{key} = {value}") })
        .collect()
    }
}

impl Config {
    /// Reads back what [`Config::to_toml`] wrote.
    pub fn parse(text: &str) -> Result<Self> {
        merge(&[Document { name: "the settings".into(), text: text.into() }])
    }

    /// These settings as a drop-in with this text would leave them. An error names no line.
    pub fn with_drop_in(&self, text: &str) -> Result<Self> {
        let documents = [self.to_toml(), text.into()];
        let documents = documents.map(|text| Document { name: String::new(), text });
        let mut config = Self { origins: BTreeMap::new(), ..merge(&documents)? };
        config.settle().map(|()| config)
    }

    /// The line or flag that set a key, such as `root` or `handlers.crun`.
    pub fn origin(&self, key: &str) -> Option<&str> {
        self.origins.get(key).map(String::as_str)
    }
}

/// The `*.toml` files of a directory, sorted. Editors keep their locks and drafts in hidden ones.
fn drop_ins(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    let entries = found(std::fs::read_dir(dir)).with_context(|| format!("list {}", dir.display()));
    for entry in entries?.into_iter().flatten() {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        paths.extend((name.ends_with(".toml") && !name.starts_with('.')).then(|| entry.path()));
    }
    paths.sort();
    Ok(paths)
}

/// A list is replaced whole. A table, such as `handlers`, is merged by name.
fn merge(documents: &[Document]) -> Result<Config> {
    let (mut merged, mut origins) = (DeTable::new(), BTreeMap::new());
    for document in documents {
        for (key, value) in document.parse()? {
            origins.insert(key.get_ref().to_string(), document.place(key.span().start));
            for (name, _) in value.get_ref().as_table().into_iter().flatten() {
                let path = format!("{}.{}", key.get_ref(), name.get_ref());
                origins.insert(path, document.place(name.span().start));
            }
            match (merged.get_mut(&key).map(Spanned::get_mut), value.get_ref()) {
                (Some(DeValue::Table(earlier)), DeValue::Table(later)) => {
                    earlier.extend(later.clone())
                }
                _ => drop(merged.insert(key, value)),
            }
        }
    }
    Ok(Config { origins, ..interpret(merged)? })
}

fn interpret(table: DeTable<'_>) -> Result<Config, toml::de::Error> {
    Config::deserialize(Deserializer::from(Spanned::new(0..0, table)))
}

/// What an unknown key may have been meant as. A table of containerd's is known by its first key.
fn hint<'a>(name: &str, mut value: &DeValue, known: impl Iterator<Item = &'a String>) -> String {
    let mut path = vec![name.to_owned()];
    while let Some((key, inner)) = value.as_table().and_then(|table| table.iter().next()) {
        path.push(key.get_ref().to_string());
        value = inner.get_ref();
    }
    let nearest = spelling::nearest(name, known.map(String::as_str));
    containerd::explain(&path)
        .or(nearest.map(|key| format!("the nearest is {key:?}")))
        .unwrap_or("`davit config show` lists the keys".into())
}

/// Text that was copied from a web page has spaces and quotes that only look right.
pub(super) fn lookalike(text: &str, error: &toml::de::Error) -> String {
    let line = text.lines().nth(line_at(text, error.span().unwrap_or_default().start) - 1);
    let odd = line.unwrap_or_default().chars().find(|c| !c.is_ascii() && !c.is_alphanumeric());
    odd.map(|c| format!("; the line has U+{:04X}", u32::from(c))).unwrap_or_default()
}

pub(super) fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

impl Document {
    fn read(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let bytes = davit_linux::file::read_text(path).with_context(|| format!("read {name}"))?;
        Ok(Self { name, text: String::from_utf8_lossy(&bytes).into_owned() })
    }

    /// Each key is checked here, where its line is known, even if a later document replaces it.
    fn parse(&self) -> Result<DeTable<'_>> {
        let place = |error: &toml::de::Error| self.place(error.span().unwrap_or_default().start);
        let table = DeTable::parse(&self.text)
            .map_err(|error| {
                anyhow!("{}: {}{}", place(&error), error.message(), lookalike(&self.text, &error))
            })?
            .into_inner();
        let known = Config::default().values();
        for (key, value) in &table {
            let name: &str = key.get_ref();
            if !known.contains_key(name) {
                let hint = hint(name, value.get_ref(), known.keys());
                bail!("{}: unknown key {name:?}; {hint}", self.place(key.span().start));
            }
            interpret(DeTable::from_iter([(key.clone(), value.clone())]))
                .map_err(|error| anyhow!("{}: {name}: {}", place(&error), error.message()))?;
        }
        Ok(table)
    }

    fn place(&self, offset: usize) -> String {
        if self.name.is_empty() || self.name.starts_with("--") {
            return self.name.clone();
        }
        format!("{}, line {}", self.name, line_at(&self.text, offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads `config.toml` among these files. An error comes without the directory's name.
    fn read(files: &[(&str, &str)], flags: Settings) -> Result<Config, String> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir(dir.path().join("config.d")).unwrap();
        files.iter().for_each(|(name, text)| std::fs::write(dir.path().join(name), text).unwrap());
        Sources(Settings { config: Some(dir.path().join("config.toml")), ..flags }).read().map_err(
            |error| format!("{error:#}").replace(&format!("{}/", dir.path().display()), ""),
        )
    }

    #[test]
    fn a_file_from_a_windows_editor_reads_like_a_clean_one() {
        let text = "\u{feff}listen = \"unix:///a.sock\"\r\nroot = \"/b\"\r\n";
        let config = read(&[("config.toml", text)], Settings::default()).unwrap();
        assert_eq!((config.listen, config.root), ("/a.sock".into(), "/b".into()));
    }

    #[test]
    fn drop_ins_win_in_order_and_flags_win_over_all() {
        let files = [
            ("config.toml", "root = '/a'\nstate = '/a'\ncdi_dirs = ['/a']\nhandlers.a = 'sh'"),
            ("config.d/20-late.toml", "state = '/c'\nroot = '/c'\nhandlers.c = 'sh'"),
            ("config.d/10-early.toml", "state = '/b'\ncdi_dirs = ['/b']"),
            ("config.d/30-old.toml.bak", "nonsense"),
            ("config.d/.#30-open.toml", "nonsense"),
        ];
        let config = read(&files, Settings { root: Some("/d".into()), ..Settings::default() });
        let config = config.unwrap();
        assert_eq!((config.root, config.state), ("/d".into(), "/c".into()));
        assert_eq!(config.cdi_dirs, [Path::new("/b")]);
        assert_eq!(config.handlers.keys().collect::<Vec<_>>(), ["a", "c"]);
        assert_eq!(config.origins["root"], "--root");
        assert!(config.origins["handlers.c"].ends_with("20-late.toml, line 3"));
    }

    #[test]
    fn a_mistake_is_refused_with_its_file_its_line_and_the_nearest_name() {
        for (line, words) in [
            ("listn = '/a'", "unknown key \"listn\"; the nearest is \"listen\""),
            ("LOG-LEVEL = 'info'", "the nearest is \"log_level\""),
            ("[handler]", "the nearest is \"handlers\""),
            ("colour = 'blue'", "unknown key \"colour\"; `davit config show` lists the keys"),
            ("max_concurrent_downloads = 9", "containerd's, and davit's is \"max_downloads\""),
            ("SystemdCgroup = true", "containerd's, and davit's is \"cgroup_driver\""),
            ("sandbox_image = 'pause'", "not needed: davit has no pause container"),
            ("snapshotter = 'zfs'", "not supported: davit keeps images for overlayfs"),
            ("debug.level = 'warn'", "containerd's, and davit's is \"log_level\""),
            ("plugins.'io.containerd.grpc.v1.cri'.cni.bin_dir = '/a'", "\"cni_bin_dirs\""),
            ("[plugins]", "containerd's; `davit migrate` translates"),
            ("log_level = 'warning'", "log_level: unknown variant `warning`, expected one of"),
            ("cgroup_driver = 'cgroupsfs'", "expected `systemd` or `cgroupfs`"),
            ("cdi_dirs = '/a'", "cdi_dirs: invalid type: string \"/a\", expected a sequence"),
            ("open_files_limit = -1", "open_files_limit: invalid value: integer `-1`"),
            ("open_files_limit = 0", "above 0"),
            ("metrics_address = ':9464'", "metrics_address: invalid socket address"),
            ("stream_address = '0.0.0.0:0'", "loopback"),
            ("pinned_images = ['A B']", "pinned_images: "),
            ("root = ''", "root: "),
            ("root = /a", "quoted"),
            ("root =\u{a0}'/a'", "U+00A0"),
            ("handlers.kata = 1", "expected a program, or a table with its path"),
            ("handlers.kata = { cgroup_writable = true }", "handlers.kata: it needs a path"),
            ("handlers.kata = { path = 'a', annotations = [] }", "unknown field `annotations`"),
            ("handlers.kata = { path = 'a', pod_annotations = ['['] }", "the pattern \"[\""),
            ("handlers.kata = { path = 'a', kind = 'kata' }", "`runc`, `runsc`, `shim-v2`"),
            ("handlers.kata = { path = 'a', flags = ['-a'] }", "only the kind runsc takes flags"),
            ("handlers.kata = { path = 'a', config_path = '/a' }", "only the kind shim-v2"),
            ("handlers.a = { path = 'a', kind = 'runsc', flags = ['-root=/'] }", "set by davit"),
            ("handlers.a = { path = 'a', kind = 'runsc', flags = ['-a', 'b'] }", "--NAME=VALUE"),
            ("handlers.davit = { kind = 'runsc' }", "of kind runc"),
            ("handlers.davit = 'runc'", "no other program"),
            ("default_handler = 'kata'", "a name in [handlers]"),
            ("rlimits.files = { soft = 1, hard = 1 }", "rlimits.files: it is not among as, core"),
            ("rlimits.core = { soft = -1, hard = 1 }", "above the hard one"),
            ("rlimits.core = { soft = 0, hard = -2 }", "-1 for none"),
            ("rlimits.core = { soft = 0 }", "missing field `hard`"),
        ] {
            let files =
                [("config.toml", ""), ("config.d/a.toml", &format!("# é\r\n\r\n{line}\r\n"))];
            let message = read(&files, Settings::default()).unwrap_err();
            assert!(message.starts_with("config.d/a.toml, line 3: "), "{message}");
            assert!(message.contains(words), "{message}");
        }
    }
}
