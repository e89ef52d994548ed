//! Seeded requests. Each message is written out in full, so that a field which the protocol gains
//! does not compile until it is generated too.

use std::collections::BTreeMap;

use davit_proto::cri::security_profile::ProfileType;
use davit_proto::cri::*;
use davit_tests::dice::Dice;
use davit_tests::process::shell;

use crate::fixtures::{self, CDI_DEVICE, HANDLERS, IMAGES};

/// Stands for the id of the pod's other container, which each runtime chooses.
pub const NEIGHBOUR: &str = "NEIGHBOUR";

pub struct Case {
    pub handler: &'static str,
    pub pod: PodSandboxConfig,
    pub container: ContainerConfig,
    /// The limits that it gets once it runs.
    pub update: LinuxContainerResources,
}

impl Case {
    pub fn security(&self) -> LinuxContainerSecurityContext {
        self.container.linux.clone().unwrap_or_default().security_context.unwrap_or_default()
    }

    pub fn namespaces(&self) -> NamespaceOption {
        self.security().namespace_options.unwrap_or_default()
    }

    pub fn has_user_namespace(&self) -> bool {
        self.namespaces().userns_options.is_some_and(|user| !user.uids.is_empty())
    }
}

pub struct Generator {
    dice: Dice,
    controllers: Vec<String>,
    apparmor: bool,
}

impl Generator {
    pub fn new() -> Self {
        let controllers = shell("cat /sys/fs/cgroup/cgroup.controllers");
        Self {
            dice: Dice::new(14),
            controllers: controllers.split_whitespace().map(String::from).collect(),
            apparmor: std::path::Path::new("/sys/kernel/security/apparmor").exists(),
        }
    }

    pub fn case(&self) -> Case {
        let (namespaces, privileged) = (self.namespaces(), self.one_in(5));
        Case {
            handler: self.pick(&HANDLERS),
            pod: self.pod(namespaces.clone(), privileged),
            container: self.container(namespaces, privileged != self.one_in(30)),
            update: LinuxContainerResources { oom_score_adj: 0, ..self.resources() },
        }
    }

    pub fn has(&self, controller: &str) -> bool {
        self.controllers.iter().any(|name| name == controller)
    }

    fn one_in(&self, sides: u64) -> bool {
        self.dice.roll(sides) == 0
    }

    fn pick<T: Clone>(&self, items: &[T]) -> T {
        self.dice.pick(items).clone()
    }

    fn text(&self, items: &[&str]) -> String {
        self.pick(items).into()
    }

    /// Each item with a chance of one in three.
    fn some<T>(&self, items: impl IntoIterator<Item = T>) -> Vec<T> {
        items.into_iter().filter(|_| self.one_in(3)).collect()
    }

    fn texts(&self, items: &[&str]) -> Vec<String> {
        self.some(items).into_iter().map(ToString::to_string).collect()
    }

    fn map(&self, pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
        self.some(pairs).into_iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()
    }

    fn id(&self, ids: &[i64]) -> Option<Int64Value> {
        self.one_in(2).then(|| Int64Value { value: self.pick(ids) })
    }

    fn namespaces(&self) -> NamespaceOption {
        use NamespaceMode::{Container, Node, Pod};
        let range = vec![IdMapping { host_id: 1 << 20, container_id: 0, length: 1 << 16 }];
        let mapped = UserNamespace { mode: Pod.into(), uids: range.clone(), gids: range };
        let hosts = UserNamespace { mode: Node.into(), uids: Vec::new(), gids: Vec::new() };
        let user = self.pick(&[None, None, Some(hosts.clone()), Some(hosts), Some(mapped.clone())]);
        // Kubernetes lets a user namespace share only the network with the host.
        let shared = if user == Some(mapped) { Pod } else { Node };
        NamespaceOption {
            network: self.pick(&[Pod, Pod, Pod, Node]).into(),
            pid: self.pick(&[Container, Container, Pod, shared]).into(),
            ipc: self.pick(&[Pod, Pod, Pod, shared]).into(),
            target_id: String::new(),
            userns_options: user,
        }
    }

    fn pod(&self, namespaces: NamespaceOption, privileged: bool) -> PodSandboxConfig {
        let (network, ipc) = (namespaces.network(), namespaces.ipc());
        let mut sysctls = BTreeMap::new();
        if network == NamespaceMode::Pod {
            sysctls.extend(self.map(&[
                ("net.ipv4.conf.eth0.arp_ignore", "2"),
                ("net.ipv4.ip_unprivileged_port_start", "80"),
                ("net/ipv4/ip_local_port_range", "2000 3000"),
            ]));
        }
        if ipc == NamespaceMode::Pod {
            sysctls.extend(self.map(&[("kernel.shm_rmid_forced", "1")]));
        }
        let mapping = |(protocol, host_port, host_ip): (Protocol, _, &str)| PortMapping {
            protocol: protocol.into(),
            container_port: 80,
            host_port,
            host_ip: host_ip.into(),
        };
        let ports =
            [(Protocol::Tcp, 8080, ""), (Protocol::Udp, 53, "127.0.0.1"), (Protocol::Sctp, 0, "")];
        let run_as_user = self.id(&[0, 1000]);
        let security = LinuxSandboxSecurityContext {
            namespace_options: Some(namespaces),
            selinux_options: self.labels(),
            run_as_group: run_as_user.and(self.id(&[2000])),
            run_as_user,
            readonly_rootfs: self.one_in(3),
            supplemental_groups: self.some([44]),
            supplemental_groups_policy: self.pick(&[0, 1]),
            privileged,
            seccomp: self.one_in(2).then(SecurityProfile::default),
            apparmor: None,
            seccomp_profile_path: self.text(&["", "", "runtime/default"]),
        };
        let is_named = network == NamespaceMode::Pod || self.one_in(12);
        PodSandboxConfig {
            metadata: Some(PodSandboxMetadata {
                name: "web".into(),
                uid: self.text(&["1f0e", "77aa"]),
                namespace: self.text(&["default", "kube-system"]),
                attempt: self.pick(&[0, 3]),
            }),
            hostname: if is_named {
                self.text(&["web", "web.example.test", ""])
            } else {
                "".into()
            },
            log_directory: if self.one_in(10) { "".into() } else { fixtures::path("logs") },
            dns_config: (!self.one_in(4)).then(|| DnsConfig {
                servers: self.texts(&["10.96.0.10", "fd00::a"]),
                searches: self.texts(&["default.svc.cluster.local", "cluster.local"]),
                options: self.texts(&["ndots:5", "edns0"]),
            }),
            port_mappings: self.some(ports.map(mapping)),
            labels: self.map(&[("app", "web"), ("empty", "")]),
            annotations: self.map(&[
                ("kubernetes.io/ingress-bandwidth", "1M"),
                ("kubernetes.io/egress-bandwidth", "2.5Mi"),
                ("listed.test/pod", "é \"quoted\""),
                ("unlisted.test/pod", "1"),
            ]),
            linux: Some(LinuxPodSandboxConfig {
                cgroup_parent: fixtures::cgroup_parent().into(),
                security_context: Some(security),
                sysctls,
                overhead: self.one_in(3).then(|| self.resources()),
                resources: self.one_in(2).then(|| self.resources()),
            }),
            windows: None,
        }
    }

    fn container(&self, mut namespaces: NamespaceOption, privileged: bool) -> ContainerConfig {
        if namespaces.pid() == NamespaceMode::Container && self.one_in(5) {
            namespaces.set_pid(NamespaceMode::Target);
            namespaces.target_id = NEIGHBOUR.into();
        }
        let words = |words: &[&str], sides| {
            let all = words.iter().map(ToString::to_string);
            if self.one_in(sides) { all.collect() } else { Vec::new() }
        };
        let variables =
            [("MODE", "a=b c"), ("EMPTY", ""), ("PATH", "/bin"), ("HOME", "/tmp"), ("MODE", "é")];
        let variable =
            |(key, value): (&str, &str)| KeyValue { key: key.into(), value: value.into() };
        let device = |(inside, host, permissions): (&str, &str, &str)| Device {
            container_path: inside.into(),
            host_path: fixtures::path(host),
            permissions: permissions.into(),
        };
        let devices = [
            ("/dev/card", "devices/card", "rw"),
            ("/dev/linked", "link", "r"),
            ("/dev/all", "devices", "rwm"),
        ];
        let stdin = self.one_in(3);
        ContainerConfig {
            metadata: Some(ContainerMetadata { name: "app".into(), attempt: self.pick(&[0, 2]) }),
            image: Some(self.image(self.pick(&IMAGES))),
            command: words(&["/bin/stay", "command"], 3),
            args: words(&["/bin/stay", "two words", ""], 3),
            working_dir: self.text(&["", "", "/tmp", "/made/here"]),
            envs: self.some(variables.map(variable)),
            mounts: self.mounts(namespaces.userns_options.clone().unwrap_or_default()),
            devices: self.some(devices.map(device)),
            labels: self.map(&[("io.kubernetes.container.name", "app")]),
            annotations: self.map(&[("listed.test/own", "2"), ("unlisted.test/own", "3")]),
            log_path: self.text(&["app/0.log", "app/0.log", "app/0.log", ""]),
            stdin,
            stdin_once: stdin && self.one_in(2),
            tty: self.one_in(4),
            linux: Some(LinuxContainerConfig {
                resources: Some(self.resources()),
                security_context: Some(self.security(namespaces, privileged)),
            }),
            windows: None,
            cdi_devices: self.some([CdiDevice { name: CDI_DEVICE.into() }]),
            stop_signal: self
                .pick(&[Signal::RuntimeDefault, Signal::RuntimeDefault, Signal::Sighup])
                .into(),
        }
    }

    fn image(&self, name: &str) -> ImageSpec {
        ImageSpec {
            image: fixtures::image(name),
            annotations: self.map(&[("note", "1")]),
            user_specified_image: if self.one_in(3) {
                "".into()
            } else {
                format!("registry.test/{name}")
            },
            runtime_handler: String::new(),
            image_ref: String::new(),
        }
    }

    fn mounts(&self, user: UserNamespace) -> Vec<Mount> {
        use MountPropagation::*;
        let places = [
            ("/data/inner", "volumes/noexec"),
            ("/data/", "volumes/plain"),
            ("/declared", "volumes/link"),
            ("/etc/hosts", "volumes/file"),
            ("/dev/shm", "volumes/noexec"),
            ("/sealed", "volumes/sealed"),
            ("/new", "volumes/absent"),
            ("/image", ""),
        ];
        let mount = |(inside, host): (&str, &str)| {
            let (is_image, readonly) = (host.is_empty(), self.one_in(3));
            let private = [PropagationPrivate; 3];
            let shared = [PropagationHostToContainer, PropagationBidirectional];
            let propagation = self.pick(&[&private[..], &shared].concat());
            let propagation = if is_image { PropagationPrivate } else { propagation };
            Mount {
                container_path: inside.into(),
                host_path: if is_image { "".into() } else { fixtures::path(host) },
                readonly: readonly || is_image,
                selinux_relabel: self.one_in(4),
                propagation: propagation.into(),
                uid_mappings: user.uids.clone(),
                gid_mappings: user.gids.clone(),
                recursive_read_only: readonly
                    && propagation == PropagationPrivate
                    && self.one_in(2),
                image: is_image.then(|| self.image(IMAGES[0])),
                image_sub_path: if is_image { self.text(&["", "etc"]) } else { "".into() },
                mount_options: if self.one_in(12) { vec!["noexec".into()] } else { Vec::new() },
            }
        };
        self.some(places).into_iter().map(mount).collect()
    }

    fn security(
        &self,
        namespaces: NamespaceOption,
        privileged: bool,
    ) -> LinuxContainerSecurityContext {
        let (run_as_user, run_as_username) = match self.one_in(6) {
            true => (None, self.text(&["app", "www-data", "root"])),
            false => (self.id(&[0, 1000, 4321]), String::new()),
        };
        let has_user = run_as_user.is_some() || !run_as_username.is_empty() || self.one_in(15);
        let profile = |kind: ProfileType, localhost_ref| {
            Some(SecurityProfile { profile_type: kind.into(), localhost_ref })
        };
        let (own, none) =
            (fixtures::path("seccomp.json"), || profile(ProfileType::Unconfined, "".into()));
        let default = || profile(ProfileType::RuntimeDefault, "".into());
        let capabilities = || Capability {
            add_capabilities: self.texts(&["NET_ADMIN", "sys_admin", "SYS_PTRACE", "UNHEARD_OF"]),
            drop_capabilities: self.texts(&["ALL", "MKNOD", "SYS_PTRACE"]),
            add_ambient_capabilities: if self.one_in(8) { vec!["KILL".into()] } else { Vec::new() },
        };
        LinuxContainerSecurityContext {
            capabilities: self.one_in(2).then(capabilities),
            privileged,
            namespace_options: Some(namespaces),
            selinux_options: self.labels(),
            run_as_user,
            run_as_group: self.id(&[0, 2000]).filter(|_| has_user),
            run_as_username,
            readonly_rootfs: self.one_in(4),
            supplemental_groups: self.some([60000, 44, 1000]),
            supplemental_groups_policy: self.pick(&[0, 0, 1]),
            no_new_privs: self.one_in(2),
            masked_paths: self.texts(&["/proc/keys", "/sys/firmware", "/absent"]),
            readonly_paths: self.texts(&["/proc/sys", "/proc/bus", "/absent"]),
            seccomp: self.pick(&[
                None,
                default(),
                default(),
                none(),
                profile(ProfileType::Localhost, own),
            ]),
            apparmor: self.pick(&[None, none(), default().filter(|_| self.apparmor)]),
            apparmor_profile: self.text(&["", "", "unconfined"]),
            seccomp_profile_path: self.text(&["", "unconfined", "runtime/default"]),
        }
    }

    fn labels(&self) -> Option<SeLinuxOption> {
        let [user, role, r#type, level] = ["", "", "spc_t", "s0"].map(String::from);
        self.one_in(5).then_some(SeLinuxOption { user, role, r#type, level })
    }

    /// Only what this host has controllers for.
    fn resources(&self) -> LinuxContainerResources {
        let has = |name| self.has(name);
        let number =
            |controller, values: &[i64]| if has(controller) { self.pick(values) } else { 0 };
        let (memory, cpus) = (number("memory", &[0, 64 << 20, 96 << 20]), ["", "0"]);
        let pages = HugepageLimit { page_size: "2MB".into(), limit: self.pick(&[0, 4 << 20]) };
        let unified = [("memory.oom.group", "1"), ("memory.high", "50331648")];
        LinuxContainerResources {
            cpu_period: number("cpu", &[0, 100_000]),
            cpu_quota: number("cpu", &[0, -1, 50_000]),
            cpu_shares: number("cpu", &[0, 2, 1024]),
            memory_limit_in_bytes: memory,
            oom_score_adj: self.pick(&[0, -997, 500, 1000]),
            cpuset_cpus: if has("cpuset") { self.text(&cpus) } else { "".into() },
            cpuset_mems: if has("cpuset") { self.text(&cpus) } else { "".into() },
            hugepage_limits: self.some(has("hugetlb").then_some(pages)),
            unified: self.map(if has("memory") { &unified } else { &[] }),
            memory_swap_limit_in_bytes: memory * self.pick(&[1, 2]),
        }
    }
}
