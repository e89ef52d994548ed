//! What images are made of, by digest: indexes, manifests, configurations and kept layers.

use anyhow::Result;
use bytes::Bytes;
use davit_image::{Content, Digest, Store};
use davit_proto::containerd::{self as api, Timestamp};
use futures_util::{StreamExt, stream};
use prost::Message;

use super::MAX_LABEL;
use super::filter::label;
use super::images::COPYING;
use super::wire::{self, Caller, Replies};
use crate::fault::{Code, fault};
use crate::memory::{CLIENTS, Need};

/// With a registry's host after it, this label lists the repositories there that have the content.
const SOURCE: &str = "containerd.io/distribution.source.";

/// The most that one message of a read holds.
const PIECE: usize = 64 << 10;

pub async fn info(mut caller: Caller) -> Result<Replies> {
    let digest = caller.key().await?;
    caller.require_namespace(Code::NotFound)?;
    Ok(wire::item(&describe(find(caller.images(), &digest.parse()?)?)))
}

pub async fn list(mut caller: Caller) -> Result<Replies> {
    let (filter, store, sees_all) = (caller.filter().await?, caller.images(), caller.sees_all());
    let turn = COPYING.acquire().await?;
    wire::gather(move |add| {
        let _turn = turn;
        for content in store.contents().into_iter().filter(|_| sees_all).map(describe) {
            let is_wanted = filter.passes(&|field| match field {
                "digest" => Some(&content.digest),
                other => label(&content.labels, other),
            });
            if is_wanted {
                add(wire::as_item(&content))?;
            }
        }
        Ok(())
    })
    .await
}

/// A piece is read only when the client is ready for it, so one that stalls holds no file.
pub async fn read(mut caller: Caller) -> Result<Replies> {
    let (api::ReadRequest { digest, offset, size }, store) =
        (caller.request().await?, caller.images());
    caller.require_namespace(Code::NotFound)?;
    let digest: Digest = digest.parse()?;
    let (whole, start) = (find(store, &digest)?.size, u64::try_from(offset).unwrap_or(0));
    if start > whole {
        // In the stream, since as a call's first answer this code means that the request is too long.
        let beyond = fault!(OutOfRange, "{digest} has only {whole} bytes");
        return Ok(stream::iter([Err(beyond)]).boxed());
    }
    let size = u64::try_from(size).ok().filter(|size| *size > 0).unwrap_or(whole);
    let end = whole.min(start.saturating_add(size));
    let length = move |offset| usize::try_from(end - offset).map_or(PIECE, |left| left.min(PIECE));
    let share = CLIENTS.take(Need::Stream, 2 * length(start))?;
    let piece = move |offset| {
        let (digest, _until_the_end) = (digest.clone(), &share);
        async move {
            let data = store.read_content(&digest, offset, length(offset)).await?;
            Ok(Bytes::from(api::ReadResponse { offset: signed(offset), data }.encode_to_vec()))
        }
    };
    Ok(stream::iter((start..end).step_by(PIECE)).then(piece).boxed())
}

fn find(store: &Store, digest: &Digest) -> Result<Content> {
    store.content(digest).ok_or_else(|| {
        let advice = "compressed layers are kept only with keep_layer_blobs = true";
        fault!(NotFound, "content {digest} not found; {advice}")
    })
}

fn describe(Content { digest, size, stored_at, repositories }: Content) -> api::Content {
    let time = Some(Timestamp::at(stored_at));
    let mut content = api::Content {
        digest: digest.to_string(),
        size: signed(size),
        created_at: time,
        updated_at: time,
        labels: [].into(),
    };
    for (host, path) in repositories.iter().filter_map(|name| name.split_once('/')) {
        // containerd leaves the port out.
        let host = host.rsplit_once(':').filter(|_| !host.ends_with(']')).map_or(host, |it| it.0);
        let paths = content.labels.entry(format!("{SOURCE}{host}")).or_default();
        if paths.len() + path.len() < MAX_LABEL {
            paths.extend([if paths.is_empty() { "" } else { "," }, path]);
        }
    }
    content
}

/// A size as containerd has it.
pub fn signed(size: u64) -> i64 {
    size.try_into().unwrap_or(i64::MAX)
}
