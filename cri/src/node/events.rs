//! Telling those who listen of each change to a pod or a container.

use std::sync::{PoisonError, RwLock};

use super::{Container, Pod};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Created,
    Started,
    /// A container has new limits.
    Updated,
    Stopped,
    Deleted,
}

pub struct Event<'a> {
    pub change: Change,
    pub pod: &'a Pod,
    /// `None` if it is the pod itself that has changed.
    pub container: Option<&'a Container>,
}

type Listener = Box<dyn Fn(&Event<'_>) + Send + Sync>;

#[derive(Default)]
pub struct Events(RwLock<Vec<Listener>>);

impl Events {
    /// The listener is called just after each change, and so sees the state that it left. A
    /// lifecycle lock may be held meanwhile: it may read pods and containers, and must not wait.
    pub fn subscribe(&self, listener: impl Fn(&Event<'_>) + Send + Sync + 'static) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).push(Box::new(listener));
    }

    pub(super) fn emit(&self, event: &Event<'_>) {
        self.0.read().unwrap_or_else(PoisonError::into_inner).iter().for_each(|hear| hear(event));
    }
}
