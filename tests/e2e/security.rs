use cri::security_profile::ProfileType;

use crate::prelude::*;

pub fn user_namespace() -> Option<cri::UserNamespace> {
    let range = vec![cri::IdMapping { host_id: 200_000, container_id: 0, length: 65536 }];
    Some(cri::UserNamespace { mode: NamespaceMode::Pod.into(), uids: range.clone(), gids: range })
}

fn capabilities(add: &[&str], drop: &[&str]) -> Option<cri::Capability> {
    let list = |names: &[&str]| names.iter().map(ToString::to_string).collect();
    Some(cri::Capability {
        add_capabilities: list(add),
        drop_capabilities: list(drop),
        ..Default::default()
    })
}

async fn probe_image(node: &Node) -> Option<cri::ImageSpec> {
    let layer =
        Layer::default().probe().program(&davit_tests::image::probe(), "bin/setuid-probe", 0o4755);
    Some(image(&node.provide("probe", &Image::busybox().layer(layer)).await))
}

#[test]
fn capabilities_are_added_and_dropped_in_order_and_none_is_inheritable() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        for (asked, effective) in [
            (None, 0xa804_25fb_u64),
            (capabilities(&["NET_ADMIN"], &["CAP_CHOWN"]), 0xa804_35fa),
            (capabilities(&["kill", "NOT_ONE"], &["ALL"]), 0x20),
        ] {
            let config = container("a", "grep -E 'Cap(Inh|Eff|Amb)' /proc/self/status | cut -f2")
                .with(|config| config.security().capabilities = asked);
            assert_eq!(
                node.output(&pod, config).await,
                format!("{0:016x}\n{effective:016x}\n{0:016x}\n", 0)
            );
        }
    });
}

#[test]
fn groups_follow_the_policy_and_show_in_the_status() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        for (policy, groups) in [
            (cri::SupplementalGroupsPolicy::Merge, "33 7 50000"),
            (cri::SupplementalGroupsPolicy::Strict, "33 7"),
        ] {
            let config = sleeper(groups).with(|config| {
                let security = config.security();
                (security.run_as_username, security.run_as_group, security.supplemental_groups) =
                    ("app".into(), id(33), vec![7]);
                security.set_supplemental_groups_policy(policy);
            });
            let id = node.launch(&pod, config).await;
            assert_eq!(node.sh(&id, "id -G").await.trim(), groups);
            let user = node.status(&id).await.user.unwrap().linux.unwrap();
            assert_eq!(
                (user.uid, user.gid, user.supplemental_groups.len()),
                (1000, 33, groups.split(' ').count())
            );
        }
    });
}

#[test]
fn an_images_passwd_cannot_hang_or_redirect_the_lookup() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let linked = node
            .provide(
                "linked",
                &Image::busybox().layer(
                    Layer::default().symlink("etc/passwd", "../../../../../../../../etc/passwd"),
                ),
            )
            .await;
        let huge = node
            .provide(
                "huge",
                &Image::busybox().layer(Layer::default().file("etc/passwd", vec![b'\n'; 11 << 20])),
            )
            .await;
        for (name, code, words) in
            [(linked, Code::Unknown, "symbolic links"), (huge, Code::ResourceExhausted, "limit")]
        {
            let config = sleeper("a").with(|config| {
                (config.image, config.security().run_as_username) =
                    (Some(image(&name)), "daemon".into())
            });
            assert_refused(node.try_create(&pod, config).await, code, words);
        }
    });
}

#[test]
fn no_new_privs_stops_a_setuid_program() {
    story(async |node| {
        let (pod, image) = (node.run_pod(host_pod("web")).await, probe_image(node).await);
        for (no_new_privs, uid) in [(false, 0), (true, 1000)] {
            let config = container("a", "setuid-probe").with(|config| {
                config.image = image.clone();
                (config.security().run_as_user, config.security().no_new_privs) =
                    (id(1000), no_new_privs);
            });
            assert_eq!(node.output(&pod, config).await, format!("Effective uid: {uid}\n"));
        }
    });
}

#[test]
fn seccomp_profiles_are_the_default_none_or_a_file() {
    story(async |node| {
        let (pod, image) = (node.run_pod(host_pod("web")).await, probe_image(node).await);
        let path = scratch().join("profile.json");
        let profile = json!({"DefaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["unshare"], "action": "SCMP_ACT_ERRNO", "errnoRet": 42}]});
        std::fs::write(&path, format!("\u{feff}{profile}\r\n")).unwrap();
        // Harmless without a filter: no flags, no arguments, a call that does not exist, an inet socket.
        let calls = [
            format!("{} 0", libc::SYS_unshare),
            format!("{} 0 0", libc::SYS_clone3),
            "999".into(),
            format!("{} 2 1", libc::SYS_socket),
        ];
        let script: String = calls.iter().map(|call| format!("probe syscall {call};")).collect();
        let with = |kind: Option<ProfileType>, file: &str| {
            let seccomp = kind.map(|kind| cri::SecurityProfile {
                profile_type: kind.into(),
                localhost_ref: file.into(),
            });
            container("a", &script)
                .with(|config| (config.image, config.security().seccomp) = (image.clone(), seccomp))
        };
        assert_eq!(
            node.output(&pod, with(Some(ProfileType::RuntimeDefault), "")).await,
            "1\n38\n38\n0\n"
        );
        assert_eq!(
            node.output(&pod, with(Some(ProfileType::Unconfined), "")).await,
            "0\n22\n38\n0\n"
        );
        assert_eq!(node.output(&pod, with(None, "")).await, "0\n22\n38\n0\n");
        assert_eq!(
            node.output(&pod, with(Some(ProfileType::Localhost), path.to_str().unwrap())).await,
            "42\n22\n38\n0\n"
        );
        let admin = with(Some(ProfileType::RuntimeDefault), "")
            .with(|config| config.security().capabilities = capabilities(&["SYS_ADMIN"], &[]));
        assert_eq!(node.output(&pod, admin).await, "0\n22\n38\n0\n");
        assert_refused(
            node.try_create(&pod, with(Some(ProfileType::Localhost), "/absent")).await,
            Code::InvalidArgument,
            "/absent",
        );

        // The kernel looks only at the low half of the family.
        let vsock = format!(
            "probe syscall {0} 40 1; probe syscall {0} {1} 1",
            libc::SYS_socket,
            (1u64 << 32) + 40
        );
        assert_eq!(
            node.output(&pod, container("a", &vsock).with(|config| config.image = image.clone()))
                .await,
            "1\n1\n"
        );
    });
}

#[test]
fn read_only_roots_and_masks_bind_all_but_privileged_containers() {
    story(async |node| {
        let pod =
            node.run_pod(host_pod("web").with(|config| config.security().privileged = true)).await;
        let script = "can() { sh -c \"$1\" >/dev/null 2>&1 && printf y || printf n; }
            can 'touch /file'; can 'touch /etc/hosts'; can 'grep app /etc/group'; can 'touch /tmp/file'
            can 'grep \" /sys sysfs rw\" /proc/mounts'; can 'test -c /dev/kmsg'; can 'mount -t tmpfs x /root'";
        let config = container("a", script).with(|config| {
            (config.security().masked_paths, config.security().readonly_paths) =
                (vec!["/etc/group".into()], vec!["/tmp".into()]);
        });
        assert_eq!(node.output(&pod, config.clone()).await, "yynnnnn");
        assert_eq!(
            node.output(
                &pod,
                config.clone().with(|config| config.security().readonly_rootfs = true)
            )
            .await,
            "nnnnnnn"
        );
        assert_eq!(
            node.output(&pod, config.with(|config| config.security().privileged = true)).await,
            "yyyyyyy"
        );
    });
}

#[test]
fn namespaces_can_be_the_hosts_or_another_containers() {
    story(async |node| {
        let script = "readlink /proc/self/ns/pid; readlink /proc/self/ns/ipc";
        let pid_mode = |mode, target: &str| {
            container("b", script).with(|config| {
                config.namespaces().set_pid(mode);
                config.namespaces().target_id = target.into();
            })
        };
        let open = host_pod("open").with(|config| {
            (config.namespaces().pid, config.namespaces().ipc) =
                (NamespaceMode::Node.into(), NamespaceMode::Node.into())
        });
        let (open, closed) = (node.run_pod(open).await, node.run_pod(pod("closed")).await);
        assert_eq!(node.output(&open, pid_mode(NamespaceMode::Node, "")).await, shell(script));
        let asked_too_much = node.output(&closed, pid_mode(NamespaceMode::Node, "")).await;
        assert!(asked_too_much.lines().all(|line| !shell(script).contains(line)));

        let target = node.launch(&closed, sleeper("a")).await;
        assert_eq!(
            node.output(&closed, pid_mode(NamespaceMode::Target, &target)).await,
            node.sh(&target, script).await
        );
        assert_refused(
            node.try_create(&open, pid_mode(NamespaceMode::Target, &target)).await,
            Code::InvalidArgument,
            "another pod",
        );
        node.try_stop(&target, 0).await.unwrap();
        assert_refused(
            node.try_create(&closed, pid_mode(NamespaceMode::Target, &target)).await,
            Code::FailedPrecondition,
            "not running",
        );
    });
}

#[test]
fn a_user_namespace_maps_the_root_the_volumes_and_the_pods_files() {
    story(async |node| {
        let data = scratch().join("data");
        let mapped = user_namespace().unwrap();
        let mount = cri::Mount {
            uid_mappings: mapped.uids,
            gid_mappings: mapped.gids,
            ..volume(&data, "/data")
        };
        let name =
            node.provide("app", &Image::busybox().with("Volumes", json!({"/root": {}}))).await;
        for (config, pid) in [
            (pod("own"), NamespaceMode::Container),
            (pod("shared"), NamespaceMode::Pod),
            (host_pod("host"), NamespaceMode::Container),
        ] {
            let apply = |options: &mut cri::NamespaceOption| {
                (options.userns_options, options.pid) = (user_namespace(), pid.into())
            };
            let pod = node.run_pod(config.with(|config| apply(config.namespaces()))).await;
            let config = sleeper("a").with(|config| {
                apply(config.namespaces());
                (config.image, config.mounts) = (Some(image(&name)), vec![mount.clone()]);
            });
            let id = node.launch(&pod, config).await;
            assert!(
                shell(&format!("grep Uid /proc/{}/status", node.pid(&id).await)).contains("200000")
            );
            let script = "touch /file /data/file /root/file /dev/shm/file; echo >>/etc/hosts; stat -c %u / /bin/sh /data/file /root >/dev/stdout; xargs </proc/self/uid_map";
            assert_eq!(node.sh(&id, script).await, "0\n0\n0\n0\n0 200000 65536\n");
        }
        assert_eq!(shell(&format!("stat -c %u {}/file", data.display())), "0\n");
    });
}

#[test]
fn devices_come_by_path_or_from_a_cdi_specification() {
    story(async |node| {
        let (dir, pod) = (scratch(), node.run_pod(host_pod("web")).await);
        shell(&format!(
            "cd {}; mknod node c 60 7; mkdir cdi; echo '{{broken' >cdi/broken.json; echo driver >library",
            dir.display()
        ));
        // No driver has this number, so an open that the filter allows fails in another way.
        let open = "(: </dev/x) 2>&1 | sed 's/.*: //'; (: >/dev/x) 2>&1 | sed 's/.*: //'";
        let device = cri::Device {
            container_path: "/dev/x".into(),
            host_path: format!("{}/node", dir.display()),
            permissions: "r".into(),
        };
        assert_eq!(
            node.output(&pod, container("a", open).with(|config| config.devices = vec![device]))
                .await,
            "No such device or address\nOperation not permitted\n"
        );

        let specification = format!(
            "cdiVersion: 0.6.0\r\nkind: vendor.test/gpu\r\ncontainerEdits:\r\n  env: [DRIVER=1]\r\n  mounts: [{{hostPath: {0}/library, containerPath: /library, options: [bind, ro]}}]\r\n  \
             hooks: [{{hookName: createContainer, path: /bin/touch, args: [touch, hooked]}}]\r\n\
             devices:\r\n- name: '0'\r\n  containerEdits: {{deviceNodes: [{{path: /dev/x, hostPath: {0}/node}}], additionalGids: [44]}}\r\n",
            dir.display()
        );
        std::fs::write(dir.join("cdi/gpu.yaml"), specification).unwrap();
        let asking = |name: &str| {
            container("a", &format!("echo $DRIVER $(cat /library) $(ls /hooked) $(id -G); {open}"))
                .with(|config| config.cdi_devices = vec![cri::CdiDevice { name: name.into() }])
        };
        assert_eq!(
            node.output(&pod, asking("vendor.test/gpu=0")).await,
            format!("1 driver /hooked 0 44\n{}", "No such device or address\n".repeat(2))
        );
        assert_refused(
            node.try_create(&pod, asking("vendor.test/gpu=1")).await,
            Code::InvalidArgument,
            "broken.json",
        );
    });
}

#[test]
fn root_in_a_container_cannot_change_the_hosts_null_device_or_the_runtime() {
    story(async |node| {
        let pod = node
            .run_pod(pod("web").with(|config| config.namespaces().set_pid(NamespaceMode::Pod)))
            .await;
        let id = node.launch(&pod, debugger("a")).await;
        assert!(node.sh(&id, "! chmod 0 /proc/1/exe 2>&1").await.contains("Read-only"));
        let identity = "stat -Lc %d:%i";
        assert_eq!(
            node.sh(&id, &format!("{identity} /dev/stdin")).await,
            node.sh(&id, &format!("{identity} /dev/null")).await
        );
        node.sh(&id, "rm /dev/null").await;
        assert_refused(node.try_exec(&id, &["true"], 0).await, Code::Unknown, "/dev/null");
    });
}

#[test]
fn a_pods_and_an_images_annotations_never_reach_the_runtime() {
    story(async |node| {
        let steer = || [("org.systemd.property.ExecStart", "steer"), ("run.oci.handler", "steer")];
        let labelled =
            Image::busybox().with("Labels", json!(std::collections::BTreeMap::from(steer())));
        let name = node.provide("labelled", &labelled).await;
        let map = || steer().map(|(key, value)| (key.into(), value.into())).into();
        let pod = node
            .run_pod(pod("web").with(|config| (config.annotations, config.labels) = (map(), map())))
            .await;
        let config = sleeper("a").with(|config| {
            (config.annotations, config.labels, config.image) = (map(), map(), Some(image(&name)))
        });
        let id = node.launch(&pod, config).await;
        let spec = node.details(&id).await["runtimeSpec"].to_string();
        assert!(spec.contains("sleep") && !spec.contains("steer"), "{spec}");
        assert_eq!(node.status(&id).await.annotations, map());
    });
}

#[test]
fn containers_of_one_image_share_no_environment() {
    story(async |node| {
        let name = node.provide("app", &Image::busybox().with("Env", json!(["A=image"]))).await;
        let pod = node.run_pod(host_pod("web")).await;
        let show = || container("a", "echo $A $B").with(|config| config.image = Some(image(&name)));
        let secrets =
            ["A", "B"].map(|key| cri::KeyValue { key: key.into(), value: "secret".into() });
        assert_eq!(
            node.output(&pod, show().with(|config| config.envs = secrets.into())).await,
            "secret secret\n"
        );
        assert_eq!(node.output(&pod, show()).await, "image\n");
    });
}
