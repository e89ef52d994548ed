//! `make bench`: davit and its peers in turn, on one node and on equal terms. Peers come from
//! PATH, and one that is not there is shown as not measured.
//!
//! Usage: davit-bench DIRECTORY [PART]...
//! It prints a table, and writes `figures.json` and `chart.svg` in the directory.

mod chart;
mod cold;
mod contender;
mod full_node;
mod growth;
mod link;
mod logs;
mod pods;
mod pulls;
mod report;
mod requests;
mod restore;
mod rollout;
mod runtimes;
mod stack;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use davit_tests::isolation::{self, Host};

use crate::report::Report;

/// What runs if no part is named.
const NATIVE: [&str; 10] =
    ["runtime", "pods", "node", "pull", "cold", "log", "growth", "images", "requests", "restore"];

/// `make bench-vm` runs the first of these in the VM, and the second beside it.
const OTHER: [&str; 2] = ["systemd", "rollout"];

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let known = |part: &String| NATIVE.iter().chain(&OTHER).any(|name| name == part);
    let Some((dir, parts)) = args.split_first().filter(|(_, parts)| parts.iter().all(known)) else {
        eprintln!("usage: davit-bench DIRECTORY [PART]...\nparts: {NATIVE:?}, {OTHER:?}");
        return ExitCode::from(2);
    };
    if !isolation::is_inside() {
        let host = if parts == ["systemd"] { Host::Systemd } else { Host::Private };
        let status = isolation::command(host, &args).status().unwrap();
        return if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
    let report = davit_tests::block_on(measure(if parts.is_empty() { &NATIVE } else { &parts }));
    print!("{}", report.table());
    std::fs::create_dir_all(dir).unwrap();
    std::fs::write(format!("{dir}/figures.json"), format!("{:#}\n", report.json())).unwrap();
    std::fs::write(format!("{dir}/chart.svg"), chart::draw(&report)).unwrap();
    ExitCode::SUCCESS
}

async fn measure(parts: &[&str]) -> Report {
    let (mut report, registry) = (Report::default(), stack::prepare_node().await);
    for part in parts {
        eprintln!("measuring: {part}");
        match *part {
            "runtime" => runtimes::measure(&mut report),
            "pods" => pods::measure(&mut report).await,
            "systemd" => pods::measure_under_systemd(&mut report).await,
            "node" => full_node::measure(&mut report).await,
            "pull" => pulls::measure(&mut report, &registry).await,
            "cold" => cold::measure(&mut report, &registry).await,
            "log" => logs::measure(&mut report).await,
            "growth" => growth::measure(&mut report, &registry).await,
            "images" => growth::measure_images(&mut report, &registry).await,
            "requests" => requests::measure(&mut report).await,
            "restore" => restore::measure(&mut report, &registry).await,
            _ => rollout::measure(&mut report),
        }
    }
    report
}

async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let began = Instant::now();
    (work.await, began.elapsed())
}
