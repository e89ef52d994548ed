//! AppArmor and SELinux labels, which take effect at the next `execve`.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;

use crate::plan::process::Process;
use crate::procfs::Proc;

/// Files of the host's `/proc`, opened while that is in reach, each with the text it will get.
pub struct Labels(Vec<(File, String)>);

pub fn apparmor_enabled() -> bool {
    std::fs::read("/sys/module/apparmor/parameters/enabled")
        .is_ok_and(|text| text.starts_with(b"Y"))
}

/// Refuses a label that this host cannot apply.
pub fn check(process: &Process) -> Result<()> {
    if let Some(profile) =
        process.apparmor_profile.as_ref().filter(|profile| *profile != "unconfined")
    {
        ensure!(
            apparmor_enabled(),
            "the AppArmor profile {profile:?} cannot be applied: AppArmor is not enabled on this host"
        );
    }
    ensure!(
        process.selinux_label.is_none() || davit_linux::selinux::is_enabled(),
        "selinux label is specified in config, but selinux is disabled or not supported"
    );
    Ok(())
}

impl Labels {
    pub fn open(proc: &Proc, process: &Process) -> Result<Self> {
        let mut labels = Vec::new();
        if let Some(profile) = &process.apparmor_profile {
            match proc.file("thread-self/attr/apparmor/exec", OFlags::WRONLY) {
                Ok(file) => labels.push((file, format!("exec {profile}"))),
                Err(_) if profile == "unconfined" => {}
                Err(error) => return Err(error).context("open the AppArmor attribute"),
            }
        }
        if let Some(label) = &process.selinux_label {
            proc.write("thread-self/attr/keycreate", label)?;
            labels.push((
                proc.file("thread-self/attr/exec", OFlags::WRONLY)
                    .context("open the SELinux attribute")?,
                label.clone(),
            ));
        }
        Ok(Self(labels))
    }

    pub fn apply(self) -> Result<()> {
        for (file, text) in self.0 {
            match rustix::io::write(file, text.as_bytes()) {
                // An AppArmor that is built in but switched off confines nothing.
                Err(rustix::io::Errno::INVAL) if text == "exec unconfined" => {}
                result => drop(result.with_context(|| {
                    format!(
                        "apply the AppArmor profile or SELinux label {:?} (is it loaded?)",
                        text.trim_start_matches("exec ")
                    )
                })?),
            }
        }
        Ok(())
    }
}
