//! A checkpoint that differs from the request, that is damaged, or that was made to do harm.

use base64::prelude::*;
use davit_tests::operator::{assert_fails, operator};
use prost::Message;
use serde_json::Value;
use tar::EntryType;

use super::*;

async fn assert_not_restored(
    node: &Node,
    dir: &Path,
    configs: &[cri::ContainerConfig],
    words: &str,
) {
    let status = node.try_restore_pod(dir, pod("copy"), configs).await.unwrap_err();
    assert!(status.message().contains(words), "expected {words:?}, got {status:?}");
    assert_eq!(node.pod_files(), Vec::<PathBuf>::new(), "{words}");
    assert_eq!(listing(&node.root.join("checkpoints")), "");
}

fn edit_manifest(dir: &Path, edit: impl FnOnce(&mut Value)) {
    let path = dir.join("pod/manifest.json");
    let mut manifest = std::fs::read_to_string(&path).unwrap().parse().unwrap();
    edit(&mut manifest);
    std::fs::write(path, manifest.to_string()).unwrap();
}

/// Replaces the first container's writable layer, and mends the checksum.
fn forge_layer(dir: &Path, tar: &[u8]) {
    let mut sum = flate2::Crc::new();
    sum.update(tar);
    std::fs::write(dir.join("pod/0/rootfs-diff.tar"), tar).unwrap();
    edit_manifest(dir, |manifest| manifest["checksums"]["0/rootfs-diff.tar"] = sum.sum().into());
}

/// An archive of one empty entry of root's.
fn entry(kind: EntryType, mode: u32, attribute: Option<&str>) -> Vec<u8> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_ustar());
    let key = attribute.map(|name| format!("SCHILY.xattr.{name}"));
    archive.append_pax_extensions(key.iter().map(|key| (&**key, &b"y"[..]))).unwrap();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(0);
    archive.append_data(&mut header, "planted", &b""[..]).unwrap();
    archive.into_inner().unwrap()
}

#[test]
fn a_request_that_differs_from_the_checkpoint_is_refused_by_name() {
    with_criu(async |node| {
        let other =
            node.provide("other", &Image::busybox().layer(Layer::default().file("x", "x"))).await;
        let config =
            sleeper("a").with(|it| it.mounts = vec![volume(scratch().join("secrets"), "/secrets")]);
        let dir = saved(node, config.clone()).await;
        let changed =
            |change: &dyn Fn(&mut cri::ContainerConfig)| vec![config.clone().with(change)];
        let secret = cri::KeyValue { key: "TOKEN".into(), value: "hunter2".into() };
        for (configs, words) in [
            (vec![], "lacks the checkpoint's container \"a\""),
            (vec![config.clone(), sleeper("b")], "has no container \"b\""),
            (vec![config.clone(), config.clone()], "named twice"),
            (changed(&|it| it.image = Some(image(&other))), "in its image"),
            (changed(&|it| it.command = vec!["true".into()]), "in its command"),
            (changed(&|it| it.envs = vec![secret.clone()]), "variable \"TOKEN\""),
            (changed(&|it| it.security().run_as_user = id(1000)), "in its user"),
            (changed(&|it| it.mounts.clear()), "a mount at \"/secrets\": it asks for none"),
            (changed(&|it| it.security().no_new_privs = true), "in no_new_privs"),
            (changed(&|it| it.security().seccomp = None), "in seccomp"),
        ] {
            assert_not_restored(node, &dir, &configs, words).await;
        }

        // Where a volume comes from is the request's to say.
        shell("mkdir $SCRATCH/harmless; touch $SCRATCH/harmless/file $SCRATCH/secrets/key");
        let moved = changed(&|it| it.mounts = vec![volume(scratch().join("harmless"), "/secrets")]);
        let moved = [moved[0].clone().with(|it| it.mounts[0].readonly = true)];
        let (_, ids) = resume(node, &dir, pod("copy"), &moved).await;
        assert_eq!(node.sh(&ids[0], "! touch /secrets/new && ls /secrets").await, "file\n");

        let again = node.try_restore_pod(&dir, pod("copy"), &moved).await;
        assert_refused(again, Code::AlreadyExists, "is reserved");
        assert_eq!(node.status(&ids[0]).await.state(), ContainerState::ContainerRunning);
    });
}

#[test]
fn a_damaged_checkpoint_is_refused_and_nothing_outside_it_is_read() {
    with_criu(async |node| {
        let (sound, dir) = (saved(node, sleeper("a")).await, scratch().join("damaged"));
        for (damage, words) in [
            ("rm -r pod", "o such file"),
            ("truncate -s 100 pod/manifest.json", "EOF while parsing"),
            ("truncate -s 5M pod/manifest.json", "larger than the limit"),
            ("sed -i 's/\"version\": 1/\"version\": 2/' pod/manifest.json", "it has version 2"),
            (
                "sed -i 's,checkpoint/pstree,checkpoint/../pstree,' pod/manifest.json",
                "a file named \"../pstree.img\"",
            ),
            ("truncate -s -1 pod/0/checkpoint/pages-1.img", "pages-1.img\": it is damaged"),
            ("rm pod/shm.tar; mkfifo pod/shm.tar", "not a regular file"),
            ("ln -sf $SCRATCH/saved/pod/0/checkpoint/pstree.img pod/0/checkpoint", "o such file"),
        ] {
            shell(&format!("rm -rf {dir:?}; cp -a {sound:?} {dir:?}; cd {dir:?}; {damage}"));
            assert_not_restored(node, &dir, &[sleeper("a")], words).await;
        }
    });
}

#[test]
fn a_forged_layer_grants_nothing_and_stays_in_its_root() {
    with_criu(async |node| {
        let configs = [sleeper("a").with(|it| it.security().run_as_username = "app".into())];
        // Without CAP_SYS_RESOURCE, CRIU can dump only root's processes.
        let dir = saved(node, sleeper("a")).await;
        edit_manifest(&dir, |manifest| manifest["containers"][0]["traits"] = json!({}));
        let outside =
            Layer::default().symlink("up", scratch().to_str().unwrap()).file("up/planted", "x");
        for (tar, words) in [
            (entry(EntryType::Block, 0o666, None), "cannot grant a device"),
            (entry(EntryType::Regular, 0o4755, None), "a set-id file"),
            (entry(EntryType::Regular, 0o755, Some("security.capability")), "security.capability"),
            (
                entry(EntryType::Directory, 0o755, Some("trusted.overlay.redirect")),
                "trusted.overlay",
            ),
            (outside.into_tar(), "its directory is not in the archive"),
            (Layer::default().hard_link("key", "../../record").into_tar(), "o such file"),
        ] {
            forge_layer(&dir, &tar);
            assert_not_restored(node, &dir, &configs, words).await;
        }
        assert!(!scratch().join("planted").exists());

        forge_layer(
            &dir,
            &Layer::default().file("etc/passwd", "app:x:0:0::/:/bin/sh\n").into_tar(),
        );
        let (_, ids) = node.try_restore_pod(&dir, pod("copy"), &configs).await.unwrap();
        assert_eq!(node.status(&ids[0]).await.user.unwrap().linux.unwrap().uid, 1000);
        assert_refused(node.try_start(&ids[0]).await, Code::Unknown, "it has uid 0");
    });
}

#[test]
fn a_forged_tmpfs_changes_no_other_mount() {
    with_criu(async |node| {
        node.pull(BUSYBOX).await;
        operator(&format!(
            "mkdir data; davit run -d --name web -v ./data:/data:ro {BUSYBOX} sleep 999"
        ));
        operator("davit pod checkpoint web saved; davit pod rm web");
        for (path, options) in
            [("/data", "size=1m\tremount\trw"), ("/x:size=/../data", "remount rw")]
        {
            edit_manifest(&scratch().join("saved"), |manifest| {
                let saved = BASE64_STANDARD.decode(manifest["request"].as_str().unwrap()).unwrap();
                let mut request = cri::RestorePodRequest::decode(&*saved).unwrap();
                let annotation = (format!("davit/tmpfs:{path}"), options.into());
                request.container_configs[0].annotations = [annotation].into();
                manifest["request"] = BASE64_STANDARD.encode(request.encode_to_vec()).into();
            });
            assert_fails(
                "davit pod restore -v ./data:/data:ro saved",
                1,
                "\"remount\" is not among",
            );
        }
    });
}

#[test]
fn images_that_lie_about_their_privileges_never_run() {
    with_criu(async |node| {
        let mighty = sleeper("a").with(|config| {
            config.security().capabilities.get_or_insert_default().add_capabilities =
                vec!["SYS_ADMIN".into()];
        });
        let unfiltered = sleeper("a").with(|config| config.security().seccomp = None);
        for (config, honest, forged) in [
            (mighty, "in its capabilities", "CAP_SYS_ADMIN"),
            (unfiltered, "in seccomp", "seccomp filter"),
        ] {
            let dir = saved(node, config).await;
            assert_not_restored(node, &dir, &[sleeper("a")], honest).await;
            edit_manifest(&dir, |manifest| manifest["containers"][0]["traits"] = json!({}));
            let (copy, ids) =
                node.try_restore_pod(&dir, pod("copy"), &[sleeper("a")]).await.unwrap();
            assert_refused(node.try_start(&ids[0]).await, Code::Unknown, forged);
            assert!(process::all().iter().all(|process| process.name != "sleep"));
            node.delete_pod(&copy).await;
            std::fs::remove_dir_all(dir).unwrap();
        }
    });
}
