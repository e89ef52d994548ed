//! Pushes to the real docker-registry, and to scripted ones that misbehave.

use davit_image::{Digest, Error, ErrorKind, Login, Progress};

use crate::artifacts::{BYTES, artifact};
use crate::distribution::{HTPASSWD, Registry};
use crate::harness::{Fixture, Node, Reply, Request, Scripted, Tar};
use crate::harness::{assert_fails, noise, password, run};

fn app() -> Fixture {
    Fixture::of(&[
        Tar::new().dir("d").file("d/base", noise(500_000)),
        Tar::new().file("d/own", "x"),
    ])
}

async fn push(node: &Node, image: &str, to: &str, login: &Login) -> Result<Digest, Error> {
    node.store.push(image, &to.parse()?, login, &Progress::default()).await
}

#[tokio::test]
async fn a_pushed_image_is_the_same_image_to_skopeo_and_to_a_pull() {
    let (registry, alice) = (Registry::start(&[HTPASSWD]), password("alice", "wonderland"));
    for keeps in [false, true] {
        let (node, other, fixture) =
            (Node::with(|options| options.keep_layer_blobs = keeps), Node::new(), app());
        let image = node.pull_fixture(&fixture).await.unwrap();
        let (name, to) = (&image.tags[0], format!("{}/keeps/{keeps}:v2", registry.host));
        assert_fails(push(&node, name, &to, &Login::default()).await, ErrorKind::Denied, "401");

        let digest = push(&node, name, &to, &alice).await.unwrap();

        assert_eq!(digest.to_string() == fixture.digest(), keeps);
        assert_eq!(push(&node, name, &to, &alice).await.unwrap(), digest);
        let pulled = other.pull_as(&to, &alice).await.unwrap();
        assert_eq!((&pulled.id, pulled.digests[0].ends_with(digest.hex())), (&image.id, true));
        assert_eq!(other.mount(&pulled).tree(), node.mount(&image).tree());
        let access = "--src-tls-verify=false --src-creds alice:wonderland";
        let copy =
            format!("skopeo --insecure-policy copy -q {access} docker://{to} docker-archive:a.tar");
        run(&copy, node.home.path());
        assert_eq!(node.dirs_on_disk().await, 2);
        assert_eq!(run("ls store/tmp", node.home.path()), "");
    }
}

#[tokio::test]
async fn within_its_own_registry_an_image_keeps_its_digest_without_its_blobs() {
    let (node, registry) = (Node::new(), Registry::start(&[]));
    let name = registry.push(&app(), "team/app", "--format v2s2");
    let image = node.pull(&name).await.unwrap();
    for to in ["team/app:v2", "other/app:v1"] {
        let digest =
            push(&node, &name, &format!("{}/{to}", registry.host), &Login::default()).await;
        assert!(image.digests[0].ends_with(digest.unwrap().hex()), "{to}");
    }
    let wrong = format!("{}/team/app@{}", registry.host, Digest::of(b""));
    let pushed = push(&node, &name, &wrong, &Login::default()).await;
    assert_fails(pushed, ErrorKind::InvalidReference, "push it to a tag");

    // Elsewhere Docker's types give way to OCI's, with the manifest.
    let elsewhere = Registry::start(&[]);
    let to = format!("{}/app:1", elsewhere.host);
    push(&node, &name, &to, &Login::default()).await.unwrap();
    let manifest =
        run(&format!("skopeo inspect --raw --tls-verify=false docker://{to}"), node.home.path());
    assert!(manifest.contains("tar+gzip") && !manifest.contains("vnd.docker"), "{manifest}");
}

#[tokio::test]
async fn an_artifact_of_files_is_pushed_as_it_came() {
    let (node, registry) = (Node::new(), Registry::start(&[]));
    let fixture = artifact(&[(BYTES, "weights", &noise(300_000)), (BYTES, "empty", b"")]);
    let image = node.pull_fixture(&fixture).await.unwrap();
    let to = format!("{}/model:1", registry.host);
    assert_eq!(push(&node, &image.tags[0], &to, &Login::default()).await.unwrap(), image.id);
    assert_eq!(Node::new().pull(&to).await.unwrap().id, image.id);
}

#[tokio::test]
async fn damaged_content_is_not_pushed() {
    let (node, registry) = (Node::new(), Registry::start(&[]));
    let image = node.pull_fixture(&artifact(&[(BYTES, "f", &noise(300_000))])).await.unwrap();
    run("printf xx | dd of=store/l/0/f conv=notrunc", node.home.path());
    let to = format!("{}/model:1", registry.host);
    assert_fails(
        push(&node, &image.tags[0], &to, &Login::default()).await,
        ErrorKind::Corrupt,
        "is damaged",
    );
    assert_fails(node.pull(&to).await, ErrorKind::NotFound, "404");
}

/// A registry that has nothing, and has uploads sent to `location`.
fn receive(request: &Request, location: &str) -> Reply {
    match &*request.method {
        "HEAD" => Reply::new(404, ""),
        "POST" => Reply::new(202, "").with("Location", format!("{location}/upload?state=1")),
        _ => Reply::new(201, ""),
    }
}

#[tokio::test]
async fn a_token_is_for_pushing_and_does_not_follow_an_upload_to_another_host() {
    let (node, empty) = (Node::new(), Fixture::of(&[]));
    let image = node.pull_fixture(&artifact(&[(BYTES, "f", b"text")])).await.unwrap();
    let storage = Scripted::serving(&empty).script(|request, _| match request.repeat {
        0 => Reply::new(503, ""),
        _ => Reply::new(201, ""),
    });
    let location = storage.url();
    let registry = Scripted::serving(&empty).script(move |request, _| {
        let realm = format!(r#"Bearer realm="http://{}/token""#, request.header("host"));
        match request.header("authorization") {
            _ if request.is_for("/token") => Reply::new(200, r#"{"token": "good"}"#),
            "Bearer good" => receive(request, &location),
            _ => Reply::new(401, "").with("WWW-Authenticate", realm),
        }
    });

    push(&node, &image.tags[0], &registry.name(), &password("alice", "secret")).await.unwrap();

    assert!(registry.requests("/token")[0].body.contains("team%2Fapp%3Apull%2Cpush"));
    let uploads = storage.requests("/upload?state=1&digest=sha256");
    assert_eq!(
        uploads.iter().map(|it| &*it.body).collect::<Vec<_>>(),
        ["text", "text", "{}", "{}"]
    );
    assert!(uploads.iter().all(|request| request.header("authorization").is_empty()));
}

#[tokio::test]
async fn a_mirror_is_pushed_to_only_if_it_asks_for_that() {
    let (node, empty) = (Node::new(), Fixture::of(&[]));
    let image = node.pull_fixture(&empty).await.unwrap();
    for (capabilities, expected) in [("", [0, 1]), (r#"capabilities = ["push"]"#, [1, 0])] {
        let [mirror, server] =
            [(); 2].map(|()| Scripted::serving(&empty).script(|request, _| receive(request, "")));
        let hosts =
            format!("server = {:?}\n[host.{:?}]\n{capabilities}", server.url(), mirror.url());
        node.configure("a.test", &hosts);
        push(&node, &image.tags[0], "a.test/app:1", &Login::default()).await.unwrap();
        assert_eq!([mirror, server].map(|it| it.requests("/manifests/").len()), expected);
    }
    node.configure("a.test", "server = \"http://127.0.0.1:1\"\ncapabilities = [\"pull\"]");
    let pushed = push(&node, &image.tags[0], "a.test/app:1", &Login::default()).await;
    assert_fails(pushed, ErrorKind::Unavailable, "the capability \"push\"");
    node.configure("_default", "server = \"http://127.0.0.1:1\"");
    let pushed = push(&node, &image.tags[0], "b.test/app:1", &Login::default()).await;
    assert_fails(pushed, ErrorKind::Unavailable, "the capability \"push\"");
}
