//! From the store to a client's stream.

use anyhow::Result;
use davit_image::{Digest, Name, Store};
use davit_proto::containerd::{ImageExportStream, ImageStore};
use serde::Deserialize;

use super::{Audience, TURNS, check_platforms, refuse_if, whole_names};
use crate::api::containerd::images;
use crate::api::containerd::streams::{Channel, Outflow, PIECE};
use crate::api::pipe::Pipe;
use crate::memory::{CLIENTS, Need};

/// It tells of no single layer, since ctr would print that into an archive on its standard output.
pub async fn export(
    store: &Store,
    from: ImageStore,
    to: ImageExportStream,
    audience: Audience,
) -> Result<()> {
    let mut outflow = Outflow::new(Channel::claim(&to.stream)?);
    let always = "its archives are whole, and also fit for Docker";
    refuse_if(to.skip_compatibility_manifest, "--skip-manifest-json", always)?;
    refuse_if(to.skip_non_distributable, "--skip-non-distributable", always)?;
    refuse_if(!to.media_type.is_empty(), "a media type", "it writes only an OCI archive")?;
    check_platforms(from.platforms.iter().chain(&to.platforms))?;
    let names = whole_names(from)?;
    for name in &names {
        let image = images::find(store, name)?;
        let is_partial = to.all_platforms && lacks_platforms(store, &image).await?;
        refuse_if(
            is_partial,
            "--all-platforms",
            &format!("it has only this node's part of {name}"),
        )?;
    }

    let _turn = TURNS.acquire().await?;
    audience.announce("Exporting");
    let (pipe, mut pieces) = Pipe::new(PIECE);
    let send = async {
        while let Some(piece) = pieces.recv().await {
            outflow.send(&piece).await?;
        }
        Ok(())
    };
    tokio::try_join!(async { anyhow::Ok(store.save(names, pipe).await?) }, send)?;
    outflow.finish().await?;
    audience.announce("Completed export");
    Ok(())
}

async fn lacks_platforms(store: &Store, Name { target, .. }: &Name) -> Result<bool> {
    #[derive(Deserialize)]
    struct Index {
        #[serde(default)]
        manifests: Vec<Entry>,
    }
    #[derive(Deserialize)]
    struct Entry {
        digest: Digest,
    }
    let size = usize::try_from(target.size)?;
    let _room = CLIENTS.take(Need::Bulk, 3 * size)?;
    let index: Index = serde_json::from_slice(&store.read_content(&target.digest, 0, size).await?)?;
    Ok(index.manifests.iter().any(|entry| store.content(&entry.digest).is_none()))
}
