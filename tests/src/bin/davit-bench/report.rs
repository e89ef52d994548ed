//! The samples, and the table that is made of them.

use std::time::Duration;

use davit_tests::process::{on_path, shell};

/// The columns. A peer is the runtime alone in the first rows, and under containerd in the others.
pub const CONTENDERS: [&str; 3] = ["davit", "runc", "crun"];

struct Row {
    figure: &'static str,
    unit: &'static str,
    samples: [Vec<f64>; 3],
}

#[derive(Default)]
pub struct Report(Vec<Row>);

impl Report {
    pub fn add(&mut self, figure: &'static str, unit: &'static str, contender: &str, sample: f64) {
        let index = self.0.iter().position(|row| row.figure == figure).unwrap_or_else(|| {
            self.0.push(Row { figure, unit, samples: Default::default() });
            self.0.len() - 1
        });
        self.0[index].samples[CONTENDERS.iter().position(|name| *name == contender).unwrap()]
            .push(sample);
    }

    pub fn add_time(&mut self, figure: &'static str, contender: &str, time: Duration) {
        self.add(figure, "ms", contender, time.as_secs_f64() * 1000.0);
    }

    /// Medians, with the 99th percentile where there are enough samples for one.
    pub fn print(&self) {
        println!(
            "| Figure | davit | With runc | With crun | davit ÷ best peer |\n|---|---|---|---|---|"
        );
        for Row { figure, unit, samples } in &self.0 {
            let cell = |samples: &Vec<f64>| match (percentile(samples, 50), percentile(samples, 99))
            {
                (Some(median), Some(tail)) if samples.len() >= 100 => {
                    format!("{median:.1} {unit} (p99 {tail:.1})")
                }
                (Some(median), _) => format!("{median:.1} {unit}"),
                _ => "not measured".into(),
            };
            let best = samples[1..]
                .iter()
                .filter_map(|samples| percentile(samples, 50))
                .min_by(f64::total_cmp);
            let ratio = percentile(&samples[0], 50)
                .zip(best)
                .map_or("not measured".into(), |(ours, best)| format!("{:.2}", ours / best));
            println!("| {figure} | {} | {ratio} |", samples.each_ref().map(cell).join(" | "));
        }
        println!("\nLinux {}, {} cores", shell("uname -r").trim(), shell("nproc").trim());
        for peer in ["runc", "crun", "containerd"] {
            let version = on_path(peer)
                .map_or(format!("{peer} is not on PATH"), |_| shell(&format!("{peer} --version")));
            println!("{}", version.lines().next().unwrap_or_default());
        }
    }
}

fn percentile(samples: &[f64], percent: usize) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?).copied()
}
