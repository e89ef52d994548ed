//! A sample as containerd's metrics for cgroup v2, which keep the kernel's names.

use davit_proto::containerd::*;

use crate::sandbox::{Resource, Sample};

/// Those of x86-64 and of arm64, with each of its base pages.
const HUGE_PAGES: [&str; 6] = ["64KB", "2MB", "32MB", "512MB", "1GB", "16GB"];

/// A message whose listed fields are the keys of one file, followed by its other fields.
macro_rules! keyed {
    ($sample:ident, $file:literal, $message:ident [$($key:ident)*] $($others:tt)*) => {
        $message { $($key: $sample.keyed($file, stringify!($key)).unwrap_or(0),)* $($others)* }
    };
}

/// What the host has no controller for is 0. Blocks.
pub fn of(sample: &Sample) -> Metrics {
    let cpu = keyed!(sample, "cpu.stat", CpuStat [
        usage_usec user_usec system_usec nr_periods nr_throttled throttled_usec nr_bursts burst_usec
    ] psi: pressures(sample, Resource::Cpu));
    let events = keyed!(sample, "memory.events", MemoryEvents [
        low high max oom oom_kill oom_group_kill
    ]);
    Metrics {
        pids: Some(PidsStat { current: sample.processes(), limit: limit(sample, "pids.max") }),
        cpu: Some(cpu),
        memory: Some(memory(sample)),
        memory_events: Some(events),
        io: Some(IoStat { usage: devices(sample), psi: pressures(sample, Resource::Io) }),
        hugetlb: HUGE_PAGES.iter().filter_map(|size| huge_pages(sample, size)).collect(),
    }
}

fn memory(sample: &Sample) -> MemoryStat {
    let (number, summary) = (|file| sample.number(file).unwrap_or(0), sample.memory());
    let summary = summary.unwrap_or_default();
    keyed!(sample, "memory.stat", MemoryStat [
        file kernel_stack slab sock shmem file_mapped file_dirty file_writeback anon_thp
        inactive_anon active_anon inactive_file active_file unevictable slab_reclaimable
        slab_unreclaimable pgfault pgmajfault workingset_nodereclaim pgrefill pgscan pgsteal
        pgactivate pgdeactivate pglazyfree pglazyfreed thp_fault_alloc thp_collapse_alloc
    ]
        anon: summary.anonymous,
        usage: summary.usage,
        usage_limit: limit(sample, "memory.max"),
        max_usage: number("memory.peak"),
        swap_usage: number("memory.swap.current"),
        swap_limit: limit(sample, "memory.swap.max"),
        swap_max_usage: number("memory.swap.peak"),
        psi: pressures(sample, Resource::Memory),
    )
}

fn limit(sample: &Sample, file: &str) -> u64 {
    sample.number(file).unwrap_or(u64::MAX)
}

fn devices(sample: &Sample) -> Vec<IoEntry> {
    let [read, written, reads, writes] =
        ["rbytes", "wbytes", "rios", "wios"].map(|key| sample.io(key));
    let entry = |(device, rbytes): &(String, u64)| {
        let of =
            |all: &[(String, u64)]| all.iter().find(|one| one.0 == *device).map_or(0, |one| one.1);
        let (major, minor) = device.split_once(':')?;
        let (major, minor) = (major.parse().ok()?, minor.parse().ok()?);
        Some(IoEntry {
            major,
            minor,
            rbytes: *rbytes,
            wbytes: of(&written),
            rios: of(&reads),
            wios: of(&writes),
        })
    };
    read.iter().filter_map(entry).collect()
}

fn huge_pages(sample: &Sample, size: &str) -> Option<HugeTlbStat> {
    let file = |name| format!("hugetlb.{size}.{name}");
    Some(HugeTlbStat {
        current: sample.number(&file("current"))?,
        max: limit(sample, &file("max")),
        pagesize: size.into(),
        failcnt: sample.keyed(&file("events"), "max").unwrap_or(0),
    })
}

fn pressures(sample: &Sample, resource: Resource) -> Option<Pressures> {
    let [some, full] = sample.pressure(resource).map(|line| {
        let ([avg10, avg60, avg300], total) = (line?.averages, line?.total_micros);
        Some(Pressure { avg10, avg60, avg300, total })
    });
    some.map(|_| Pressures { some, full })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The host of the end-to-end tests may have none of these controllers.
    #[test]
    fn each_controllers_files_fill_its_message() {
        let dir = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("cpu.stat", "usage_usec 1\nnr_throttled 2\n"),
            ("memory.current", "3\n"),
            ("memory.max", "4\n"),
            ("memory.swap.max", "max\n"),
            ("memory.stat", "anon 5\nfile_mapped 6\nfile 7\ninactive_file 1\n"),
            ("memory.events", "oom 8\noom_kill 9\n"),
            ("pids.current", "10\n"),
            ("pids.max", "11\n"),
            (
                "io.stat",
                "8:0 rbytes=0 wbytes=0 rios=0 wios=0\n8:16 rbytes=1 wbytes=2 rios=3 wios=4\n",
            ),
            ("hugetlb.2MB.current", "12\n"),
            ("hugetlb.2MB.max", "13\n"),
            ("hugetlb.2MB.events", "max 14\n"),
        ] {
            std::fs::write(dir.path().join(file), text).unwrap();
        }
        let all = of(&Sample::of_directory(dir.path()));
        assert_eq!(all.cpu, Some(CpuStat { usage_usec: 1, nr_throttled: 2, ..Default::default() }));
        let memory = all.memory.unwrap();
        assert_eq!([memory.usage, memory.usage_limit, memory.swap_limit], [3, 4, u64::MAX]);
        assert_eq!([memory.anon, memory.file_mapped, memory.file], [5, 6, 7]);
        assert_eq!(all.memory_events.map(|events| [events.oom, events.oom_kill]), Some([8, 9]));
        assert_eq!(all.pids, Some(PidsStat { current: 10, limit: 11 }));
        let second = IoEntry { major: 8, minor: 16, rbytes: 1, wbytes: 2, rios: 3, wios: 4 };
        assert_eq!(all.io.unwrap().usage[1], second);
        let pages = HugeTlbStat { current: 12, max: 13, pagesize: "2MB".into(), failcnt: 14 };
        assert_eq!(all.hugetlb, [pages]);
    }
}
