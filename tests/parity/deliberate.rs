//! The one list of deliberate differences. docs/containerd.md has a row of the same name for each,
//! with its reason.

use std::collections::BTreeMap;

use davit_proto::cri::NamespaceMode;

use crate::verdicts::{Row, Seen, matches};

pub const PODS: &[Row] = &[
    ("No pause container", |seen| {
        let of_the_pod = ["annotations.*", "hostname", "linux.cgroupsPath", "linux.sysctl.*"];
        let is_the_pauses = seen.key.strip_prefix("pod spec.").is_some_and(|key| {
            key.ends_with("podsandbox.image-name")
                || !of_the_pod.iter().any(|pattern| matches(pattern, key))
                    && key != "linux.namespaces.network"
        });
        is_the_pauses
            || seen.is_only_theirs(&["pod info.image", "pod info.snapshot*"])
            || seen.theirs == "joined" && seen.ours.is_empty() && is_the_hosts(seen)
    }),
    ("No loopback plugin", |seen| seen.is_only_theirs(&["pod info.cniResult.Interfaces.lo.*"])),
    ("One DEL", |seen| seen.is(&["order of calls"]) && same_calls(seen, &[])),
    ("Signals", |seen| {
        seen.is_only_theirs(&["handler kill.*"])
            || seen.is_only_ours(&["handler delete.flags.--force"])
            || seen.is(&["order of calls"]) && same_calls(seen, &["handler kill"])
    }),
    ("The state that hooks get", |seen| {
        let statuses = [("creating", "created"), ("created", "running")];
        seen.is(&["hook *.state.status"]) && statuses.contains(&(seen.theirs, seen.ours))
            || seen.is_only_ours(&["hook *.state.created", "hook *.state.rootfs"])
    }),
    ("Names", |seen| {
        seen.is(&["* info.runtimeType", "* info.runtimeOptions.binary_name"])
            || seen.theirs.replace("cri-containerd.apparmor.d", "davit-default") == seen.ours
    }),
    ("Fuller statuses", |seen| {
        let pods = ["cgroup", "cni.*", "directory", "netNamespace"];
        let key = seen.key.strip_prefix("pod info.").unwrap_or_default();
        seen.theirs.is_empty() && pods.iter().any(|own| matches(own, key))
            || seen.is_only_ours(&["container info.bundle", "container info.droppedLogBytes"])
            || seen.is(&["* status.stop_signal"]) && seen.theirs == "RuntimeDefault,"
    }),
    ("Statuses echo the request", |seen| {
        let defaults = ["pod *.net.ipv4.ip_unprivileged_port_start", "pod *.ping_group_range"];
        let of_image_volumes = [
            "* status.mounts.host_path",
            "* status.mounts.?id_mappings*",
            "container info.config.mounts.*.host_path",
            "container info.config.mounts.*.?idMappings.*",
        ];
        let has_image_volume = seen.mounts().any(|mount| mount.image.is_some());
        seen.is_only_theirs(&defaults)
            || seen.is(&of_image_volumes) && has_image_volume
            || seen.is(&["* status.image.user_specified_image", "* status.image.annotations*"])
                && ["", "\"\",", "{},"].contains(&seen.theirs)
            || seen.is(&["* status.resources.linux.oom_score_adj"]) && seen.ours == "-997,"
    }),
    ("A tidier config.json", |seen| {
        let is_covered = seen.is_only_theirs(&["spec.linux.resources.devices.*"]);
        seen.is(&["spec.ociVersion"])
            || seen.is(&["spec.process.env"]) && variables(seen.theirs) == variables(seen.ours)
            || seen.is_only_theirs(&["spec.*.CAP_UNHEARD_OF", "spec.linux.devices./dev/ptmx.*"])
            || is_covered && seen.case().security().privileged
    }),
    ("Groups", |seen| {
        let groups = ["*.Groups", "* status.user.*groups", "spec.process.user.additionalGids.0"];
        seen.is(&groups) && other_groups(seen.theirs) == other_groups(seen.ours)
            || seen.is_only_ours(&groups[2..]) && !seen.case().container.cdi_devices.is_empty()
    }),
    ("Ambient capabilities", |seen| {
        let asked = || seen.case().security().capabilities.unwrap_or_default();
        seen.is(&["*.CapAmb", "*.CapInh", "*.CapEff", "*.CapPrm", "*.CapBnd", "spec.*.CAP_KILL"])
            && !asked().add_ambient_capabilities.is_empty()
    }),
    ("The default seccomp profile", |seen| {
        let call = seen.key.strip_prefix("spec.linux.seccomp.syscalls.").unwrap_or_default();
        let of_other_machines = "arm_fadvise64_64 arm_sync_file_range breakpoint cacheflush get_tls \
            riscv_flush_icache riscv_hwprobe set_tls sigaction sync_file_range2";
        seen.is_only_theirs(&["spec.*.SCMP_ARCH_X32", "spec.*.socket SCMP_CMP_GT 40"])
            || seen.is_only_ours(&["spec.*.socket SCMP_CMP_EQ 4?"]) && !call.ends_with("40")
            || of_other_machines.split(' ').any(|name| name == call)
    }),
    ("Open files", |seen| {
        seen.is_only_ours(&["spec.process.rlimits.0.*"]) || seen.is(&["inside.Max open files"])
    }),
    ("Volumes that the host has read-only", |seen| {
        seen.is(&["inside.mounts./sealed", "spec.mounts./sealed.options.r?"])
            && !seen.ours.contains("rw")
    }),
    ("Mount options", |seen| {
        let without = |text: &str| text.replace(",noexec", "");
        let is_new = seen.is(&["*.mount_options", "spec.mounts.*.options.noexec"])
            || seen.is(&["inside.mounts.*"]) && without(seen.theirs) == without(seen.ours);
        is_new && seen.mounts().any(|mount| !mount.mount_options.is_empty())
    }),
    ("The order of mounts", |seen| {
        let standard = ["/proc", "/dev", "/dev/pts", "/dev/mqueue", "/sys", "/sys/fs/cgroup"];
        seen.is(&["spec.order of mounts"])
            && without(seen.theirs, &standard) == without(seen.ours, &standard)
    }),
    ("Masked files", |seen| {
        seen.is(&["inside.mounts./proc/keys"])
            && seen.ours.contains(" ro,")
            && !seen.theirs.is_empty()
    }),
    ("A privileged container's cgroups", |seen| {
        seen.is(&["inside.mounts./sys/fs/cgroup"])
            && seen.theirs == seen.ours.replace(" master", "")
            && seen.case().security().privileged
    }),
    ("User namespaces", |seen| {
        let unmapped = seen.theirs.replace(",idmapped", "").replace(" master", "");
        let keys = [
            "inside.files./dev/mqueue",
            "inside.files./dev/shm",
            "spec.mounts./etc/*.?idMappings.*",
            "spec.mounts./absent.?idMappings.*",
            "spec.mounts./declared.?idMappings.*",
            "spec.mounts./sys.options.rprivate",
        ];
        let of_privileged =
            ["*.Cap???", "spec.*.CAP_SYS_RESOURCE", "*.namespace*.cgroup", "exec.0"];
        let security = seen.case().security();
        let has_all = security.capabilities.is_some_and(|asked| asked.add_capabilities == ["ALL"]);
        seen.case().has_user_namespace()
            && (seen.is(&keys)
                || seen.is(&["inside.mounts.*"]) && unmapped == seen.ours.replace(" master", "")
                || seen.is(&of_privileged) && (security.privileged || has_all))
    }),
];

/// Those that show only on a host with the hugetlb controller.
pub const HUGEPAGES: &[Row] = &[("Updated hugepage limits", |seen| {
    seen.is(&["updated limit.hugetlb.*", "stopped status.resources.linux.hugepage_limits*"])
        && !seen.case().update.hugepage_limits.is_empty()
})];

pub const PULLS: &[Row] = &[
    ("Names", |seen| {
        seen.is(&["header.user-agent.*"])
            || seen.theirs.replace("containerd-client", "davit") == seen.ours
    }),
    ("Logins stay with their registry", |seen| {
        seen.place.starts_with("guarded-mirror")
            && (seen.is_only_theirs(&["* pull.mirror * with Basic *"])
                || seen.is(&["* pull.* with no login"]))
    }),
    ("Requests to a registry", |seen| {
        let is_refused = seen.place.starts_with("absent") || seen.place.starts_with("no-password");
        let before_the_token = ["first pull.registry GET */manifests/* with Basic c2hhcmVk"];
        seen.is_only_theirs(&["first pull.registry GET */manifests/* with no login"])
            && !seen.place.contains("open")
            && !seen.place.contains("mirror")
            || seen.is_only_theirs(&before_the_token)
            || is_refused && seen.is_only_ours(&["* pull.registry GET */manifests/*"])
            || is_refused && seen.is_only_theirs(&["* HEAD */blobs/*", "header.accept *.for blobs"])
            || seen.is(&["header.accept-encoding.*"]) && ["", "identity"].contains(&seen.ours)
            || seen.theirs.strip_suffix("; charset=utf-8") == Some(seen.ours)
    }),
    ("An image's size", |seen| seen.is(&["image.size"])),
    ("Fuller statuses", |seen| {
        seen.is(&["image.spec*"]) || seen.is_only_ours(&["image info.config.*"])
    }),
];

pub const STATUS: &[Row] = &[
    ("Names", |seen| seen.is_only_ours(&["node.handler \"davit\"*", "node.handler \"crun\"*"])),
    ("Mount options", |seen| seen.is(&["node.features.mount_options"]) && seen.ours == "true,"),
    ("containerd's insides", |seen| {
        let keys =
            ["node info.cniconfig", "node info.golang", "node info.lastCNILoadStatus.default"];
        seen.is_only_theirs(&keys) || seen.is_only_theirs(&["node.condition Containerd*"])
    }),
];

pub const FIGURES: &[Row] = &[
    ("More figures", |seen| {
        let metrics = [
            "metric labels.*.name",
            "metric *.container_pressure_*",
            "metric *.container_spec_*",
            "metric of a container.container_ulimits_soft",
            "metric of a pod.*",
        ];
        seen.is_only_ours(&["stats.swap*", "pod stats.io*"]) || seen.is_only_ours(&metrics)
    }),
    ("Available memory", |seen| seen.is_only_theirs(&["*stats.memory.available_bytes"])),
];

/// What containerd has gained since 2.1, which is Debian's. davit follows 2.3.
pub fn is_new_in_2_3(seen: &Seen<'_>) -> bool {
    let calls = "*xattrat listmount lsm_* mseal statmount uretprobe socket?SCMP_CMP_*";
    let call = seen.key.strip_prefix("spec.linux.seccomp.syscalls.").unwrap_or_default();
    let fields = [
        "*.image_id",
        "*.image_sub_path",
        "inside.files./image/passwd",
        "container info.config.stop_signal",
        "inside.files./dev/gpu0",
        "spec.linux.devices./dev/gpu0.fileMode",
        "node.features.user_namespaces_host_network",
    ];
    let figures = [
        "metric *",
        "*stats.*.psi*",
        "stats.io",
        "pod stats.cpu.usage_nano_cores",
        "pod stats.network.interfaces.*",
    ];
    seen.is(&fields)
        || seen.is_only_ours(&figures)
        || calls.split(' ').any(|pattern| matches(pattern, call))
        || seen.is(&["stopped status.exit_code"]) && seen.case().container.stop_signal != 0
        || seen.is(&["outcome"])
            && seen.case().has_user_namespace()
            && seen.case().namespaces().network() == NamespaceMode::Node
}

/// Those that no generated request reaches. The stories hold davit's side of each.
pub const UNREACHED: &[&str] = &[
    "A stop outlives its caller",
    "Identity fails closed",
    "The pod's files under a Bidirectional volume",
    "Capabilities named with `CAP_`",
    "Limits that cannot be enforced",
    "The environment after a reboot",
    "The longest log line",
    "A mistake in hosts.toml",
    "Whom DEL goes to",
    "ExecSync and background children",
    "NRI adjustments that cannot hold",
    "Required NRI plugins",
    "An NRI plugin's error after the fact",
    "`ALL_PROXY`",
    "Stats of what has stopped",
];

/// Whether the key is that of a namespace which the case shares with the host.
fn is_the_hosts(seen: &Seen<'_>) -> bool {
    let namespaces = seen.case().namespaces();
    let mode = match seen.key.strip_prefix("spec.linux.namespaces.") {
        Some("network" | "uts") => namespaces.network(),
        Some("ipc") => namespaces.ipc(),
        Some("pid") => namespaces.pid(),
        _ => return false,
    };
    mode == NamespaceMode::Node
}

fn without(list: &str, unwanted: &[&str]) -> Vec<String> {
    let mut items: Vec<String> = serde_json::from_str(list).unwrap();
    items.retain(|item| !unwanted.contains(&item.as_str()));
    items
}

/// Whether the calls are the same but for these, and for containerd's second DEL.
fn same_calls(seen: &Seen<'_>, theirs_alone: &[&str]) -> bool {
    let mut theirs = without(seen.theirs, theirs_alone);
    theirs.dedup_by(|one, other| one == other && one == "plugin DEL");
    theirs == without(seen.ours, &[])
}

/// Of two values the later holds.
fn variables(list: &str) -> BTreeMap<String, String> {
    let name = |entry: String| (entry.split('=').next().unwrap().to_owned(), entry);
    without(list, &[]).into_iter().map(name).collect()
}

/// The numbers in a text, sorted, but for 0.
fn other_groups(text: &str) -> Vec<u32> {
    let numbers = text.split(|c: char| !c.is_ascii_digit()).filter_map(|word| word.parse().ok());
    let mut groups: Vec<_> = numbers.filter(|gid| *gid != 0).collect();
    groups.sort_unstable();
    groups
}
