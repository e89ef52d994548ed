//! Images whose layers carry an index: zstd:chunked by skopeo, and eStargz by a writer of our own,
//! which can also lie.

use std::io::{Read, Write};

use flate2::write::GzEncoder;
use serde_json::{Value, json};
use tar::{EntryType, Header};

use crate::image::{Blob, Image, Layer, digest};
use crate::process::shell;

/// A file is cut into chunks of this size.
const CHUNK: usize = 100_000;

/// Has skopeo convert an image within a registry. `source` and `target` are `repository:tag`.
/// Returns the new manifest's text.
pub fn chunk(address: &str, source: &str, target: &str) -> String {
    let skopeo = format!("{} --insecure-policy", crate::judge("skopeo").display());
    let format = "--dest-compress-format zstd:chunked --dest-force-compress-format";
    shell(&format!(
        "{skopeo} copy -q --src-tls-verify=false --dest-tls-verify=false {format} \
             docker://{address}/{source} docker://{address}/{target}
         {skopeo} inspect --raw --tls-verify=false docker://{address}/{target}"
    ))
}

/// A tar, and its gzip members.
#[derive(Default)]
struct Writer {
    tar: Vec<u8>,
    blob: Vec<u8>,
    /// How much of the tar is in the blob.
    packed: usize,
}

impl Writer {
    /// Ends a member before this byte of the tar, and returns where the next one starts.
    fn cut(&mut self, at: usize) -> usize {
        let mut member = GzEncoder::new(&mut self.blob, flate2::Compression::fast());
        member.write_all(&self.tar[self.packed..at]).unwrap();
        member.finish().unwrap();
        self.packed = at;
        self.blob.len()
    }
}

impl Image {
    pub fn estargz_layer(self, layer: Layer) -> Self {
        self.lying_layer(layer, |_| {})
    }

    /// As BuildKit writes it: the tar keeps its end marker, and the index comes after that.
    pub fn lossless_estargz_layer(self, layer: Layer) -> Self {
        self.indexed_layer(&layer.into_tar(), 0, |_| {})
    }

    /// An eStargz layer whose index has been changed.
    pub fn lying_layer(self, layer: Layer, change: impl FnOnce(&mut [Value])) -> Self {
        self.indexed_layer(&layer.into_tar(), 1024, change)
    }

    /// `cut` bytes at the end of the tar are left out.
    fn indexed_layer(mut self, tar: &[u8], cut: usize, change: impl FnOnce(&mut [Value])) -> Self {
        let mut writer = Writer { tar: tar[..tar.len() - cut].into(), ..Writer::default() };
        let mut entries = Vec::new();
        for entry in tar::Archive::new(tar).entries().unwrap() {
            entries.extend(describe(entry.unwrap(), &mut writer));
        }
        change(&mut entries);
        let index = json!({"version": 1, "entries": entries}).to_string();

        let (start, mut header) = (writer.cut(writer.tar.len()), Header::new_ustar());
        header.set_size(index.len() as u64);
        let mut end = tar::Builder::new(&mut writer.tar);
        end.append_data(&mut header, "stargz.index.json", index.as_bytes()).unwrap();
        end.into_inner().unwrap();
        writer.cut(writer.tar.len());
        // An empty member, with the index's place in its extra field.
        writer.blob.extend(b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x1a\0SG\x16\0");
        writer.blob.extend(format!("{start:016x}STARGZ").bytes());
        writer.blob.extend(b"\x01\0\0\xff\xff\0\0\0\0\0\0\0\0");

        self.config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(digest(&writer.tar).into());
        let annotations =
            json!({"containerd.io/snapshot/stargz/toc.digest": digest(index.as_bytes())});
        self.annotations.insert(self.layers.len(), annotations);
        let media_type = "application/vnd.oci.image.layer.v1.tar+gzip".into();
        self.layers.push(Blob { media_type, bytes: writer.blob });
        self
    }
}

/// The entry, and one for each further chunk.
fn describe(mut entry: tar::Entry<'_, &[u8]>, writer: &mut Writer) -> Vec<Value> {
    let (header, mut content) = (entry.header().clone(), Vec::new());
    entry.read_to_end(&mut content).unwrap();
    let kind = match header.entry_type() {
        EntryType::Directory => "dir",
        EntryType::Symlink => "symlink",
        EntryType::Link => "hardlink",
        _ => "reg",
    };
    let name = entry.path().unwrap();
    let mut all = vec![json!({
        "name": name, "type": kind, "linkName": entry.link_name().unwrap().unwrap_or_default(),
        "mode": header.mode().unwrap(), "uid": header.uid().unwrap(), "gid": header.gid().unwrap(),
        "modtime": "2023-11-14T22:13:20Z", "size": content.len(), "digest": digest(&content),
    })];
    for within in (0..content.len()).step_by(CHUNK) {
        all.extend(
            (within > 0).then(|| json!({"name": name, "type": "chunk", "chunkOffset": within})),
        );
        all.last_mut().unwrap()["offset"] =
            writer.cut(entry.raw_file_position() as usize + within).into();
    }
    all
}
