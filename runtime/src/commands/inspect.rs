//! `state`, `list` and `ps`.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use davit_linux::accounts;
use davit_linux::error::found;
use davit_rootdir::RootDir;

use super::print;
use crate::cli::Global;
use crate::log;
use crate::state::{Container, State};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Table,
    Json,
    /// Ids alone.
    Quiet,
}

pub fn state(container: &Container) -> Result<()> {
    print(serde_json::to_string_pretty(&container.state(container.status()?))?)
}

pub fn list(global: &Global, format: Format) -> Result<()> {
    let entries = found(std::fs::read_dir(&global.root))
        .with_context(|| format!("list {}", global.root.display()))?;
    let mut containers: Vec<Container> = Vec::new();
    for entry in entries.into_iter().flatten() {
        let Ok(id) = entry?.file_name().to_string_lossy().parse() else { continue };
        match Container::find(&global.root, &id) {
            Ok(Some(container)) => {
                let place = containers.partition_point(|other| other.dir < container.dir);
                containers.insert(place, container);
            }
            Ok(None) => {}
            Err(error) => log::warn(davit_linux::error::describe(&error)),
        }
    }
    let states = containers.iter().map(|c| Ok(State { owner: owner(c), ..c.state(c.status()?) }));
    let states: Vec<_> = states.collect::<Result<_>>()?;
    match format {
        Format::Quiet => states.iter().try_for_each(|state| print(state.id)),
        // runc prints null for no containers, and scripts compare with that.
        Format::Json => print(serde_json::to_string(&Some(&states).filter(|all| !all.is_empty()))?),
        Format::Table => {
            let row = |s: &State<'_>| {
                [
                    s.id.into(),
                    s.pid.to_string(),
                    s.status.to_string(),
                    s.bundle.display().to_string(),
                    s.created.clone(),
                    s.owner.clone(),
                ]
            };
            let header = ["ID", "PID", "STATUS", "BUNDLE", "CREATED", "OWNER"].map(String::from);
            print_table(&[header].into_iter().chain(states.iter().map(row)).collect::<Vec<_>>())
        }
    }
}

fn owner(container: &Container) -> String {
    let uid = container.dir.metadata().map_or(0, |metadata| metadata.uid());
    let user = RootDir::open("/")
        .ok()
        .and_then(|root| accounts::find_user(&root, |user| user.uid == uid).ok()?);
    user.map_or_else(|| format!("#{uid}"), |user| user.name)
}

fn print_table(rows: &[[String; 6]]) -> Result<()> {
    let width = |column: usize| rows.iter().map(|row| row[column].len() + 3).fold(12, usize::max);
    let widths: [usize; 6] = std::array::from_fn(width);
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
        print(cells.collect::<String>().trim_end())
    })
}

/// Lists the container's pids, or shows the lines of the host's `ps` that are about them.
pub fn ps(container: &Container, format: Format, ps_args: &[String]) -> Result<()> {
    let pids = container.cgroup().map_or(Ok(Vec::new()), |cgroup| cgroup.pids())?;
    if format == Format::Json {
        return print(serde_json::to_string(&pids)?);
    }
    let mut ps = std::process::Command::new("ps");
    let output = if ps_args.is_empty() { ps.arg("-ef") } else { ps.args(ps_args) }
        .output()
        .context("run ps")?;
    ensure!(
        output.status.success(),
        "ps failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    let text = String::from_utf8_lossy(&output.stdout);
    let mut lines = text.lines();
    let header = lines.next().unwrap_or_default();
    let column = header
        .split_whitespace()
        .position(|name| name == "PID")
        .context("ps printed no PID column")?;
    let pid = |line: &str| line.split_whitespace().nth(column)?.parse().ok();
    print(header)?;
    lines.filter(|line| pid(line).is_some_and(|pid| pids.contains(&pid))).try_for_each(print)
}
