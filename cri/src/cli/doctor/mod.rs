//! `davit doctor`: one line for each check, and under each that fails, how to mend it.

mod criu;
mod host;
mod kubelet;
mod lazy;
mod leftovers;
mod migration;
mod plugins;
mod programs;
mod registry;
mod signatures;
mod trial;

use anyhow::{Result, ensure};
use davit_proto::admin::SettingsRequest;
use davit_proto::cri::StatusRequest;
use serde_json::{Value, json};

use super::args::{Doctor, Endpoint};
use super::daemon::Daemon;
use super::output::{self, explain, say};
use crate::config::flags::Settings;
use crate::config::{Config, Sources};

/// Where the packages put the files that a remedy may name.
const EXAMPLES: &str = "/usr/share/doc/davit/examples";

enum Finding {
    Fine(String),
    /// What is amiss, and how to mend it. Pods can run all the same.
    Warning(String, String),
    Failure(String, String),
    /// Why the check could not be made.
    Skipped(String),
}

fn warning(problem: impl Into<String>, remedy: impl Into<String>) -> Finding {
    Finding::Warning(problem.into(), remedy.into())
}

fn failure(problem: impl Into<String>, remedy: impl Into<String>) -> Finding {
    Finding::Failure(problem.into(), remedy.into())
}

#[derive(Default)]
struct Report {
    warnings: usize,
    failures: usize,
    /// The checks so far, if they are to be printed as JSON at the end.
    kept: Option<Vec<Value>>,
}

impl Report {
    fn add(&mut self, check: &str, finding: Finding) -> Result<()> {
        self.warnings += usize::from(matches!(finding, Finding::Warning(..)));
        self.failures += usize::from(matches!(finding, Finding::Failure(..)));
        let (mark, text, remedy) = match finding {
            Finding::Fine(text) => ("ok", text, None),
            Finding::Skipped(why) => ("skip", why, None),
            Finding::Warning(text, remedy) => ("warn", text, Some(remedy)),
            Finding::Failure(text, remedy) => ("FAIL", text, Some(remedy)),
        };
        if let Some(kept) = &mut self.kept {
            kept.push(
                json!({"check": check, "result": mark.to_lowercase(), "text": text, "fix": remedy}),
            );
            return Ok(());
        }
        say(&format!("{mark:4}  {check:9}  {text}"))?;
        remedy.map_or(Ok(()), |remedy| say(&format!("{:17}fix: {remedy}", "")))
    }

    /// Returns the exit code.
    fn finish(self) -> Result<u8> {
        let Self { warnings, failures, kept } = self;
        match kept {
            Some(checks) => output::json(
                &json!({"checks": checks, "failures": failures, "warnings": warnings}),
            )?,
            None => say("")
                .and_then(|()| say(&format!("Failures: {failures}. Warnings: {warnings}.")))?,
        }
        Ok(u8::from(failures > 0))
    }
}

pub async fn run(options: Doctor, endpoint: &Endpoint) -> Result<u8> {
    ensure!(rustix::process::geteuid().is_root(), "davit doctor must run as root; try sudo");
    let logins = registry::logins(&options)?;
    let mut report = Report { kept: options.json.then(Vec::new), ..Report::default() };
    let connection = endpoint.connect().await;
    let daemon = connection.as_ref().ok().cloned();
    report.add("daemon", check_daemon(connection, endpoint))?;
    let (config, finding) = match &daemon {
        Some(daemon) => settings_in_force(daemon).await?,
        None => settings_on_disk(&options),
    };
    report.add("settings", finding)?;

    report.add("kernel", host::kernel())?;
    host::newer_features().into_iter().try_for_each(|finding| report.add("kernel", finding))?;
    report.add("cgroups", host::cgroups(&config))?;
    report.add("overlay", host::overlay(&config.root))?;
    report.add("seccomp", host::seccomp())?;
    report.add("apparmor", host::apparmor())?;
    host::selinux(&config).map_or(Ok(()), |finding| report.add("selinux", finding))?;
    report.add("disk", host::disk(&config.root))?;
    report.add("disk", host::disk(&config.state))?;
    report.add("quotas", host::quotas(&config))?;
    let network = host::network(&config).await;
    let has_network = matches!(network, Finding::Fine(_));
    report.add("network", network)?;
    for finding in host::handlers(&config) {
        report.add("handler", finding)?;
    }
    report.add("kubelet", kubelet::check(&config))?;
    migration::check(&config).map_or(Ok(()), |finding| report.add("migration", finding))?;
    for finding in registry::files(&config) {
        report.add("registry", finding)?;
    }
    for finding in signatures::rules(&config) {
        report.add("policy", finding)?;
    }

    if let Some(daemon) = &daemon {
        report.add("runtime", readiness(daemon).await?)?;
        for finding in programs::find(daemon).await? {
            report.add("programs", finding)?;
        }
        for finding in leftovers::find(daemon).await? {
            report.add("leftovers", finding)?;
        }
        report.add("criu", criu::check(daemon).await)?;
        report.add("container", trial::run(daemon, has_network).await)?;
        // After the container, whose events show up a plugin that has frozen.
        for finding in plugins::find(daemon, &config).await {
            report.add("nri", finding)?;
        }
        let login = registry::check(daemon, logins, &mut report).await?;
        signatures::verdicts(daemon, &options, login.clone(), &mut report).await?;
        if config.lazy_pulls {
            report.add("lazy", lazy::check(daemon, login).await)?;
            lazy::credentials().into_iter().try_for_each(|finding| report.add("lazy", finding))?;
        }
    } else {
        report.add("programs", host::programs())?;
        for check in ["leftovers", "container"].into_iter().chain(options.image.map(|_| "image")) {
            report.add(check, Finding::Skipped("it needs the daemon".into()))?;
        }
    }
    report.finish()
}

fn check_daemon(connection: Result<Daemon>, endpoint: &Endpoint) -> Finding {
    const OURS: &str = env!("CARGO_PKG_VERSION");
    match connection.map(|daemon| daemon.version) {
        Ok(version) if version == OURS => {
            Finding::Fine(format!("davit {version} answers at {}", endpoint.path().display()))
        }
        Ok(version) => warning(
            format!("davit {version} is running, but this command is {OURS}"),
            "`systemctl restart davit`; pods keep running",
        ),
        Err(error) => failure(
            explain(error),
            "`systemctl start davit`, or `davit serve`; if it stops, `journalctl -u davit` says why",
        ),
    }
}

/// What the daemon tells the kubelet.
async fn readiness(daemon: &Daemon) -> Result<Finding> {
    let reply = daemon.runtime().status(StatusRequest::default()).await?.into_inner();
    let mut conditions = reply.status.unwrap_or_default().conditions.into_iter();
    Ok(match conditions.find(|one| one.r#type == "RuntimeReady" && !one.status) {
        None => Finding::Fine("the daemon reports itself ready".into()),
        Some(condition) => failure(
            format!("{}: {}", condition.reason, condition.message),
            "mend any failure above, and install all three programs of one release side by side",
        ),
    })
}

async fn settings_in_force(daemon: &Daemon) -> Result<(Config, Finding)> {
    let settings = daemon.admin().settings(SettingsRequest {}).await?.into_inner();
    let finding = if !settings.problem.is_empty() {
        failure(settings.problem, "mend the file, or the daemon will not start again")
    } else if !settings.outdated.is_empty() {
        warning(
            format!("changed in the files, but not in force: {}", settings.outdated.join(", ")),
            "`systemctl restart davit`; pods keep running",
        )
    } else {
        Finding::Fine("the files are valid, and in force".into())
    };
    Ok((Config::parse(&settings.toml)?, finding))
}

fn settings_on_disk(options: &Doctor) -> (Config, Finding) {
    match Sources(Settings { config: options.config.clone(), ..Settings::default() }).read() {
        Ok(config) => (config, Finding::Fine("the files are valid".into())),
        Err(error) => {
            let remedy = "mend the file; the checks below go by the defaults";
            (Config::default(), failure(explain(error), remedy))
        }
    }
}
