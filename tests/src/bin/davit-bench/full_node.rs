//! A node with as many pods as a kubelet allows by default.

use std::time::Duration;

use davit_proto::cri::ListContainerStatsRequest;
use davit_tests::process::{self, Process};
use davit_tests::request::pod;
use futures_util::{StreamExt, stream};

use crate::contender::{Contender, RUNNERS};
use crate::report::Report;
use crate::stack::{PAUSE_MARK, Stack, app};
use crate::timed;

const PODS: usize = 110;

pub async fn measure(report: &mut Report) {
    for contender in RUNNERS {
        let Some(stack) = Stack::start(contender).await else { continue };
        // A fresh daemon, whose memory does not depend on a pull, once its start is over.
        let (mut stack, _) = stack.restart().await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        let idle = memory_kib(&stack);

        let starts =
            stream::iter(0..PODS).map(|index| stack.run(pod(&format!("pod-{index}")), app()));
        let (pods, time) = timed(starts.buffer_unordered(10).collect::<Vec<_>>()).await;
        report.add_time("110 bridge pods, 10 clients", contender, time);
        report.add(
            "Memory per pod, at 110 pods",
            "KiB",
            contender,
            (memory_kib(&stack) - idle) / PODS as f64,
        );
        report.add("Idle daemon's memory", "KiB", contender, idle);

        for _ in 0..30 {
            let mut runtime = stack.client.runtime();
            let (reply, time) =
                timed(runtime.list_container_stats(ListContainerStatsRequest::default())).await;
            assert_eq!(reply.unwrap().get_ref().stats.len(), PODS);
            report.add_time("ListContainerStats, 110 pods", contender, time);
        }
        if contender == Contender::Davit {
            report.add_own(
                "CPU of the whole stack, 110 idle pods",
                idle_cpu(&stack).await,
                "% of a core",
            );
        }
        for _ in 0..5 {
            let (restarted, time) = stack.restart().await;
            stack = restarted;
            report.add_time("Restart to first answer, 110 pods", contender, time);
            assert_eq!(stack.client.containers(Default::default()).await.len(), PODS);
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
        stream::iter(&pods).for_each_concurrent(10, |ids| stack.delete(ids)).await;
    }
}

fn read(pid: i32, file: &str) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default()
}

/// The daemon, its shims or monitors, and its pause processes.
fn overhead(stack: &Stack) -> impl Iterator<Item = i32> {
    let counts = |process: &Process| {
        process.pid == stack.daemon.pid()
            || process.name.contains("-shim")
            || process.name == "conmon"
            || read(process.pid, "cmdline").contains(PAUSE_MARK)
    };
    process::all().into_iter().filter(counts).map(|process| process.pid)
}

/// Their proportional set size.
fn memory_kib(stack: &Stack) -> f64 {
    let size = |pid| {
        let sizes = read(pid, "smaps_rollup");
        sizes.lines().find_map(|line| {
            line.strip_prefix("Pss:")?.split_whitespace().next()?.parse::<f64>().ok()
        })
    };
    overhead(stack).filter_map(size).sum()
}

/// Their share of a core over ten seconds, in percent, once idle threads have retired.
async fn idle_cpu(stack: &Stack) -> f64 {
    let nanoseconds = || -> f64 {
        let threads =
            overhead(stack).flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")).unwrap());
        let run_time = |thread: std::io::Result<std::fs::DirEntry>| {
            let times = std::fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap();
            times.split(' ').next().unwrap().parse::<f64>().unwrap()
        };
        threads.map(run_time).sum()
    };
    tokio::time::sleep(Duration::from_secs(12)).await;
    let before = nanoseconds();
    let ((), time) = timed(tokio::time::sleep(Duration::from_secs(10))).await;
    (nanoseconds() - before) / time.as_nanos() as f64 * 100.0
}
