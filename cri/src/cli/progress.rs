//! Showing a pull, a load or a push: a bar per layer on a terminal, and plain lines elsewhere.

use std::collections::HashMap;

use anyhow::Result;
use davit_proto::admin::import_event::Event;
use davit_proto::admin::layer::Phase;
use davit_proto::admin::{ImportEvent, Imported};
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressStyle};

use super::output::{short, tell};

/// Follows an import to its end on standard error, and returns its images.
pub async fn follow(events: tonic::Streaming<ImportEvent>) -> Result<Vec<Imported>> {
    follow_as("unpacking", events).await
}

/// `doing` is the word for a layer that is under way.
pub async fn follow_as(
    doing: &str,
    mut events: tonic::Streaming<ImportEvent>,
) -> Result<Vec<Imported>> {
    let style = ProgressStyle::with_template(
        "{prefix} {msg:9} [{wide_bar}] {bytes:>10} / {total_bytes:10}",
    )?
    .progress_chars("=> ");
    let (screen, mut bars, mut images) = (MultiProgress::new(), HashMap::new(), Vec::new());
    while let Some(event) = events.message().await? {
        let layer = match event.event {
            Some(Event::Layer(layer)) => layer,
            Some(Event::Imported(image)) => {
                images.push(image);
                continue;
            }
            None => continue,
        };
        let phase =
            if layer.phase() == Phase::Unpacking { doing } else { layer.phase().as_str_name() };
        let (name, phase) = (short(&layer.digest), phase.to_lowercase());
        let new_bar = || {
            screen.add(
                ProgressBar::new(layer.size).with_style(style.clone()).with_prefix(name.to_owned()),
            )
        };
        let bar = bars.entry(layer.digest.clone()).or_insert_with(new_bar);
        if screen.is_hidden() && bar.message() != phase && layer.phase() != Phase::Waiting {
            tell(&format!("{name} {phase} ({})", HumanBytes(layer.size)));
        }
        bar.set_position(layer.bytes_read);
        if matches!(layer.phase(), Phase::Done | Phase::Reused) {
            bar.finish_with_message(phase)
        } else {
            bar.set_message(phase)
        }
    }
    Ok(images)
}
