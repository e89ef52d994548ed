//! The flags of `davit serve`. `packaging/manuals` compiles this file too, so it uses only clap.

use std::path::PathBuf;

use clap::{Args, ValueHint};

pub const DEFAULT_SOCKET: &str = "/run/davit/davit.sock";

/// Flags that override the configuration file.
#[derive(Args, Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// The configuration file, whose drop-ins are in NAME.d beside it [default: /etc/davit/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The socket, as a path or unix://PATH [default: /run/davit/davit.sock]
    #[arg(long, value_name = "PATH", value_hint = ValueHint::FilePath)]
    pub listen: Option<String>,
    /// Where images and records are kept across boots [default: /var/lib/davit]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub root: Option<String>,
    /// Where what is gone at boot is kept [default: /run/davit]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub state: Option<String>,
    /// Where CNI network configurations are [default: /etc/cni/net.d]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub cni_conf_dir: Option<String>,
    /// Where CNI plugins are; can be repeated [default: /opt/cni/bin, /usr/lib/cni]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub cni_bin_dir: Vec<String>,
    /// Where HOST/hosts.toml files are; can be repeated [default: /etc/davit/certs.d, /etc/containerd/certs.d, /etc/docker/certs.d]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub registry_config_dir: Vec<String>,
    /// Who makes cgroups [default: systemd where it is PID 1]
    #[arg(long, value_name = "DRIVER", value_parser = ["systemd", "cgroupfs"])]
    pub cgroup_driver: Option<String>,
    /// Serve Prometheus metrics here [default: nowhere]
    #[arg(long, value_name = "IP:PORT")]
    pub metrics_address: Option<String>,
    /// How much to log [default: info]
    #[arg(long, value_name = "LEVEL", value_parser = ["error", "warn", "info", "debug"])]
    pub log_level: Option<String>,
    /// How to log [default: text]
    #[arg(long, value_name = "FORMAT", value_parser = ["text", "json"])]
    pub log_format: Option<String>,
}
