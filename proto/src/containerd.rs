//! The part of containerd's API that node agents use, generated from `containerd.proto`.

pub use generated::*;
use prost::Message;
pub use tonic_prost::ProstCodec as Codec;

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/davit.containerd.rs"));
}

/// The header in which a call names its namespace.
pub const NAMESPACE_HEADER: &str = "containerd-namespace";

/// The names under which messages travel in an [`Any`], for those that go both ways or come in.
#[allow(missing_docs)]
pub mod kind {
    /// It holds a [`Key`](super::Key).
    pub const STREAM_INIT: &str = "containerd.services.streaming.v1.StreamInit";
    pub const DATA: &str = "containerd.types.transfer.Data";
    pub const WINDOW_UPDATE: &str = "containerd.types.transfer.WindowUpdate";
    pub const IMAGE_STORE: &str = "containerd.types.transfer.ImageStore";
    pub const IMPORT_STREAM: &str = "containerd.types.transfer.ImageImportStream";
    pub const EXPORT_STREAM: &str = "containerd.types.transfer.ImageExportStream";
}

impl Any {
    /// `kind` is containerd's full name for the message.
    pub fn pack(kind: &str, message: &impl Message) -> Self {
        Self { type_url: kind.into(), value: message.encode_to_vec() }
    }

    /// The full name of its message. Some clients put a host before that.
    pub fn kind(&self) -> &str {
        self.type_url.rsplit('/').next().unwrap_or_default()
    }
}

impl Timestamp {
    /// From Unix nanoseconds.
    pub fn at(time: i64) -> Self {
        const NANOS: i64 = 1_000_000_000;
        let nanos = time.rem_euclid(NANOS).try_into().unwrap_or_default();
        Self { seconds: time.div_euclid(NANOS), nanos }
    }
}
