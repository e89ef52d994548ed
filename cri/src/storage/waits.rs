//! Shows in a container's trace which files of an arriving image it waits for.

use std::collections::BTreeMap;

use davit_image::{Arrival, Wait};

use crate::trace::{Span, Tracer};

/// Follows the mounts whose views start with `prefix`, until the image has arrived or failed.
pub async fn trace(arrival: Arrival, prefix: String, tracer: Tracer) {
    let (mut news, mut open) = (arrival.news(), BTreeMap::<u64, (Wait, Span)>::new());
    let mut has_told = false;
    loop {
        let now = news.borrow_and_update().clone();
        for (_, (_, span)) in open.extract_if(.., |id, (wait, _)| now.waits.get(id) != Some(wait)) {
            span.end(None);
        }
        for (id, wait) in now.waits.into_iter().filter(|(_, wait)| wait.view.starts_with(&prefix)) {
            let span =
                || tracer.span_since(&format!("wait for {:?} to arrive", wait.path), wait.began);
            open.entry(id).or_insert_with(|| (wait.clone(), span()));
        }
        // Once for each spell of waiting, as the words change with every try.
        has_told &= !open.is_empty();
        if let Some(trouble) = now.trouble.filter(|_| !has_told && !open.is_empty()) {
            tracer.part("fetch the image").end(Some(&trouble));
            has_told = true;
        }
        if now.end.is_some() || news.changed().await.is_err() {
            return;
        }
    }
}
