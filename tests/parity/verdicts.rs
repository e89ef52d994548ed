//! Holds what differs against the list of deliberate differences.

use std::collections::{BTreeMap, BTreeSet};

use davit_proto::cri::Mount;
use davit_tests::containerd;

use crate::cases::Case;
use crate::deliberate;
use crate::notes::Difference;

/// A deliberate difference's name, and whether it accounts for what was seen.
pub type Row = (&'static str, fn(&Seen<'_>) -> bool);

pub struct Seen<'a> {
    /// The name of the case or the pull.
    pub place: &'a str,
    pub key: &'a str,
    pub theirs: &'a str,
    pub ours: &'a str,
    pub case: Option<&'a Case>,
}

impl Seen<'_> {
    /// Whether the key matches one of the patterns.
    pub fn is(&self, patterns: &[&str]) -> bool {
        patterns.iter().any(|pattern| matches(pattern, self.key))
    }

    pub fn is_only_theirs(&self, patterns: &[&str]) -> bool {
        self.ours.is_empty() && self.is(patterns)
    }

    pub fn is_only_ours(&self, patterns: &[&str]) -> bool {
        self.theirs.is_empty() && self.is(patterns)
    }

    pub fn case(&self) -> &Case {
        self.case.expect("only a pod has a case")
    }

    pub fn mounts(&self) -> impl Iterator<Item = &Mount> {
        self.case().container.mounts.iter()
    }
}

/// `*` stands for any text, and `?` for any character.
pub fn matches(pattern: &str, key: &str) -> bool {
    glob::Pattern::new(pattern).unwrap().matches(key)
}

pub struct Verdicts {
    rows: Vec<Row>,
    is_before_2_3: bool,
    used: BTreeSet<&'static str>,
    /// Each key's cases.
    unlisted: BTreeMap<String, Vec<String>>,
}

impl Verdicts {
    pub fn new(rows: &[Row]) -> Self {
        let is_before_2_3 = containerd::version() < (2, 3);
        Self { rows: rows.into(), is_before_2_3, used: BTreeSet::new(), unlisted: BTreeMap::new() }
    }

    pub fn judge(&mut self, place: &str, case: Option<&Case>, differences: Vec<Difference>) {
        for Difference { key, theirs, ours } in differences {
            let seen = Seen { place, key: &key, theirs: &theirs, ours: &ours, case };
            if let Some((name, _)) = self.rows.iter().find(|(_, accounts_for)| accounts_for(&seen))
            {
                self.used.insert(name);
            } else if !(self.is_before_2_3 && deliberate::is_new_in_2_3(&seen)) {
                let line = format!("{place}: containerd has {theirs:?}, and davit {ours:?}");
                self.unlisted.entry(key).or_default().push(line);
            }
        }
    }

    pub fn assert_all_deliberate(&self) {
        let describe =
            |(key, all): (_, &Vec<_>)| format!("{key}, {} times, first in {}", all.len(), all[0]);
        let lines: Vec<_> = self.unlisted.iter().map(describe).collect();
        assert!(lines.is_empty(), "these differ, and are not listed:\n{}", lines.join("\n"));
    }

    /// So that a difference which is gone leaves the list too.
    pub fn assert_all_seen(&self) {
        let names = self.rows.iter().map(|(name, _)| name);
        let unseen: Vec<_> = names.filter(|name| !self.used.contains(*name)).collect();
        assert!(unseen.is_empty(), "these are listed, but made no difference: {unseen:?}");
    }
}
