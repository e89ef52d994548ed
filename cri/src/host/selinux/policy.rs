//! What the host's policy provides for containers.

use std::collections::HashMap;
use std::io::ErrorKind;

use anyhow::{Context as _, Result, ensure};
use davit_linux::selinux;

use super::Domain;
use crate::fault::{fault, require};
use crate::request::Context;

/// The kernel takes no longer value for a mount option.
const MAX_LABEL: usize = 255;

pub struct Policy {
    pub name: String,
    pub(super) file: Context,
    container: Context,
    machine: Option<Context>,
}

impl Policy {
    /// Fails unless this process could start a container under it. The error says what to do. Blocks.
    pub fn read() -> Result<Self> {
        const MISSING: &str =
            "install the policy's module for containers, such as container-selinux";
        let name = settings("/etc/selinux/config")?.remove("SELINUXTYPE");
        let name = name.context("/etc/selinux/config has no SELINUXTYPE")?;
        let path = format!("/etc/selinux/{name}/contexts/lxc_contexts");
        let contexts = settings(&path).context(MISSING)?;
        let usable = |key: &str| {
            let label = contexts.get(key).with_context(|| format!("{path} has no {key:?}"))?;
            let known = selinux::canonical(label).ok().map(|label| Context::of(&label));
            let known = known.filter(|context| !context.level.is_empty());
            known.with_context(|| format!("the loaded policy lacks {label}, or has no levels"))
        };
        let (container, file) =
            (usable("process").context(MISSING)?, usable("file").context(MISSING)?);

        let (own, theirs) = (selinux::of_process("/proc/self".as_ref())?, container.label()?);
        ensure!(
            selinux::allows(&own, &theirs, "process", "transition")?
                && selinux::allows(&theirs, &own, "fifo_file", "write")?,
            "davit runs as {own}, which may not start {theirs} or take its output: run davit-selinux, which labels davit's programs"
        );
        Ok(Self { file, container, machine: usable("kvm_process").ok(), name })
    }

    pub fn process(&self, domain: Domain) -> &Context {
        self.machine.as_ref().filter(|_| domain == Domain::Machine).unwrap_or(&self.container)
    }
}

/// The label as the kernel spells it, if the loaded policy allows it.
pub fn validate(context: &Context) -> Result<String> {
    let label = context.label()?;
    require!(
        label.len() <= MAX_LABEL,
        InvalidArgument,
        "selinux_options: the label is over the limit of {MAX_LABEL} bytes"
    );
    selinux::canonical(&label).map_err(|error| match error.kind() {
        ErrorKind::InvalidInput => {
            fault!(InvalidArgument, "selinux_options: the node's policy has no label {label:?}")
        }
        _ => anyhow::Error::from(error).context("ask SELinux about a label"),
    })
}

fn settings(path: &str) -> Result<HashMap<String, String>> {
    let bytes = std::fs::read(path).with_context(|| format!("read {path}"))?;
    Ok(parse(&String::from_utf8_lossy(&bytes)))
}

/// Lines of `KEY = VALUE`. A comment's key starts with its mark, and so is never asked for.
fn parse(text: &str) -> HashMap<String, String> {
    let bare = |text: &str| {
        text.trim_matches(|c: char| c.is_whitespace() || "\"\u{feff}".contains(c)).into()
    };
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(key, value)| (bare(key), bare(value))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_read_alike_however_they_were_saved() {
        let clean = "SELINUXTYPE=targeted\n# SELINUXTYPE= mls\nfile = \"u:r:t:s0\"\n";
        for text in
            [clean.into(), clean.replace('\n', " \r\n\n"), format!("\u{feff}{}", clean.trim())]
        {
            let read = parse(&text);
            assert_eq!([&read["SELINUXTYPE"], &read["file"]], ["targeted", "u:r:t:s0"]);
        }
    }
}
