//! SIGHUP: reading the settings again, and taking up those that a running daemon can.

use anyhow::Result;
use davit_linux::error::describe;

use super::export::Exporter;
use crate::api::metrics;
use crate::counts;
use crate::node::Node;

/// Takes up all that it can, or after a mistake nothing.
pub async fn reload(node: &'static Node, server: &mut metrics::Server, exporter: &mut Exporter) {
    let outcome = attempt(node, server, exporter).await;
    counts::count_reload(outcome.is_ok());
    if let Err(error) = outcome {
        tracing::error!(error = describe(&error), "cannot reload; the old settings stay");
    }
}

async fn attempt(
    node: &'static Node,
    server: &mut metrics::Server,
    exporter: &mut Exporter,
) -> Result<()> {
    let old = node.config();
    let (new, waiting) = old.updated(old.sources.read()?);
    let (changed, image_options) = (old.differences(&new), new.image_options()?);
    node.storage.require_quotas(new.container_disk_limit, "container_disk_limit")?;
    // The last step that can fail.
    server.move_to(new.metrics_address, node).await?;
    super::configure(&new);
    exporter.configure(&new);
    node.reconfigure(new, image_options);
    super::probe_lazy_pulls(node);
    if !waiting.is_empty() {
        tracing::warn!(keys = ?waiting, "these settings change only at a restart");
    }
    tracing::info!(?changed, "reloaded the settings");
    Ok(())
}
