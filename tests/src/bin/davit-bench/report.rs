//! The samples, and the table and JSON that are made of them.

use std::time::Duration;

use davit_tests::process::{on_path, shell};
use serde_json::{Value, json};

use crate::contender::{COLUMNS, Contender, has_erofs};

pub struct Row {
    pub figure: String,
    unit: &'static str,
    samples: [Vec<f64>; COLUMNS.len()],
}

#[derive(Default)]
pub struct Report {
    pub rows: Vec<Row>,
    /// Figures of davit alone, each with its unit.
    own: Vec<(String, f64, &'static str)>,
    notes: Vec<String>,
}

impl Row {
    /// The median of davit, and that of its best peer.
    pub fn medians(&self) -> Option<(f64, f64)> {
        let peers = self.samples[1..].iter().filter_map(|samples| percentile(samples, 50));
        percentile(&self.samples[0], 50).zip(peers.min_by(f64::total_cmp))
    }

    pub fn show(&self, value: f64) -> String {
        match self.unit {
            "ms" if value >= 1000.0 => format!("{:.2} s", value / 1000.0),
            "KiB" if value >= 1024.0 => format!("{:.1} MiB", value / 1024.0),
            unit if value >= 100.0 => format!("{value:.0} {unit}"),
            unit => format!("{value:.1} {unit}"),
        }
    }

    fn ratio(&self) -> Option<f64> {
        self.medians().map(|(ours, best)| ours / best)
    }

    fn cell(&self, samples: &[f64]) -> String {
        let tail = tail(samples).map(|tail| format!(" (p99 {tail:.1})")).unwrap_or_default();
        percentile(samples, 50).map_or("not measured".into(), |median| self.show(median) + &tail)
    }
}

impl Report {
    pub fn add(&mut self, figure: &str, unit: &'static str, contender: Contender, sample: f64) {
        let index = self.rows.iter().position(|row| row.figure == figure).unwrap_or_else(|| {
            self.rows.push(Row { figure: figure.into(), unit, samples: Default::default() });
            self.rows.len() - 1
        });
        let column = COLUMNS.iter().position(|(whose, _)| *whose == contender).unwrap();
        self.rows[index].samples[column].push(sample);
    }

    pub fn add_time(&mut self, figure: &str, contender: Contender, time: Duration) {
        self.add(figure, "ms", contender, time.as_secs_f64() * 1000.0);
    }

    pub fn add_own(&mut self, figure: impl Into<String>, value: f64, unit: &'static str) {
        self.own.push((figure.into(), value, unit));
    }

    pub fn note(&mut self, text: String) {
        self.notes.push(text);
    }

    pub fn table(&self) -> String {
        let mut lines = Vec::new();
        if !self.rows.is_empty() {
            let headings = COLUMNS.map(|(_, heading)| heading).join(" | ");
            lines.push(format!("| Figure | {headings} | davit ÷ best peer |"));
            lines.push("|---".repeat(COLUMNS.len() + 2) + "|");
        }
        for row in &self.rows {
            let cells = row.samples.each_ref().map(|samples| row.cell(samples)).join(" | ");
            let ratio = row.ratio().map_or("not measured".into(), |ratio| format!("{ratio:.2}"));
            lines.push(format!("| {} | {cells} | {ratio} |", row.figure));
        }
        if !self.own.is_empty() {
            lines.push("\n| Figure | davit |\n|---|---|".into());
        }
        lines.extend(
            self.own
                .iter()
                .map(|(figure, value, unit)| format!("| {figure} | {value:.2} {unit} |")),
        );
        lines.push(String::new());
        lines.extend(self.notes.iter().cloned().chain(setting()));
        lines.join("\n") + "\n"
    }

    pub fn json(&self) -> Value {
        let row = |row: &Row| {
            let mut object = json!({"figure": row.figure, "unit": row.unit, "ratio": row.ratio()});
            for ((contender, _), samples) in COLUMNS.iter().zip(&row.samples) {
                let summary = |median| json!({"median": median, "p99": tail(samples), "samples": samples.len()});
                object[contender.name()] = json!(percentile(samples, 50).map(summary));
            }
            object
        };
        let own = self
            .own
            .iter()
            .map(|(figure, value, unit)| json!({"figure": figure, "value": value, "unit": unit}));
        json!({
            "setting": setting(),
            "notes": self.notes,
            "compared": self.rows.iter().map(row).collect::<Vec<_>>(),
            "davit": own.collect::<Vec<_>>(),
        })
    }
}

/// The machine, and each peer's version.
fn setting() -> Vec<String> {
    let machine = format!("Linux {}, {} cores", shell("uname -r").trim(), shell("nproc").trim());
    let peers = ["runc", "crun", "containerd", "crio", "conmon"].map(|peer| match on_path(peer) {
        Some(_) => {
            shell(&format!("{peer} --version")).lines().next().unwrap_or_default().trim().into()
        }
        None => format!("{peer} is not on PATH"),
    });
    let tuning = format!(
        "Tuned containerd has EROFS: {}; igzip: {}",
        has_erofs(),
        on_path("igzip").is_some()
    );
    [machine].into_iter().chain(peers).chain([tuning]).collect()
}

/// The 99th percentile, if there are enough samples for one.
fn tail(samples: &[f64]) -> Option<f64> {
    percentile(samples, 99).filter(|_| samples.len() >= 100)
}

pub fn percentile(samples: &[f64], percent: usize) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ratio_is_to_the_best_peer_that_was_measured_and_absent_without_one() {
        let mut report = Report::default();
        [1.0, 2.0, 90.0].iter().for_each(|time| report.add("a", "ms", Contender::Davit, *time));
        report.add("a", "ms", Contender::Runc, 20.0);
        report.add("a", "ms", Contender::CriO, 8.0);
        report.add("b", "ms", Contender::Davit, 1.0);
        let table = report.table();
        assert!(
            table
                .contains("| a | 2.0 ms | 20.0 ms | not measured | not measured | 8.0 ms | 0.25 |"),
            "{table}"
        );
        assert!(table.contains(&format!("| b | 1.0 ms |{}\n", " not measured |".repeat(5))));
        assert_eq!(report.json()["compared"][1]["ratio"], Value::Null);
    }
}
