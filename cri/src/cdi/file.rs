//! One CDI file, and what makes it valid. As with the CDI library, a fault anywhere in it rules
//! out all its devices.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::edits::Edits;

const MAX_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Specification {
    /// A field of a later version is refused by name, so the version has nothing to add.
    #[serde(rename = "cdiVersion")]
    _version: String,
    #[serde(rename = "annotations")]
    _annotations: IgnoredAny,
    pub kind: String,
    pub devices: Vec<Device>,
    /// For a container that uses any of the devices.
    pub container_edits: Edits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub name: String,
    #[serde(rename = "annotations")]
    _annotations: IgnoredAny,
    pub container_edits: Edits,
}

impl Specification {
    pub fn read(path: &Path) -> Result<Self> {
        let metadata = path.metadata()?;
        // Opening a FIFO would block for good.
        ensure!(metadata.is_file(), "it is not a regular file");
        ensure!(metadata.len() <= MAX_BYTES, "it is over the limit of {MAX_BYTES} bytes");
        Self::parse(&davit_linux::file::read_text(path)?)
    }

    /// JSON is read as the YAML that it is, so `"name": 0` does in either.
    fn parse(text: &[u8]) -> Result<Self> {
        let mut documents = serde_norway::Deserializer::from_slice(text);
        let mut yaml = serde_norway::Value::deserialize(documents.next().context("it is empty")?)?;
        for further in documents {
            let further = serde_norway::Value::deserialize(further)?;
            ensure!(further.is_null(), "it holds more than one document");
        }
        yaml.apply_merge()?;
        let specification: Self = davit_lenient::typed_yaml(serde_json::to_value(yaml)?)?;
        specification.check().map(|()| specification)
    }

    fn check(&self) -> Result<()> {
        let is_word = |word: &str| word.starts_with(char::is_alphabetic) && is_name(word, "_-.");
        let (kind, mut names) = (&self.kind, BTreeSet::new());
        ensure!(
            kind.split_once('/').is_some_and(|(vendor, class)| is_word(vendor) && is_word(class)),
            "the kind {kind:?} is not like vendor.example/class"
        );
        self.container_edits.check()?;
        ensure!(!self.devices.is_empty(), "it lists no devices");
        for Device { name, container_edits, .. } in &self.devices {
            ensure!(
                is_name(name, "_-.:"),
                "the name {name:?} is not letters and digits with _, -, . or : between them"
            );
            ensure!(names.insert(name), "it lists the device {name:?} twice");
            ensure!(!container_edits.is_empty(), "the device {name:?} has no edits");
            container_edits.check().with_context(|| format!("the device {name:?}"))?;
        }
        Ok(())
    }
}

fn is_name(name: &str, joints: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    name.starts_with(is_plain)
        && name.ends_with(is_plain)
        && name.chars().all(|c| is_plain(c) || joints.contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invalid_file_is_refused_saying_why() {
        let device = |device: &str| format!("kind: a.test/b\ndevices: [{device}]");
        let edits = |edits: &str| device(&format!("{{name: a, containerEdits: {{{edits}}}}}"));
        for (text, words) in [
            ("kind: gpu".into(), "the kind \"gpu\""),
            ("kind: a/b\nkind: a/c".into(), "duplicate"),
            ("{broken".into(), "line 2"),
            (device(""), "no devices"),
            (device("{name: a}"), "has no edits"),
            (device("{name: a b}"), "the name \"a b\""),
            (device("&a {name: a, containerEdits: {env: [A=1]}}, *a"), "twice"),
            (edits("env: [A=1]") + "\n---\nkind: a/c", "more than one document"),
            (edits("env: [A]"), "\"A\" is not NAME=value"),
            (edits("envs: [A=1]"), "devices[0].containerEdits: the field \"envs\" is unknown"),
            (edits("deviceNodes: [{hostPath: /a}]"), "no path"),
            (edits("deviceNodes: [{path: /a, type: x}]"), "the type \"x\""),
            (edits("deviceNodes: [{path: /a, permissions: rx}]"), "\"rx\""),
            (edits("hooks: [{hookName: early, path: /a}]"), "early"),
            (edits("hooks: [{hookName: prestart}]"), "no path"),
            (edits("hooks: [{hookName: prestart, path: /a, env: [=1]}]"), "NAME=value"),
            (edits("mounts: [{hostPath: /a}]"), "containerPath"),
        ] {
            let error = Specification::parse(format!("{text}\n").as_bytes()).err().unwrap();
            assert!(format!("{error:#}").contains(words), "{text}: {error:#}");
        }
    }
}
