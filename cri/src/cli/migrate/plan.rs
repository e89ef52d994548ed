//! What becomes of each setting, and the files that this takes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_linux::error::found;
use davit_linux::file;
use serde::Serialize;

use super::drop_in::DropIn;
use super::handlers;
use super::registries::Registries;
use super::setup::{Setting, Setup, dotted};
use super::translate::Translator;
use crate::config::containerd::{Advice, Rule, is_empty};
use crate::config::{Config, Sources};

const HEADING: &str = "# Written by `davit migrate`, which never replaces this file.\n";

/// Where the new files go.
pub struct Places {
    pub drop_in: PathBuf,
    pub hosts: PathBuf,
    pub logins: PathBuf,
}

pub struct Plan {
    pub entries: Vec<Entry>,
    pub files: Vec<NewFile>,
    pub notes: Vec<String>,
}

/// Nothing in it is a secret.
#[derive(Serialize)]
pub struct Entry {
    pub file: PathBuf,
    pub key: String,
    /// Absent if it could be a secret.
    pub value: Option<serde_json::Value>,
    #[serde(flatten)]
    pub fate: Fate,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case", tag = "fate", content = "detail")]
pub enum Fate {
    /// What it becomes.
    Carried(String),
    /// The same, where davit behaves so already.
    Met(String),
    /// The operator has told davit otherwise.
    Overruled(String),
    #[serde(rename = "not_needed")]
    Needless(String),
    Unsupported(String),
    /// It is empty, or has containerd's default.
    Default,
}

#[derive(Serialize)]
pub struct NewFile {
    pub path: PathBuf,
    pub state: FileState,
    #[serde(skip)]
    text: String,
    #[serde(skip)]
    mode: u32,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FileState {
    Waiting,
    Written,
    /// It was there already, with the same text.
    Present,
    /// It is there with other text, and stays so.
    Differs,
}

impl Places {
    pub fn beside(sources: &Sources) -> Result<Self> {
        let main = sources.main_file()?;
        Ok(Self {
            drop_in: main.with_extension("d").join("10-containerd.toml"),
            hosts: main.with_file_name("certs.d"),
            logins: main.with_file_name("containerd-logins.json"),
        })
    }
}

impl Fate {
    /// Of a setting that takes two keys.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Met(one), Self::Met(other)) => Self::Met(format!("{one}, {other}")),
            (Self::Carried(one) | Self::Met(one), Self::Carried(other) | Self::Met(other)) => {
                Self::Carried(format!("{one}, {other}"))
            }
            (Self::Carried(_) | Self::Met(_), other) | (other, _) => other,
        }
    }
}

impl Plan {
    /// `own` are davit's settings, apart from any earlier plan's.
    pub fn new(setup: &Setup, own: &Config, places: &Places) -> Result<Self> {
        let (drop_in, registries) = (DropIn::new(own), Registries::default());
        let mut translator = Translator { setup, places, drop_in, registries };
        let entries = setup.settings.iter().map(|it| Entry::new(it, &mut translator)).collect();
        let mut notes = setup.notes.clone();
        if setup.disables("cri") {
            notes.push("This containerd has its CRI disabled, and so serves no kubelet.".into());
        }
        if let Ok(Fate::Carried(line)) = translator.containerd_socket() {
            notes.push(format!("With {line}, cAdvisor and the node's agents find davit."));
        }

        let Translator { drop_in, registries, .. } = translator;
        let hosts = registries.hosts_files();
        if !hosts.is_empty() || setup.get(&["cri", "registry", "config_path"]).is_some() {
            notes.push("A mirror gets the login of a pod's pull secret only if its hosts.toml has forward_credentials = true.".into());
        }
        if hosts.contains_key("_default") || places.hosts.join("_default").exists() {
            let is_ours = |name: &str| hosts.contains_key(name) || places.hosts.join(name).exists();
            notes.extend(hidden_hosts(setup, is_ours));
        }
        // The drop-in goes last, as it names the others.
        let mut files = Vec::new();
        for (name, text) in hosts {
            let path = places.hosts.join(name).join("hosts.toml");
            files.push(NewFile::new(path, HEADING.to_owned() + &text, 0o644)?);
        }
        if let Some(text) = registries.login_file() {
            files.push(NewFile::new(places.logins.clone(), text, 0o600)?);
        }
        let text = HEADING.to_owned() + &drop_in.text();
        let mode = if without_logins(&text) == text { 0o644 } else { 0o600 };
        files.push(NewFile::new(places.drop_in.clone(), text, mode)?);
        Ok(Self { entries, files, notes })
    }

    pub fn is_written(&self) -> bool {
        self.files.iter().all(|new| new.state != FileState::Waiting)
    }

    pub fn write(&mut self) -> Result<()> {
        for new in self.files.iter_mut().filter(|new| new.state == FileState::Waiting) {
            let dir = new.path.parent().map_or(Ok(()), std::fs::create_dir_all);
            dir.and_then(|()| file::replace_synced(&new.path, new.text.as_bytes(), new.mode))
                .with_context(|| format!("write {}", new.path.display()))?;
            new.state = FileState::Written;
        }
        Ok(())
    }
}

impl Entry {
    fn new(setting: &Setting, translator: &mut Translator) -> Self {
        let rule = Rule::of(&setting.key);
        let fate = judge(setting, rule, translator);
        let fate = match fate.unwrap_or_else(|why| Fate::Unsupported(format!("{why:#}"))) {
            Fate::Carried(text) => Fate::Carried(without_logins(&text)),
            Fate::Met(text) => Fate::Met(without_logins(&text)),
            Fate::Overruled(text) => Fate::Overruled(without_logins(&text)),
            Fate::Unsupported(text) => Fate::Unsupported(without_logins(&text)),
            other => other,
        };
        let (mut key, shown) = (setting.written.clone(), setting.value.to_string());
        let is_secret = rule.is_none_or(Rule::may_be_secret);
        // A slip in YAML makes a password part of its key.
        if let Some(last) =
            key.last_mut().filter(|last| is_secret && last.contains([':', '!', ' ']))
        {
            *last = "…".into();
        }
        let has_login = shown.replace("@sha256:", "").contains('@');
        let value = Some(setting.value.clone()).filter(|_| !is_secret && !has_login);
        Self { file: setting.file.clone(), key: without_logins(&dotted(&key)), value, fate }
    }
}

fn judge(setting: &Setting, rule: Option<Rule>, translator: &mut Translator) -> Result<Fate> {
    let (setup, Setting { key, value, .. }) = (translator.setup, setting);
    if rule.map_or(is_empty(value), |rule| rule.is_default(value)) {
        return Ok(Fate::Default);
    }
    if let Some(file) = &setting.replaced_by {
        return Ok(Fate::Needless(format!("{} sets it again", file.display())));
    }
    match &key[..] {
        [list] if list == "disabled_plugins" && setup.disables("nri") => return translator.nri(),
        [cri, table, name, .., last] if cri == "cri" && table == "runtimes" => {
            handlers::check(setup, name, last)?
        }
        _ => {}
    }
    Ok(match rule.context("davit does not know this key")?.advice {
        Advice::Becomes(ours) => translator.carry(setting, ours)?,
        Advice::Needless(why) => Fate::Needless(why.into()),
        Advice::Unsupported(instead) => Fate::Unsupported(instead.into()),
    })
}

/// davit's own `_default` comes before every directory of containerd's.
fn hidden_hosts(setup: &Setup, is_ours: impl Fn(&str) -> bool) -> Vec<String> {
    let dirs = setup.text(&["cri", "registry", "config_path"]).unwrap_or_default().split(':');
    let entries = dirs.flat_map(std::fs::read_dir).flatten().flatten();
    let hidden =
        entries.filter(|it| it.path().is_dir() && !is_ours(&it.file_name().to_string_lossy()));
    let note = |dir: &Path| {
        format!("davit's certs.d/_default hides {}; copy that into certs.d.", dir.display())
    };
    hidden.map(|entry| note(&entry.path())).collect()
}

impl NewFile {
    fn new(path: PathBuf, text: String, mode: u32) -> Result<Self> {
        let there = found(file::read_text(&path));
        let state = match there.with_context(|| format!("read {}", path.display()))? {
            None => FileState::Waiting,
            Some(there) if there == text.as_bytes() => FileState::Present,
            Some(_) => FileState::Differs,
        };
        Ok(Self { path, state, text, mode })
    }
}

/// Text in which no URL has a user and a password.
fn without_logins(text: &str) -> String {
    let hide = |piece: &str| match piece.split_once("://").zip(piece.rsplit_once('@')) {
        Some(((scheme, _), (_, host))) => format!("{scheme}://…@{host}"),
        None => piece.into(),
    };
    text.split('"').map(hide).collect::<Vec<_>>().join("\"")
}
