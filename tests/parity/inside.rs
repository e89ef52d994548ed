//! What a running container has and sees, as the kernel tells it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use davit_tests::client::Client;
use davit_tests::leaks::entries;
use serde_json::json;

use crate::notes::Notes;

/// The lines of /proc/PID/status that a runtime decides.
const STATUS: [&str; 12] = [
    "Umask",
    "Uid",
    "Gid",
    "Groups",
    "SigBlk",
    "CapInh",
    "CapPrm",
    "CapEff",
    "CapBnd",
    "CapAmb",
    "NoNewPrivs",
    "Seccomp",
];

const LIMITS: [&str; 11] = [
    "cpu.max",
    "cpu.weight",
    "cpuset.cpus",
    "cpuset.mems",
    "hugetlb.2MB.max",
    "hugetlb.2MB.rsvd.max",
    "memory.high",
    "memory.max",
    "memory.oom.group",
    "memory.swap.max",
    "pids.max",
];

/// What an exec reports, one `name: value` to a line.
const SCRIPT: &str = r#"
for file in kernel/hostname kernel/shm_rmid_forced net/ipv4/ip_unprivileged_port_start \
        net/ipv4/ping_group_range net/ipv4/ip_local_port_range net/ipv4/conf/eth0/arp_ignore; do
    echo "$file: $(cat /proc/sys/$file)"
done
grep -E '^(Umask|Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp:)' /proc/self/status
echo "directory: $PWD"
echo "cgroup: $(cat /proc/self/cgroup)"
echo "score: $(cat /proc/self/oom_score_adj)"
echo descriptors: $(ls /proc/self/fd)
echo links: $(ip -o link show up | cut -d: -f2 | cut -d@ -f1 | grep -v veth)
env | sed 's/=/: /; s/^/env./'
for node in card linked gpu0 gpuctl all/card; do
    echo "open $node: $( (true </dev/$node) 2>&1 | sed 's/.*: //')"
done
"#;

/// `other` is the pid of the pod's other container.
pub async fn observe(client: &Client, id: &str, pid: i32, other: i32, notes: &mut Notes) {
    let read =
        |name: &str| std::fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default();
    davit_tests::until("the program", async || !read(&format!("task/{pid}/children")).is_empty())
        .await;
    let status = read("status");
    for (name, value) in status.lines().filter_map(|line| line.split_once(":\t")) {
        if STATUS.contains(&name) {
            notes.add(&format!("inside.{name}"), value);
        }
    }
    for line in read("limits").lines() {
        let (name, values) = line.split_at(26);
        notes
            .add(&format!("inside.{}", name.trim()), values.split_whitespace().collect::<Vec<_>>());
    }
    for name in ["cmdline", "oom_score_adj", "cgroup", "uid_map", "gid_map", "attr/current"] {
        notes.add(&format!("inside.{name}"), read(name));
    }
    for (name, value) in read("environ").split('\0').filter_map(|entry| entry.split_once('=')) {
        notes.add(&format!("inside.env.{name}"), format!("={value}"));
    }
    for name in ["cwd", "fd/0", "fd/1", "fd/2"] {
        let target =
            std::fs::read_link(format!("/proc/{pid}/{name}")).unwrap().display().to_string();
        notes.add(&format!("inside.{name}"), target.split(':').next());
    }
    for kind in ["net", "ipc", "uts", "pid", "user", "cgroup", "time"] {
        let [own, hosts, others] =
            [&pid.to_string(), "self", &other.to_string()].map(|of| namespace(of, kind));
        let whose = if own == hosts {
            "the host's"
        } else if own == others {
            "shared"
        } else {
            "its own"
        };
        notes.add(&format!("inside.namespace.{kind}"), whose);
    }
    note_mounts(&read("mountinfo"), notes);
    note_files(format!("/proc/{pid}/root").as_ref(), notes);
    note_limits("limit", pid, notes);

    let reply = client.try_exec(id, &["/bin/sh", "-c", SCRIPT], 0).await.unwrap();
    for (name, value) in
        String::from_utf8_lossy(&reply.stdout).lines().filter_map(|line| line.split_once(':'))
    {
        notes.add(&format!("exec.{name}"), format!("={}", value.trim()));
    }
    let missing = client.try_exec(id, &["absent"], 0).await;
    notes.add("exec.of a missing program", json!(missing.map(|reply| reply.exit_code).ok()));
}

pub fn namespace(process: &str, kind: &str) -> String {
    std::fs::read_link(format!("/proc/{process}/ns/{kind}")).unwrap().display().to_string()
}

pub fn note_limits(key: &str, pid: i32, notes: &mut Notes) {
    let cgroup = davit_linux::cgroup::name_of(pid).unwrap();
    for name in LIMITS {
        let path = format!("/sys/fs/cgroup{}/{name}", cgroup.display());
        notes.add(
            &format!("{key}.{name}"),
            std::fs::read_to_string(path).unwrap_or_default().trim(),
        );
    }
}

/// Each mount's type, flags and propagation. Of several at one path, all are listed.
fn note_mounts(table: &str, notes: &mut Notes) {
    for line in table.lines() {
        let (mount, filesystem) = line.split_once(" - ").unwrap();
        let fields: Vec<_> = mount.split(' ').collect();
        let propagation = fields[6..].iter().map(|tag| tag.split(':').next().unwrap());
        let kind = filesystem.split(' ').next().unwrap();
        let words: Vec<_> = [kind, fields[5]].into_iter().chain(propagation).collect();
        let key = format!("inside.mounts.{}", fields[4]);
        notes.add(&key, format!("{}{}; ", notes.get(&key), words.join(" ")));
    }
}

fn note_files(root: &Path, notes: &mut Notes) {
    let named = [
        "",
        "etc/hosts",
        "etc/hostname",
        "etc/resolv.conf",
        "made/here",
        "declared",
        "declared/seed",
        "absent",
        "image/passwd",
        "new",
    ];
    for path in entries(&root.join("dev")).into_iter().chain(named.map(|name| root.join(name))) {
        let Ok(file) = path.symlink_metadata() else { continue };
        let key = format!("inside.files./{}", path.strip_prefix(root).unwrap().display());
        let content = match file.is_file() {
            true => std::fs::read_to_string(&path).unwrap(),
            false => std::fs::read_link(&path).unwrap_or_default().display().to_string(),
        };
        notes.add(
            &key,
            format!("{:o} {}:{} {:x} {content}", file.mode(), file.uid(), file.gid(), file.rdev()),
        );
    }
}
