//! A container's first process, and those that an exec adds.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use davit_image::RunConfig;
use davit_proto::cri::ContainerConfig;

use super::Facts;
use super::capabilities::Granted;
use super::oci::{ConsoleSize, Process, User};
use crate::fault::{fault, require};
use crate::request::{ContainerRequest, clean};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn build(request: &ContainerRequest, facts: &Facts<'_>, granted: &Granted) -> Result<Process> {
    let (config, Facts { host, image, .. }) = (&request.config, facts);
    let directory =
        if config.working_dir.is_empty() { &image.working_dir } else { &config.working_dir };
    let (env, env_base64) = environment(config, facts)?;
    Ok(Process {
        terminal: config.tty,
        args: command(config, image)?,
        env,
        env_base64,
        cwd: clean(directory),
        user: facts.user.clone(),
        capabilities: granted.sets(),
        no_new_privileges: request.security.no_new_privs,
        rlimits: host.rlimits.clone(),
        // Always set, or the container would inherit the shim's protection.
        oom_score_adj: Some(request.resources.oom_score_adj.clamp(host.lowest_oom_score, 1000)),
        apparmor_profile: facts.apparmor.clone(),
        selinux_label: facts.labels.map(|labels| labels.process.clone()),
        ..Process::default()
    })
}

/// What the operator may change for an exec. What is empty stays as the container has it.
#[derive(Default)]
pub struct Overrides {
    pub user: Option<User>,
    pub directory: String,
    /// Each `KEY=VALUE`.
    pub variables: Vec<String>,
}

impl Process {
    pub fn with(mut self, Overrides { user, directory, variables }: Overrides) -> Result<Self> {
        if !variables.is_empty() {
            self.set_variables(&variables, &BTreeSet::new())?;
        }
        let cwd = if directory.is_empty() { self.cwd } else { clean(&directory) };
        Ok(Self { user: user.unwrap_or(self.user), cwd, ..self })
    }

    /// The same in all but its command and its terminal, whose height and width may be known.
    pub fn for_exec(mut self, args: Vec<String>, terminal: bool, size: Option<(u16, u16)>) -> Self {
        if terminal {
            self.console_size = size.map(|(height, width)| ConsoleSize { height, width });
            if !self.env.iter().any(|entry| entry.starts_with("TERM=")) {
                self.env.push("TERM=xterm".into());
            }
        }
        Self { args, terminal, ..self }
    }

    pub(super) fn set_variables(
        &mut self,
        entries: &[String],
        without: &BTreeSet<String>,
    ) -> Result<()> {
        let binary = self.env_base64.iter().map(|entry| BASE64_STANDARD.decode(entry));
        let binary: Vec<_> = binary.collect::<Result<_, _>>()?;
        let present = self.env.iter().map(String::as_bytes).chain(binary.iter().map(Vec::as_slice));
        let kept = present.filter_map(split).filter(|(key, _)| !without.contains(*key));
        let all = kept.chain(entries.iter().map(String::as_bytes).filter_map(split));
        (self.env, self.env_base64) = merge(all)?;
        Ok(())
    }
}

impl User {
    pub fn new(uid: u32, gid: u32, groups: Vec<u32>) -> Result<Self> {
        let mut user = Self { uid, gid, ..Self::default() };
        user.add_groups(groups).map(|()| user)
    }

    /// They end up sorted, and none is listed twice.
    pub(super) fn add_groups(&mut self, groups: Vec<u32>) -> Result<()> {
        /// The kernel's `NGROUPS_MAX`.
        const MAX_GROUPS: usize = 65_536;
        self.additional_gids.extend(groups);
        self.additional_gids.sort_unstable();
        self.additional_gids.dedup();
        require!(
            self.additional_gids.len() <= MAX_GROUPS,
            ResourceExhausted,
            "the user has more than the limit of {MAX_GROUPS} groups"
        );
        let mut ids = self.additional_gids.iter().chain([&self.uid]);
        ids.try_for_each(|id| valid_id(id).map(drop))
    }
}

/// A uid or a gid, unless it is out of range.
pub fn valid_id(id: impl std::fmt::Display) -> Result<u32> {
    let valid = id.to_string().parse::<i32>().ok().and_then(|id| u32::try_from(id).ok());
    valid.ok_or_else(|| {
        fault!(InvalidArgument, "the user or group id {id} is not within 0 to {}", i32::MAX)
    })
}

/// `command` replaces the image's entrypoint and its arguments; `args` alone only the arguments.
fn command(config: &ContainerConfig, image: &RunConfig) -> Result<Vec<String>> {
    // `ENTRYPOINT [""]` is how a Dockerfile takes back its base image's entrypoint.
    let entrypoint = if image.entrypoint == [""] { &[][..] } else { &image.entrypoint };
    let parts = match (&config.command[..], &config.args[..]) {
        ([], []) => [entrypoint, &image.cmd],
        ([], args) => [entrypoint, args],
        (command, args) => [command, args],
    };
    valid_command(parts.concat())
}

pub(super) fn valid_command(command: Vec<String>) -> Result<Vec<String>> {
    require!(
        !command.is_empty(),
        InvalidArgument,
        "no command specified, neither by the request nor by the image"
    );
    require!(
        !command.iter().any(|word| word.contains('\0')),
        InvalidArgument,
        "the command contains a NUL byte"
    );
    Ok(command)
}

/// Later sources win.
fn environment(config: &ContainerConfig, facts: &Facts<'_>) -> Result<(Vec<String>, Vec<String>)> {
    let asked = Some(&facts.pod.config.hostname).filter(|_| facts.pod.isolation.network);
    let hostname = asked.filter(|name| !name.is_empty()).unwrap_or(&facts.node_name);
    let terminal = config.tty.then_some(("TERM", "xterm"));
    let defaults =
        [("PATH", DEFAULT_PATH)].into_iter().chain(terminal).chain([("HOSTNAME", &**hostname)]);
    let defaults = defaults.map(|(key, value)| (key, value.as_bytes()));
    // An image's entry without a name names no variable.
    let images = facts.image.env.iter().filter_map(|entry| split(entry.as_bytes()));
    let images = images.filter(|(key, _)| !key.is_empty());
    let requested = config.envs.iter().map(|variable| (variable.key.as_str(), &variable.value[..]));
    merge(defaults.chain(images).chain(requested))
}

/// An entry without `=` names no value.
fn split(entry: &[u8]) -> Option<(&str, &[u8])> {
    let mut parts = entry.splitn(2, |byte| *byte == b'=');
    Some((str::from_utf8(parts.next()?).ok()?, parts.next()?))
}

/// The entries that are UTF-8, and the others in base64.
fn merge<'a>(
    variables: impl Iterator<Item = (&'a str, &'a [u8])>,
) -> Result<(Vec<String>, Vec<String>)> {
    let (mut entries, mut places) = (Vec::new(), HashMap::new());
    for (key, value) in variables {
        require!(
            !key.is_empty() && !key.contains(['=', '\0']),
            InvalidArgument,
            "invalid environment variable name {key:?}"
        );
        require!(
            !value.contains(&0),
            InvalidArgument,
            "the value of the environment variable {key:?} contains a NUL byte"
        );
        let place = *places.entry(key).or_insert(entries.len());
        entries.resize(entries.len().max(place + 1), Vec::new());
        entries[place] = [key.as_bytes(), b"=", value].concat();
    }
    let (mut text, mut binary) = (Vec::new(), Vec::new());
    for entry in entries {
        match String::from_utf8(entry) {
            Ok(entry) => text.push(entry),
            Err(error) => binary.push(BASE64_STANDARD.encode(error.as_bytes())),
        }
    }
    Ok((text, binary))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_request_overrides_the_image_as_kubernetes_documents() {
        let words = |text: &str| text.split_terminator(' ').map(String::from).collect();
        for (entrypoint, asked, args, expected) in [
            ("entry", "", "", "entry cmd"),
            ("entry", "", "arg", "entry arg"),
            ("entry", "own", "", "own"),
            ("entry", "own", "arg", "own arg"),
            (" ", "", "", "cmd"),
        ] {
            let image = RunConfig {
                entrypoint: words(entrypoint),
                cmd: words("cmd"),
                ..Default::default()
            };
            let config =
                ContainerConfig { command: words(asked), args: words(args), ..Default::default() };
            assert_eq!(command(&config, &image).unwrap().join(" "), expected);
        }
        assert!(command(&ContainerConfig::default(), &RunConfig::default()).is_err());
    }

    #[test]
    fn a_later_value_takes_an_earlier_ones_place() {
        let (text, binary) =
            merge([("A", &b"1"[..]), ("B", b"2"), ("A", b"3"), ("B", b"\xff")].into_iter())
                .unwrap();
        assert_eq!((text, binary), (vec!["A=3".into()], vec!["Qj3/".into()]));
        let error = merge([("TOKEN", &b"hunter\0"[..])].into_iter()).unwrap_err().to_string();
        assert!(error.contains("TOKEN") && !error.contains("hunter"), "{error}");
    }
}
