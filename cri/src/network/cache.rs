//! The results that the CNI library leaves on disk under other runtimes. Agents and scripts find a
//! pod's namespace and addresses there. We only write them: DEL goes by our own record.

use std::path::Path;

use anyhow::{Context, Result};
use davit_cni::Attachment;

use crate::layout;

const DIR: &str = "/var/lib/cni/results";

/// Blocks.
pub fn write(attachment: &Attachment) -> Result<()> {
    let path = Path::new(DIR).join(attachment.cache_name());
    layout::create(DIR.as_ref())?;
    davit_linux::file::replace(&path, attachment.cache_entry().as_bytes(), 0o600)
        .with_context(|| format!("write {}", path.display()))
}

/// Blocks.
pub fn remove(attachment: &Attachment) -> Result<()> {
    layout::remove_file(&Path::new(DIR).join(attachment.cache_name()))
}
