//! The checks that need no daemon: the kernel, the disks and the network's plugins.

use std::path::Path;

use davit_linux::selinux;
use davit_linux::spawn::find_program;

use super::{EXAMPLES, Finding, failure, warning};
use crate::cli::output::{explain, size};
use crate::config::{CgroupDriver, Config, HandlerSettings, OWN_HANDLER, locate_handler};
use crate::host::kernel::FEATURES;
use crate::host::selinux::Policy;
use crate::storage::Quotas;
use crate::{host, id, storage};

pub fn kernel() -> Finding {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|n| n.parse().ok());
    if numbers.take(2).collect::<Vec<u32>>() >= vec![6, 1] {
        Finding::Fine(format!("Linux {release}"))
    } else {
        failure(format!("Linux {release} is older than 6.1"), "install a newer kernel, and reboot")
    }
}

/// A node does well without these, so none is a warning.
pub fn newer_features() -> [Finding; FEATURES.len()] {
    FEATURES.map(|feature| match feature.probe() {
        Ok(()) => Finding::Fine(format!("it has {}", feature.name)),
        Err(error) => Finding::Skipped(format!(
            "it lacks {} (Linux {}), so {}: {}",
            feature.name,
            feature.since,
            feature.lack,
            explain(error)
        )),
    })
}

pub fn cgroups(config: &Config) -> Finding {
    const UNIFY: &str = "boot with systemd.unified_cgroup_hierarchy=1 and no cgroup_disable=; \
        inside a container, have these controllers delegated to it";
    let controllers = match host::controllers() {
        Ok(controllers) => controllers,
        Err(error) => return failure(explain(error), UNIFY),
    };
    let (missing, systemd) =
        (host::missing_controllers(&controllers), davit_linux::systemd::is_running());
    match config.cgroup_driver {
        CgroupDriver::Systemd if !systemd => failure(
            "the cgroup driver is systemd, but systemd is not running",
            "set cgroup_driver = \"cgroupfs\"",
        ),
        _ if !missing.is_empty() => warning(
            format!("cgroup v2 lacks {}, so pods with such limits are refused", missing.join(", ")),
            UNIFY,
        ),
        driver => {
            let driver = format!("{driver:?}").to_lowercase();
            Finding::Fine(format!("v2 with {}; the driver is {driver}", controllers.join(", ")))
        }
    }
}

pub fn overlay(root: &Path) -> Finding {
    let dir = id::random_hex().map(|hex| nearest_existing(root).join(format!(".doctor-{hex:.12}")));
    match dir.and_then(|dir| storage::try_overlay(&dir)) {
        Ok(()) => Finding::Fine(format!("it mounts and takes writes on {}", root.display())),
        Err(error) => failure(
            format!("on {}: {}", root.display(), explain(error)),
            "`modprobe overlay`, and put `root` on a writable ext4, xfs or btrfs; not NFS or an overlay",
        ),
    }
}

pub fn seccomp() -> Finding {
    if Path::new("/proc/sys/kernel/seccomp/actions_avail").exists() {
        Finding::Fine("the kernel has filters".into())
    } else {
        failure("the kernel has no seccomp filters", "use one built with CONFIG_SECCOMP_FILTER")
    }
}

pub fn apparmor() -> Finding {
    match (host::has_apparmor(), find_program("apparmor_parser")) {
        (false, _) => Finding::Fine("not enabled, so containers run without it".into()),
        (true, Some(parser)) => Finding::Fine(format!("enabled, with {}", parser.display())),
        (true, None) => failure(
            "AppArmor is enabled, but apparmor_parser is missing, so no container can start",
            "`apt-get install apparmor`",
        ),
    }
}

/// It says nothing where SELinux is off. This command has the daemon's label, if the policy gives one.
pub fn selinux(config: &Config) -> Option<Finding> {
    const REMEDY: &str =
        "do as this says, and restart davit; or set allow_unlabelled_containers = true";
    let mode = if selinux::enforces() { "enforcing" } else { "permissive" };
    selinux::is_enabled().then(|| match Policy::read() {
        _ if config.allow_unlabelled_containers => {
            Finding::Fine(format!("{mode}, but allow_unlabelled_containers leaves pods unconfined"))
        }
        Ok(Policy { name, .. }) => {
            Finding::Fine(format!("{mode}; pods are labelled under the policy {name:?}"))
        }
        Err(error) => {
            let finding = if selinux::enforces() { failure } else { warning };
            finding(format!("{mode}, and pods cannot be labelled: {}", explain(error)), REMEDY)
        }
    })
}

pub fn quotas(config: &Config) -> Finding {
    let quotas = Quotas::open(nearest_existing(&config.root));
    let measured = if quotas.is_ok() { "by their projects" } else { "by a walk" };
    match (quotas.and_then(|quotas| quotas.require_enforcement()), config.container_disk_limit) {
        (Ok(()), Some(limit)) => Finding::Fine(format!("each container may write {limit}")),
        (Ok(()), None) => {
            Finding::Fine("containers are measured by their projects, and can be capped".into())
        }
        (Err(why), None) => Finding::Fine(format!(
            "containers are measured {measured}, and cannot be capped: {}",
            explain(why)
        )),
        (Err(why), Some(_)) => failure(
            format!("container_disk_limit cannot be enforced: {}", explain(why)),
            "put `root` on a file system with project quotas, or remove the setting",
        ),
    }
}

pub fn disk(dir: &Path) -> Finding {
    const REMEDY: &str = "`davit df` shows who uses it, and `davit image rm` frees images";
    let disk = match rustix::fs::statvfs(nearest_existing(dir)) {
        Ok(disk) => disk,
        Err(error) => return failure(format!("{}: {error}", dir.display()), "check its disk"),
    };
    let (free, capacity) = (disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize);
    let space = format!("{} has {} free of {}", dir.display(), size(free), size(capacity));
    let inodes = format!("{} has {} inodes free of {}", dir.display(), disk.f_favail, disk.f_files);
    // Some file systems count no inodes. The shares are those at which a kubelet evicts pods.
    if free < 1 << 20 {
        failure(space, REMEDY)
    } else if disk.f_files > 0 && disk.f_favail < 100 {
        failure(inodes, REMEDY)
    } else if free < capacity / 100 * 15 {
        warning(format!("{space}, which is under 15%"), REMEDY)
    } else if disk.f_favail < disk.f_files / 20 {
        warning(format!("{inodes}, which is under 5%"), REMEDY)
    } else {
        Finding::Fine(space)
    }
}

pub async fn network(config: &Config) -> Finding {
    use davit_cni::Error;
    let cni = config.cni();
    let examine = async {
        let network = cni.network()?;
        let plugins = cni.examine(&network).await?;
        cni.status().await?;
        Ok(format!("{:?}, with {}", network.name(), plugins.join(", ")))
    };
    let error: Error = match examine.await {
        Ok(summary) => return Finding::Fine(summary),
        Err(error) => error,
    };
    let remedy = match &error {
        Error::NoConfig { dir } => format!(
            "install your cluster's network add-on; for one node, `install -D -t {} {EXAMPLES}/10-pods.conflist`",
            dir.display()
        ),
        Error::Config { .. } => "mend or remove that file: only the first by name is read".into(),
        Error::MissingPlugin { .. } => {
            "`apt-get install containernetworking-plugins`, or add its directory to cni_bin_dirs"
                .into()
        }
        Error::Plugin { verb: "VERSION", .. } => {
            "install a newer plugin, or give the network a cniVersion that it speaks".into()
        }
        _ => "see the log of the network's agent".into(),
    };
    failure(error.to_string(), remedy)
}

pub fn programs() -> Finding {
    match [host::shim_path(), host::runtime_path()] {
        [Ok(shim), Ok(runtime)] => {
            Finding::Fine(format!("{} and {}", shim.display(), runtime.display()))
        }
        [Err(error), _] | [_, Err(error)] => {
            failure(explain(error), "install all three programs in one directory")
        }
    }
}

fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|dir| dir.exists()).unwrap_or(path)
}

/// Those that the settings name, and whose programs are missing.
pub fn handlers(config: &Config) -> Vec<Finding> {
    let default = &config.default_handler;
    let mut all = config.handlers.clone();
    if default != OWN_HANDLER {
        all.entry(default.clone()).or_insert_with(|| HandlerSettings::of_program(default));
    }
    let missing = |(name, handler): (&String, &HandlerSettings)| {
        let problem = locate_handler(name, handler.foreign_program()?).err()?.to_string();
        let finding = if name == default { failure } else { warning };
        Some(finding(problem, "install it, which needs no restart; until then its pods fail"))
    };
    all.iter().filter_map(missing).collect()
}
