//! The commands of `davit pod`.

use std::path::PathBuf;

use clap::{Args, Subcommand, value_parser};

use super::Form;

#[derive(Subcommand)]
pub enum PodCommand {
    /// List pods
    #[command(visible_alias = "list", after_help = "Example:\n  davit pod ls")]
    Ls {
        #[command(flatten)]
        form: Form,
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
    /// Save a pod's processes and files in a directory. The pod goes on running
    #[command(after_help = "Example:\n  davit pod checkpoint web /var/backups/web")]
    Checkpoint {
        /// A NAME, NAMESPACE/NAME, or id or the start of one
        pod: String,
        /// A directory that is empty, or that does not exist yet
        dir: PathBuf,
        /// Give up after this long
        #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
        timeout: u32,
    },
    /// Start a new pod from a checkpoint, and print its id
    #[command(after_help = "\
        The pod gets what one of `davit run -d` does. If the checkpoint asks for more, the error\n\
        lists the --allow flags that grant it.\n\n\
        Examples:\n  davit pod restore --name web-2 /var/backups/web\n  \
        davit pod restore -p 8080:80 -v ./site:/srv:ro --allow capability=NET_ADMIN /var/backups/web")]
    Restore(Restore),
}

#[derive(Args)]
pub struct Restore {
    /// The directory that `davit pod checkpoint` wrote
    pub dir: PathBuf,
    /// The new pod's name [default: a random one]
    #[arg(long)]
    pub name: Option<String>,
    /// The new pod's hostname [default: a random one]
    #[arg(long, value_name = "NAME")]
    pub hostname: Option<String>,
    /// Forward a port of the host, or a range such as 80-89
    #[arg(long, short, value_name = "[IP:]HOST:CONTAINER[/PROTOCOL]")]
    pub publish: Vec<String>,
    /// Say what to mount where the saved pod had a volume
    #[arg(long, short, value_name = "HOST:CONTAINER[:ro]")]
    pub volume: Vec<String>,
    /// Grant something that the checkpoint asks for, such as privileged
    #[arg(long, value_name = "WHAT")]
    pub allow: Vec<String>,
    /// The handler, which must run davit-runtime [default: the node's]
    #[arg(long, value_name = "HANDLER")]
    pub runtime: Option<String>,
    /// Give up if the pod is not made after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
    pub timeout: u32,
}
