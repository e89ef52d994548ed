//! Pods or containers by id. Lists and status are served from here, behind no lifecycle lock.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::fault::{fault, require};
use crate::id::Id;
use crate::task::lock;

pub struct Table<const KIND: char, T> {
    noun: &'static str,
    items: Mutex<BTreeMap<Id<KIND>, Arc<T>>>,
}

impl<const KIND: char, T> Table<KIND, T> {
    pub fn new(noun: &'static str) -> Self {
        Self { noun, items: Mutex::default() }
    }

    pub(super) fn insert(&self, id: Id<KIND>, item: Arc<T>) {
        lock(&self.items).insert(id, item);
    }

    /// Returns whether it was there.
    pub(super) fn remove(&self, id: &Id<KIND>) -> bool {
        lock(&self.items).remove(id).is_some()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        lock(&self.items).values().cloned().collect()
    }

    /// Finds an item by its id, or by a prefix that only it has.
    pub fn find(&self, prefix: &str) -> Result<Option<Arc<T>>> {
        require!(!prefix.is_empty(), InvalidArgument, "the {} id is empty", self.noun);
        let items = lock(&self.items);
        let from = items.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        let mut matches = from.take_while(|(id, _)| id.starts_with(prefix)).map(|(_, item)| item);
        let first = matches.next().cloned();
        require!(
            matches.next().is_none(),
            InvalidArgument,
            "more than one {} has an id that starts with {prefix:?}",
            self.noun
        );
        Ok(first)
    }

    pub fn get(&self, prefix: &str) -> Result<Arc<T>> {
        self.find(prefix)?.ok_or_else(|| fault!(NotFound, "{} {prefix:?} not found", self.noun))
    }

    /// What a list's id filter selects: everything if it is empty.
    pub fn select(&self, prefix: &str) -> Vec<Arc<T>> {
        if prefix.is_empty() {
            self.all()
        } else {
            self.find(prefix).ok().flatten().into_iter().collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fault::{Code, Fault};
    use crate::id::PodId;

    #[test]
    fn a_prefix_must_be_unique() {
        let table = Table::new("pod");
        for start in ["ab", "ac"] {
            table.insert(PodId::parse(&format!("{start:0<64}")).unwrap(), Arc::new(start));
        }
        assert_eq!(*table.get("ab").unwrap(), "ab");
        let code = |prefix| Fault::from(&table.get(prefix).unwrap_err()).code;
        assert_eq!(
            [code("a"), code(""), code("b")],
            [Code::InvalidArgument, Code::InvalidArgument, Code::NotFound]
        );
    }
}
