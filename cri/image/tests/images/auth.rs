//! Who is told which secret, and what a token service may answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use davit_image::{Credentials, ErrorKind, Login};

use crate::harness::{Fixture, Node, Reply, Request, Scripted, Tar, assert_fails, password};

/// `alice:secret`.
pub const ALICE: &str = "Basic YWxpY2U6c2VjcmV0";

fn challenge(request: &Request) -> Reply {
    let realm = format!("http://{}/token", request.header("host"));
    Reply::new(401, "").with("WWW-Authenticate", format!(r#"Bearer realm="{realm}",service="svc""#))
}

/// A registry that wants the token `good`, and whose token service answers with `service`.
fn bearer(fixture: &Fixture, service: fn(&Request) -> Reply) -> Scripted {
    Scripted::serving(fixture).script(move |request, reply| match request.header("authorization") {
        _ if request.is_for("/token") => service(request),
        "Bearer good" => reply,
        _ => challenge(request),
    })
}

pub fn basic(request: &Request, reply: Reply) -> Reply {
    match request.header("authorization") {
        ALICE => reply,
        _ => Reply::new(401, "").with("WWW-Authenticate", r#"Basic realm="x""#),
    }
}

#[tokio::test]
async fn each_kind_of_credentials_gets_its_token_in_its_own_way() {
    let query = "/token?scope=repository%3Ateam%2Fapp%3Apull&service=svc";
    let scope = "scope=repository%3Ateam%2Fapp%3Apull&service=svc";
    let login =
        &format!("client_id=davit&grant_type=password&password=secret&{scope}&username=alice");
    let refresh = &format!("client_id=davit&grant_type=refresh_token&refresh_token=r%26&{scope}");
    for (credentials, expected) in [
        (Credentials::Anonymous, vec![["GET", query, "", ""]]),
        (password("alice", "secret").credentials, vec![["POST", "/token", "", login]]),
        (Credentials::IdentityToken("r&".into()), vec![["POST", "/token", "", refresh]]),
        (Credentials::RegistryToken("good".into()), vec![]),
    ] {
        let registry = bearer(&Fixture::hello("x"), |request| match request.method.as_str() {
            "GET" => Reply::new(200, r#"{"Token": "good", "access_token": null}"#),
            _ => Reply::new(200, r#"{"access_token": "good", "expires_in": "soon"}"#),
        });
        Node::new().pull_as(&registry.name(), &Login { credentials, server: None }).await.unwrap();

        let asked = registry.requests("/token");
        let asked =
            asked.iter().map(|it| [&it.method, &it.target, it.header("authorization"), &it.body]);
        assert_eq!(asked.collect::<Vec<_>>(), expected);
    }
}

#[tokio::test]
async fn a_password_goes_in_a_get_to_a_service_that_lacks_oauth() {
    fn service<const STATUS: u16>(request: &Request) -> Reply {
        match request.method.as_str() {
            "GET" => basic(request, Reply::new(200, r#"{"token": "good"}"#)),
            _ => Reply::new(STATUS, "{}"),
        }
    }
    for service in [service::<404>, service::<200>] {
        let registry = bearer(&Fixture::hello("x"), service);
        Node::new().pull_as(&registry.name(), &password("alice", "secret")).await.unwrap();
        let methods: Vec<_> = registry.requests("/token").into_iter().map(|it| it.method).collect();
        assert_eq!(methods, ["POST", "GET"]);
    }
}

#[tokio::test]
async fn the_headers_of_hosts_toml_reach_the_token_service_but_not_where_it_redirects() {
    let fixture = Fixture::hello("x");
    let issuer = Scripted::serving(&fixture).script(|_, _| Reply::new(200, r#"{"token": "good"}"#));
    let location = issuer.url();
    let service = Scripted::serving(&fixture)
        .script(move |request, _| basic(request, Reply::new(302, "").with("Location", &location)));
    let challenge = format!(r#"Bearer realm="{}/token""#, service.url());
    let registry = Scripted::serving(&fixture).script(move |request, reply| {
        match request.header("authorization") {
            "Bearer good" => reply,
            _ => Reply::new(401, "").with("WWW-Authenticate", &challenge),
        }
    });
    let node = Node::new();
    node.configure(
        &registry.host,
        &format!("[header]\nAuthorization = '{ALICE}'\nx-team = 'blue'"),
    );

    assert_eq!(node.pull(&registry.name()).await.unwrap().id, fixture.id);

    assert_eq!(service.requests("/token")[0].header("x-team"), "blue");
    let beyond = &issuer.requests("")[0];
    assert_eq!((beyond.header("authorization"), beyond.header("x-team")), ("", ""));
}

#[tokio::test]
async fn a_token_that_expires_in_mid_pull_is_renewed() {
    let layers: Vec<_> = (0..12).map(|n| Tar::new().file(format!("{n}"), "")).collect();
    let (fixture, era) = (Fixture::of(&layers), Arc::new(AtomicUsize::new(0)));
    let last = fixture.layers[11].clone();
    let registry = Scripted::serving(&fixture).script(move |request, reply| {
        era.fetch_max(request.is_for(&last).into(), SeqCst);
        let token = format!("era{}", era.load(SeqCst));
        match request.header("authorization").strip_prefix("Bearer ") {
            _ if request.is_for("/token") => Reply::new(200, format!(r#"{{"token": "{token}"}}"#)),
            Some(shown) if shown == token => reply,
            _ => challenge(request),
        }
    });
    assert_eq!(Node::new().pull(&registry.name()).await.unwrap().id, fixture.id);
    assert_eq!(registry.requests("/token").len(), 2);
}

#[tokio::test]
async fn a_failing_token_service_is_named_and_never_quoted_on_a_secret() {
    type Service = fn(&Request) -> Reply;
    let cases: [(Service, _, _); 6] = [
        (|_| Reply::new(401, r#"{"details": "no such user"}"#), ErrorKind::Denied, "no such user"),
        (|_| Reply::new(403, r#"{"details": "secret is wrong"}"#), ErrorKind::Denied, "403"),
        (|_| Reply::new(404, "<html>"), ErrorKind::Unavailable, "token service http://127.0.0.1:"),
        (|_| Reply::new(200, r#"{"token": ["secret"]}"#), ErrorKind::Unavailable, "holds no token"),
        (|_| Reply::new(200, r#"{"token": "secret"}"#), ErrorKind::Denied, "credentials given"),
        (|_| Reply::new(200, vec![b' '; 2 << 20]), ErrorKind::LimitExceeded, "token service's"),
    ];
    let login = password("alice", "secret");
    for (service, kind, words) in cases {
        let registry = bearer(&Fixture::hello("x"), service);
        let message =
            assert_fails(Node::new().pull_as(&registry.name(), &login).await, kind, words);
        assert!(!message.contains("secret"), "{message}");
    }
    assert!(!format!("{login:?}").contains("secret"));
}

#[tokio::test]
async fn a_redirect_carries_no_secret_to_another_origin() {
    let fixture = Fixture::hello("x");
    let signed = Scripted::serving(&fixture);
    let second_registry = bearer(&fixture, |_| Reply::new(200, r#"{"token": "good"}"#));
    for target in [&signed, &second_registry] {
        let (node, elsewhere) = (Node::new(), target.url());
        let registry = Scripted::serving(&fixture).script(move |request, _| {
            let location = format!("{elsewhere}{}?signature=s", request.target);
            basic(request, Reply::new(307, "").with("Location", location))
        });
        node.configure(&registry.host, "[header]\nx-api-key = 'key'");

        node.pull_as(&registry.name(), &password("alice", "secret")).await.unwrap();

        assert!(registry.requests("/blobs/").iter().all(|it| it.header("x-api-key") == "key"));
        assert_eq!(target.requests("/blobs/").len(), 2);
        for request in target.requests("") {
            assert_eq!(request.header("x-api-key"), "");
            assert!(["", "Bearer good"].contains(&request.header("authorization")));
        }
    }
}

#[tokio::test]
async fn a_failure_behind_a_redirect_names_the_host_but_not_the_signature() {
    let storage = Scripted::serving(&Fixture::hello("x")).script(|_, _| Reply::new(403, ""));
    let location = format!("{}/object?signature=s3cr3t", storage.url());
    let registry = Scripted::serving(&Fixture::hello("x"))
        .script(move |_, _| Reply::new(302, "").with("Location", &location));
    let words = format!("redirected to {}: 403", storage.url());
    let message = assert_fails(Node::new().pull(&registry.name()).await, ErrorKind::Denied, &words);
    assert!(!message.contains("s3cr3t"));
}

#[tokio::test]
async fn a_login_is_used_only_for_the_server_it_names() {
    let (node, registry) = (Node::new(), Scripted::serving(&Fixture::hello("x")).script(basic));
    let at = |server: &str| Login { server: Some(server.into()), ..password("alice", "secret") };

    let outcome = node.pull_as(&registry.name(), &at("https://example.com/v1/")).await;
    assert_fails(outcome, ErrorKind::Denied, "for another host");
    assert!(registry.requests("").iter().all(|it| it.header("authorization").is_empty()));

    for server in ["", &registry.host, &format!("{}/v2/", registry.url())] {
        node.pull_as(&registry.name(), &at(server)).await.unwrap();
    }
}

#[tokio::test]
async fn a_url_in_a_manifest_is_never_fetched() {
    let bystander = Scripted::serving(&Fixture::hello("x"));
    let mut fixture =
        Fixture::hello("x").edit(|it| it["layers"][0]["urls"] = [bystander.url()].into());
    fixture.blobs.remove(&fixture.layers[0]);
    assert_fails(Node::new().pull_fixture(&fixture).await, ErrorKind::NotFound, &fixture.layers[0]);
    assert!(bystander.requests("").is_empty());
}
