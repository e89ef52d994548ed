//! The node's own logins, from a Docker config.json.

use davit_image::{Error, ErrorKind, Image, Login};
use serde_json::{Value, json};

use crate::auth::{ALICE, basic};
use crate::harness::{Fixture, Node, Reply, Scripted, assert_fails, password};

/// `alice:secret`.
const AUTH: &str = "YWxpY2U6c2VjcmV0";

fn node() -> Node {
    Node::with(|options| {
        options.auth_file = Some(options.registry_config_dirs[0].with_file_name("config.json"));
    })
}

async fn pull_with(node: &Node, file: &Value, name: &str) -> Result<Image, Error> {
    std::fs::write(node.path("config.json"), file.to_string()).unwrap();
    node.pull(name).await
}

#[tokio::test]
async fn the_file_is_read_at_each_pull_in_any_of_its_forms() {
    let (node, registry) = (node(), Scripted::serving(&Fixture::hello("x")).script(basic));
    let (host, alice) = (&registry.host, json!({"auth": AUTH}));
    let bob = json!({"username": "bob", "password": "x"});
    let at = |path: &str| format!("{host}{path}");
    for (file, refusal) in [
        (json!({"auths": {host: alice}, "detachKeys": "ctrl-a"}), ""),
        (json!({"Auths": {host: {"Username": "alice", "Password": "secret", "auth": null}}}), ""),
        (json!({"auths": {format!("https://{host}/v1/"): {"auth": "YWxpY2U6\nc2VjcmV0"}}}), ""),
        (json!({host: alice}), ""),
        (json!({"auths": {host: bob, at("/team"): alice, at("/team/ap"): bob}}), ""),
        (json!({"auths": {host: alice, "other.test": {"auth": "?"}}, "credsStore": "pass"}), ""),
        (json!({"auths": {host: bob}}), "with the login in"),
        (json!({"auths": {"127.0.0.1": alice, at("/other"): alice}}), "without credentials"),
        (json!({"credHelpers": {"other.test": "gcr"}}), "without credentials"),
        (json!({"credHelpers": {host: "ecr-login"}}), "docker-credential-ecr-login"),
        (json!({"auths": {host: {}}, "credsStore": "pass"}), "docker-credential-pass"),
    ] {
        match pull_with(&node, &file, &registry.name()).await {
            outcome if refusal.is_empty() => assert_eq!(outcome.unwrap().tags, [registry.name()]),
            outcome => drop(assert_fails(outcome, ErrorKind::Denied, refusal)),
        }
    }
}

#[tokio::test]
async fn a_pulls_own_login_comes_first() {
    let (node, registry) = (node(), Scripted::serving(&Fixture::hello("x")).script(basic));
    pull_with(&node, &json!({&registry.host: {"auth": AUTH}}), &registry.name()).await.unwrap();
    let outcome = node.pull_as(&registry.name(), &password("bob", "x")).await;
    assert_fails(outcome, ErrorKind::Denied, "with the credentials given");

    let (name, bob) = (registry.name().parse().unwrap(), password("bob", "x"));
    for (login, is_said_to_be_used) in
        [(Login::default(), true), (Login { server: Some("other.test".into()), ..bob }, false)]
    {
        let answer = node.store.survey(&name, &login).await.unwrap().remove(0);
        assert!(answer.outcome.unwrap().is_ok());
        assert_eq!(answer.gets_login, is_said_to_be_used);
    }
}

#[tokio::test]
async fn a_mirror_gets_only_the_entry_under_its_own_name() {
    let fixture = Fixture::hello("x");
    let mirror = Scripted::serving(&fixture).script(basic);
    let upstream = Scripted::serving(&fixture).script(|it, _| basic(it, Reply::new(404, "")));
    let (node, servers) = (node(), (upstream.url(), mirror.url()));
    let file =
        format!("server = '{}'\n[host.'{}']\nforward_credentials = true", servers.0, servers.1);
    node.configure("docker.io", &file);
    let logs_in =
        |to: &Scripted| to.requests("").iter().any(|it| it.header("authorization") == ALICE);

    let for_hub = json!({"auths": {"https://index.docker.io/v1/": {"auth": AUTH}}});
    assert_fails(pull_with(&node, &for_hub, "app").await, ErrorKind::NotFound, "404");
    assert_eq!((logs_in(&upstream), logs_in(&mirror)), (true, false));

    let for_mirror = json!({"auths": {&mirror.host: {"auth": AUTH}}});
    assert_eq!(pull_with(&node, &for_mirror, "app").await.unwrap().id, fixture.id);
}

#[tokio::test]
async fn an_endpoint_without_a_usable_login_does_not_stop_another() {
    let (node, fixture) = (node(), Fixture::hello("x"));
    let (mirror, upstream) = (Scripted::serving(&fixture), Scripted::serving(&fixture));
    node.configure(
        "docker.io",
        &format!("server = '{}'\n[host.'{}']", upstream.url(), mirror.url()),
    );
    let file = json!({"credHelpers": {&upstream.host: "cloud"}});
    assert_eq!(pull_with(&node, &file, "app").await.unwrap().id, fixture.id);
    assert!(upstream.requests("").is_empty());
}

#[tokio::test]
async fn a_file_that_cannot_be_used_stops_the_pull_and_is_not_quoted() {
    let (node, registry) = (node(), Scripted::serving(&Fixture::hello("x")));
    let missing = node.pull(&registry.name()).await;
    assert_fails(missing, ErrorKind::Unavailable, "config.json: No such file");
    for (file, words) in [
        (json!({"auths": "hunter2"}), "auths: expected an object"),
        (json!({&registry.host: {"auth": ["hunter2"]}}), "auth: expected a string"),
        (json!({"auths": {&registry.host: {"auth": "hunter2"}}}), "not USER:PASSWORD in base64"),
    ] {
        let outcome = pull_with(&node, &file, &registry.name()).await;
        assert!(!assert_fails(outcome, ErrorKind::Unavailable, words).contains("hunter2"));
    }
    assert!(registry.requests("").is_empty());
}
