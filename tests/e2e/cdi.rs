use crate::prelude::*;

/// Writes a file of the kind `vendor.test/gpu` beneath the scratch directory.
fn specify(name: &str, rest: &str) {
    let path = scratch().join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    let rest = rest.replace("SCRATCH", &scratch().display().to_string());
    std::fs::write(path, format!("cdiVersion: 0.7.0\nkind: vendor.test/gpu\n{rest}\n")).unwrap();
}

fn asking(names: &[&str], script: &str) -> cri::ContainerConfig {
    let device = |name| cri::CdiDevice { name: format!("vendor.test/gpu={name}") };
    container(&names.concat(), script)
        .with(|config| config.cdi_devices = names.iter().map(device).collect())
}

#[test]
fn a_node_belongs_to_the_containers_user_unless_the_file_names_an_owner() {
    story(async |node| {
        shell(&format!(
            "cd {:?}; mknod -m 660 zero c 1 5; chown 7:8 zero; mkfifo -m 640 pipe",
            scratch()
        ));
        specify(
            "cdi/gpu.yaml",
            "devices: [{name: a, containerEdits: {deviceNodes: [
               {path: /dev/a, hostPath: SCRATCH/zero},
               {path: /dev/b, hostPath: SCRATCH/zero, type: c, major: 1, minor: 3, uid: 0},
               {path: /dev/c, type: c, major: 1, minor: 5, fileMode: 0604, gid: 44},
               {path: /dev/d, hostPath: SCRATCH/pipe}]}},
             {name: b, containerEdits: {deviceNodes: [{path: SCRATCH/zero, type: b}]}}]",
        );
        let pod = node.run_pod(host_pod("web")).await;
        let script = "stat -c '%a %u:%g %t:%T' /dev/[abcd]; head -c 3 /dev/a | wc -c";
        let as_user = asking(&["a"], script).with(|config| {
            config.security().run_as_user = Some(cri::Int64Value { value: 1000 });
            config.security().run_as_group = Some(cri::Int64Value { value: 2000 });
        });
        assert_eq!(
            node.output(&pod, as_user).await,
            "660 1000:2000 1:5\n660 0:2000 1:3\n604 1000:44 1:5\n640 1000:2000 0:0\n3\n"
        );
        assert_eq!(node.output(&pod, asking(&["a", "a"], "stat -c %u:%g /dev/a")).await, "0:0\n");
        let mistaken = node.try_create(&pod, asking(&["b"], "true")).await;
        assert!(mistaken.unwrap_err().message().contains("its type is b, but the host's is c"));
    });
}

#[test]
fn a_file_is_read_as_go_reads_it() {
    story(async |node| {
        specify(
            "cdi/gpu.yaml",
            "Devices:
- name: 0
  containeredits: &common
    env: [A=1]
    mounts:
    hooks: [{hookname: createContainer, path: /bin/touch, args: [touch, 7, true]}]
- name: 1
  containerEdits: {<<: *common, env: [A=2]}
---",
        );
        let pod = node.run_pod(host_pod("web")).await;
        for (name, expected) in [("0", "1 /7 /true\n"), ("1", "2 /7 /true\n")] {
            assert_eq!(
                node.output(&pod, asking(&[name], "echo $A $(ls /7 /true)")).await,
                expected
            );
        }
    });
}

#[test]
fn devices_are_applied_in_the_order_asked_for_after_their_files_common_edits() {
    story(async |node| {
        shell(&format!("cd {:?}; echo a >a; echo b >b", scratch()));
        let device = |name| {
            let mount = format!("{{hostPath: SCRATCH/{name}, containerPath: /m, options: [bind]}}");
            format!("{{name: {name}, containerEdits: {{env: [A={name}], mounts: [{mount}]}}}}")
        };
        let devices = format!("devices: [{}, {}]", device("a"), device("b"));
        specify("cdi/gpu.yaml", &format!("containerEdits: {{env: [A=none]}}\n{devices}"));
        let pod = node.run_pod(host_pod("web")).await;
        let script = "echo $A $(cat /m) $(grep -c ' /m ' /proc/mounts)";
        assert_eq!(node.output(&pod, asking(&["b", "a", "b"], script)).await, "a a 1\n");
        assert_eq!(node.output(&pod, asking(&["a", "b"], script)).await, "b b 1\n");
    });
}
