//! Images as containerd has them: one entry for each tag, each repo digest and each id.

use std::collections::BTreeMap;

use anyhow::Result;
use davit_image::{Name, Pointer, Store};
use davit_proto::containerd::{self as api, Timestamp};
use tokio::sync::{Mutex, Semaphore};

use super::content::signed;
use super::filter::label;
use super::wire::{self, Caller, Replies};
use crate::fault::{Code, fault, require};
use crate::task::detached;

/// The labels by which containerd's CRI knows its images, and those that the kubelet must keep.
pub const MANAGED: (&str, &str) = ("io.cri-containerd.image", "managed");
pub const PINNED: (&str, &str) = ("io.cri-containerd.pinned", "pinned");

/// Held while a list is made from a copy of the store's catalog, which no budget counts.
pub static COPYING: Semaphore = Semaphore::const_new(1);

pub async fn get(mut caller: Caller) -> Result<Replies> {
    let name = caller.key().await?;
    caller.require_namespace(Code::NotFound)?;
    Ok(wire::item(&describe(find(caller.images(), &name)?)))
}

pub async fn list(mut caller: Caller) -> Result<Replies> {
    let (filter, store) = (caller.filter().await?, caller.images());
    if !caller.sees_all() {
        return Ok(wire::nothing());
    }
    let turn = COPYING.acquire().await?;
    let images = wire::gather(move |add| {
        let _turn = turn;
        let names =
            BTreeMap::from_iter(store.names().into_iter().map(|one| (one.name.clone(), one)));
        for image in names.into_values().map(describe) {
            let is_wanted = filter.passes(&|field| match field {
                "name" => Some(&image.name),
                "target.digest" => Some(&image.target.as_ref()?.digest),
                "target.mediatype" => Some(&image.target.as_ref()?.media_type),
                other => label(&image.labels, other),
            });
            if is_wanted {
                add(wire::as_item(&image))?;
            }
        }
        Ok(())
    });
    wire::whole(images.await?).await
}

/// Takes one name away. The image goes with its last, or with the entry of its id.
pub async fn delete(mut caller: Caller) -> Result<Replies> {
    /// Two who take an image's last two names must not each leave it to the other.
    static TURN: Mutex<()> = Mutex::const_new(());
    let (api::DeleteImageRequest { name, target }, store) =
        (caller.request().await?, caller.images());
    caller.require_namespace(Code::FailedPrecondition)?;
    let delete = async move {
        let _turn = TURN.lock().await;
        let found = find(store, &name)?;
        let digest = found.target.digest.to_string();
        let is_meant = target.is_none_or(|target| target.digest == digest);
        require!(is_meant, NotFound, "image {name:?} has another target, {digest}");
        let id = found.id.to_string();
        if name != id {
            let image = store.untag(&name).await?;
            if !(image.tags.is_empty() && image.digests.is_empty()) {
                return Ok(());
            }
        }
        Ok(store.remove(&id).await?)
    };
    detached(delete).await.map(|()| wire::nothing())
}

/// Only by a name as it is listed.
pub fn find(store: &Store, name: &str) -> Result<Name> {
    store.name(name).ok_or_else(|| fault!(NotFound, "image {name:?} not found"))
}

pub fn labels(is_pinned: bool) -> BTreeMap<String, String> {
    let labels = [MANAGED].into_iter().chain(is_pinned.then_some(PINNED));
    labels.map(|(key, value)| (key.into(), value.into())).collect()
}

pub fn descriptor(Pointer { media_type, digest, size }: Pointer) -> api::Descriptor {
    api::Descriptor { media_type, digest: digest.to_string(), size: signed(size) }
}

fn describe(Name { name, target, pinned, stored_at, .. }: Name) -> api::Image {
    let (labels, time) = (labels(pinned), Some(Timestamp::at(stored_at)));
    api::Image {
        name,
        labels,
        target: Some(descriptor(target)),
        created_at: time,
        updated_at: time,
    }
}
