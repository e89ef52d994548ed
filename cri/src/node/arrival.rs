//! A container that was made before its image had arrived.

use std::sync::Arc;
use std::time::Duration;

use davit_image::Arrival;
use futures_util::future::try_join_all;

use super::{Container, State};
use crate::fault::persevere;

impl Container {
    /// Stops it if one of its images proves not to be what it was shown.
    pub(super) fn await_images(self: &Arc<Self>) {
        let (arrivals, own) = (self.root.arrivals(), self.clone());
        if arrivals.is_empty() {
            return;
        }
        self.root.while_kept(async move {
            let Err(error) = try_join_all(arrivals.iter().map(Arrival::end)).await else {
                return own.note_true_image_id();
            };
            let why = own.condemned.get_or_init(|| format!("its image has failed: {error}"));
            own.trace.span("check the image").end(Some(why));
            // A start is refused from now on, but one may be in flight or not known of yet.
            own.reaches(|state| *state != State::Created).await;
            persevere(&own.id, "stop the container", || own.stop(Duration::ZERO)).await;
        });
    }

    /// The kubelet collects any image whose id no container shows.
    pub(super) fn note_true_image_id(&self) {
        let known_as = self.record().image_id.clone();
        if let Some(image) = self.pod.node.storage.images.find(&known_as) {
            self.record().image_id = image.id.to_string();
        }
    }
}
