use cri::MountPropagation::*;

use crate::prelude::*;

fn mounting(mounts: Vec<cri::Mount>, script: &str) -> cri::ContainerConfig {
    container("a", script).with(|config| config.mounts = mounts)
}

#[test]
fn volumes_nest_in_any_order_and_replace_the_standard_mounts() {
    story(async |node| {
        let dir = scratch();
        shell(&format!(
            "cd {}; mkdir inner; echo inner >inner/file; ln -s inner link; echo own >hosts",
            dir.display()
        ));
        let mounts = vec![
            volume(dir.join("link"), "/data/inner"),
            volume(dir.join("made"), "/data/"),
            volume(dir.join("hosts"), "/etc/hosts"),
        ];
        let pod = node.run_pod(host_pod("web")).await;
        assert_eq!(
            node.output(&pod, mounting(mounts, "cat /data/inner/file /etc/hosts; touch /data/new"))
                .await,
            "inner\nown\n"
        );
        assert!(dir.join("made/new").exists());
    });
}

#[test]
fn mounts_propagate_only_as_asked() {
    story(async |node| {
        let pod =
            node.run_pod(host_pod("web").with(|config| config.security().privileged = true)).await;
        for (propagation, inward, outward) in [
            (PropagationPrivate, false, false),
            (PropagationHostToContainer, true, false),
            (PropagationBidirectional, true, true),
        ] {
            let dir = scratch().join(propagation.as_str_name());
            shell(&format!("mkdir -p {0}/in {0}/out; mount --bind {0} {0}", dir.display()));
            let mount = cri::Mount { propagation: propagation.into(), ..volume(&dir, "/data") };
            let id = node
                .launch(
                    &pod,
                    mounting(vec![mount], "exec sleep 1000")
                        .with(|config| config.security().privileged = true),
                )
                .await;
            shell(&format!("mount -t tmpfs in {0}/in; touch {0}/in/file", dir.display()));
            let seen = node
                .sh(&id, "mount -t tmpfs out /data/out; touch /data/out/file; ls /data/in")
                .await;
            assert_eq!(
                (seen == "file\n", dir.join("out/file").exists()),
                (inward, outward),
                "{propagation:?}"
            );
            node.try_remove(&id).await.unwrap();
            shell(&format!("umount -R {}", dir.display()));
        }

        let dir = scratch().join("private");
        shell(&format!("mkdir {0}; mount --make-private -t tmpfs private {0}", dir.display()));
        let mount =
            cri::Mount { propagation: PropagationHostToContainer.into(), ..volume(&dir, "/data") };
        assert_refused(
            node.try_create(&pod, mounting(vec![mount], "true")).await,
            Code::FailedPrecondition,
            "not a shared mount",
        );
        shell(&format!("umount {}", dir.display()));
    });
}

#[test]
fn read_only_reaches_submounts_only_when_recursive_and_the_hosts_is_never_lifted() {
    story(async |node| {
        let (dir, pod) = (scratch().join("data"), node.run_pod(host_pod("web")).await);
        shell(&format!(
            "mkdir -p {0}/sub {0}/locked; mount -t tmpfs sub {0}/sub; mount --bind -o ro {0}/locked {0}/locked",
            dir.display()
        ));
        let script = "for dir in /data /data/sub; do touch $dir/file 2>/dev/null && printf y || printf n; done";
        let with = |readonly, recursive_read_only| {
            mounting(
                vec![cri::Mount { readonly, recursive_read_only, ..volume(&dir, "/data") }],
                script,
            )
        };
        assert_eq!(node.output(&pod, with(true, false)).await, "ny");
        assert_eq!(node.output(&pod, with(true, true)).await, "nn");
        assert_refused(
            node.try_create(&pod, with(false, true)).await,
            Code::InvalidArgument,
            "must be read-only",
        );
        assert_eq!(
            node.output(&pod, mounting(vec![volume(dir.join("locked"), "/data")], script)).await,
            "nn"
        );
        shell(&format!("umount {0}/sub {0}/locked", dir.display()));
    });
}

#[test]
fn an_images_volume_is_seeded_with_its_content_owner_and_mode() {
    story(async |node| {
        let layer = Layer::default()
            .symlink("link", "/../real")
            .owned_by(1000)
            .dir("empty", 0o750)
            .file("real/file", "seed\n");
        let name = node
            .provide(
                "app",
                &Image::busybox()
                    .layer(layer)
                    .with("Volumes", json!({"/empty": {}, "/link": {}, "/absent": {}})),
            )
            .await;
        let config = container("a", "stat -c '%u %a' /empty; cat /link/file; touch /empty/new /link/new; grep -c /absent /proc/mounts").with(|config| {
            (config.image, config.security().readonly_rootfs, config.security().run_as_user) = (Some(image(&name)), true, id(1000));
        });
        assert_eq!(
            node.output(&node.run_pod(host_pod("web")).await, config).await,
            "1000 750\nseed\n1\n"
        );
    });
}

#[test]
fn an_image_can_be_a_read_only_volume_whole_or_in_part() {
    story(async |node| {
        let name = node
            .provide(
                "model",
                &Image::default()
                    .layer(Layer::default().file("dir/file", "data\n").symlink("escape", "/etc")),
            )
            .await;
        let pod = node.run_pod(host_pod("web")).await;
        let part = |sub_path: &str, inside: &str| cri::Mount {
            image: Some(image(&name)),
            image_sub_path: sub_path.into(),
            readonly: true,
            ..volume("", inside)
        };
        let mounts = vec![part("", "/whole"), part("dir", "/dir"), part("dir/file", "/file")];
        let id = node.launch(&pod, mounting(mounts.clone(), "exec sleep 1000")).await;
        assert_eq!(node.status(&id).await.mounts, mounts);
        let second = |mount| {
            mounting(vec![mount], "true")
                .with(|config| config.metadata.as_mut().unwrap().attempt = 1)
        };
        assert_refused(
            node.try_create(&pod, second(part("escape", "/x"))).await,
            Code::InvalidArgument,
            "ImageVolumeMountFailed",
        );
        node.remove_image(&name).await;
        assert_eq!(
            node.sh(&id, "cat /whole/dir/file /dir/file /file; ! touch /whole/new").await,
            "data\n".repeat(3)
        );
    });
}

#[test]
fn mount_options_take_effect_or_are_refused_by_name() {
    story(async |node| {
        let status = node.runtime().status(cri::StatusRequest::default()).await.unwrap();
        assert!(status.into_inner().features.unwrap().mount_options);
        let pod = node.run_pod(host_pod("web")).await;
        let with = |readonly, options: &[&str]| {
            let mount_options = options.iter().map(ToString::to_string).collect();
            let data =
                cri::Mount { readonly, mount_options, ..volume(scratch().join("data"), "/data") };
            container("app", "grep ' /data ' /proc/self/mountinfo | cut -d' ' -f6")
                .with(|config| config.mounts = vec![data])
        };
        assert!(node.output(&pod, with(false, &["noexec"])).await.starts_with("rw,noexec"));
        let all = with(true, &["noexec", "nodev", "nosuid"]);
        assert!(node.output(&pod, all).await.starts_with("ro,nosuid,nodev,noexec"));
        assert_refused(
            node.try_create(&pod, with(true, &["rw"])).await,
            Code::InvalidArgument,
            "\"rw\"",
        );
    });
}

#[test]
fn a_pods_own_files_never_spread_to_the_host_through_a_bidirectional_volume() {
    story(async |node| {
        let dir = scratch().join("etc").display().to_string();
        shell(&format!("mkdir {dir}; echo theirs >{dir}/hostname"));
        let mut etc = volume(&dir, "/etc");
        etc.set_propagation(cri::MountPropagation::PropagationBidirectional);
        let config = container("app", "cat /etc/hostname").with(|config| config.mounts = vec![etc]);
        assert_eq!(node.output(&node.run_pod(pod("web")).await, config).await, "theirs\n");
    });
}
