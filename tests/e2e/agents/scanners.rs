//! The real Trivy, which reads an image's layers through the content calls.

use super::*;

/// A Debian with one package.
fn debian() -> Image {
    let status =
        "Package: hello\nStatus: install ok installed\nArchitecture: all\nVersion: 2.10-3\n\n";
    let files =
        Layer::default().file("etc/debian_version", "12.5\n").file("var/lib/dpkg/status", status);
    Image::busybox().layer(files)
}

fn trivy() -> String {
    format!(
        "CONTAINERD_ADDRESS={} CONTAINERD_NAMESPACE=k8s.io TMPDIR=. {} image --quiet --cache-dir trivy \
         --cache-backend memory --image-src containerd --format cyclonedx --output sbom.json \
         --offline-scan --skip-db-update --skip-java-db-update --skip-version-check \
         --disable-telemetry {APP}",
        node::SOCKET,
        davit_tests::judge("trivy").display(),
    )
}

fn assert_trivy_finds_the_package() {
    operator(&trivy());
    let sbom = std::fs::read_to_string(scratch().join("sbom.json")).unwrap();
    assert!(
        sbom.contains("pkg:deb/debian/hello@2.10-3") && sbom.contains(&debian().id()),
        "{sbom}"
    );
}

#[test]
fn trivy_lists_the_packages_of_a_pulled_image_whose_blobs_are_kept() {
    story_with_blobs(async |node| {
        node.registry.push_index("app:1", &debian()).await;
        node.pull(APP).await;
        assert_trivy_finds_the_package();
    });
}

#[test]
fn without_blobs_trivy_is_told_why_not_and_reads_what_was_loaded_uncompressed() {
    story(async |node| {
        node.registry.push("app:1", &debian()).await;
        node.pull(APP).await;
        assert_fails(&trivy(), 1, "keep_layer_blobs");
        node.remove_image(APP).await;

        write_archive(node, &debian(), &format!("docker-archive:app.tar:{APP}")).await;
        ctr("images import app.tar");
        assert_trivy_finds_the_package();
    });
}
