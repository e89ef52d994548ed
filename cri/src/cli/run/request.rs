//! Docker's flags as the CRI's requests.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use anyhow::{Context, Result, bail, ensure};
use davit_linux::process::Process;
use davit_proto::cri::{self, NamespaceMode, Protocol};

use crate::cli::args::{Network, Run};
use crate::cli::image;
use crate::id;
use crate::request::AWAIT_CLIENT;
use crate::text::text;

/// A pod's label with the pid and start time of the command that must remove it.
const OWNER: &str = "davit/owner";

/// A port is a few iptables rules, so that a wide range would take minutes.
const MAX_PORTS: usize = 1000;

pub struct Request {
    pub pod: cri::PodSandboxConfig,
    pub container: cri::ContainerConfig,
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
        Ok(Self { pod: pod(options, &namespaces)?, container: container(options, namespaces)? })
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
    let mut port_mappings = Vec::new();
    for given in &options.publish {
        port_mappings.extend(ports(given).with_context(|| format!("-p {given}"))?);
    }
    ensure!(port_mappings.len() <= MAX_PORTS, "-p takes at most {MAX_PORTS} ports");
    if is_host && !std::mem::take(&mut port_mappings).is_empty() {
        crate::cli::output::tell("davit: -p does nothing on the host's network");
    }
    let this = Process::open(rustix::process::getpid().as_raw_pid())?;
    Ok(cri::PodSandboxConfig {
        metadata: Some(cri::PodSandboxMetadata {
            name: options.name.clone().unwrap_or_else(|| format!("run-{}", &uid[..8])),
            namespace: "davit".into(),
            uid: uid[..32].into(),
            attempt: 0,
        }),
        hostname: if is_host { String::new() } else { uid[..12].into() },
        dns_config: if is_host { None } else { upstream_resolver() },
        port_mappings,
        labels: [(OWNER.into(), format!("{}-{}", this.pid(), this.start_time()?))].into(),
        linux: Some(cri::LinuxPodSandboxConfig {
            security_context: Some(cri::LinuxSandboxSecurityContext {
                namespace_options: Some(namespaces.clone()),
                ..Default::default()
            }),
            ..Default::default()
        }),
        ..Default::default()
    })
}

fn container(options: &Run, namespaces: cri::NamespaceOption) -> Result<cri::ContainerConfig> {
    let (image, args) = options.words.split_first().context("no image was named")?;
    let mut security = cri::LinuxContainerSecurityContext {
        namespace_options: Some(namespaces),
        seccomp: Some(cri::SecurityProfile::default()),
        // The CRI hides nothing unless it is asked to. These are a kubelet's lists.
        masked_paths: words(
            "/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats \
             /proc/sched_debug /proc/scsi /proc/timer_list /proc/timer_stats /sys/firmware \
             /sys/devices/virtual/powercap",
        ),
        readonly_paths: words("/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger"),
        ..Default::default()
    };
    if let Some(given) = &options.user {
        set_user(&mut security, given).with_context(|| format!("-u {given}"))?;
    }
    // An empty entrypoint, as in Docker, leaves only the command.
    let (command, args) = match options.entrypoint.as_deref() {
        None => (Vec::new(), args.to_vec()),
        Some("") if args.is_empty() => bail!("an empty --entrypoint needs a command"),
        Some("") => (args.to_vec(), Vec::new()),
        Some(program) => (vec![program.into()], args.to_vec()),
    };
    let mount = |given: &String| mount(given).with_context(|| format!("-v {given}"));
    Ok(cri::ContainerConfig {
        metadata: Some(cri::ContainerMetadata { name: "main".into(), attempt: 0 }),
        image: image::spec(image),
        command,
        args,
        working_dir: options.workdir.clone().unwrap_or_default(),
        envs: options
            .env
            .iter()
            .filter_map(|one| variable(one).transpose())
            .collect::<Result<_>>()?,
        mounts: options.volume.iter().map(mount).collect::<Result<_>>()?,
        annotations: [(AWAIT_CLIENT.into(), "true".into())].into(),
        stdin: options.interactive,
        stdin_once: options.interactive,
        tty: options.tty,
        linux: Some(cri::LinuxContainerConfig {
            security_context: Some(security),
            resources: None,
        }),
        ..Default::default()
    })
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

fn set_user(security: &mut cri::LinuxContainerSecurityContext, given: &str) -> Result<()> {
    let number = |text: &str| text.parse::<u32>().map(|id| cri::Int64Value { value: id.into() });
    let (user, group) = given.split_once(':').map_or((given, None), |(a, b)| (a, Some(b)));
    ensure!(!user.is_empty(), "the user is missing");
    match number(user) {
        Ok(uid) => security.run_as_user = Some(uid),
        Err(_) => security.run_as_username = user.into(),
    }
    security.run_as_group =
        group.map(number).transpose().ok().context("the group must be a number")?;
    Ok(())
}

/// `None` for a bare name that we do not have either.
fn variable(given: &OsStr) -> Result<Option<cri::KeyValue>> {
    let mut parts = given.as_bytes().splitn(2, |byte| *byte == b'=');
    let key = str::from_utf8(parts.next().unwrap_or_default()).ok().filter(|key| !key.is_empty());
    let key = key.context("-e needs KEY=VALUE, or the KEY of one of your own variables")?;
    let value = parts.next().map(Vec::from).or_else(|| Some(std::env::var_os(key)?.into_vec()));
    Ok(value.map(|value| cri::KeyValue { key: key.into(), value }))
}

fn mount(given: &str) -> Result<cri::Mount> {
    let (host, inside, readonly) = match given.split(':').collect::<Vec<_>>()[..] {
        [host, inside] | [host, inside, "rw"] => (host, inside, false),
        [host, inside, "ro"] => (host, inside, true),
        [_, _, other] => bail!("the option must be ro or rw, not {other:?}"),
        _ => bail!("expected HOST:CONTAINER, such as ./data:/data"),
    };
    ensure!(
        host.starts_with(['/', '.']),
        "davit has no named volumes; for a directory here, write ./{host}"
    );
    ensure!(inside.starts_with('/'), "the path in the container must start with /");
    Ok(cri::Mount {
        host_path: text(&std::path::absolute(host)?),
        container_path: inside.into(),
        readonly,
        ..Default::default()
    })
}

fn ports(given: &str) -> Result<Vec<cri::PortMapping>> {
    let (addresses, protocol) = given.split_once('/').unwrap_or((given, "tcp"));
    let protocol = Protocol::from_str_name(&protocol.to_uppercase())
        .context("the protocol must be tcp, udp or sctp")?;
    let (ip, outside, inside) = match addresses.rsplitn(3, ':').collect::<Vec<_>>()[..] {
        [inside, outside] => (String::new(), range(outside)?, range(inside)?),
        [inside, outside, ip] => {
            let parsed = ip.trim_matches(['[', ']']).parse::<IpAddr>();
            let ip = parsed.ok().with_context(|| format!("{ip:?} is not an IP address"))?;
            (ip.to_string(), range(outside)?, range(inside)?)
        }
        _ => bail!("name the host's port too, as in 8080:80"),
    };
    ensure!(outside.len() == inside.len(), "the two ranges differ in length");
    let mapping = |(outside, inside): (u16, u16)| cri::PortMapping {
        protocol: protocol.into(),
        host_port: outside.into(),
        container_port: inside.into(),
        host_ip: ip.clone(),
    };
    Ok(outside.zip(inside).map(mapping).collect())
}

fn range(given: &str) -> Result<RangeInclusive<u16>> {
    let (first, last) = given.split_once('-').unwrap_or((given, given));
    match (first.parse(), last.parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => bail!("{given:?} is not a port from 1 to 65535, or a range of them"),
    }
}

/// A pod cannot reach systemd-resolved on the host's loopback, so it gets the servers behind it.
/// `None` leaves it a copy of the host's file.
fn upstream_resolver() -> Option<cri::DnsConfig> {
    let read = |path| std::fs::read_to_string(path).ok().map(|text| resolver(&text));
    let is_local = |server: &String| server.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
    read("/etc/resolv.conf").filter(|own| own.servers.iter().all(is_local))?;
    read("/run/systemd/resolve/resolv.conf")
}

fn resolver(text: &str) -> cri::DnsConfig {
    let values = |key: &str| {
        let lines = text.lines().map(words).filter(|line| line.first().is_some_and(|k| k == key));
        lines.flat_map(|line| line.into_iter().skip(1)).collect()
    };
    cri::DnsConfig {
        servers: values("nameserver"),
        searches: values("search"),
        options: values("options"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_read_as_in_docker() {
        let read = |given| {
            let show = |port: &cri::PortMapping| {
                let cri::PortMapping { host_ip, host_port, container_port, .. } = port;
                format!("{host_ip} {host_port} {container_port} {:?}", port.protocol())
            };
            ports(given).map(|all| all.iter().map(show).collect::<Vec<_>>())
        };
        assert_eq!(read("8080:80").unwrap(), [" 8080 80 Tcp"]);
        assert_eq!(read("[::1]:53:5353/udp").unwrap(), ["::1 53 5353 Udp"]);
        assert_eq!(read("10.0.0.1:1-2:3-4").unwrap(), ["10.0.0.1 1 3 Tcp", "10.0.0.1 2 4 Tcp"]);
        for bad in ["80", ":80", "0:80", "65536:80", "2-1:2-1", "1-2:3", "here:1:1", "1:1/icmp"] {
            assert!(read(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_resolver_file_gives_its_servers_and_domains() {
        let dns =
            resolver("# nameserver 1.1.1.1\nnameserver 10.0.0.1\nnameserver\t::2\nsearch a b\n");
        assert_eq!((dns.servers, dns.searches), (words("10.0.0.1 ::2"), words("a b")));
    }
}
