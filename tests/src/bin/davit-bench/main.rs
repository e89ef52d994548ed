//! `make bench`: davit and its peers in turn, on one node and on equal terms. Peers come from
//! PATH, and one that is not there is shown as not measured.

mod pods;
mod report;
mod runtimes;
mod stack;

use std::process::ExitCode;

use davit_tests::isolation::{self, Host};

fn main() -> ExitCode {
    if !isolation::is_inside() {
        let status =
            isolation::command(Host::Private, std::env::args_os().skip(1)).status().unwrap();
        return if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let wants = |part: &str| wanted.is_empty() || wanted.iter().any(|word| word == part);
    let mut report = report::Report::default();
    if wants("runtime") {
        runtimes::measure(&mut report);
    }
    if wants("pods") {
        davit_tests::block_on(pods::measure(&mut report));
    }
    report.print();
    ExitCode::SUCCESS
}
