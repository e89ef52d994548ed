//! Choosing a container's AppArmor profile, and loading the default one.

use anyhow::{Context, Result};
use davit_linux::spawn::find_program;
use tokio::sync::OnceCell;

use super::Host;
use crate::fault::require;
use crate::request::{ContainerRequest, Profile};
use crate::task;

/// The kernel's list of profiles.
pub const LOADED: &str = "/sys/kernel/security/apparmor/profiles";

const DEFAULT_NAME: &str = "davit-default";
const DEFAULT_PROFILE: &str = include_str!("davit-default.apparmor");

/// Set once the default profile is in the kernel.
static DEFAULT_LOADED: OnceCell<()> = OnceCell::const_new();

/// The profile's name, or `None` to run unconfined. Asking for nothing gets the default.
pub async fn profile(host: &Host, request: &ContainerRequest) -> Result<Option<String>> {
    match &request.apparmor {
        Some(Profile::Unconfined) => Ok(None),
        None | Some(Profile::Default) if request.security.privileged => Ok(None),
        None if !host.apparmor => Ok(None),
        None | Some(Profile::Default) => {
            require!(
                host.apparmor,
                FailedPrecondition,
                "an AppArmor profile was asked for, but AppArmor is not enabled on this host"
            );
            DEFAULT_LOADED.get_or_try_init(load_default).await?;
            Ok(Some(DEFAULT_NAME.into()))
        }
        Some(Profile::Local(name)) => {
            require!(
                host.apparmor,
                FailedPrecondition,
                "the AppArmor profile {name:?} was asked for, but AppArmor is not enabled on this host"
            );
            let loaded =
                std::fs::read_to_string(LOADED).with_context(|| format!("read {LOADED}"))?;
            let mut profiles = loaded.lines().filter_map(|line| line.rsplit_once(" ("));
            let known = profiles.any(|(profile, _mode)| profile == name);
            require!(known, FailedPrecondition, "the AppArmor profile {name:?} is not loaded");
            Ok(Some(name.clone()))
        }
    }
}

/// Replaces any earlier release's profile, also for the containers that run under it.
async fn load_default() -> Result<()> {
    let parser = find_program("apparmor_parser")
        .context("AppArmor is enabled, but apparmor_parser is not installed")?;
    let args = ["apparmor_parser", "--replace", "--skip-cache", "--quiet"].map(Into::into);
    task::run_program(&parser, &args, DEFAULT_PROFILE.as_bytes())
        .await
        .map(drop)
        .context("load the default AppArmor profile")
}
