//! What reaches registries, mirrors and token services during a pull, and what is then said of the
//! image.

use davit_proto::cri::{self, AuthConfig};
use davit_tests::client::Client;
use davit_tests::image::{Image, Layer, digest};
use davit_tests::isolation::scratch;
use davit_tests::registry::Registry;
use davit_tests::request;
use serde_json::{Value, json};

use crate::notes::Notes;
use crate::recorder::{Guard, Recorder, Request};

pub struct Pull {
    pub name: String,
    reference: String,
    login: Option<AuthConfig>,
    /// The digest of each of the image's parts, with what to call it.
    parts: Vec<(String, &'static str)>,
}

/// Every way to set a registry up, with every way to name an image. Each has an image of its own.
pub async fn all(registry: &Registry, recorder: &Recorder) -> Vec<Pull> {
    let server = |guard| format!("server = '{}'\n", recorder.endpoint("registry", guard));
    let mirror = |guard, may: &str| {
        format!("[host.'{}']\ncapabilities = [{may}]\n", recorder.endpoint("mirror", guard))
    };
    let (pull, resolve) = ("'pull'", "'pull', 'resolve'");
    let password = Some(AuthConfig {
        username: "alice".into(),
        password: "secret".into(),
        ..Default::default()
    });
    let identity = Some(AuthConfig { identity_token: "refresh".into(), ..Default::default() });
    let headers = "[header]\nAuthorization = 'Basic c2hhcmVk'\nX-Fleet = 'blue'\n";
    let setups = [
        ("open", server(Guard::Open), None),
        ("password", server(Guard::Password), password.clone()),
        ("no-password", server(Guard::Password), None),
        ("anonymous-token", server(Guard::Token), None),
        ("password-token", server(Guard::Token), password.clone()),
        ("identity-token", server(Guard::Token), identity),
        ("headers", server(Guard::Token) + headers, None),
        ("absent", server(Guard::Empty), None),
        ("mirror", server(Guard::Open) + &mirror(Guard::Open, resolve), None),
        ("pull-only-mirror", server(Guard::Open) + &mirror(Guard::Open, pull), None),
        ("empty-mirror", server(Guard::Open) + &mirror(Guard::Empty, resolve), None),
        ("guarded-mirror", server(Guard::Open) + &mirror(Guard::Password, resolve), password),
    ];
    let mut pulls = Vec::new();
    for (setup, hosts, login) in setups {
        let dir = scratch().join(format!("certs.d/{setup}.test"));
        std::fs::create_dir_all(&dir).unwrap();
        std::fs::write(dir.join("hosts.toml"), hosts).unwrap();
        for form in ["tag", "index", "digest"] {
            let name = format!("{setup} by {form}");
            let (image, tag) = (image(&name), format!("team/app:{setup}-{form}"));
            let top = match form {
                "index" => registry.push_index(&tag, &image).await,
                _ => registry.push(&tag, &image).await,
            };
            let suffix = if form == "digest" { format!("team/app@{top}") } else { tag };
            let blobs = [
                image.index(),
                image.manifest(),
                image.config_blob(),
                image.layers[0].clone(),
                image.layers[1].clone(),
            ];
            let parts = blobs
                .map(|blob| digest(&blob.bytes))
                .into_iter()
                .zip(["INDEX", "MANIFEST", "CONFIG", "LOWER", "UPPER"]);
            pulls.push(Pull {
                name,
                reference: format!("{setup}.test/{suffix}"),
                login: login.clone(),
                parts: parts.collect(),
            });
        }
    }
    pulls
}

fn image(name: &str) -> Image {
    let [lower, upper] = ["lower", "upper"].map(|file| Layer::default().file(file, name));
    let mut image = Image::default()
        .layer(lower)
        .layer(upper)
        .with("User", json!("7:8"))
        .with("ExposedPorts", json!({"80/tcp": {}}));
    image.config["created"] = json!("2020-01-02T03:04:05Z");
    image.config["history"] = json!([{"created_by": "ADD lower"}, {"created_by": "ADD upper"}]);
    image
}

/// Pulls it, and then again.
pub async fn observe(client: &Client, pull: &Pull, recorder: &Recorder) -> Notes {
    let (mut notes, image) = (Notes::default(), Some(request::image(&pull.reference)));
    for attempt in ["first pull", "second pull"] {
        let request = cri::PullImageRequest {
            image: image.clone(),
            auth: pull.login.clone(),
            sandbox_config: None,
        };
        let outcome = client.images().pull_image(request).await;
        let outcome =
            outcome.map(|reply| reply.into_inner().image_ref).map_err(|refusal| refusal.code());
        notes.add(&format!("{attempt}.outcome"), format!("{outcome:?}"));
        recorder.take().into_iter().for_each(|request| note_request(attempt, request, &mut notes));
    }
    let status = client
        .images()
        .image_status(cri::ImageStatusRequest { image, verbose: true })
        .await
        .unwrap()
        .into_inner();
    notes.add_message("image", &status.image.unwrap_or_default());
    notes.add("image info", status.info.get("info").map(|info| info.parse::<Value>().unwrap()));
    pull.parts.iter().for_each(|(digest, name)| notes.rename(digest, name));
    notes
}

/// Requests go side by side, so their order is left out.
fn note_request(attempt: &str, request: Request, notes: &mut Notes) {
    let Request { endpoint, method, path, parameters, mut headers } = request;
    let login = headers.remove("authorization").unwrap_or("no login".into());
    notes.add(
        &format!("{attempt}.{endpoint} {method} {path} with {login}"),
        json!([parameters].map(|all| json!(all).to_string())),
    );
    let kind =
        ["token", "manifests", "blobs"].into_iter().find(|kind| path.contains(kind)).unwrap();
    let accepted = headers.remove("accept").filter(|_| method == "HEAD").unwrap_or_default();
    for (name, value) in accepted
        .split(',')
        .map(|kind| (format!("accept {}", kind.trim()), kind.trim().into()))
        .chain(headers)
    {
        if !["host", "content-length"].contains(&&*name) {
            notes.add(&format!("header.{name}.for {kind}"), value);
        }
    }
}
