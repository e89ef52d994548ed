//! Pulls from the real docker-registry, of images that skopeo has pushed.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use davit_image::{ErrorKind, RunConfig};
use serde_json::json;
use tempfile::TempDir;

use crate::harness::image::{ARCHITECTURE, gzip};
use crate::harness::{Fixture, Node, Tar, assert_fails, password};
use crate::harness::{assert_passes, rerun, rerun_argument, run};

const TLS: &str = "  tls: {certificate: server.crt, key: server.key}";
const MUTUAL_TLS: &str = "  tls: {certificate: server.crt, key: server.key, clientcas: [ca.crt]}";
const SELF_SIGNED: &str = "  tls: {certificate: ca.crt, key: ca.key}";
pub const HTPASSWD: &str = "auth: {htpasswd: {realm: test, path: htpasswd}}";

const SECRETS: &str = "
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
    new=\"$new -addext subjectAltName=IP:127.0.0.1\"
    for name in ca other; do $new -subj /CN=$name -keyout $name.key -out $name.crt; done
    for name in server client; do
        $new -subj /CN=$name -keyout $name.key -out $name.crt -CA ca.crt -CAkey ca.key \
            -addext basicConstraints=CA:FALSE
    done
    mkdir pusher; cp ca.crt pusher; cp client.crt pusher/client.cert; cp client.key pusher
    htpasswd -Bbc htpasswd alice wonderland";

pub struct Registry {
    process: Child,
    pub host: String,
    dir: TempDir,
}

impl Registry {
    pub fn start(settings: &[&str]) -> Self {
        Self::start_after("", settings)
    }

    /// The script may replace the usual certificates.
    fn start_after(script: &str, settings: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        run(&format!("{SECRETS}\n{script}"), dir.path());
        let storage = format!("storage: {{filesystem: {{rootdirectory: {:?}}}}}", dir.path());
        let config =
            format!("version: 0.1\n{storage}\nhttp:\n  addr: 127.0.0.1:0\n{}", settings.join("\n"));
        fs::write(dir.path().join("config.yml"), config).unwrap();
        let mut process = Command::new("docker-registry")
            .args(["serve", "config.yml"])
            .current_dir(&dir)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .expect("cannot run docker-registry");
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let address = |line: String| {
            Some(line.split("listening on ").nth(1)?.split([',', '"']).next()?.to_owned())
        };
        let host = log.find_map(address).expect("docker-registry did not start");
        std::thread::spawn(|| log.count());
        Self { process, host, dir }
    }

    pub fn push(&self, fixture: &Fixture, repository: &str, flags: &str) -> String {
        fixture.write_layout(&self.dir.path().join("layout"));
        let name = format!("{}/{repository}:v1", self.host);
        let access = "--dest-tls-verify=false --dest-cert-dir pusher --dest-creds alice:wonderland";
        run(
            &format!(
                "skopeo --insecure-policy copy -q {access} {flags} oci:layout:v1 docker://{name}"
            ),
            self.dir.path(),
        );
        name
    }

    fn file(&self, name: &str) -> String {
        format!("{:?}", self.dir.path().join(name))
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[tokio::test]
async fn plain_http_on_loopback_needs_no_configuration() {
    let tar = Tar::new().file("hello", "world").finish();
    let run = json!({
        "User": "7:8", "Env": ["A=b"], "Entrypoint": ["/hello"], "Cmd": null, "WorkingDir": "/w",
        "Volumes": {"/v": {}}, "StopSignal": "SIGRTMIN+3", "Labels": {"big": "x".repeat(100_000)},
    });
    let fixture = Fixture::from_blobs(&[(gzip(&tar), tar)], run);
    let (node, registry) = (Node::new(), Registry::start(&[]));
    let name = registry.push(&fixture, "team/app", "--preserve-digests");

    let image = node.pull(&name).await.unwrap();

    assert_eq!(image.id, fixture.id);
    assert_eq!(image.tags, [name]);
    assert_eq!(image.digests, [format!("{}/team/app@{}", registry.host, fixture.digest())]);
    let expected = RunConfig {
        user: "7:8".into(),
        env: vec!["A=b".into()],
        entrypoint: vec!["/hello".into()],
        cmd: vec![],
        working_dir: "/w".into(),
        volumes: vec!["/v".into()],
        stop_signal: "SIGRTMIN+3".into(),
        labels: [("big".into(), "x".repeat(100_000))].into(),
    };
    assert_eq!(*image.config, expected);
    assert_eq!(node.mount(&image).read("hello"), "world");
    let missing = node.pull(&format!("{}/team/app:v2", registry.host)).await;
    assert_fails(missing, ErrorKind::NotFound, "404 Not Found (manifest unknown)");
}

#[tokio::test]
async fn every_format_that_skopeo_pushes_gives_the_same_tree() {
    let layers =
        [Tar::new().dir("d").file("d/a", "1").file("b", "2"), Tar::new().file(".wh.b", "")];
    let index =
        Fixture::index(&[("s390x", &Fixture::hello("no")), (ARCHITECTURE, &Fixture::of(&layers))]);
    for flags in [
        "--all",
        "--all --format v2s2",
        "--format v2s2",
        "--dest-compress-format zstd",
        "--dest-compress-format zstd:chunked",
    ] {
        let (node, registry) = (Node::new(), Registry::start(&[]));
        let image = node.pull(&registry.push(&index, "app", flags)).await.unwrap();
        assert_eq!(node.mount(&image).paths(), "d d/a", "{flags}");
    }
}

#[tokio::test]
async fn a_private_registry_needs_its_authority_and_the_right_password() {
    let (node, registry) = (Node::new(), Registry::start(&[TLS, HTPASSWD]));
    let name = registry.push(&Fixture::hello("private"), "app", "");
    let alice = password("alice", "wonderland");
    let trusting = |ca| format!("server = 'https://{}'\nca = {}", registry.host, registry.file(ca));

    node.configure(&registry.host, &trusting("other.crt"));
    node.refused(node.pull_as(&name, &alice).await, ErrorKind::Unavailable, "certificate").await;
    assert_eq!(node.trouble(&name).await, Some(davit_image::Trouble::Certificate));

    node.configure(&registry.host, &trusting("ca.crt"));
    node.refused(node.pull(&name).await, ErrorKind::Denied, "without credentials").await;
    let guess = node.pull_as(&name, &password("alice", "hunter2")).await;
    assert!(!assert_fails(guess, ErrorKind::Denied, "401").contains("hunter2"));

    let image = node.pull_as(&name, &alice).await.unwrap();
    assert_eq!(node.mount(&image).read("hello"), "private");
    assert_fails(node.pull(&name).await, ErrorKind::Denied, "authentication required");
    assert_eq!(node.pull_as(&name, &alice).await.unwrap(), image);
}

#[tokio::test]
async fn tls_on_loopback_needs_no_configuration() {
    let (fixture, registry) = (Fixture::hello("tls"), Registry::start(&[TLS]));
    assert_eq!(Node::new().pull(&registry.push(&fixture, "app", "")).await.unwrap().id, fixture.id);
}

#[tokio::test]
async fn a_self_signed_server_is_trusted_by_its_own_certificate_and_name_only() {
    let (node, registry) = (Node::new(), Registry::start(&[SELF_SIGNED]));
    let name = registry.push(&Fixture::hello("x"), "app", "");
    let by_name = registry.host.replace("127.0.0.1", "localhost");
    for (host, setting, works) in [
        (&registry.host, String::new(), false),
        (&registry.host, format!("ca = {}", registry.file("other.crt")), false),
        (&by_name, format!("ca = {}", registry.file("ca.crt")), false),
        (&registry.host, format!("ca = [{}]", registry.file("ca.crt")), true),
        (&by_name, "skip_verify = true".into(), true),
    ] {
        node.configure(&registry.host, &format!("server = '{host}'\n{setting}"));
        match node.pull(&name).await {
            outcome if works => assert_eq!(outcome.unwrap().tags, [name.as_str()]),
            outcome => drop(assert_fails(outcome, ErrorKind::Unavailable, "certificate")),
        }
    }
}

#[tokio::test]
async fn certificates_are_judged_as_by_go_and_a_refusal_is_told_in_words() {
    let authority = |flags| format!("$new -subj /CN=ca -keyout ca.key -out ca.crt {flags}");
    let server = |flags| {
        format!(
            "$new -subj /CN=s -keyout server.key -out server.crt -CA ca.crt -CAkey ca.key {flags}"
        )
    };
    let (p521, as_ca) = ("-pkeyopt ec_paramgen_curve:P-521", "-addext basicConstraints=CA:TRUE");
    let critical = "-addext basicConstraints=critical,CA:TRUE,pathlen:1";
    let only_elsewhere = "-addext 'nameConstraints=permitted;IP:10.0.0.0/255.0.0.0'";
    let expired = "openssl x509 -x509toreq -in server.crt -key server.key -copy_extensions copy |
        openssl x509 -req -CA ca.crt -CAkey ca.key -copy_extensions copy -days -1 -out old.crt
        mv old.crt server.crt";
    for (script, refusal) in [
        (vec![authority(p521), server("-sha512 -addext basicConstraints=CA:FALSE")], ""),
        (vec![authority(p521), server(p521)], ""),
        (vec![server("-sha512")], ""),
        (vec![server(as_ca)], ""),
        (vec![server(critical)], ""),
        (vec![server(as_ca), authority("")], "was not signed by the key of the trusted authority"),
        (vec![server(as_ca), "cp other.crt ca.crt".into()], "this node does not trust"),
        (vec![authority(only_elsewhere), server(as_ca)], "is not acceptable"),
        (vec![server("-addext extendedKeyUsage=clientAuth")], "is not meant for a server"),
        (vec![server(as_ca), expired.into()], "its certificate is not valid at this time"),
        (vec![server("-sha1")], "such as with SHA-1"),
        (
            vec!["new=${new%.1}.2".into(), server("")],
            "not for 127.0.0.1: its alternative names are [127.0.0.2]",
        ),
    ] {
        let (node, registry) = (Node::new(), Registry::start_after(&script.join("\n"), &[TLS]));
        let trusting = format!("server = '{}'\nca = {}", registry.host, registry.file("ca.crt"));
        node.configure(&registry.host, &trusting);
        let outcome = node.pull(&format!("{}/app", registry.host)).await;
        match refusal {
            "" => assert_fails(outcome, ErrorKind::NotFound, "manifest unknown"),
            words => assert_fails(outcome, ErrorKind::Unavailable, words),
        };
    }
    let (node, plain) = (Node::new(), Registry::start(&[]));
    node.configure("_default", &format!("server = '{}'", plain.host));
    assert_fails(node.pull("app").await, ErrorKind::Unavailable, "it does not speak TLS");
}

#[tokio::test]
async fn the_systems_roots_are_trusted() {
    if let Some(name) = rerun_argument() {
        let node = Node::new();
        node.configure("_default", "skip_verify = false");
        assert_eq!(node.pull(&name).await.unwrap().tags, [name]);
        return;
    }
    let registry = Registry::start(&[TLS]);
    let name = registry.push(&Fixture::hello("x"), "app", "");
    assert_passes(rerun("", &name).env("SSL_CERT_FILE", registry.dir.path().join("ca.crt")));
}

#[tokio::test]
async fn client_certificates_come_from_hosts_toml_or_from_dockers_layout() {
    let (node, registry) = (Node::new(), Registry::start(&[MUTUAL_TLS]));
    let fixture = Fixture::hello("x");
    let name = registry.push(&fixture, "app", "");
    let base = format!("server = 'https://{}'\nca = {}\n", registry.host, registry.file("ca.crt"));
    let pair = |who| {
        format!(
            "[{}, {}]",
            registry.file(&format!("{who}.crt")),
            registry.file(&format!("{who}.key"))
        )
    };

    node.configure(&registry.host, &base);
    node.refused(node.pull(&name).await, ErrorKind::Unavailable, &registry.host).await;

    node.configure(
        &registry.host,
        &format!("{base}client = [{}, {}]", pair("other"), pair("client")),
    );
    assert_eq!(node.pull(&name).await.unwrap().id, fixture.id);

    let dir = node.path("certs.d").join(&registry.host);
    run(
        &format!("rm hosts.toml; cp {}/* .; mkdir old.crt", registry.file("pusher")),
        Path::new(&dir),
    );
    assert_eq!(node.pull(&name).await.unwrap().id, fixture.id);
}
