//! Reports on each layer of a pull or load, for progress bars.

use std::sync::Arc;

use crate::Digest;

/// News of one layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayerEvent {
    /// The layer, by the digest that its manifest gives.
    pub layer: Digest,
    /// Its size at the source, in bytes.
    pub size: u64,
    /// How far it has come.
    pub phase: Phase,
}

/// How far a layer has come. Each starts as `Waiting` and ends as `Reused` or `Done`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It waits for its turn, or for another pull that is fetching it.
    Waiting,
    /// So many of its bytes have been read and unpacked. A change of endpoint starts again at 0.
    Unpacking(u64),
    /// The store already had it.
    Reused,
    /// It is checked and on disk.
    Done,
}

/// Where [`LayerEvent`]s go. The default discards them.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<dyn Fn(LayerEvent) + Send + Sync>>);

impl Progress {
    /// Hands each event to `sink`, which is called from any thread and must not block.
    pub fn new(sink: impl Fn(LayerEvent) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(sink)))
    }

    pub(crate) fn of_layer(&self, layer: &Digest, size: u64) -> LayerProgress {
        LayerProgress { sink: self.clone(), layer: layer.clone(), size }
    }
}

#[derive(Clone)]
pub(crate) struct LayerProgress {
    sink: Progress,
    layer: Digest,
    size: u64,
}

impl LayerProgress {
    pub fn report(&self, phase: Phase) {
        if let Some(sink) = &self.sink.0 {
            sink(LayerEvent { layer: self.layer.clone(), size: self.size, phase });
        }
    }
}
