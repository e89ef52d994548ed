//! The real ctr's commands on images.

use super::*;

fn names_like(pattern: &str) -> String {
    ctr(&format!("images ls -q 'name~={pattern}'"))
}

#[test]
fn images_are_listed_tagged_and_removed_one_name_at_a_time() {
    story(async |node| {
        let (fixture, id) = (app(), app().id());
        let digest = node.registry.push_index("app:1", &fixture).await;
        node.pull(APP).await;
        let by_digest = format!("example.test/app@{digest}");
        let listed = ctr(&format!("images ls -q target.digest=={digest}"));
        assert_eq!(listed, format!("{APP}\n{by_digest}\n{id}\n"));
        let row = ctr(&format!("images ls name=={APP}"));
        assert_shows(&row, &[APP, "image.index.v1+json", &digest, "iB linux/", "image=managed"]);
        assert!(!row.contains("level="), "{row}");

        // As kind does it, and as on containerd, where a tag moves without --force too.
        ctr(&format!("images tag --force {id} example.test/other:1"));
        assert_runs(node, "example.test/other:1").await;
        let mut events = Agent::new().await.subscribe(&["event.name~=other"]).await.unwrap();
        ctr(&format!("images tag {BUSYBOX} example.test/other:1"));
        topics(&mut events, ["/images/update"]).await;
        assert_eq!(node.image("example.test/other:1").await.unwrap().id, Image::busybox().id());
        assert_ctr_fails("images tag example.test/absent:1 example.test/other:1", "not found");

        let stale = api::Descriptor { digest: id.clone(), ..Default::default() };
        let asked = api::DeleteImageRequest { name: APP.into(), target: Some(stale) };
        let deleted = Agent::new().await.call::<()>("Images/Delete", asked).await;
        assert_refused(deleted, Code::NotFound, "another target");
        ctr(&format!("images rm {APP}"));
        assert_eq!(node.image(&id).await.unwrap().repo_digests, [&*by_digest]);
        ctr(&format!("images rm --sync {by_digest}"));
        assert!(node.image(&id).await.is_none());
        assert!(ctr(&format!("images rm {APP}")).contains("image not found"));
        ctr(&format!("images rm {}", Image::busybox().id()));
        assert_eq!(ctr("images ls -q") + &ctr("content ls -q"), "");
    });
}

#[test]
fn kind_loads_a_docker_archive_from_a_pipe() {
    story(async |node| {
        write_archive(node, &app(), &format!("docker-archive:app.tar:{APP}")).await;
        ctr("images import --all-platforms --digests --snapshotter=overlayfs - <app.tar");
        let loaded = node.image(APP).await.unwrap();
        assert_eq!((loaded.id, loaded.pinned), (app().id(), false));
        assert_runs(node, APP).await;

        ctr("images import --label io.cri-containerd.pinned=pinned app.tar");
        assert!(node.image(APP).await.unwrap().pinned);
        let pinned = ctr("images ls -q 'labels.\"io.cri-containerd.pinned\"==pinned'");
        assert!(pinned.contains(APP) && !pinned.contains(BUSYBOX), "{pinned}");
    });
}

#[test]
fn a_base_name_completes_a_bare_tag_or_names_a_digest() {
    story(async |node| {
        write_archive(node, &app(), "oci-archive:tagged.tar:1").await;
        ctr("images import --base-name example.test/app tagged.tar");
        assert_runs(node, APP).await;

        write_archive(node, &app(), "oci-archive:nameless.tar").await;
        ctr("images import --base-name example.test/bare --digests nameless.tar");
        let name = names_like("bare");
        assert!(name.starts_with("example.test/bare@sha256:"), "{name}");
        assert_runs(node, name.trim()).await;

        // On containerd such a name is left out, so it must not be moved here.
        write_archive(node, &app(), &format!("oci-archive:foreign.tar:{BUSYBOX}")).await;
        let refusal = format!("--base-name: it cannot leave out the archive's own name {BUSYBOX}");
        assert_ctr_fails("images import --base-name example.test/app foreign.tar", &refusal);
        assert_eq!(node.image(BUSYBOX).await.unwrap().id, Image::busybox().id());
    });
}

/// Returns the digest of the image's index, and what that is after an export and an import.
async fn export_and_import(node: &Node) -> [String; 2] {
    let digest = node.registry.push_index("app:1", &app()).await;
    node.pull(APP).await;
    ctr(&format!("images export both.tar {APP} {BUSYBOX}"));
    // A slow reader, for which ctr would not wait by itself.
    ctr(&format!("images export - {APP} | dd bs=64 status=none of=piped.tar"));
    for file in ["both.tar", "piped.tar"] {
        assert_shows(&operator(&format!("tar tf {file} | sort")), &["index.json", "oci-layout"]);
        ctr(&format!("images rm {}", app().id()));
        ctr(&format!("images import {file}"));
        assert_eq!(node.image(APP).await.unwrap().id, app().id());
    }
    assert_runs(node, APP).await;
    let image: api::Image = Agent::new().await.get("Images/Get", key(APP)).await.unwrap();
    [digest, image.target.unwrap().digest]
}

#[test]
fn an_export_loads_back_with_its_id() {
    story(async |node| _ = export_and_import(node).await);
}

#[test]
fn with_blobs_kept_an_export_loads_back_with_its_digest() {
    story_with_blobs(async |node| {
        let [before, after] = export_and_import(node).await;
        assert_eq!(before, after);
        ctr(&format!("images export --all-platforms all.tar {APP}"));
    });
}

#[test]
fn options_that_cannot_be_honoured_are_refused_by_name() {
    story(async |node| {
        write_archive(node, &app(), &format!("oci-archive:app.tar:{APP}")).await;
        for option in [
            "--index-name example.test/all:1",
            "--compress-blobs",
            "--snapshotter zfs",
            "--platform linux/s390x",
        ] {
            let name = option.split(" example").next().unwrap();
            assert_ctr_fails(&format!("images import {option} app.tar"), &format!("honour {name}"));
        }
        assert_ctr_fails("images import --label a=b app.tar", "honour the label a=b");
        assert_ctr_fails("images import /etc/passwd", "cannot load");
        assert!(node.image(APP).await.is_none());

        for option in ["--skip-manifest-json", "--skip-non-distributable", "--platform linux/s390x"]
        {
            let export = format!("images export {option} out.tar {BUSYBOX}");
            assert_ctr_fails(&export, &format!("honour {option}"));
        }
        assert_ctr_fails(&format!("images export out.tar {APP}"), "not found");

        // An index with a second platform, which an import leaves behind.
        let mut index: serde_json::Value = serde_json::from_slice(&app().index().bytes).unwrap();
        let mut foreign = app().with("User", json!("1")).manifest().descriptor();
        foreign["platform"] = json!({"os": "linux", "architecture": "s390x"});
        index["manifests"].as_array_mut().unwrap().push(foreign);
        let index = Blob { bytes: index.to_string().into(), ..app().index() };
        std::fs::write(scratch().join("two.tar"), layout(&app(), &index, &[APP.into()])).unwrap();
        ctr("images import --all-platforms two.tar");
        let export = format!("images export --all-platforms out.tar {APP}");
        assert_ctr_fails(&export, "honour --all-platforms");
    });
}
