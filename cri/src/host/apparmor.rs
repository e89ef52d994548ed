//! Choosing a container's AppArmor profile, and loading the default one.

use std::path::Path;

use anyhow::{Context, Result};
use davit_linux::spawn::find_program;
use tokio::sync::Mutex;

use super::Host;
use crate::fault::require;
use crate::request::{ContainerRequest, Profile};
use crate::task;

/// The kernel's list of profiles.
pub const LOADED: &str = "/sys/kernel/security/apparmor/profiles";

const DEFAULT_NAME: &str = "davit-default";
const DEFAULT_PROFILE: &str = include_str!("davit-default.apparmor");

/// Without it the parser assumes the kernel's newest rules, by which `network` no longer covers Unix
/// sockets. Parsers before 3.0 have neither the file nor the keyword.
const ABI: &str = "abi/3.0";

/// Whether this daemon has put its own default profile into the kernel.
static HAS_LOADED: Mutex<bool> = Mutex::const_new(false);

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
            ensure_default().await?;
            Ok(Some(DEFAULT_NAME.into()))
        }
        Some(Profile::Local(name)) => {
            require!(
                host.apparmor,
                FailedPrecondition,
                "the AppArmor profile {name:?} was asked for, but AppArmor is not enabled on this host"
            );
            let known = is_loaded(name).await?;
            require!(known, FailedPrecondition, "the AppArmor profile {name:?} is not loaded");
            Ok(Some(name.clone()))
        }
    }
}

async fn is_loaded(name: &str) -> Result<bool> {
    let read = || std::fs::read_to_string(LOADED).with_context(|| format!("read {LOADED}"));
    let loaded = task::blocking(read).await?;
    let mut profiles = loaded.lines().filter_map(|line| line.rsplit_once(" ("));
    Ok(profiles.any(|(profile, _mode)| profile == name))
}

/// The kernel is asked each time, since `aa-remove-unknown` unloads every profile that has no file.
async fn ensure_default() -> Result<()> {
    let mut has_loaded = HAS_LOADED.lock().await;
    if !*has_loaded || !is_loaded(DEFAULT_NAME).await? {
        task::aside(load_default()).await?;
        *has_loaded = true;
    }
    Ok(())
}

/// Replaces any earlier release's profile, also for the containers that run under it.
async fn load_default() -> Result<()> {
    let parser = find_program("apparmor_parser")
        .context("AppArmor is enabled, but apparmor_parser is not installed")?;
    let args = ["apparmor_parser", "--replace", "--skip-cache", "--quiet"].map(Into::into);
    let has_abi = Path::new("/etc/apparmor.d").join(ABI).exists();
    let preamble = if has_abi { format!("abi <{ABI}>,\n") } else { String::new() };
    task::run_program(&parser, &args, (preamble + DEFAULT_PROFILE).as_bytes())
        .await
        .map(drop)
        .context("load the default AppArmor profile")
}
