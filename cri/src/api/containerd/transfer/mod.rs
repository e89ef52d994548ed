//! Transfer, behind ctr's `import`, `export` and `tag`. What is to be done follows from its two ends.

mod export;
mod import;

use anyhow::Result;
use davit_image::Store;
use davit_proto::containerd::{self as api, Any, ImageStore, Platform, kind};
use tokio::sync::Semaphore;

use super::images::{self, MANAGED};
use super::streams::{Channel, unpack};
use super::wire::{self, Caller, Replies};
use crate::fault::{Code, fault, require};
use crate::task::detached;

/// Archives that are read or written at once. Each takes one of the store's places for pulls, at
/// its client's pace, so clients that stall must not have them all.
static TURNS: Semaphore = Semaphore::const_new(4);

/// An import or an export ends when its caller gives up, as a pull does.
pub async fn transfer(mut caller: Caller) -> Result<Replies> {
    let api::TransferRequest { source, destination, progress } = caller.request().await?;
    caller.require_namespace(Code::FailedPrecondition)?;
    let (store, from, to) =
        (caller.images(), source.unwrap_or_default(), destination.unwrap_or_default());
    let progress = progress.filter(|stream| !stream.key.is_empty());
    let audience = Audience(progress.map(|stream| Channel::claim(&stream.key)).transpose()?);
    let images = |end: &Any| unpack::<ImageStore>(end, kind::IMAGE_STORE);
    match (from.kind(), to.kind()) {
        (kind::IMPORT_STREAM, kind::IMAGE_STORE) => {
            import::import(store, wire::decode(&from.value)?, images(&to)?, audience).await?;
        }
        (kind::IMAGE_STORE, kind::EXPORT_STREAM) => {
            export::export(store, images(&from)?, wire::decode(&to.value)?, audience).await?;
        }
        (kind::IMAGE_STORE, kind::IMAGE_STORE) => tag(store, images(&from)?, images(&to)?).await?,
        (from, to) => {
            return Err(fault!(
                Unimplemented,
                "this is davit, which transfers only to import, export and tag, and not from {from} \
                 to {to}; to reach a registry, use `davit image pull` or `davit image push`"
            ));
        }
    }
    Ok(wire::nothing())
}

/// ctr sends the same with `--force` as without, and containerd moves the tag either way.
async fn tag(store: &'static Store, from: ImageStore, to: ImageStore) -> Result<()> {
    check_labels(&to, &[MANAGED])?;
    let image = images::find(store, &from.name)?.name;
    let tags =
        whole_names(to)?.into_iter().map(|name| name.parse()).collect::<Result<Vec<_>, _>>()?;
    detached(async move {
        for tag in &tags {
            store.tag(&image, tag).await?;
        }
        Ok(())
    })
    .await
}

/// The stream that takes a transfer's progress, if the client wants that.
struct Audience(Option<Channel>);

impl Audience {
    fn tell(&self, progress: api::Progress) {
        if let Some(channel) = &self.0 {
            channel.offer(&Any::pack("containerd.types.transfer.Progress", &progress));
        }
    }

    fn announce(&self, event: &str) {
        self.tell(api::Progress { event: event.into(), ..Default::default() });
    }
}

/// The images that one end names, where no rule can stand for a name.
fn whole_names(ImageStore { name, extra_references, .. }: ImageStore) -> Result<Vec<String>> {
    let has_rule = extra_references.iter().any(|one| one.is_prefix || one.add_digest);
    refuse_if(has_rule, "a prefix or add_digest", "only an import takes those")?;
    let all = [name].into_iter().chain(extra_references.into_iter().map(|one| one.name));
    let names = Vec::from_iter(all.filter(|name| !name.is_empty()));
    require!(!names.is_empty(), InvalidArgument, "the transfer names no image");
    Ok(names)
}

fn refuse_if(is_asked: bool, option: &str, why: &str) -> Result<()> {
    require!(!is_asked, InvalidArgument, "davit cannot honour {option}: {why}");
    Ok(())
}

fn check_labels(images: &ImageStore, known: &[(&str, &str)]) -> Result<()> {
    images.labels.iter().try_for_each(|(key, value)| {
        let why =
            "it keeps no labels on images, but for an import's io.cri-containerd.pinned=pinned";
        refuse_if(!known.contains(&(key, value)), &format!("the label {key}={value}"), why)
    })
}

/// The store chooses among an image's platforms by itself, so only the node's own may be asked for.
fn check_platforms<'a>(platforms: impl IntoIterator<Item = &'a Platform>) -> Result<()> {
    let (own, baseline) = match std::env::consts::ARCH {
        "x86_64" => ("amd64", "v1"),
        "aarch64" => ("arm64", "v8"),
        other => (other, ""),
    };
    platforms.into_iter().try_for_each(|Platform { os, architecture, variant, os_features }| {
        let is_plain = os_features.is_empty() && (variant.is_empty() || variant == baseline);
        let shown = format!("--platform {os}/{architecture}/{variant}");
        let why = format!("it keeps images only for this node, which is linux/{own}");
        refuse_if(
            !(is_plain && os == "linux" && architecture == own),
            shown.trim_end_matches('/'),
            &why,
        )
    })
}
