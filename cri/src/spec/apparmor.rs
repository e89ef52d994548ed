//! Choosing a container's AppArmor profile, and loading the default one.

use anyhow::{Context, Result};
use davit_proto::cri::LinuxContainerSecurityContext;
use davit_proto::cri::security_profile::ProfileType;

use super::seccomp::choice;
use crate::fault::require;
use crate::node::Node;
use crate::{handlers, host};

/// The kernel's list of profiles.
pub const LOADED: &str = "/sys/kernel/security/apparmor/profiles";

const DEFAULT_NAME: &str = "davit-default";
const DEFAULT_PROFILE: &str = include_str!("davit-default.apparmor");

impl Node {
    /// The profile's name, or `None` to run unconfined. Asking for nothing gets the default.
    pub async fn apparmor_profile(
        &self,
        security: Option<&LinuxContainerSecurityContext>,
    ) -> Result<Option<String>> {
        let asked = security
            .map(|security| choice(security.apparmor.as_ref(), &security.apparmor_profile))
            .transpose()?
            .flatten();
        let privileged = security.is_some_and(|security| security.privileged);
        match asked {
            Some((ProfileType::Unconfined, _)) => Ok(None),
            None | Some((ProfileType::RuntimeDefault, _)) if privileged => Ok(None),
            None if !self.host.apparmor => Ok(None),
            None | Some((ProfileType::RuntimeDefault, _)) => {
                require!(
                    self.host.apparmor,
                    FailedPrecondition,
                    "an AppArmor profile was asked for, but AppArmor is not enabled on this host"
                );
                self.apparmor_loaded.get_or_try_init(load_default).await?;
                Ok(Some(DEFAULT_NAME.into()))
            }
            Some((ProfileType::Localhost, name)) => {
                require!(
                    self.host.apparmor,
                    FailedPrecondition,
                    "the AppArmor profile {name:?} was asked for, but AppArmor is not enabled on this host"
                );
                let name = name.strip_prefix("localhost/").unwrap_or(name);
                let loaded =
                    std::fs::read_to_string(LOADED).with_context(|| format!("read {LOADED}"))?;
                let known = loaded.lines().any(|line| {
                    line.rsplit_once(" (").is_some_and(|(profile, _mode)| profile == name)
                });
                require!(known, FailedPrecondition, "the AppArmor profile {name:?} is not loaded");
                Ok(Some(name.into()))
            }
        }
    }
}

/// Replaces any earlier release's profile, also for the containers that run under it.
async fn load_default() -> Result<()> {
    let parser = host::find_program("apparmor_parser")
        .context("AppArmor is enabled, but apparmor_parser is not installed")?;
    let args = ["apparmor_parser", "--replace", "--skip-cache", "--quiet"].map(Into::into);
    handlers::run(&parser, &args, DEFAULT_PROFILE.as_bytes())
        .await
        .map(drop)
        .context("load the default AppArmor profile")
}
