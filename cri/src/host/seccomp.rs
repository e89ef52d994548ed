//! Seccomp profiles that are kept on the node.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::fault::{Code, WithCode, require};
use crate::request::{ContainerRequest, Profile};

const MAX_PROFILE: u64 = 4 << 20;

/// The profile that the request names, if it names one, as its author wrote it.
pub fn named_profile(request: &ContainerRequest) -> Result<Option<Value>> {
    let Some(Profile::Local(path)) = &request.seccomp else { return Ok(None) };
    let profile = read(path.as_ref()).with_context(|| format!("the seccomp profile {path:?}"));
    profile.map(Some).code(Code::InvalidArgument)
}

fn read(path: &Path) -> Result<Value> {
    ensure!(path.is_absolute(), "its path is not absolute");
    let metadata = path.metadata()?;
    ensure!(metadata.is_file(), "it is not a file");
    let fits = metadata.len() <= MAX_PROFILE;
    require!(fits, ResourceExhausted, "it is over the limit of {MAX_PROFILE} bytes");
    let profile: Value = serde_json::from_slice(&davit_linux::file::read_text(path)?)?;
    // The runtime matches names in any case, as Go does.
    let mut members = profile.as_object().into_iter().flatten();
    let has_default =
        members.any(|(k, v)| k.eq_ignore_ascii_case("defaultAction") && v.is_string());
    ensure!(has_default, "it has no defaultAction");
    Ok(profile)
}
