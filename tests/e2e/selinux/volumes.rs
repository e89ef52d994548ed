//! Relabelling volumes.

use super::*;

fn with_mount(name: &str, mount: cri::Mount) -> cri::ContainerConfig {
    sleeper(name).with(|it| it.mounts = vec![mount])
}

#[test]
#[ignore = "runs in its own guest: make test-selinux"]
fn two_pods_cannot_read_each_others_volumes() {
    enforced(async |node| {
        operator("for pod in a b; do mkdir -p $pod/deep; echo $pod >$pod/deep/secret; done");
        let mut ids = Vec::new();
        for [own, other] in [["a", "b"], ["b", "a"]] {
            let mounts = vec![
                relabelled(scratch().join(own), "/own"),
                volume(scratch().join(other).join("deep/secret"), "/other"),
            ];
            let config = sleeper("app").with(|it| it.mounts = mounts);
            ids.push((own, node.launch(&node.run_pod(host_pod(own)).await, config).await));
        }
        for (name, id) in ids {
            let own = node.sh(&id, "touch /own/deep/new; cat /own/deep/secret").await;
            assert_eq!((own.trim(), &*denials().await), (name, ""));
            let reply = node.try_exec(&id, &["cat", "/other"], 0).await.unwrap();
            assert_shows(&String::from_utf8_lossy(&reply.stderr), &["Permission denied"]);
            assert_shows(&denials().await, &["container_t:s0:c", "container_file_t:s0:c"]);
        }
    });
}

#[test]
#[ignore = "runs in its own guest: make test-selinux"]
fn relabelling_stays_inside_the_volume() {
    enforced(async |node| {
        operator(
            "mkdir -p outside data/mounted; touch outside/file data/bound; mkfifo data/pipe
            ln -s ../outside data/dir; ln -s $PWD/outside/file data/link
            mount --bind outside data/mounted; mount --bind outside/file data/bound",
        );
        let labels = |paths: &str| operator(&format!("stat -c %C {paths} | sort -u"));
        let (before, web) = (labels("outside outside/file"), node.run_pod(host_pod("web")).await);
        let data = relabelled(scratch().join("data"), "/data");

        let spared = with_mount("spared", data.clone());
        node.launch(&web, spared.with(|it| it.security().selinux_options = options("spc_t", "")))
            .await;
        assert_eq!(labels("data"), before);

        let label = label_of(node, &node.launch(&web, with_mount("app", data)).await).await;
        let expected = format!("system_u:object_r:container_file_t:{}\n", level_in(&label));
        assert_eq!(labels("data data/pipe data/dir data/link"), expected);
        assert_eq!(labels("outside outside/file"), before);

        // One that has the same label for all its files, as the kubelet mounts some.
        operator(
            "mkdir fixed; mount -t tmpfs -o context=system_u:object_r:container_file_t:s0 x fixed",
        );
        let fixed = node
            .launch(&web, with_mount("fixed", relabelled(scratch().join("fixed"), "/data")))
            .await;
        node.sh(&fixed, "touch /data/new").await;
        node.delete_pod(&web).await;
        operator("umount data/mounted data/bound fixed");
    });
}

#[test]
#[ignore = "runs in its own guest: make test-selinux"]
fn neither_the_systems_directories_nor_a_symlink_is_relabelled() {
    enforced(async |node| {
        operator("mkdir data alias; ln -s data link; ln -s / top; mount --bind /var/log alias");
        let web = node.run_pod(host_pod("web")).await;
        let of_system = [
            "/",
            "/usr/",
            "/etc/shadow",
            "/root/.ssh",
            "/var/lib/../log",
            "/bin/busybox",
            "top/home",
            "alias",
            "root/images",
            ".",
        ];
        let all = of_system.map(|path| (path, "belongs to the system"));
        for (path, why) in all.into_iter().chain([("link", "symlink"), ("link/", "symlink")]) {
            let config = with_mount("a", relabelled(scratch().join(path), "/data"));
            assert_refused(node.try_create(&web, config).await, Code::InvalidArgument, why);
        }
        operator("umount alias");
    });
}

#[test]
#[ignore = "runs in its own guest: make test-selinux"]
fn davit_run_relabels_a_volume_when_asked() {
    enforced(async |_| {
        let line =
            "mkdir data; echo x >data/file; davit run -v ./data:/data:ro,Z busybox cat /data/file";
        assert_eq!(operator(line), "x\n");
    });
}
