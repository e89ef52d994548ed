//! The stacks that are compared, and how each is configured. All keep their defaults, but for
//! their paths and what a node without the cpu controller needs.

use std::path::{Path, PathBuf};
use std::process::Command;

use davit_tests::isolation::scratch;
use davit_tests::process::{on_path, shell};
use davit_tests::registry::{ADDRESS, Registry};
use davit_tests::{node, nri};

use crate::link::LINKS;
use crate::stack::PAUSE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    Davit,
    /// The runtime alone in the first rows, and under containerd in the others.
    Runc,
    /// Likewise.
    Crun,
    /// containerd with crun, and with all that makes its pulls faster.
    Tuned,
    /// With crun.
    CriO,
    /// davit with `lazy_pulls`. It has rows of its own, and no column.
    Lazy,
}

use Contender::{CriO, Crun, Davit, Lazy, Runc, Tuned};

/// The columns of the table, with their headings.
pub const COLUMNS: [(Contender, &str); 5] = [
    (Davit, "davit"),
    (Runc, "containerd, runc"),
    (Crun, "containerd, crun"),
    (Tuned, "containerd, tuned"),
    (CriO, "CRI-O"),
];

/// Those that differ in how they run pods.
pub const RUNNERS: [Contender; 4] = [Davit, Runc, Crun, CriO];

/// Those that differ in how they pull.
pub const PULLERS: [Contender; 4] = [Davit, Crun, Tuned, CriO];

/// Sends the name of each link to its proxy, and any other registry's name to ours.
pub fn route_registries() {
    let (certs, mut entries) = (scratch().join("certs.d"), String::new());
    Registry::mirror_everything(&certs);
    let links = LINKS.iter().map(|link| (link.registry, link.address));
    for (name, address) in links.chain([("docker.io", ADDRESS), ("registry.test", ADDRESS)]) {
        std::fs::create_dir(certs.join(name)).unwrap();
        let hosts = format!("server = \"http://{address}\"\n");
        std::fs::write(certs.join(name).join("hosts.toml"), hosts).unwrap();
        entries +=
            &format!("[[registry]]\nprefix = {name:?}\nlocation = {address:?}\ninsecure = true\n");
    }
    std::fs::write(scratch().join("registries.conf"), entries).unwrap();
}

impl Contender {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn socket(self) -> PathBuf {
        match self {
            Davit | Lazy => node::SOCKET.into(),
            _ => format!("/run/{}.sock", self.name()).into(),
        }
    }

    pub fn nri_socket(self) -> String {
        format!("/run/{}-nri/nri.sock", self.name())
    }

    /// Its daemon, with its store in `root`, or `None` if its programs are not on PATH.
    pub fn command(self, root: &Path) -> Option<Command> {
        let nri = nri::settings(&self.nri_socket());
        match self {
            Davit => Some(node::daemon_command(root, &nri)),
            Lazy => Some(node::daemon_command(root, &format!("lazy_pulls = true\n{nri}"))),
            Runc | Crun | Tuned => self.containerd(root),
            CriO => self.cri_o(root),
        }
    }

    fn containerd(self, root: &Path) -> Option<Command> {
        let runtime = on_path(if self == Runc { "runc" } else { "crun" })?;
        let mut command = Command::new(on_path("containerd")?);
        let is_first = shell("containerd --version").contains(" 1.");
        let (snapshotter, tuning) = match self {
            Tuned if is_first => return None,
            Tuned => tuning(),
            _ => {
                // It prefers igzip wherever it finds it, which few nodes have.
                command.env("CONTAINERD_DISABLE_IGZIP", "1");
                ("overlayfs", String::new())
            }
        };
        // containerd 1 cannot run without the cpu controller unless it leaves cgroups alone.
        let no_cgroups =
            is_first && !shell("cat /sys/fs/cgroup/cgroup.controllers").contains("cpu");
        let config = format!(
            r#"version = 2
            root = {root:?}
            state = {:?}
            imports = []
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            grpc.address = {:?}
            [plugins."io.containerd.nri.v1.nri"]
            disable = false
            socket_path = {:?}
            plugin_path = {:?}
            plugin_config_path = {:?}
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{PAUSE}"
            restrict_oom_score_adj = true
            disable_cgroup = {no_cgroups}
            cni = {{ bin_dir = "/usr/lib/cni", conf_dir = {:?} }}
            registry.config_path = {:?}
            containerd.snapshotter = "{snapshotter}"
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            options = {{ BinaryName = {runtime:?}, SystemdCgroup = {} }}
            {tuning}"#,
            state_of(root),
            self.socket(),
            self.nri_socket(),
            nri::PLUGIN_DIR,
            nri::CONFIG_DIR,
            scratch().join("net.d"),
            scratch().join("certs.d"),
            davit_linux::systemd::is_running(),
        );
        command.arg("--config").arg(write_beside(root, "toml", &config));
        Some(command)
    }

    fn cri_o(self, root: &Path) -> Option<Command> {
        let [crio, crun, conmon, pinns] = ["crio", "crun", "conmon", "pinns"].map(on_path);
        let (mut command, crun, conmon, pinns) = (Command::new(crio?), crun?, conmon?, pinns?);
        let (state, none) = (state_of(root), root.with_extension("none"));
        std::fs::create_dir_all(&none).unwrap();
        let policy = r#"{"default": [{"type": "insecureAcceptAnything"}]}"#;
        let config = format!(
            r#"[crio]
            root = {root:?}
            runroot = {state:?}
            storage_driver = "overlay"
            log_dir = {:?}
            clean_shutdown_file = {:?}
            api.listen = {:?}
            [crio.runtime]
            cgroup_manager = {:?}
            pinns_path = {pinns:?}
            hooks_dir = []
            decryption_keys_path = {none:?}
            irqbalance_config_restore_file = "disable"
            enable_criu_support = false
            runtimes.crun = {{ runtime_path = {crun:?}, monitor_path = {conmon:?}, monitor_cgroup = "pod" }}
            [crio.image]
            pause_image = "{PAUSE}"
            signature_policy = {:?}
            namespaced_auth_dir = {none:?}
            [crio.network]
            network_dir = {:?}
            plugin_dirs = ["/usr/lib/cni"]
            [crio.nri]
            nri_listen = {:?}
            nri_plugin_dir = {:?}
            nri_plugin_config_dir = {:?}"#,
            root.with_extension("logs"),
            root.with_extension("clean"),
            self.socket(),
            if davit_linux::systemd::is_running() { "systemd" } else { "cgroupfs" },
            write_beside(root, "json", policy),
            scratch().join("net.d"),
            self.nri_socket(),
            nri::PLUGIN_DIR,
            nri::CONFIG_DIR,
        );
        command.arg("--config").arg(write_beside(root, "toml", &config));
        command.arg("--config-dir").arg(&none).arg("--registries-conf-dir").arg(&none);
        command.arg("--registries-conf").arg(scratch().join("registries.conf"));
        Some(command)
    }
}

/// Whether containerd's EROFS snapshotter has what it needs.
pub fn has_erofs() -> bool {
    shell("mkfs.erofs --help 2>&1 || true").contains("--sort=")
        && shell("cat /proc/filesystems").contains("erofs")
}

/// The snapshotter, and the settings that fetch in ranges and unpack side by side.
fn tuning() -> (&'static str, String) {
    let (snapshotter, differ) =
        if has_erofs() { ("erofs", "erofs") } else { ("overlayfs", "walking") };
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let settings = format!(
        r#"[plugins."io.containerd.transfer.v1.local"]
        max_concurrent_downloads = 8
        concurrent_layer_fetch_buffer = {}
        max_concurrent_unpacks = 3
        unpack_config = [{{ platform = "linux/{architecture}", snapshotter = "{snapshotter}", differ = "{differ}" }}]
        [plugins."io.containerd.differ.v1.erofs"]
        mkfs_options = ["--sort=none"]"#,
        8 << 20
    );
    (snapshotter, settings)
}

fn state_of(root: &Path) -> PathBuf {
    Path::new("/run").join(root.file_name().unwrap())
}

fn write_beside(root: &Path, extension: &str, content: &str) -> PathBuf {
    let path = root.with_extension(extension);
    std::fs::write(&path, content).unwrap();
    path
}
