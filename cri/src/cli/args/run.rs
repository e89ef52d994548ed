//! The flags of `davit run`.

use clap::{Args, ValueEnum};

#[derive(Args, Default)]
pub struct Run {
    /// Leave it running, and print the pod's id; `davit pod rm` removes it
    #[arg(long, short, conflicts_with = "rm")]
    pub detach: bool,
    /// Pass standard input on
    #[arg(long, short)]
    pub interactive: bool,
    /// Give the container a terminal
    #[arg(long, short)]
    pub tty: bool,
    /// Set a variable; a bare KEY takes its value from here
    #[arg(long, short, value_name = "KEY[=VALUE]")]
    pub env: Vec<std::ffi::OsString>,
    /// Set the variables of a file, which has KEY=VALUE on each line
    #[arg(long, value_name = "FILE")]
    pub env_file: Vec<std::path::PathBuf>,
    /// Mount a file or directory of the host
    #[arg(long, short, value_name = "HOST:CONTAINER[:ro,Z]")]
    pub volume: Vec<String>,
    /// Mount a directory in memory, with options such as size=64m,exec
    #[arg(long, value_name = "PATH[:OPTIONS]")]
    pub tmpfs: Vec<String>,
    /// Make the root read-only
    #[arg(long)]
    pub read_only: bool,
    /// Add a device of the host, or one of CDI's such as nvidia.com/gpu=all
    #[arg(long, value_name = "HOST[:CONTAINER][:rwm]|NAME")]
    pub device: Vec<String>,
    /// Forward a port of the host, or a range such as 80-89
    #[arg(long, short, value_name = "[IP:]HOST:CONTAINER[/PROTOCOL]")]
    pub publish: Vec<String>,
    /// The node's CNI network, or the host's own
    #[arg(long, alias = "net", value_enum, default_value_t)]
    pub network: Network,
    /// The pod's name [default: a random one]
    #[arg(long)]
    pub name: Option<String>,
    /// The container's hostname [default: a random one]
    #[arg(long, value_name = "NAME")]
    pub hostname: Option<String>,
    /// The working directory
    #[arg(long, short, value_name = "DIR")]
    pub workdir: Option<String>,
    /// Who runs the command
    #[arg(long, short, value_name = "USER[:GROUP]")]
    pub user: Option<String>,
    /// Give it every capability and device, and no seccomp or AppArmor profile
    #[arg(long)]
    pub privileged: bool,
    /// Add a capability, such as NET_ADMIN, or ALL
    #[arg(long, value_name = "NAME")]
    pub cap_add: Vec<String>,
    /// Drop a capability, or ALL
    #[arg(long, value_name = "NAME")]
    pub cap_drop: Vec<String>,
    /// Limit its memory, as in 512m or 2g
    #[arg(long, short, value_name = "SIZE")]
    pub memory: Option<String>,
    /// Limit it to the time of so many CPUs, as in 0.5
    #[arg(long, value_name = "NUMBER")]
    pub cpus: Option<String>,
    /// The handler, as a RuntimeClass would name it [default: the node's]
    #[arg(long, value_name = "HANDLER")]
    pub runtime: Option<String>,
    /// Run this in place of the image's entrypoint and command
    #[arg(long, value_name = "PROGRAM")]
    pub entrypoint: Option<String>,
    /// When to pull the image
    #[arg(long, value_name = "WHEN", value_enum, default_value_t)]
    pub pull: Pull,
    /// After Ctrl-C, how long the container has between its stop signal and SIGKILL
    #[arg(long, value_name = "SECONDS", default_value_t = 2)]
    pub stop_timeout: u32,
    /// Taken for Docker's sake: without -d, the pod is always removed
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
