//! Docker's flags as the CRI's requests.

use anyhow::{Context, Result, bail};
use davit_linux::process::Process;
use davit_proto::cri::{self, NamespaceMode};

use super::{confinement, environment, mounts, network};
use crate::cli::args::{Network, Run};
use crate::cli::image;
use crate::id;
use crate::request::{AWAIT_CLIENT, ROTATE_LOG, STANDALONE};

/// A pod's label with the pid and start time of the command that must remove it.
const OWNER: &str = "davit/owner";

pub struct Request {
    pub pod: cri::PodSandboxConfig,
    pub container: cri::ContainerConfig,
    /// Empty for the node's default.
    pub handler: String,
}

impl Request {
    pub fn new(options: &Run) -> Result<Self> {
        let network = match options.network {
            Network::Cni => NamespaceMode::Pod,
            Network::Host => NamespaceMode::Node,
        };
        let namespaces = cri::NamespaceOption {
            network: network.into(),
            pid: NamespaceMode::Container.into(),
            ..Default::default()
        };
        Ok(Self {
            pod: pod(options, &namespaces)?,
            container: container(options, namespaces)?,
            handler: options.runtime.clone().unwrap_or_default(),
        })
    }

    pub fn name(&self) -> &str {
        self.pod.metadata.as_ref().map_or("", |metadata| &metadata.name)
    }
}

/// Whether the command that made this pod was killed before it could remove it.
pub fn is_abandoned(pod: &cri::PodSandbox) -> bool {
    let owner = || {
        let (pid, start_time) = pod.labels.get(OWNER)?.split_once('-')?;
        Process::find(pid.parse().ok()?, start_time.parse().ok()?).ok()
    };
    matches!(owner(), Some(None))
}

fn pod(options: &Run, namespaces: &cri::NamespaceOption) -> Result<cri::PodSandboxConfig> {
    let (uid, is_host) = (id::random_hex()?, options.network == Network::Host);
    let this = Process::open(rustix::process::getpid().as_raw_pid())?;
    let owner = (OWNER.into(), format!("{}-{}", this.pid(), this.start_time()?));
    // Not hex alone: resolvers take a name that is all digits for an address.
    let random_name = format!("run-{}", &uid[..8]);
    Ok(cri::PodSandboxConfig {
        metadata: Some(cri::PodSandboxMetadata {
            name: options.name.clone().unwrap_or_else(|| random_name.clone()),
            namespace: "davit".into(),
            uid: uid[..32].into(),
            attempt: 0,
        }),
        hostname: network::hostname(options, &random_name)?,
        dns_config: if is_host { None } else { network::upstream_resolver() },
        port_mappings: network::published(options)?,
        labels: (!options.detach).then_some(owner).into_iter().collect(),
        annotations: [(STANDALONE.into(), "true".into())].into(),
        linux: Some(cri::LinuxPodSandboxConfig {
            security_context: Some(cri::LinuxSandboxSecurityContext {
                namespace_options: Some(namespaces.clone()),
                privileged: options.privileged,
                ..Default::default()
            }),
            ..Default::default()
        }),
        ..Default::default()
    })
}

fn container(options: &Run, namespaces: cri::NamespaceOption) -> Result<cri::ContainerConfig> {
    let (image, args) = options.words.split_first().context("no image was named")?;
    // An empty entrypoint, as in Docker, leaves only the command.
    let (command, args) = match options.entrypoint.as_deref() {
        None => (Vec::new(), args.to_vec()),
        Some("") if args.is_empty() => bail!("an empty --entrypoint needs a command"),
        Some("") => (args.to_vec(), Vec::new()),
        Some(program) => (vec![program.into()], args.to_vec()),
    };
    let (log_path, output) =
        if options.detach { ("main.log", ROTATE_LOG) } else { ("", AWAIT_CLIENT) };
    let mut container = cri::ContainerConfig {
        metadata: Some(cri::ContainerMetadata { name: "main".into(), attempt: 0 }),
        image: image::spec(image),
        command,
        args,
        working_dir: options.workdir.clone().unwrap_or_default(),
        envs: environment::variables(options)?,
        log_path: log_path.into(),
        annotations: [(output.into(), "true".into())].into(),
        stdin: options.interactive,
        stdin_once: options.interactive && !options.detach,
        tty: options.tty,
        linux: Some(cri::LinuxContainerConfig {
            security_context: Some(confinement::security(options, namespaces)?),
            resources: Some(confinement::resources(options)?),
        }),
        ..Default::default()
    };
    mounts::add(options, &mut container)?;
    Ok(container)
}

/// Parses each value of a flag that can be repeated.
pub(super) fn each<T>(
    flag: &str,
    values: &[String],
    parse: impl Fn(&str) -> Result<T>,
) -> Result<Vec<T>> {
    values.iter().map(|given| parse(given).with_context(|| format!("{flag} {given}"))).collect()
}

pub(super) fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}
