//! The command, the working directory and the environment.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;
use base64::Engine;
use davit_image::RunConfig;
use davit_proto::cri::ContainerConfig;
use serde_json::{Value, json};

use super::Request;
use crate::fault::require;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// `command` replaces the image's entrypoint and its arguments; `args` alone only the arguments.
pub fn command(config: &ContainerConfig, image: &RunConfig) -> Result<Vec<String>> {
    // `ENTRYPOINT [""]` is how a Dockerfile takes back its base image's entrypoint.
    let entrypoint = if image.entrypoint == [""] { &[][..] } else { &image.entrypoint };
    let parts = match (&config.command[..], &config.args[..]) {
        ([], []) => [entrypoint, &image.cmd],
        ([], args) => [entrypoint, args],
        (command, args) => [command, args],
    };
    let command = parts.concat();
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

pub fn directory(config: &ContainerConfig, image: &RunConfig) -> PathBuf {
    super::mounts::clean(if config.working_dir.is_empty() {
        &image.working_dir
    } else {
        &config.working_dir
    })
}

/// Later sources win. Values that are not UTF-8 go in `envBase64`, which only our runtime reads.
pub fn set_environment(
    process: &mut Value,
    request: &Request<'_>,
    from_devices: &[String],
) -> Result<()> {
    let (hostname, handler) = {
        let pod = request.pod.record();
        let shares_hosts = request.pod.isolation.uts.is_none();
        (
            crate::pod::files::hostname(if shares_hosts { "" } else { &pod.config.hostname }),
            pod.handler.clone(),
        )
    };
    let terminal = request.config.tty.then_some(("TERM", "xterm"));
    let defaults = [("PATH", DEFAULT_PATH), ("HOSTNAME", &hostname)].into_iter().chain(terminal);
    // An image's entry without `=` names no value, and one without a name no variable.
    let images = request
        .image
        .env
        .iter()
        .filter_map(|entry| entry.split_once('='))
        .filter(|(key, _)| !key.is_empty());
    let before = defaults.chain(images).map(|(key, value)| (key, value.as_bytes()));
    let requested =
        request.config.envs.iter().map(|variable| (variable.key.as_str(), &variable.value[..]));
    let after = from_devices
        .iter()
        .filter_map(|entry| entry.split_once('='))
        .map(|(key, value)| (key, value.as_bytes()));

    let (text, binary) = merge(before.chain(requested).chain(after))?;
    process["env"] = json!(text);
    if !binary.is_empty() {
        require!(
            request.node.handlers.get(&handler)?.own,
            InvalidArgument,
            "the handler {handler:?} cannot pass environment values that are not UTF-8"
        );
        process["envBase64"] = json!(binary);
    }
    Ok(())
}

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
            Err(error) => binary.push(base64::prelude::BASE64_STANDARD.encode(error.as_bytes())),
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
