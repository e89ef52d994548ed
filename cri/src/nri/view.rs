//! What plugins are shown of a container's OCI configuration.

use std::collections::BTreeMap;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use davit_proto::nri::{self, OptionalInt64};
use prost::Message;
use serde::{Deserialize, Deserializer};

use super::resources::{PIDS, RESERVATION, filled};
use crate::fault::require;
use crate::spec::{self, IoPriority, Scheduler, Spec};

/// For a pod or a container, so that one of each fits in a message with room to spare.
const MAX_SIZE: usize = 1792 << 10;

/// What one may grow by once it has been admitted, as it gains a status.
const SLACK: usize = 128 << 10;

/// It is read from the configuration's JSON.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct View {
    process: Process,
    mounts: Vec<nri::Mount>,
    hooks: nri::Hooks,
    annotations: BTreeMap<String, String>,
    linux: Linux,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Process {
    args: Vec<String>,
    env: Vec<String>,
    env_base64: Vec<String>,
    user: nri::User,
    rlimits: Vec<nri::PosixRlimit>,
    oom_score_adj: Option<OptionalInt64>,
    io_priority: Option<IoPriority>,
    scheduler: Option<Scheduler>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Linux {
    namespaces: Vec<nri::LinuxNamespace>,
    devices: Vec<nri::LinuxDevice>,
    resources: nri::LinuxResources,
    cgroups_path: String,
    #[serde(deserialize_with = "encoded")]
    seccomp: Option<Vec<u8>>,
    sysctl: BTreeMap<String, String>,
    net_devices: BTreeMap<String, nri::LinuxNetDevice>,
    intel_rdt: Option<nri::LinuxRdt>,
}

impl View {
    pub(super) fn of(spec: &Spec) -> Result<Self> {
        Ok(serde_json::from_value(spec::to_value(spec)?)?)
    }

    /// Adds itself to what the CRI knows of the container.
    pub fn complete(self, mut container: nri::Container) -> nri::Container {
        let Self { mut process, mounts, hooks, annotations, linux } = self;
        // A protobuf string must be UTF-8, and a plugin that screens variables must see them all.
        let binary = process.env_base64.iter().flat_map(|entry| BASE64_STANDARD.decode(entry));
        process.env.extend(binary.map(|entry| String::from_utf8_lossy(&entry).into_owned()));
        container.annotations.extend(annotations);
        let linux = nri::LinuxContainer {
            namespaces: linux.namespaces,
            devices: linux.devices,
            resources: Some(resources(linux.resources)),
            oom_score_adj: process.oom_score_adj,
            cgroups_path: linux.cgroups_path,
            io_priority: process.io_priority.map(io_priority),
            seccomp_profile: container.linux.and_then(|linux| linux.seccomp_profile),
            seccomp_policy: linux.seccomp,
            sysctl: linux.sysctl,
            net_devices: linux.net_devices,
            scheduler: process.scheduler.map(scheduler),
            rdt: linux.intel_rdt,
        };
        let Process { args, env, user, rlimits, .. } = process;
        let (hooks, user, linux) = (Some(hooks), Some(user), Some(linux));
        nri::Container { args, env, mounts, hooks, rlimits, user, linux, ..container }
    }
}

fn encoded<'a, D: Deserializer<'a>>(json: D) -> Result<Option<Vec<u8>>, D::Error> {
    Ok(Option::<nri::LinuxSeccomp>::deserialize(json)?.map(|policy| policy.encode_to_vec()))
}

fn resources(mut all: nri::LinuxResources) -> nri::LinuxResources {
    let mut take = |file| all.unified.remove(file).map(|limit| limit.parse().unwrap_or(-1));
    let (pids, reservation) = (take(PIDS), take(RESERVATION));
    all.pids = pids.map(|limit| nri::LinuxPids { limit });
    all.memory.get_or_insert_default().reservation =
        reservation.map(|value| OptionalInt64 { value });
    filled(all)
}

fn io_priority(IoPriority { class, priority }: IoPriority) -> nri::LinuxIoPriority {
    let class = nri::IoPrioClass::from_str_name(&class).unwrap_or_default().into();
    nri::LinuxIoPriority { class, priority }
}

fn scheduler(own: Scheduler) -> nri::LinuxScheduler {
    let Scheduler { policy, nice, priority, flags, runtime, deadline, period } = own;
    let policy = nri::LinuxSchedulerPolicy::from_str_name(&policy).unwrap_or_default().into();
    let flags = flags.iter().filter_map(|flag| nri::LinuxSchedulerFlag::from_str_name(flag));
    let flags = flags.map(Into::into).collect();
    nri::LinuxScheduler { policy, nice, priority, flags, runtime, deadline, period }
}

/// Refuses a pod or a container of which plugins could not be told in full. None may be asked for a
/// decision on a part of the facts.
pub fn require_fit(noun: &str, described: &impl Message, is_new: bool) -> Result<()> {
    let size = described.encoded_len();
    require!(
        size <= MAX_SIZE + if is_new { 0 } else { SLACK },
        ResourceExhausted,
        "NRI plugins would be told {size} bytes about the {noun}, which is over the limit of {MAX_SIZE}"
    );
    Ok(())
}

/// One that is too large, and was made while no plugin was there, is cut down to its names.
pub fn fit_pod(pod: nri::PodSandbox) -> nri::PodSandbox {
    if pod.encoded_len() <= MAX_SIZE + SLACK {
        return pod;
    }
    tracing::warn!(pod = pod.id, "the pod is too large for NRI, so plugins get only its names");
    let linux = pod.linux.filter(|linux| linux.encoded_len() < SLACK).or(Some(Default::default()));
    nri::PodSandbox { labels: BTreeMap::new(), annotations: BTreeMap::new(), linux, ..pod }
}

/// As [`fit_pod`].
pub fn fit_container(container: nri::Container) -> nri::Container {
    if container.encoded_len() <= MAX_SIZE + SLACK {
        return container;
    }
    let nri::Container { id, pod_sandbox_id, name, state, pid, .. } = container;
    tracing::warn!(
        container = id,
        "the container is too large for NRI, so plugins get only its names"
    );
    View::default().complete(nri::Container {
        id,
        pod_sandbox_id,
        name,
        state,
        pid,
        ..Default::default()
    })
}
