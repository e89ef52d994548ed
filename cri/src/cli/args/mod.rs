//! The command line's grammar and help.
//!
//! `packaging/manuals` compiles this module too, for the man pages and the shell completions, so it
//! uses nothing but clap and the daemon's flags.

mod containers;
mod image;
mod migrate;
mod pod;
mod run;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

pub use self::containers::*;
pub use self::image::*;
pub use self::migrate::*;
pub use self::pod::*;
pub use self::run::*;
use crate::config::flags::{DEFAULT_SOCKET, Settings};

/// A container runtime for Kubernetes
#[derive(Parser)]
#[command(name = "davit", version, after_help = "Example:\n  davit run -it busybox")]
pub struct Cli {
    #[command(flatten)]
    pub endpoint: Endpoint,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
pub struct Endpoint {
    /// The socket of the daemon to ask
    #[arg(long, global = true, display_order = 100, value_name = "PATH", env = "CONTAINER_RUNTIME_ENDPOINT", hide_env_values = true, default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve the CRI to a kubelet or crictl
    #[command(after_help = "Example:\n  davit serve --cgroup-driver cgroupfs")]
    Serve(Settings),
    #[command(flatten)]
    Operate(Operation),
    /// Serve one image that is still arriving. Only the daemon starts this.
    #[command(hide = true)]
    Helper { role: HelperRole, dir: PathBuf },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum HelperRole {
    Gate,
    Fetcher,
}

#[derive(Subcommand)]
pub enum Operation {
    /// Run a container in a pod of its own, and remove both when it exits
    #[command(after_help = "\
        The exit code is the container's, or 125 if davit failed, 126 if the command cannot be run\n\
        and 127 if it was not found.\n\n\
        Examples:\n  davit run -it busybox\n  davit run -p 8080:80 -v ./site:/usr/share/nginx/html:ro nginx")]
    Run(Run),
    /// List containers, or say whose a process is
    #[command(after_help = "Examples:\n  davit ps --all\n  davit ps --pid 4711")]
    Ps(Ps),
    /// Print a container's output
    #[command(
        after_help = "Examples:\n  davit logs -f --tail 20 web\n  davit logs --previous shop/web/app"
    )]
    Logs(Logs),
    /// Run a command in a container
    #[command(after_help = "\
        The exit code is the command's, or 125 if davit failed, 126 if the command cannot be run\n\
        and 127 if it was not found.\n\n\
        Examples:\n  davit exec -it web sh\n  davit exec -n shop web -c app -- ls -l /data")]
    Exec(Exec),
    /// Copy files out of a container, even one that has exited, or into one that runs
    #[command(
        after_help = "Examples:\n  davit cp web:/tmp/core .\n  davit cp ./site/. shop/web/app:/srv"
    )]
    Cp(Cp),
    /// Print all that is known of pods and containers, as JSON
    #[command(after_help = "Example:\n  davit inspect web/app")]
    Inspect(Inspect),
    /// Watch what containers use, and with a name their processes too
    #[command(after_help = "Examples:\n  davit top --sort memory\n  davit top web")]
    Top(Top),
    /// Open a shell from a tools image beside a container, even one that has exited
    #[command(after_help = "\
        The container's files are in /target. The exit code is the shell's, or 125 if davit failed.\n\n\
        Examples:\n  davit debug web\n  davit debug --previous --image alpine web -- ls -l /target/tmp")]
    Debug(Debug),
    /// Check that this node can run pods, and say how to mend what it cannot
    #[command(after_help = "\
        The exit code is 1 if a check failed. A warning does not change it.\n\n\
        Examples:\n  davit doctor\n  davit doctor --auth-file /var/lib/kubelet/config.json registry.example/app:1")]
    Doctor(Doctor),
    /// Show what a move from containerd takes, and with --apply make it
    #[command(after_help = "Examples:\n  davit migrate\n  davit migrate --apply")]
    Migrate(Migrate),
    /// Show where a pod's start spent its time, or where it is stuck
    #[command(after_help = "Example:\n  davit trace kube-system/coredns-7c65d6cfc9-x2l4q")]
    Trace {
        #[command(flatten)]
        name: Name,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show which images and pods use the disk
    #[command(after_help = "Example:\n  davit df")]
    Df {
        /// Print JSON, with sizes in bytes
        #[arg(long)]
        json: bool,
    },
    /// Pull, push, load, save, list, name, remove and verify images
    #[command(subcommand, after_help = "Example:\n  davit image load app.tar")]
    Image(ImageCommand),
    /// List, remove, checkpoint and restore pods
    #[command(subcommand, after_help = "Example:\n  davit pod ls")]
    Pod(PodCommand),
    /// Show and check the settings
    #[command(subcommand, after_help = "Example:\n  davit config show")]
    Config(ConfigCommand),
    /// Print the script with which a shell completes these commands
    #[command(after_help = "Example:\n  source <(davit completion bash)")]
    Completion { shell: Shell },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Shell {
    Bash,
    Fish,
    Zsh,
}

#[derive(Args)]
pub struct Doctor {
    /// Also ask each mirror for this image
    pub image: Option<String>,
    /// Try this login, with the password on standard input
    #[arg(long, short, requires = "image")]
    pub username: Option<String>,
    /// Try the logins that this file has for the image: a Docker config.json, or a pull secret's content
    #[arg(long, value_name = "FILE", requires = "image")]
    pub auth_file: Option<PathBuf>,
    /// Judge the image by this Kubernetes namespace's signature policy
    #[arg(long, short, requires = "image")]
    pub namespace: Option<String>,
    /// The configuration file to go by if no daemon answers
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Print JSON, once all is checked
    #[arg(long)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Print the settings in force. Given flags, print what `davit serve` would make of them
    #[command(after_help = "Example:\n  davit config show")]
    Show(Settings),
    /// Read the files as `davit serve` would, and exit with 1 if they hold a mistake
    #[command(after_help = "Example:\n  davit config check --config new.toml")]
    Check(Settings),
}
