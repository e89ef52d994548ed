//! What plugins are told about a pod.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::bandwidth;
use crate::config::check_name;

/// A pod that is to join a network.
#[derive(Clone, Debug, Default)]
pub struct Pod {
    /// The sandbox's id, which CNI calls the container id.
    pub id: String,
    /// The pod's name in Kubernetes.
    pub name: String,
    /// Its Kubernetes namespace.
    pub namespace: String,
    /// Its Kubernetes UID.
    pub uid: String,
    /// Where its network namespace is, or will be by the time of ADD.
    pub netns: PathBuf,
    /// Its ports. Those without a host port are left out.
    pub port_mappings: Vec<PortMapping>,
    /// Its annotations, among them any bandwidth limits.
    pub annotations: BTreeMap<String, String>,
    /// Its cgroup, or nothing.
    pub cgroup_path: String,
    /// Its resolver settings.
    pub dns: Option<Dns>,
}

/// A port of the host that leads to the pod.
#[derive(Clone, Debug, Default)]
pub struct PortMapping {
    /// The port on the host, or 0 for none.
    pub host_port: u16,
    /// The port in the pod.
    pub container_port: u16,
    /// TCP, UDP or SCTP, in either case. Empty means TCP.
    pub protocol: String,
    /// The host's address to listen on. Empty means all.
    pub host_ip: String,
}

/// A pod's resolver settings.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Dns {
    /// Name servers.
    pub servers: Vec<String>,
    /// Search domains.
    pub searches: Vec<String>,
    /// Options, as in resolv.conf.
    pub options: Vec<String>,
}

impl Pod {
    /// The value of `CNI_ARGS`. The format has no escapes, so a separator in a name is refused.
    pub(crate) fn args(&self) -> Result<String, String> {
        check_name("the pod's id", &self.id)?;
        let mut args = String::from("IgnoreUnknown=1");
        for (key, what, value) in [
            ("K8S_POD_NAMESPACE", "namespace", &self.namespace),
            ("K8S_POD_NAME", "name", &self.name),
            ("K8S_POD_INFRA_CONTAINER_ID", "id", &self.id),
            ("K8S_POD_UID", "uid", &self.uid),
        ] {
            if let Some(bad) = value.chars().find(|&c| c == ';' || c == '=' || c.is_control()) {
                return Err(format!("the pod's {what} {value:?} has a {bad:?}, which CNI forbids"));
            }
            args += &format!(";{key}={value}");
        }
        Ok(args)
    }

    /// The arguments of each capability for which the pod has any. They are spelt as by containerd,
    /// not as in CNI's conventions. Only a plugin that is not in Go can tell, and it will have been
    /// made to work there.
    pub(crate) fn capability_args(&self) -> Result<Map<String, Value>, String> {
        let ports = self.port_mappings.iter().filter(|port| port.host_port != 0);
        let ports = ports.map(PortMapping::to_json).collect::<Result<Vec<_>, _>>()?;
        let cgroup = &self.cgroup_path;
        let annotations = Some(&self.annotations).filter(|all| !all.is_empty());
        let args = [
            ("portMappings", (!ports.is_empty()).then(|| json!(ports))),
            ("bandwidth", bandwidth::limits(&self.annotations)?),
            ("dns", self.dns.as_ref().map(Dns::to_json)),
            ("cgroupPath", (!cgroup.is_empty()).then(|| json!(cgroup))),
            ("io.kubernetes.cri.pod-annotations", Some(json!(annotations))),
        ];
        Ok(args.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect())
    }
}

impl Dns {
    fn to_json(&self) -> Value {
        let [servers, searches, options] = [&self.servers, &self.searches, &self.options]
            .map(|list| (!list.is_empty()).then_some(list));
        json!({ "Servers": servers, "Searches": searches, "Options": options })
    }
}

impl PortMapping {
    /// A mapping that portmap refuses at ADD it refuses at DEL too, so it is stopped here.
    fn to_json(&self) -> Result<Value, String> {
        let Self { host_port, container_port, protocol, host_ip } = self;
        let refuse = |why: String| Err(format!("cannot map host port {host_port}: {why}"));
        let protocol = if protocol.is_empty() { "tcp".into() } else { protocol.to_lowercase() };
        if !["tcp", "udp", "sctp"].contains(&protocol.as_str()) {
            return refuse(format!("{protocol:?} is not TCP, UDP or SCTP"));
        }
        if *container_port == 0 {
            return refuse("the container port is 0".into());
        }
        if !host_ip.is_empty() && host_ip.parse::<std::net::IpAddr>().is_err() {
            return refuse(format!("{host_ip:?} is not an IP address"));
        }
        Ok(json!({
            "HostPort": host_port,
            "ContainerPort": container_port,
            "Protocol": protocol,
            "HostIP": host_ip,
        }))
    }
}
