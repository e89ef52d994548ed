//! OCI resources, which are written in cgroup v1's terms, as writes to cgroup v2 files.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use davit_linux::cgroup::Cgroup;
use oci_spec::runtime::{LinuxBlockIo, LinuxCpu, LinuxMemory, LinuxResources};

use crate::log;

/// One write to a cgroup file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub file: String,
    pub value: String,
    /// Whether a host that lacks the file can do without: true of weights, and of limits on
    /// something that such a host does not offer anyway.
    pub optional: bool,
}

#[derive(Default)]
struct Settings(Vec<Setting>);

impl Settings {
    fn push(&mut self, file: &str, value: impl ToString, optional: bool) {
        self.0.push(Setting { file: file.to_owned(), value: value.to_string(), optional });
    }

    /// A limit, where any negative number lifts it.
    fn limit(&mut self, file: &str, value: i64) {
        if value < 0 { self.push(file, "max", true) } else { self.push(file, value, false) }
    }
}

pub fn settings(resources: &LinuxResources) -> Result<Vec<Setting>> {
    let mut all = Settings::default();
    if let Some(network) = resources.network() {
        let asked =
            network.class_id().is_some() || network.priorities().iter().flatten().next().is_some();
        ensure!(!asked, "linux.resources.network needs cgroup v1");
    }
    if let Some(pids) = resources.pids() {
        // The container's first process must fit.
        all.limit("pids.max", if pids.limit() == 0 { 1 } else { pids.limit() });
    }
    resources.memory().iter().try_for_each(|spec| memory(spec, &mut all))?;
    resources.cpu().iter().try_for_each(|spec| cpu(spec, &mut all))?;
    resources.block_io().iter().for_each(|spec| block_io(spec, &mut all));
    for pages in resources.hugepage_limits().iter().flatten() {
        let (size, limit) = (pages.page_size(), pages.limit());
        all.push(&format!("hugetlb.{size}.max"), limit, limit == 0);
        all.push(&format!("hugetlb.{size}.rsvd.max"), limit, limit == 0);
    }
    for (device, rdma) in resources.rdma().iter().flatten() {
        let text = |limit: Option<u32>| limit.map_or("max".into(), |limit| limit.to_string());
        let (handles, objects) = (text(rdma.hca_handles()), text(rdma.hca_objects()));
        all.push("rdma.max", format!("{device} hca_handle={handles} hca_object={objects}"), false);
    }
    let mut unified = BTreeMap::new();
    unified.extend(resources.unified().clone().into_iter().flatten());
    for (file, value) in &unified {
        ensure!(
            file.contains('.'),
            "the unified resource {file:?} must be in the form CONTROLLER.PARAMETER"
        );
        // Writing these would move or kill processes, and a number could name any on the host.
        let acts = matches!(file.as_str(), "cgroup.procs" | "cgroup.threads" | "cgroup.kill");
        ensure!(!acts, "the unified resource {file:?} is not a setting");
        // The kernel takes one line per write, as in `io.max`.
        value
            .lines()
            .filter(|line| !line.trim().is_empty())
            .for_each(|line| all.push(file, line, false));
    }
    if let Some(setting) = all.0.iter().find(|setting| setting.file.contains('/')) {
        bail!("the resource {:?} must be a file name, without slashes", setting.file);
    }
    // The kernel gives an idle cgroup no weight.
    if all.0.iter().any(|setting| setting.file == "cpu.idle" && setting.value.trim() == "1")
        && all.0.extract_if(.., |setting| setting.file == "cpu.weight").count() > 0
    {
        log::warn("unable to apply both cpu.idle and a CPU weight; ignoring the weight");
    }
    Ok(all.0)
}

fn memory(spec: &LinuxMemory, all: &mut Settings) -> Result<()> {
    ensure!(spec.disable_oom_killer() != Some(true), "memory.disableOOMKiller needs cgroup v1");
    #[allow(deprecated)]
    let of_v1 = [
        ("kernel", spec.kernel() > Some(0)),
        ("kernelTCP", spec.kernel_tcp() > Some(0)),
        // Engines write -1 for "as on the host".
        ("swappiness", spec.swappiness().is_some_and(|value| value <= 100)),
    ];
    for (name, _) in of_v1.iter().filter(|(_, asked)| *asked) {
        log::warn(format_args!("ignoring memory.{name}, which cgroup v2 does not have"));
    }
    let limit = spec.limit().unwrap_or(0);
    // OCI's swap counts memory and swap together; v2 counts swap alone.
    match spec.swap().unwrap_or(0) {
        0 if limit >= 0 => {}
        ..=0 => all.limit("memory.swap.max", -1),
        total if limit < 0 => all.limit("memory.swap.max", total),
        _ if limit == 0 => bail!("unable to set swap limit without memory limit"),
        total if total < limit => bail!("memory+swap limit should be >= memory limit"),
        total => all.push("memory.swap.max", total - limit, total == limit),
    }
    if limit != 0 {
        all.limit("memory.max", limit);
    }
    if let Some(reservation) = spec.reservation().filter(|bytes| *bytes != 0) {
        all.limit("memory.low", reservation);
    }
    Ok(())
}

fn cpu(spec: &LinuxCpu, all: &mut Settings) -> Result<()> {
    let realtime =
        spec.realtime_runtime().unwrap_or(0) != 0 || spec.realtime_period().unwrap_or(0) != 0;
    ensure!(!realtime, "cpu.realtimeRuntime and realtimePeriod need cgroup v1");
    if let Some(idle) = spec.idle() {
        all.push("cpu.idle", idle, true);
    }
    if let Some(shares) = spec.shares().filter(|shares| *shares != 0) {
        all.push("cpu.weight", weight(shares), true);
    }
    let (quota, period) = (spec.quota().unwrap_or(0), spec.period().unwrap_or(0));
    if quota != 0 || period != 0 {
        let limit = if quota > 0 { quota.to_string() } else { "max".into() };
        // Without a period the kernel keeps the one that it has.
        all.push(
            "cpu.max",
            if period == 0 { limit } else { format!("{limit} {period}") },
            quota <= 0,
        );
    }
    if let Some(burst) = spec.burst() {
        all.push("cpu.max.burst", burst, burst == 0);
    }
    for (file, list) in [("cpuset.cpus", spec.cpus()), ("cpuset.mems", spec.mems())] {
        list.iter().for_each(|list| all.push(file, list, false));
    }
    Ok(())
}

/// The curve through 2 → 1, 1024 → 100 and 262144 → 10000, which maps the least, default and
/// greatest shares onto the least, default and greatest weights.
#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
fn weight(shares: u64) -> u64 {
    let log = (shares.clamp(2, 262_144) as f64).log2();
    let exponent = (log * log + 125.0 * log - 126.0) / 612.0;
    (10f64.powf(exponent).ceil() as u64).clamp(1, 10_000)
}

fn block_io(spec: &LinuxBlockIo, all: &mut Settings) {
    // BFQ keeps v1's scale of 10 to 1000. The general controller's runs from 1 to 10000.
    let mut weigh = |device: String, weight: Option<u16>| {
        if let Some(weight) = weight.filter(|weight| *weight != 0) {
            let scaled = 1 + u32::from(weight.saturating_sub(10)) * 9999 / 990;
            all.push("io.bfq.weight", format!("{device}{weight}"), true);
            all.push("io.weight", format!("{device}{scaled}"), true);
        }
    };
    weigh(String::new(), spec.weight());
    for device in spec.weight_device().iter().flatten() {
        weigh(format!("{}:{} ", device.major(), device.minor()), device.weight());
    }
    for (key, devices) in [
        ("rbps", spec.throttle_read_bps_device()),
        ("wbps", spec.throttle_write_bps_device()),
        ("riops", spec.throttle_read_iops_device()),
        ("wiops", spec.throttle_write_iops_device()),
    ] {
        for device in devices.iter().flatten() {
            let rate = if device.rate() == 0 { "max".into() } else { device.rate().to_string() };
            all.push(
                "io.max",
                format!("{}:{} {key}={rate}", device.major(), device.minor()),
                false,
            );
        }
    }
}

/// Writes the settings. A limit that this host cannot enforce is an error.
pub fn apply(settings: &[Setting], cgroup: &Cgroup) -> Result<()> {
    let mut skipped = Vec::new();
    for Setting { file, value, optional } in settings {
        let Err(error) = cgroup.write(file, value) else { continue };
        let cause = error.downcast_ref::<std::io::Error>().and_then(std::io::Error::raw_os_error);
        let missing = !cgroup.path().join(file).exists();
        let controller = file.split('.').next().unwrap_or_default();
        if *optional && (missing || cause == Some(libc::EOPNOTSUPP)) {
            skipped.push(file.as_str());
        } else if missing
            && controller != "cgroup"
            && !cgroup.controllers()?.iter().any(|name| name == controller)
        {
            bail!(
                "cannot enforce {file}: the cgroup v2 controller {controller:?} is not available"
            );
        } else {
            return Err(error);
        }
    }
    if !skipped.is_empty() {
        log::warn(format_args!("skipping what this host does not offer: {}", skipped.join(", ")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn written(resources: Value) -> Result<Vec<String>> {
        let settings = settings(&crate::config::resources(resources)?)?;
        Ok(settings
            .iter()
            .map(|s| format!("{}={}{}", s.file, s.value, if s.optional { "?" } else { "" }))
            .collect())
    }

    #[test]
    fn default_shares_become_the_default_weight() {
        assert_eq!(
            [1, 2, 1024, 2000, 262_144, u64::MAX].map(weight),
            [1, 1, 100, 170, 10_000, 10_000]
        );
    }

    #[test]
    fn swap_is_written_as_the_difference() {
        let memory = |limit, swap| written(json!({"memory": {"limit": limit, "swap": swap}}));
        assert_eq!(memory(100, 130).unwrap(), ["memory.swap.max=30", "memory.max=100"]);
        assert_eq!(memory(100, 100).unwrap(), ["memory.swap.max=0?", "memory.max=100"]);
        assert_eq!(memory(-1, 0).unwrap(), ["memory.swap.max=max?", "memory.max=max?"]);
        assert!(memory(100, 50).is_err());
    }

    #[test]
    fn only_real_limits_are_required() {
        let cpu = |quota| written(json!({"cpu": {"shares": 1024, "quota": quota, "period": 1000}}));
        assert_eq!(cpu(500).unwrap(), ["cpu.weight=100?", "cpu.max=500 1000"]);
        assert_eq!(cpu(-1).unwrap(), ["cpu.weight=100?", "cpu.max=max 1000?"]);
    }

    #[test]
    fn an_idle_cgroup_gets_no_weight() {
        assert_eq!(written(json!({"cpu": {"shares": 1024, "idle": 1}})).unwrap(), ["cpu.idle=1?"]);
    }

    #[test]
    fn a_name_cannot_reach_another_cgroup_or_process() {
        assert!(written(json!({"unified": {"../memory.max": "max"}})).is_err());
        assert!(written(json!({"unified": {"cgroup.procs": "1"}})).is_err());
        assert!(written(json!({"hugepageLimits": [{"pageSize": "/../x", "limit": 1}]})).is_err());
    }
}
