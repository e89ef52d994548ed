//! Artifacts: manifests whose layers are a model's or a data set's files, and no root to run.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use crate::error::{Error, Result, excerpt};
use crate::layer::Shape;
use crate::manifest::Descriptor;
use crate::tarball::clean;
use crate::{Digest, limits};

/// The annotations that name a blob's file: OCI's, and that of the CNCF's model format.
const TITLES: [&str; 2] = ["org.opencontainers.image.title", "org.cncf.model.filepath"];

/// What becomes of each layer.
pub(crate) fn shapes(layers: &[Descriptor]) -> Result<Vec<Shape>> {
    if layers.is_empty() {
        return Err(Error::corrupt("this is an artifact without files, and not an image"));
    }
    let shapes: Vec<_> = layers.iter().map(shape).collect::<Result<_>>()?;
    let mut files = HashMap::new();
    for (layer, shape) in layers.iter().zip(&shapes) {
        if let Shape::File(path) | Shape::TreeOrFile(path) = shape
            && files.insert(path.as_path(), &layer.digest).is_some_and(|it| *it != layer.digest)
        {
            return Err(clash(path));
        }
    }
    // In an overlay, one of a file and a directory with the same name would hide the other.
    let is_file =
        |path: &&Path| shapes.iter().any(|shape| matches!(shape, Shape::File(own) if own == path));
    let parents = files.keys().flat_map(|path| path.ancestors().skip(1));
    match parents.filter(|parent| files.contains_key(parent)).find(is_file) {
        Some(path) => Err(clash(path)),
        None => Ok(shapes),
    }
}

fn clash(path: &Path) -> Error {
    Error::corrupt(format!(
        "two of the artifact's layers claim the name {:?}",
        excerpt(path.display())
    ))
}

fn shape(layer: &Descriptor) -> Result<Shape> {
    let title =
        TITLES.into_iter().filter_map(|key| layer.annotations.get(key)).find(|it| !it.is_empty());
    let is_tar =
        uncompressed(&layer.media_type).ends_with(".tar") || layer.media_type.ends_with("/x-tar");
    Ok(match (is_tar, title) {
        (true, None) => Shape::Tree,
        // ORAS gives a directory that it has packed the directory's name, which may be this one.
        (true, Some(title)) if Path::new(title) == Path::new(".") => Shape::Tree,
        (true, Some(title)) => Shape::TreeOrFile(path_of(title)?),
        (false, Some(title)) => Shape::File(path_of(title)?),
        (false, None) => Shape::File(layer.digest.to_string().replace(':', "-").into()),
    })
}

/// A media type without the suffix that tells of compression.
pub(crate) fn uncompressed(media_type: &str) -> &str {
    let suffixes = ["+gzip", "+zstd", ".gzip", ".zstd"];
    suffixes.into_iter().find_map(|suffix| media_type.strip_suffix(suffix)).unwrap_or(media_type)
}

fn path_of(title: &str) -> Result<PathBuf> {
    limits::PATH_LENGTH.check(title.len())?;
    let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    let path = clean(title.as_ref());
    if title.contains('\0')
        || path.file_name().is_none()
        || !Path::new(title).components().all(stays)
    {
        let title = excerpt(title);
        return Err(Error::corrupt(format!("the title {title:?} names no file inside the volume")));
    }
    limits::PATH_DEPTH.check(path.iter().count()).map(|()| path)
}

/// Stands in for the diff id that an artifact's layer lacks. What is hashed is too short to be a
/// tar, so no image's layer can have the same.
pub(crate) fn key(blob: &Digest, shape: &Shape) -> Digest {
    let of_path = |path: &Path| Digest::of(path.as_os_str().as_encoded_bytes());
    let text = match shape {
        Shape::File(path) => format!("file {blob} {}", of_path(path)),
        Shape::TreeOrFile(path) => format!("tree or file {blob} {}", of_path(path)),
        _ => format!("tree {blob}"),
    };
    Digest::of(text.as_bytes())
}
