//! Artifacts as image volumes.

use davit_tests::image::Blob;
use davit_tests::operator::operator;
use davit_tests::registry::ADDRESS;

use crate::prelude::*;

/// Has skopeo push a model of two files and a tree, as ORAS would have laid it out.
fn push_model() {
    let blob = |media_type: &str, bytes: Vec<u8>, title: Option<&str>| {
        let blob = Blob { media_type: media_type.into(), bytes };
        let mut descriptor = blob.descriptor();
        let hex = &descriptor["digest"].as_str().unwrap()["sha256:".len()..];
        std::fs::write(scratch().join("model/blobs/sha256").join(hex), &blob.bytes).unwrap();
        title.inspect(|it| {
            descriptor["annotations"] = json!({"org.opencontainers.image.title": it})
        });
        descriptor
    };
    operator(
        r#"mkdir -p model/blobs/sha256; echo '{"imageLayoutVersion":"1.0.0"}' >model/oci-layout"#,
    );
    let (tar, kind) =
        ("application/vnd.oci.image.layer.v1.tar", "application/vnd.oci.image.manifest.v1+json");
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": kind,
        "artifactType": "application/vnd.example.model",
        "config": blob("application/vnd.oci.empty.v1+json", "{}".into(), None),
        "layers": [
            blob("application/octet-stream", "weights\n".into(), Some("small/model.bin")),
            blob(tar, "notes\n".into(), Some("README")),
            blob(tar, Layer::default().file("words/en", "words\n").into_tar(), Some("words")),
        ],
    });
    let index =
        json!({"schemaVersion": 2, "manifests": [blob(kind, manifest.to_string().into(), None)]});
    std::fs::write(scratch().join("model/index.json"), index.to_string()).unwrap();
    operator(&format!(
        "{} --insecure-policy copy -q --preserve-digests --dest-tls-verify=false oci:model docker://{ADDRESS}/library/model:1",
        davit_tests::judge("skopeo").display()
    ));
}

#[test]
fn an_artifact_is_mounted_for_any_user_and_cannot_be_run() {
    story(async |node| {
        push_model();
        let id = node.pull("model:1").await;
        let mount = |path: &str, sub_path: &str| cri::Mount {
            image: Some(image(&id)),
            image_sub_path: sub_path.into(),
            readonly: true,
            ..volume("", path)
        };
        let script = "cd /m; cat small/model.bin README words/en /one; touch new 2>&1 || true";
        let reader = container("a", script).with(|config| {
            config.mounts = vec![mount("/m", ""), mount("/one", "small/model.bin")];
            config.security().run_as_user = Some(cri::Int64Value { value: 1000 });
        });
        let pod = node.run_pod(host_pod("web")).await;

        let reader = node.launch(&pod, reader).await;
        node.exit_of(&reader).await;

        assert_eq!(
            node.log(&reader).await,
            "weights\nnotes\nwords\nweights\ntouch: new: Read-only file system\n"
        );
        let run = container("b", "true").with(|config| config.image = Some(image("model:1")));
        assert_refused(node.try_create(&pod, run).await, Code::InvalidArgument, "cannot be run");
        assert_eq!(
            operator("davit image inspect model:1 | jq -c '.[] | [.artifact, .config]'"),
            "[true,null]\n"
        );
        // The volume's container keeps it from a prune.
        assert_eq!(operator("davit image prune --all --dry-run"), "");
    });
}
