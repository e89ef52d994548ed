//! Whether this node can run a container, found out by running one.

use davit_linux::error::describe;

use crate::fault::is_shortage;
use crate::sandbox::{Programs, Sandboxes};
use crate::storage::Storage;
use crate::{host, task};

/// Why no container can run.
#[derive(Clone, PartialEq)]
pub struct Problem {
    /// One word, as the kubelet shows it.
    pub reason: &'static str,
    pub message: String,
}

/// The last verdict, and the programs that it was about.
#[derive(Default)]
pub struct Health(tokio::sync::Mutex<Option<(Programs, Option<Problem>)>>);

impl Health {
    /// A good verdict stands until one of the programs changes. A bad one is tried again, and
    /// so is a trial for which the node had no room.
    pub async fn problem(
        &self,
        sandboxes: &'static Sandboxes,
        storage: &'static Storage,
    ) -> Option<Problem> {
        let (mut last, programs) = (self.0.lock().await, Programs::installed().await);
        if *last == Some((programs, None)) {
            return None;
        }
        let before = last.clone().and_then(|(_, problem)| problem);
        if before.is_some() {
            sandboxes.reopen_runtime().await;
        }
        let problem = match examine(sandboxes, storage).await {
            // The kubelet stops evicting pods while its runtime is not ready.
            Err((_, error)) if is_shortage(&error) => return before,
            Err((reason, error)) => Some(Problem { reason, message: describe(&error) }),
            Ok(()) => None,
        };
        match &problem {
            _ if problem == before => {}
            Some(Problem { message, .. }) => {
                tracing::error!(error = message, "no container can run")
            }
            None => tracing::info!("containers can run again"),
        }
        last.insert((programs, problem)).1.clone()
    }
}

async fn examine(
    sandboxes: &'static Sandboxes,
    storage: &'static Storage,
) -> Result<(), (&'static str, anyhow::Error)> {
    let because = |reason| move |error| (reason, error);
    task::blocking(host::shim_path).await.map_err(because("ShimMissing"))?;
    sandboxes.check_shim().await.map_err(because("ShimUnusable"))?;
    sandboxes.check_runtime().await.map_err(because("RuntimeMissing"))?;
    task::blocking(|| storage.check()).await.map_err(because("OverlayUnusable"))?;
    task::blocking(|| sandboxes.try_container()).await.map_err(because("ContainerFailed"))
}
