//! From a client's stream to the store.

use std::collections::BTreeMap;
use std::io::{self, Cursor, Read};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use davit_image::{Digest, Image, LayerEvent, Loading, Phase, Progress, Store};
use davit_proto::containerd::{self as api, ImageImportStream, ImageReference, ImageStore};
use tokio::sync::mpsc;

use super::{Audience, TURNS, check_labels, check_platforms, refuse_if};
use crate::api::containerd::content::signed;
use crate::api::containerd::images::{self, MANAGED, PINNED};
use crate::api::containerd::streams::Channel;
use crate::api::cri::verbose::SNAPSHOTTER;

pub async fn import(
    store: &Store,
    from: ImageImportStream,
    to: ImageStore,
    audience: Audience,
) -> Result<()> {
    let channel = Channel::claim(&from.stream)?;
    check(&from, &to)?;
    let (audience, stray) = (Arc::new(audience), Arc::new(OnceLock::new()));
    let loading = Loading {
        pin: to.labels.contains_key(PINNED.0),
        more_names: Some(naming(to.extra_references, stray.clone())),
    };
    // Weak, or a thread that is winding down would keep the stream open.
    let watcher = Arc::downgrade(&audience);
    let progress =
        Progress::new(move |event| _ = watcher.upgrade().map(|it| it.tell(layer(&event))));

    audience.announce("Importing");
    let (sender, mut pieces) = mpsc::channel(2);
    let receive = async {
        channel.receive(&sender).await?;
        let _ = sender.send(Vec::new()).await;
        std::future::pending().await
    };
    let load = async {
        // A client that has nothing to send yet takes no turn.
        let first = Cursor::new(pieces.recv().await.unwrap_or_default());
        let _turn = TURNS.acquire().await?;
        Ok(store.load_stream(Pipe { pieces, piece: first }, loading, &progress).await?)
    };
    let loaded: Result<Vec<Image>> = tokio::select! {
        biased;
        failure = receive => failure,
        loaded = load => loaded,
    };
    if let Some(name) = stray.get() {
        refuse_if(
            true,
            "--base-name",
            &format!("it cannot leave out the archive's own name {name}"),
        )?;
    }
    for name in loaded?.into_iter().flat_map(|image| [image.tags, image.digests]).flatten() {
        let desc = store.name(&name).map(|found| images::descriptor(found.target));
        audience.tell(api::Progress { event: "saved".into(), name, desc, ..Default::default() });
    }
    audience.announce("Completed import");
    Ok(())
}

fn check(from: &ImageImportStream, to: &ImageStore) -> Result<()> {
    let names_index = !to.name.is_empty() || to.extra_references.iter().any(|one| !one.is_prefix);
    refuse_if(names_index, "--index-name", "it does not keep an archive's own index")?;
    refuse_if(from.force_compress, "--compress-blobs", "it keeps layers unpacked")?;
    refuse_if(to.all_metadata, "all_metadata", "it keeps only this node's part of an image")?;
    for api::Unpack { snapshotter, .. } in &to.unpacks {
        let is_foreign = !["", SNAPSHOTTER].contains(&snapshotter.as_str());
        refuse_if(is_foreign, &format!("--snapshotter {snapshotter}"), "it has only overlayfs")?;
    }
    check_platforms(to.platforms.iter().chain(to.unpacks.iter().flat_map(|it| &it.platform)))?;
    check_labels(to, &[MANAGED, PINNED])
}

type Naming = Box<dyn Fn(&BTreeMap<String, String>, &Digest) -> Vec<String> + Send + Sync>;

/// The names that containerd's rules give to an entry of the archive's index.
///
/// The store also keeps any whole name that the entry has. Where the rules would leave that out, it
/// goes into `stray`, and an empty name makes the store refuse the entry. Docker's older archives
/// have no such index, and keep their tags whatever the rules say.
fn naming(rules: Vec<ImageReference>, stray: Arc<OnceLock<String>>) -> Naming {
    Box::new(move |annotations, digest| {
        let given = davit_image::NAME_KEYS
            .iter()
            .find_map(|key| annotations.get(*key))
            .filter(|it| !it.is_empty());
        // An image's id is no name.
        let given = given.filter(|name| name.parse::<Digest>().is_err());
        let whole = given.filter(|name| name.contains(['/', ':', '@']));
        let admits = |rule: &ImageReference, name: &str| {
            let rest = name.strip_prefix(&rule.name);
            rule.allow_overwrite || rest.is_some_and(|rest| rest.starts_with(['/', ':', '@']))
        };
        if let Some(name) = whole
            && !(rules.is_empty() || rules.iter().any(|rule| admits(rule, name)))
        {
            let _ = stray.set(name.clone());
            return vec![String::new()];
        }
        let mut names = Vec::new();
        for rule in &rules {
            names.extend(
                given.filter(|_| whole.is_none()).map(|tag| format!("{}:{tag}", rule.name)),
            );
            if rule.add_digest && !(given.is_some() && rule.skip_named_digest) {
                names.push(format!("{}@{digest}", rule.name));
            }
        }
        names
    })
}

fn layer(LayerEvent { layer, size, phase }: &LayerEvent) -> api::Progress {
    let (event, done) = match *phase {
        Phase::Waiting => ("waiting", 0),
        Phase::Unpacking(bytes) => ("extracting", bytes),
        Phase::Reused => ("already exists", *size),
        Phase::Done => ("extracted", *size),
    };
    let (name, progress, total) = (format!("layer-{layer}"), signed(done), signed(*size));
    api::Progress { event: event.into(), name, progress, total, desc: None }
}

/// The end that the store's thread reads from. An empty piece ends the archive, so a transfer that
/// breaks off cannot be taken for a whole one.
struct Pipe {
    pieces: mpsc::Receiver<Vec<u8>>,
    piece: Cursor<Vec<u8>>,
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.piece.get_ref().len() as u64;
        if length > 0 && self.piece.position() == length {
            self.piece = Cursor::new(self.pieces.blocking_recv().ok_or(io::ErrorKind::BrokenPipe)?);
        }
        self.piece.read(buffer)
    }
}
