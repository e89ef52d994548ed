//! The calls that Spegel makes, in its order and with its filters.

use serde_json::Value;

use super::*;

const SOURCE: &str = "containerd.io/distribution.source.example.test";

async fn info(agent: &Agent, digest: &str) -> Result<api::Content, tonic::Status> {
    agent.get("Content/Info", key(digest)).await
}

/// The digests of all that an image is made of, each checked by both ways of reading it.
async fn walk(agent: &Agent, root: &Path, top: &str) -> Vec<String> {
    let (mut found, mut next) = (vec![top.to_owned()], 0);
    while let Some(own) = found.get(next).cloned() {
        let bytes = std::fs::read(root.join("blobs").join(own.replace(':', "/"))).unwrap();
        assert!(digest(&bytes) == own && agent.read(&own, 0, 0).await.unwrap() == bytes);
        let info = info(agent, &own).await.unwrap();
        assert_eq!((info.size, &*info.labels[SOURCE]), (bytes.len() as i64, "app"));
        let document: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let lists = ["manifests", "layers"].into_iter().flat_map(|key| document[key].as_array());
        let children = lists.flatten().chain([&document["config"]]);
        found.extend(children.flat_map(|child| child["digest"].as_str()).map(String::from));
        next += 1;
    }
    found
}

#[test]
fn spegel_finds_serves_and_forgets_an_image() {
    story_with_blobs(async |node| {
        let agent = Agent::new().await;
        let (kind, id) = ("io.containerd.content.v1".into(), "content".into());
        let asked = api::Plugin { r#type: kind, id, ..Default::default() };
        let plugin: api::Plugin = agent.get("Introspection/PluginInfo", asked).await.unwrap();
        let wanted = [
            r#"topic~="/images/create|/images/delete",event.name~="^.+/""#,
            r#"topic~="/content/create""#,
        ];
        let mut events = agent.subscribe(&wanted).await.unwrap();
        let names = async |filter: &str| {
            let images = agent.list::<api::Image>("Images/List", filters(&[filter])).await.unwrap();
            Vec::from_iter(images.into_iter().map(|image| image.name))
        };
        assert_eq!(names(r#"name~="^.+/""#).await.len(), 2, "busybox's tag and digest, not its id");

        let top = node.registry.push_index("app:1", &app()).await;
        node.pull(APP).await;
        let made = topics(&mut events, ["/content/create"; 5]).await;
        let named = topics(&mut events, ["/images/create"; 2]).await;
        let own_names = [APP.to_owned(), format!("example.test/app@{top}")];
        assert_eq!(named.map(|event| unpack::<api::Image>(&event).name), own_names);
        let image: api::Image = agent.get("Images/Get", key(APP)).await.unwrap();
        assert_eq!(image.target.unwrap().digest, top);
        assert_eq!(names(&format!("target.digest=={top:?}")).await[..2], own_names);

        let mut parts = walk(&agent, plugin.exports["root"].as_ref(), &top).await;
        let mut announced = made.map(|event| unpack::<api::Content>(&event).digest);
        parts.sort();
        announced.sort();
        assert_eq!(parts, announced);
        let listed = ctr(&format!("content ls -q 'labels.\"{SOURCE}\"==app'"));
        assert_eq!(Vec::from_iter(listed.lines()), parts);

        node.remove_image(APP).await;
        let gone = topics(&mut events, ["/images/delete"; 2]).await;
        assert_eq!(gone.map(|event| unpack::<api::Image>(&event).name), own_names);
        assert_refused(info(&agent, &top).await, Code::NotFound, &top);
        let shared = info(&agent, &digest(&app().layers[0].bytes)).await.unwrap();
        assert_eq!(
            json!(shared.labels),
            json!({"containerd.io/distribution.source.docker.io": "library/busybox"})
        );
    });
}

#[test]
fn a_peer_can_ask_for_any_range_of_a_blob() {
    story_with_blobs(async |_| {
        let (agent, bytes) = (Agent::new().await, Image::busybox().layers.remove(0).bytes);
        let (layer, size) = (digest(&bytes), bytes.len() as i64);
        assert!(agent.read(&layer, 7, 200_000).await.unwrap() == bytes[7..200_007]);
        assert_eq!(agent.read(&layer, size - 3, i64::MAX).await.unwrap(), bytes[bytes.len() - 3..]);
        assert_eq!(agent.read(&layer, size, 1).await.unwrap(), [0; 0]);
        assert_refused(agent.read(&layer, size + 1, 1).await, Code::OutOfRange, "has only");
        assert_refused(agent.read("sha256:../../x", 0, 0).await, Code::InvalidArgument, "digest");
    });
}
