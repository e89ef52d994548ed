//! Whether the node's kubelet uses this daemon.

use std::path::{Path, PathBuf};

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;

use super::{Finding, failure, warning};
use crate::config::{CONTAINERDS_SOCKET as CONTAINERD, Config, installed_containerd, socket_path};

/// kubeadm's files, for when the kubelet is not running. The first that names an endpoint wins.
const KUBEADM_FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
const KUBEADM_CONFIG: &str = "/var/lib/kubelet/config.yaml";

pub fn check(config: &Config) -> Finding {
    let running = running_kubelet();
    let Some(words) = running.clone().or_else(kubeadm_words) else {
        return Finding::Skipped("there is none on this node".into());
    };
    let (endpoint, place) = endpoint(&words);
    let ours = format!("unix://{}", config.listen.display());
    if !is_ours(&endpoint, config) {
        return failure(
            format!("it uses {endpoint}, by {place}"),
            format!("set containerRuntimeEndpoint, or the flag, to {ours}; then restart it"),
        );
    }
    let (told, uses) = (flag(&words, "--containerd"), format!("it uses {endpoint}"));
    if running.is_none() {
        warning(
            format!("it is set to use {endpoint}, but is not running"),
            "`systemctl start kubelet`",
        )
    } else if !is_ours(told.unwrap_or(CONTAINERD), config) {
        warning(format!("{uses}, but its /metrics/cadvisor names no container"), remedy(config))
    } else if told.is_some() {
        let problem = "has the flag --containerd, with which Kubernetes 1.37 does not start";
        warning(format!("{uses}, but {problem}"), remedy(config))
    } else {
        Finding::Fine(uses)
    }
}

/// How to have cAdvisor find davit with no flag.
fn remedy(config: &Config) -> String {
    let setting = format!("set containerd_socket = {CONTAINERD:?} and restart davit");
    let first = match installed_containerd() {
        _ if is_ours(CONTAINERD, config) => String::new(),
        Some(program) => format!(
            "remove {} and restart davit; or, if it must stay for Docker, give it another socket, {setting}; then ",
            program.display()
        ),
        None => format!("{setting}; then "),
    };
    format!("{first}restart the kubelet without --containerd")
}

/// Whether the daemon answers there or, while it is not running, would.
fn is_ours(endpoint: &str, config: &Config) -> bool {
    let path = socket_path(endpoint.as_ref());
    let server = |path: &Path| {
        let stream = davit_linux::socket::connect(path).ok()?;
        getsockopt(&stream, PeerCredentials).ok().map(|peer| peer.pid())
    };
    match server(&config.listen) {
        Some(daemon) => server(&path) == Some(daemon),
        None => config
            .further_sockets()
            .iter()
            .chain([&config.listen])
            .any(|ours| same_file(ours, &path)),
    }
}

/// Its command line. One in a container, as under kind, has other mounts and is not this node's.
fn running_kubelet() -> Option<Vec<String>> {
    let mounts = |process: &Path| std::fs::read_link(process.join("ns/mnt")).ok();
    let processes = std::fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path());
    let kubelet = processes
        .filter(|process| read(&process.join("comm")).is_some_and(|name| name == "kubelet\n"))
        .find(|process| mounts(process) == mounts("/proc/self".as_ref()))?;
    Some(read(&kubelet.join("cmdline"))?.split('\0').map(String::from).collect())
}

fn kubeadm_words() -> Option<Vec<String>> {
    Path::new(KUBEADM_CONFIG).exists().then(|| {
        let flags = read(KUBEADM_FLAGS.as_ref()).unwrap_or_default();
        let flags = flags.split(|c: char| c.is_whitespace() || c == '"');
        flags.chain(["--config", KUBEADM_CONFIG]).map(String::from).collect()
    })
}

/// The endpoint and what sets it: a flag wins over the drop-ins, and they over the file.
fn endpoint(words: &[String]) -> (String, String) {
    const FLAG: &str = "--container-runtime-endpoint";
    if let Some(endpoint) = flag(words, FLAG) {
        return (endpoint.into(), format!("its flag {FLAG}"));
    }
    setting(words, "containerRuntimeEndpoint")
        .unwrap_or((format!("unix://{CONTAINERD}"), "default".into()))
}

/// Whether there is a kubelet that lets any pod use an image which it does not remember pulling.
pub fn trusts_preloaded_images() -> bool {
    running_kubelet().or_else(kubeadm_words).is_some_and(|words| {
        let policy = setting(&words, "imagePullCredentialsVerificationPolicy");
        policy.is_none_or(|(policy, _)| policy == "NeverVerifyPreloadedImages")
    })
}

/// A key of its configuration, and the file that sets it.
fn setting(words: &[String], key: &str) -> Option<(String, String)> {
    let drop_ins = flag(words, "--config-dir").and_then(|dir| std::fs::read_dir(dir).ok());
    let mut files: Vec<_> = drop_ins.into_iter().flatten().flatten().map(|e| e.path()).collect();
    files.retain(|file| file.extension().is_some_and(|kind| kind == "conf"));
    files.sort();
    let mut files = files.into_iter().rev().chain(flag(words, "--config").map(PathBuf::from));
    files.find_map(|file| Some((value_in(&read(&file)?, key)?, file.display().to_string())))
}

/// The last of `--name=value` and `--name value`.
fn flag<'a>(words: &'a [String], name: &str) -> Option<&'a str> {
    words.iter().enumerate().rev().find_map(|(index, word)| match word.strip_prefix(name)? {
        "" => words.get(index + 1).map(String::as_str),
        rest => rest.strip_prefix('='),
    })
}

fn value_in(text: &str, key: &str) -> Option<String> {
    let settings: serde_json::Value = serde_norway::from_str(text).ok()?;
    settings[key].as_str().filter(|text| !text.is_empty()).map(Into::into)
}

fn read(path: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&davit_linux::file::read_text(path).ok()?).into_owned())
}

/// `/var/run` is `/run`, and the socket itself may not be there.
fn same_file(one: &Path, other: &Path) -> bool {
    let real = |path: &Path| {
        let beside = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        path.canonicalize().ok().or_else(beside).unwrap_or(path.into())
    };
    real(one) == real(other)
}
