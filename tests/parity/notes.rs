//! What was observed of one runtime: values under dotted keys.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

#[derive(Default)]
pub struct Notes(BTreeMap<String, String>);

/// A key on which two runtimes disagree. A value that is absent is empty.
pub struct Difference {
    pub key: String,
    pub theirs: String,
    pub ours: String,
}

impl Notes {
    /// An object becomes a note for each key. What is null, false or empty counts as absent, as it
    /// does for the Go programs that read these.
    pub fn add(&mut self, key: &str, value: impl Into<Value>) {
        match value.into() {
            Value::Null | Value::Bool(false) => {}
            Value::Object(fields) => {
                fields
                    .into_iter()
                    .for_each(|(name, value)| self.add(&format!("{key}.{name}"), value));
            }
            Value::Array(items) if items.is_empty() || items.iter().any(Value::is_object) => {
                items
                    .into_iter()
                    .enumerate()
                    .for_each(|(at, item)| self.add(&format!("{key}.{at}"), item));
            }
            Value::String(text) if text.is_empty() => {}
            Value::String(text) => drop(self.0.insert(key.into(), text)),
            other => drop(self.0.insert(key.into(), other.to_string())),
        }
    }

    /// A note for each field of a message, at any depth. Those of a list's items are joined.
    pub fn add_message(&mut self, key: &str, message: &impl std::fmt::Debug) {
        for (path, text) in outline(message) {
            *self.0.entry(format!("{key}{path}")).or_default() += &text;
        }
    }

    /// A note for each optional field that is set.
    pub fn add_presence(&mut self, key: &str, message: &impl std::fmt::Debug) {
        for (path, text) in outline(message) {
            self.add(&format!("{key}{path}"), text.starts_with("Some("));
        }
    }

    /// Puts a name in place of what each run has its own of, such as an id.
    pub fn rename(&mut self, particular: &str, name: &str) {
        let rename = |(key, value): (String, String)| {
            (key.replace(particular, name), value.replace(particular, name))
        };
        self.0 = std::mem::take(&mut self.0).into_iter().map(rename).collect();
    }

    /// Replaces each value that starts so.
    pub fn blur(&mut self, start: &str, name: &str) {
        self.0
            .values_mut()
            .filter(|value| value.starts_with(start))
            .for_each(|value| *value = name.into());
    }

    pub fn get(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }

    pub fn differences(theirs: &Self, ours: &Self) -> Vec<Difference> {
        let keys: BTreeSet<_> = theirs.0.keys().chain(ours.0.keys()).collect();
        let pair = |key: &String| Difference {
            key: key.clone(),
            theirs: theirs.get(key).into(),
            ours: ours.get(key).into(),
        };
        keys.into_iter().map(pair).filter(|one| one.theirs != one.ours).collect()
    }
}

/// Each line that `{:#?}` prints, with the names of the fields that it is in, each after a dot.
fn outline(message: &impl std::fmt::Debug) -> Vec<(String, String)> {
    let mut above = BTreeMap::new();
    let with_path = |line: &str| {
        let (field, depth) = (line.trim_start(), line.len() - line.trim_start().len());
        let named = field.split_once(": ");
        above.split_off(&depth);
        above.extend(named.map(|(name, _)| (depth, format!(".{name}"))));
        (above.values().map(String::as_str).collect(), named.map_or(field, |(_, rest)| rest).into())
    };
    let is_closing = |line: &&str| line.trim_start().starts_with([')', ']', '}']);
    format!("{message:#?}").lines().filter(|line| !is_closing(line)).map(with_path).collect()
}
