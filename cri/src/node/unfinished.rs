//! Pods that an earlier daemon left half made, while they are being undone.
//!
//! The kubelet starts such a pod again at once. Several CNI plugins know a pod by its name, so a
//! DEL for the old attempt that followed the new one's ADD would take the new one's network away.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use davit_proto::cri::PodSandboxMetadata;
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use crate::task::lock;

/// A pod's namespace and name.
pub type Name = (String, String);

#[derive(Default)]
pub struct Unfinished(Mutex<HashMap<Name, Arc<RwLock<()>>>>);

/// New pods of its name wait until it is dropped.
pub type Hold = OwnedRwLockReadGuard<()>;

impl Unfinished {
    /// For recovery, before any call is served.
    pub fn hold(&self, name: Name) -> Option<Hold> {
        lock(&self.0).entry(name).or_default().clone().try_read_owned().ok()
    }

    pub async fn outwait(&self, pod: &PodSandboxMetadata) {
        let held = lock(&self.0).get(&name_of(pod)).cloned();
        if let Some(held) = held {
            drop(held.write().await);
        }
    }
}

pub fn name_of(pod: &PodSandboxMetadata) -> Name {
    (pod.namespace.clone(), pod.name.clone())
}
