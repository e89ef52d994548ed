//! config.toml, with its imports.

use super::*;
use crate::operator::DOCTOR;

const VERSION_2: &str = r#"version = 2
root = "/var/lib/containerd"
oom_score = -999
colour = "hunter2"
[debug]
level = "trace"
[metrics]
address = ":1338"
[plugins."io.containerd.grpc.v1.cri"]
stream_server_port = "10010"
enable_tls_streaming = true
max_container_log_line_size = 0
cni.bin_dir = "/opt/own"
[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "nvidia"
runtimes.runc = { runtime_type = "io.containerd.runc.v2", options.SystemdCgroup = false }
runtimes.kata = { runtime_type = "io.containerd.kata.v2", pod_annotations = ["io.kata.*"], options.ConfigPath = "/etc/kata.toml" }
runtimes.odd = { runtime_type = "odd" }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
runtime_type = "io.containerd.runc.v2"
container_annotations = ["cdi.k8s.io/*"]
options = { BinaryName = "/usr/bin/nvidia-container-runtime", SystemdCgroup = true }
[plugins."io.containerd.nri.v1.nri"]
disable_connections = true
plugin_request_timeout = "1m30s"
default_validator = { enable = true, required_plugins = ["a"] }
[plugins."io.containerd.tracing.processor.v1.otlp"]
endpoint = "collector:4317"
insecure = true
"#;

fn count_keys(value: &Value) -> usize {
    let table = value.as_object().filter(|table| !table.is_empty());
    table.map_or(1, |table| table.values().map(count_keys).sum())
}

#[test]
fn each_setting_is_carried_over_or_explained() {
    without_daemons(|| {
        write("theirs.toml", VERSION_2);
        let shown = operator(&format!("{MIGRATE} --all"));
        assert_shows(&shown, &["Carried over", "Not needed", "Not supported", "Steps", "way back"]);
        assert!(!shown.contains("hunter2") && !scratch().join("config.d").exists(), "{shown}");

        let plan = migrate("--apply");
        let keys = count_keys(&toml::from_str(VERSION_2).unwrap());
        assert_eq!(column(&plan["settings"], "key").len(), keys);
        for (key, start) in [
            ("root", "default"),
            ("oom_score", "not_needed"),
            ("colour", "unsupported: davit does not know"),
            ("enable_tls_streaming", "unsupported"),
            ("log_line_size", "unsupported: max_container_log_line_size: it must be from 1"),
            ("kata.pod_annotations", "carried"),
            ("odd.runtime_type", "unsupported: the runtime_type of \"odd\" names no shim"),
            ("runc.options.SystemdCgroup", "unsupported: davit has one cgroup_driver"),
        ] {
            assert!(fate(&plan, key).starts_with(start), "{key}: {}", fate(&plan, key));
        }
        let ours = in_force();
        let expected = json!({
            "log_level": "debug", "metrics_address": "0.0.0.0:1338", "stream_address": "127.0.0.1:10010",
            "cni_bin_dirs": ["/opt/own"], "cgroup_driver": "systemd", "default_handler": "nvidia",
            "nri_socket": "none", "nri_plugin_dir": "/opt/nri/plugins", "nri_request_timeout_ms": 90000,
            "otlp_endpoint": "http://collector:4317",
        });
        expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(ours[key], *value));
        let kata = ["kind", "path", "config_path"].map(|key| &ours["handlers"]["kata"][key]);
        assert_eq!(kata, ["shim-v2", "containerd-shim-kata-v2", "/etc/kata.toml"]);
        assert_eq!(ours["nri_validator"]["required_plugins"], json!(["a"]));
        assert_eq!(ours["handlers"].as_object().unwrap().len(), 2);
        assert_eq!(ours["handlers"]["nvidia"]["path"], "/usr/bin/nvidia-container-runtime");
        assert_eq!(ours["handlers"]["nvidia"]["container_annotations"], json!(["cdi.k8s.io/*"]));

        let saved = format!("\u{feff}{VERSION_2}").replace('\n', "\r\n");
        write("theirs.toml", saved);
        assert_eq!(migrate("")["settings"], plan["settings"]);
    });
}

#[test]
fn containerds_own_defaults_make_a_short_plan_that_lacks_nothing() {
    without_daemons(|| {
        operator(&format!(
            "{} config default | sed /^imports/d >theirs.toml",
            containerd().display()
        ));
        let plan = migrate("");
        let fates = column(&plan["settings"], "fate");
        assert_eq!(fates.len(), count_keys(&toml::from_str(&read("theirs.toml")).unwrap()));
        let shown = operator(MIGRATE);
        assert!(!fates.contains(&"unsupported") && shown.lines().count() < 60, "{shown}");
    });
}

#[test]
fn imports_are_merged_as_containerd_merges_them() {
    without_daemons(|| {
        let file = |name: &str, top: &str, runtime: &str| {
            let plugin = "[plugins.'io.containerd.cri.v1.runtime']";
            write(name, format!("version = 3\n{top}\n{plugin}\n{runtime}"));
        };
        let main = "debug.level = 'warn'\nimports = ['conf.d/*.toml', 'none/*.toml']";
        file("theirs.toml", main, "cdi_spec_dirs = ['/main']\ncni.bin_dirs = ['/main']");
        file("conf.d/1.toml", "imports = ['../deep.toml']", "cdi_spec_dirs = ['/1']");
        file("conf.d/2.toml", "debug.level = ''", "cdi_spec_dirs = ['/2']\ncni.conf_dir = '/2'");
        file("deep.toml", "imports = ['theirs.toml']", "cni.conf_dir = '/deep'");
        let dump =
            format!("{} --config $PWD/theirs.toml config dump 2>/dev/null", containerd().display());
        let theirs: Value = toml::from_str(&operator(&dump)).unwrap();
        let runtime = &theirs["plugins"]["io.containerd.cri.v1.runtime"];

        let (plan, ours) = (migrate("--apply"), in_force());
        assert_eq!(plan["read"].as_array().unwrap().len(), 4);
        assert_eq!(ours["log_level"], theirs["debug"]["level"]);
        assert_eq!(ours["cdi_dirs"], runtime["cdi_spec_dirs"]);
        assert_eq!(ours["cni_conf_dir"], runtime["cni"]["conf_dir"]);
        assert_eq!(ours["cni_bin_dirs"], runtime["cni"]["bin_dirs"]);
        assert_shows(&operator(MIGRATE), &["Not needed", "[\"/main\"]", "2.toml sets it again"]);
    });
}

#[test]
fn a_file_that_cannot_be_followed_is_refused_and_nothing_is_written() {
    without_daemons(|| {
        for (text, words) in [
            ("version = 1", "theirs.toml: version 1 is not supported"),
            ("[plugins.cri]\nsandbox_image = 'a'", "[plugins.cri] is of version 1"),
            ("version = 9", "version 9 is unknown"),
            ("version = 2\nimports = ['absent.toml']", "absent.toml: no such file"),
            ("version = 2\npassword = hunter2", "theirs.toml: line 2: "),
        ] {
            write("theirs.toml", text);
            let (code, shown) = attempt(&format!("{MIGRATE} --apply"));
            assert!(code == 1 && shown.contains(words) && !shown.contains("hunter2"), "{shown}");
        }
        assert!(!scratch().join("config.d").exists());
    });
}

#[test]
fn what_the_operator_has_written_stays() {
    without_daemons(|| {
        write("theirs.toml", VERSION_2);
        write("config.toml", "log_level = 'error'\nhandlers.nvidia = '/own'");
        let plan = migrate("--apply");
        assert_shows(&fate(&plan, "debug.level"), &["overruled", "config.toml, line 1"]);
        let ours = in_force();
        assert_eq!(
            (&ours["log_level"], &ours["handlers"]["nvidia"]),
            (&json!("error"), &json!("/own"))
        );

        let drop_in = "config.d/10-containerd.toml";
        let edited = read(drop_in).replace("1338", "9464");
        write(drop_in, &edited);
        assert_shows(
            &operator(&format!("{MIGRATE} --apply")),
            &["differs", drop_in, "move it away"],
        );
        assert_eq!(read(drop_in), edited);
    });
}

#[test]
fn a_root_that_was_moved_gets_davits_beside_it() {
    without_daemons(|| {
        write("theirs.toml", format!("version = 3\nroot = {:?}", scratch().join("theirs")));
        migrate("--apply");
        let ours = in_force();
        assert_eq!(ours["root"], json!(scratch().join("davit")));
        assert_eq!(ours["nri_socket"], "/var/run/nri/nri.sock");

        operator("mkdir theirs; mount -t tmpfs disk theirs");
        assert_shows(&fate(&migrate(""), "root"), &["unsupported", "a disk of its own"]);
        operator("umount theirs");
    });
}

#[test]
fn the_doctor_points_to_it_until_the_node_has_been_moved() {
    story(async |_| {
        // The node's /etc takes its writes, and no runtime of the machine's shows.
        operator(
            "mkdir etc work; mount -t overlay -o lowerdir=/etc,upperdir=etc,workdir=work etc /etc
            mount -t tmpfs lib /var/lib; mkdir -p /etc/containerd /etc/davit
            mount -t tmpfs none /etc/containerd; mount -t tmpfs none /etc/davit",
        );
        let doctor = |theirs: &str| {
            std::fs::write("/etc/containerd/config.toml", theirs).unwrap();
            attempt(DOCTOR).1
        };
        for harmless in ["version = 2\noom_score = -999", "disabled_plugins = ['cri']\nroot = '/a'"]
        {
            assert!(!doctor(harmless).contains("migration"), "{harmless}");
        }
        let warning = ["warn  migration", "such as debug.level", "fix: `davit migrate`"];
        assert_shows(&doctor("version = 2\ndebug.level = 'warn'"), &warning);
        assert_shows(&doctor("version = 1"), &["warn  migration", "version 1"]);
        assert!(doctor(VERSION_2).contains("migration"));
        operator("davit migrate --apply");
        assert!(!doctor(VERSION_2).contains("migration"));
        operator("umount --recursive /etc /var/lib");
    });
}
