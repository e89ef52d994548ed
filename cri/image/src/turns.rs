//! Queues by key, which exist only while someone is in them.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::store::lock;

#[derive(Clone)]
pub(crate) struct Turns<K> {
    /// How many may have their turn at once, for each key.
    width: usize,
    queues: Arc<Mutex<HashMap<K, Queue>>>,
}

struct Queue {
    gate: Arc<Semaphore>,
    members: usize,
}

pub(crate) struct Turn<K: Eq + Hash> {
    turns: Turns<K>,
    key: K,
    permit: Option<OwnedSemaphorePermit>,
}

impl<K: Clone + Eq + Hash> Turns<K> {
    pub fn new(width: usize) -> Self {
        Self { width, queues: Arc::default() }
    }

    pub async fn take(&self, key: K) -> Turn<K> {
        let gate = self.join(key.clone());
        let mut turn = Turn { turns: self.clone(), key, permit: None };
        turn.permit = gate.acquire_owned().await.ok();
        turn
    }

    fn join(&self, key: K) -> Arc<Semaphore> {
        let mut queues = lock(&self.queues);
        let new = || Queue { gate: Semaphore::new(self.width).into(), members: 0 };
        let queue = queues.entry(key).or_insert_with(new);
        queue.members += 1;
        queue.gate.clone()
    }
}

impl<K: Eq + Hash> Drop for Turn<K> {
    fn drop(&mut self) {
        let mut queues = lock(&self.turns.queues);
        match queues.get_mut(&self.key) {
            Some(Queue { members: members @ 2.., .. }) => *members -= 1,
            _ => drop(queues.remove(&self.key)),
        }
    }
}
