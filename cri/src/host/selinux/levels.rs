//! The levels that pods have, so that none is given out twice.

use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;

use super::Policy;
use crate::id;
use crate::request::PodRequest;
use crate::task::lock;

/// Every policy for containers has so many. Their half a million pairs dwarf the limit of pods.
const CATEGORIES: u32 = 1024;

#[derive(Default)]
pub struct Levels(Mutex<Vec<Weak<Level>>>);

/// It is in use for as long as this lives.
pub struct Level {
    pub name: String,
    /// The namespace, name and uid of a pod, which stay the same when its sandbox is replaced.
    owner: [String; 3],
}

impl Levels {
    /// That of an earlier sandbox of this pod, whose volumes have it already, or else a free one. It
    /// is random, since the files of a pod that has gone may still have theirs.
    pub fn choose(&self, pod: &PodRequest, policy: &Policy) -> Result<Arc<Level>> {
        let (mut all, owner) = (lock(&self.0), owner(pod));
        let taken = Vec::from_iter(all.iter().filter_map(Weak::upgrade));
        let is_own = |level: &&Arc<Level>| level.owner == owner && !pod.metadata.uid.is_empty();
        if let Some(earlier) = taken.iter().find(is_own) {
            return Ok(earlier.clone());
        }
        let name = draw(&policy.file.level, CATEGORIES, &taken)?;
        Ok(add(&mut all, Level { name, owner }))
    }

    pub fn reserve(&self, pod: &PodRequest, name: String) -> Arc<Level> {
        // One that the pod has asked for is not the node's to hand on.
        let owner = if pod.asked_label.level.is_empty() { owner(pod) } else { Default::default() };
        add(&mut lock(&self.0), Level { name, owner })
    }
}

fn draw(sensitivity: &str, categories: u32, taken: &[Arc<Level>]) -> Result<String> {
    loop {
        let [one, other] = [id::random_below(categories)?, id::random_below(categories)?];
        let name = format!("{sensitivity}:c{one},c{other}");
        if one < other && taken.iter().all(|level| level.name != name) {
            return Ok(name);
        }
    }
}

fn owner(PodRequest { metadata, .. }: &PodRequest) -> [String; 3] {
    [&metadata.namespace, &metadata.name, &metadata.uid].map(String::clone)
}

fn add(all: &mut Vec<Weak<Level>>, level: Level) -> Arc<Level> {
    let level = Arc::new(level);
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(&level));
    level
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_that_is_taken_is_never_drawn() {
        let level = |name: &str| Arc::new(Level { name: name.into(), owner: Default::default() });
        let taken = ["s0:c0,c1", "s0:c1,c2"].map(level);
        for _ in 0..100 {
            assert_eq!(draw("s0", 3, &taken).unwrap(), "s0:c0,c2");
        }
    }
}
