//! The command line's grammar and help.
//!
//! `packaging/manuals` compiles this file too, for the man pages and the shell completions, so it
//! uses nothing but clap and the daemon's flags.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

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
    /// Check that this node can run pods, and say how to mend what it cannot
    #[command(after_help = "\
        The exit code is 1 if a check failed. A warning does not change it.\n\n\
        Examples:\n  davit doctor\n  davit doctor --auth-file /var/lib/kubelet/config.json registry.example/app:1")]
    Doctor(Doctor),
    /// Show where a pod's start spent its time, or where it is stuck
    #[command(after_help = "Example:\n  davit trace kube-system/coredns-7c65d6cfc9-x2l4q")]
    Trace {
        /// Its NAME, NAMESPACE/NAME, or id or the start of one
        pod: String,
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
    /// List and remove pods
    #[command(subcommand, after_help = "Example:\n  davit pod ls")]
    Pod(PodCommand),
    /// Show and check the settings
    #[command(subcommand, after_help = "Example:\n  davit config show")]
    Config(ConfigCommand),
}

#[derive(Args, Default)]
pub struct Run {
    /// Pass standard input on
    #[arg(long, short)]
    pub interactive: bool,
    /// Give the container a terminal
    #[arg(long, short)]
    pub tty: bool,
    /// Set a variable; a bare KEY takes its value from here
    #[arg(long, short, value_name = "KEY[=VALUE]")]
    pub env: Vec<std::ffi::OsString>,
    /// Mount a file or directory of the host
    #[arg(long, short, value_name = "HOST:CONTAINER[:ro]")]
    pub volume: Vec<String>,
    /// Forward a port of the host, or a range such as 80-89
    #[arg(long, short, value_name = "[IP:]HOST:CONTAINER[/PROTOCOL]")]
    pub publish: Vec<String>,
    /// The node's CNI network, or the host's own
    #[arg(long, alias = "net", value_enum, default_value_t)]
    pub network: Network,
    /// The pod's name [default: a random one]
    #[arg(long)]
    pub name: Option<String>,
    /// The working directory
    #[arg(long, short, value_name = "DIR")]
    pub workdir: Option<String>,
    /// Who runs the command
    #[arg(long, short, value_name = "USER[:GID]")]
    pub user: Option<String>,
    /// Run this in place of the image's entrypoint and command
    #[arg(long, value_name = "PROGRAM")]
    pub entrypoint: Option<String>,
    /// When to pull the image
    #[arg(long, value_name = "WHEN", value_enum, default_value_t)]
    pub pull: Pull,
    /// After Ctrl-C, how long the container has between its stop signal and SIGKILL
    #[arg(long, value_name = "SECONDS", default_value_t = 2)]
    pub stop_timeout: u32,
    /// Taken for Docker's sake: the pod is always removed
    #[arg(long, hide = true)]
    pub rm: bool,
    /// The image, and then a command in place of its own
    #[arg(required = true, trailing_var_arg = true, num_args = 1.., value_names = ["IMAGE", "COMMAND"])]
    pub words: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Network {
    #[default]
    #[value(aliases = ["bridge", "default"])]
    Cni,
    Host,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Pull {
    #[default]
    Missing,
    Always,
    Never,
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
}

#[derive(Args)]
pub struct RegistryLogin {
    /// Log in as this user, with the password on standard input
    #[arg(long, short)]
    pub username: Option<String>,
    /// Take logins from this Docker config.json, or pull secret's content
    #[arg(long, alias = "authfile", value_name = "FILE", conflicts_with = "username")]
    pub auth_file: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Pull images from their registries
    #[command(
        after_help = "Example:\n  davit image pull --username ci registry.example/app:1 <password.txt"
    )]
    Pull {
        /// Their names, each with a tag or a digest
        #[arg(required = true)]
        images: Vec<String>,
        #[command(flatten)]
        login: RegistryLogin,
    },
    /// Send an image to a registry
    #[command(after_help = "Example:\n  davit image push busybox registry.example/tools/busybox:1")]
    Push {
        /// One of its names, or its id
        image: String,
        /// Its name in the registry [default: IMAGE]
        destination: Option<String>,
        #[command(flatten)]
        login: RegistryLogin,
    },
    /// Load images from `docker save` archives, OCI archives or OCI layouts
    #[command(after_help = "Example:\n  docker save app:1 | davit image load")]
    Load {
        /// The archives or directories, which may be compressed; - for standard input
        #[arg(default_value = "-")]
        paths: Vec<PathBuf>,
        /// Keep the kubelet from collecting these images
        #[arg(long)]
        pin: bool,
    },
    /// Write images as an OCI archive, which Docker can load too
    #[command(after_help = "Example:\n  davit image save -o app.tar registry.example/app:1")]
    Save {
        /// Their names or ids
        #[arg(required = true)]
        images: Vec<String>,
        /// The file to write; - for standard output
        #[arg(long, short, value_name = "FILE", default_value = "-")]
        output: PathBuf,
    },
    /// Print images' names, manifests and configurations as JSON
    #[command(after_help = "Example:\n  davit image inspect busybox")]
    Inspect {
        /// Their names or ids
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// List images
    #[command(visible_alias = "list", after_help = "Example:\n  davit image ls")]
    Ls {
        /// Print only their ids
        #[arg(long, short)]
        quiet: bool,
    },
    /// Give an image another name
    #[command(after_help = "Example:\n  davit image tag 3f57d9401f8d registry.example/app:1")]
    Tag {
        /// One of its names, or its id
        image: String,
        /// The new name
        name: String,
    },
    /// Take names from images, and keep the images
    #[command(after_help = "Example:\n  davit image untag registry.example/app:old")]
    Untag {
        /// Tags or repo digests
        #[arg(required = true)]
        names: Vec<String>,
    },
    /// Remove the images that have no tag, are not pinned, and that no container uses
    #[command(after_help = "Example:\n  davit image prune --all --dry-run")]
    Prune {
        /// Also those that have a tag
        #[arg(long, short)]
        all: bool,
        /// Only list them
        #[arg(long, short = 'n')]
        dry_run: bool,
    },
    /// Remove images, each with all its names. Containers that use one keep running
    #[command(after_help = "Example:\n  davit image rm busybox")]
    Rm {
        /// Their names or ids
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// Check that images' files are as they were unpacked. Pulling again repairs what this finds
    #[command(after_help = "Example:\n  davit image verify")]
    Verify {
        /// All, if none is named
        images: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum PodCommand {
    /// List pods
    #[command(visible_alias = "list", after_help = "Example:\n  davit pod ls")]
    Ls {
        /// Print only their ids
        #[arg(long, short)]
        quiet: bool,
    },
    /// Kill and remove pods, with their containers. A kubelet makes again those that it wants
    #[command(after_help = "Example:\n  davit pod rm --force 3f57d9401f8d")]
    Rm {
        /// Go on although the network cannot be torn down, and say what is left
        #[arg(long, short)]
        force: bool,
        /// Each a NAME, NAMESPACE/NAME, or id or the start of one
        #[arg(required = true)]
        pods: Vec<String>,
    },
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
