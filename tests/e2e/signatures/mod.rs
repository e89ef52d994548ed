//! Signature policies and verifier programs. The real cosign and skopeo sign the images.

mod formats;
mod front;
mod keyless;
mod policies;
pub mod server;
mod sigstore;
mod stored;
mod verifiers;

use davit_tests::judge;
use davit_tests::operator::*;
use davit_tests::registry::ADDRESS as REGISTRY;
use serde_json::Value;
use tonic::Status;

use self::front::front;
use crate::prelude::*;

const SETTINGS: &str = "image_policy = 'policy.json'
image_policy_dir = 'policies'
image_verifier_dir = 'verifiers'";

const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";

#[derive(Clone, Copy, Debug)]
enum Format {
    Old,
    Bundle,
}

const FORMATS: [Format; 2] = [Format::Old, Format::Bundle];

/// A story on a node whose policy is `policy.json`, and accepts anything at first.
fn guarded_story(body: impl AsyncFnOnce(&mut Node)) {
    story(async |node| {
        front::start();
        operator("mkdir policies verifiers registries.d");
        write("registries.d/all.yaml", "default-docker: {use-sigstore-attachments: true}");
        write(
            "root.json",
            r#"{"mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1"}"#,
        );
        require(json!({"type": "insecureAcceptAnything"}));
        node.settings = SETTINGS.into();
        node.restart().await;
        body(node).await;
    });
}

fn write(name: &str, content: impl AsRef<[u8]>) {
    std::fs::write(scratch().join(name), content).unwrap();
}

/// A policy with one requirement for the registry's images, which rejects all others.
fn policy(requirement: Value) -> String {
    let docker = json!({REGISTRY: [requirement]});
    json!({"default": [{"type": "reject"}], "transports": {"docker": docker}}).to_string()
}

fn require(requirement: Value) {
    write("policy.json", policy(requirement));
}

/// `sigstoreSigned` with these fields. It matches by repository unless they say otherwise.
fn signed(mut fields: Value) -> Value {
    fields["type"] = "sigstoreSigned".into();
    let fields = fields.as_object_mut().unwrap();
    fields.entry("signedIdentity").or_insert(json!({"type": "matchRepository"}));
    fields.retain(|_, value| !value.is_null());
    json!(fields)
}

fn signed_by(key: &str) -> Value {
    signed(json!({"keyPath": format!("{key}.pub")}))
}

/// Makes `NAME.pem` and `NAME.pub`.
fn public_key(name: &str, algorithm: &str) {
    operator(&format!(
        "openssl genpkey -algorithm {algorithm} -out {name}.pem
         openssl pkey -in {name}.pem -pubout -out {name}.pub"
    ));
}

/// Makes `NAME.key` for the signers too, and returns cosign's flags for using it without a log.
fn key(name: &str, algorithm: &str) -> String {
    public_key(name, algorithm);
    cosign(&format!("import-key-pair --yes --key {name}.pem --output-key-prefix {name}"));
    format!("--key {name}.key --tlog-upload=false")
}

/// Anything beyond loopback would go through the front, and fail the test.
fn cosign(arguments: &str) {
    let environment = format!("HOME=$PWD COSIGN_PASSWORD= HTTPS_PROXY=http://{}", front::ADDRESS);
    operator(&format!("{environment} {} {arguments}", judge("cosign").display()));
    let requests = front().requests.clone();
    assert!(!requests.iter().any(|one| one.starts_with("CONNECT")), "{requests:?}");
}

const OFFLINE: &str = "--yes --use-signing-config=false --trusted-root root.json";

fn sign(format: Format, flags: &str, image: &Pushed) {
    let is_new = matches!(format, Format::Bundle);
    cosign(&format!("sign {OFFLINE} --new-bundle-format={is_new} {flags} {}", image.by_digest()));
}

fn skopeo(arguments: &str) -> (i32, String) {
    let program = judge("skopeo");
    attempt(&format!("HOME=$PWD {} --registries.d registries.d {arguments}", program.display()))
}

/// An image in the repository `app`.
struct Pushed {
    name: String,
    digest: String,
    image: Image,
}

/// Each tag gets an image with a top layer of its own.
async fn push(node: &Node, tag: &str) -> Pushed {
    let image = Image::busybox().layer(Layer::default().file("tag", tag));
    let digest = node.registry.push(&format!("app:{tag}"), &image).await;
    Pushed { name: format!("{REGISTRY}/app:{tag}"), digest, image }
}

impl Pushed {
    fn by_digest(&self) -> String {
        format!("{REGISTRY}/app@{}", self.digest)
    }

    /// The registry's path of its signatures in one format.
    fn attachment(&self, format: Format) -> String {
        let suffix = if matches!(format, Format::Old) { ".sig" } else { "" };
        format!("/v2/app/manifests/{}{suffix}", self.digest.replace(':', "-"))
    }
}

/// Checks for the reason that the kubelet looks for, and for these words after it.
#[track_caller]
fn assert_untrusted(outcome: Result<String, Status>, words: &str) {
    let status = outcome.expect_err(words);
    let rest = status.message().strip_prefix("SignatureValidationFailed: ");
    let is_clear = rest.is_some_and(|rest| rest.contains(words) && !rest.contains("ValidationF"));
    assert!(status.code() == Code::Unknown && is_clear, "expected {words:?}, got {status:?}");
}

/// The image is removed again, so that the next pull finds no signature on the node.
async fn accepts(node: &Node, name: &str) {
    let id = node.try_pull(name).await.unwrap_or_else(|status| panic!("{name}: {status:?}"));
    node.remove_image(&id).await;
}

async fn refuses(node: &Node, name: &str, words: &str) {
    assert_untrusted(node.try_pull(name).await, words);
    assert_eq!(node.image(name).await, None);
}

/// Expects a refusal with these words, or none. For the old format skopeo must agree.
async fn expect(node: &Node, format: Format, name: &str, refusal: Option<&str>) {
    match refusal {
        None => accepts(node, name).await,
        Some(words) => refuses(node, name, words).await,
    }
    if let Format::Old = format {
        let copy = format!("copy --quiet --src-tls-verify=false docker://{name} dir:copy");
        let (code, shown) = skopeo(&format!("--policy policy.json {copy}"));
        let is_rejected = shown.contains("Source image rejected");
        assert!(if refusal.is_some() { is_rejected } else { code == 0 }, "{refusal:?}: {shown}");
    }
}

fn pod_in(namespace: &str) -> cri::PodSandboxConfig {
    let name = namespace.replace(['/', '.'], "x");
    host_pod(&name).with(|config| config.metadata.as_mut().unwrap().namespace = namespace.into())
}

/// As a kubelet gives it: by id, with the name that the pod's manifest has.
fn looked_up(id: &str, written: &str) -> Option<cri::ImageSpec> {
    Some(cri::ImageSpec { user_specified_image: written.into(), ..image(id) })
}

/// Creates a container and removes it again.
async fn try_use(node: &Node, pod: &str, config: cri::ContainerConfig) -> Result<String, Status> {
    let id = node.try_create(pod, config).await?;
    node.try_remove(&id).await.unwrap();
    Ok(id)
}

fn rooted_in(image: &Pushed) -> cri::ContainerConfig {
    sleeper("a").with(|config| config.image = looked_up(&image.image.id(), &image.name))
}
