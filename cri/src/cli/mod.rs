//! The command line.

mod daemon;
mod image;
mod progress;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use crate::config::{CgroupDriver, Config};

/// A container runtime for Kubernetes.
#[derive(Parser)]
#[command(name = "davit", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the CRI to a kubelet or crictl
    #[command(after_help = "Example:\n  davit serve --cgroup-driver cgroupfs")]
    Serve(Settings),
    /// Pull, load, list, tag, remove and verify images
    #[command(after_help = "Example:\n  davit image load app.tar")]
    Image {
        #[command(flatten)]
        endpoint: daemon::Endpoint,
        #[command(subcommand)]
        command: image::Command,
    },
}

/// Flags that override the configuration file.
#[derive(Args)]
struct Settings {
    /// The configuration file [default: /etc/davit/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The socket, as a path or unix://PATH [default: /run/davit/davit.sock]
    #[arg(long, value_name = "PATH")]
    listen: Option<PathBuf>,
    /// Where images and records are kept across boots [default: /var/lib/davit]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Where what is gone at boot is kept [default: /run/davit]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// Where CNI network configurations are [default: /etc/cni/net.d]
    #[arg(long, value_name = "DIR")]
    cni_conf_dir: Option<PathBuf>,
    /// Where CNI plugins are; can be repeated [default: /opt/cni/bin, /usr/lib/cni]
    #[arg(long, value_name = "DIR")]
    cni_bin_dir: Vec<PathBuf>,
    /// Where HOST/hosts.toml files are; can be repeated [default: /etc/davit/certs.d, /etc/containerd/certs.d]
    #[arg(long, value_name = "DIR")]
    registry_config_dir: Vec<PathBuf>,
    /// Who makes cgroups [default: systemd where it is PID 1]
    #[arg(long, value_name = "DRIVER")]
    cgroup_driver: Option<CgroupDriver>,
}

impl Settings {
    fn resolve(self) -> Result<Config> {
        let file = Config::load(self.config.as_deref())?;
        let list = |flags: Vec<PathBuf>, file| if flags.is_empty() { file } else { flags };
        Config {
            listen: self.listen.unwrap_or(file.listen),
            root: self.root.unwrap_or(file.root),
            state: self.state.unwrap_or(file.state),
            cni_conf_dir: self.cni_conf_dir.unwrap_or(file.cni_conf_dir),
            cni_bin_dirs: list(self.cni_bin_dir, file.cni_bin_dirs),
            registry_config_dirs: list(self.registry_config_dir, file.registry_config_dirs),
            cgroup_driver: self.cgroup_driver.unwrap_or(file.cgroup_driver),
            ..file
        }
        .with_absolute_paths()
    }
}

pub fn run() -> Result<ExitCode> {
    match Cli::parse().command {
        Command::Serve(settings) => crate::serve::serve(settings.resolve()?)?,
        Command::Image { endpoint, command } => {
            ask(async { command.run(endpoint.connect().await?).await })?
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs a command that talks to the daemon.
fn ask<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let executor = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    executor.block_on(command).map_err(daemon::unwrap_status)
}
