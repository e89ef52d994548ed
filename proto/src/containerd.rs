//! The three calls of containerd's API that cAdvisor makes, generated from `containerd.proto`.

pub use generated::*;
pub use tonic_prost::ProstCodec as Codec;

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/davit.containerd.rs"));
}

/// The path of the call that takes a [`VersionRequest`].
pub const VERSION: &str = "/containerd.services.version.v1.Version/Version";
/// The path of the call that takes a [`GetContainerRequest`].
pub const GET_CONTAINER: &str = "/containerd.services.containers.v1.Containers/Get";
/// The path of the call that takes a [`GetTaskRequest`].
pub const GET_TASK: &str = "/containerd.services.tasks.v1.Tasks/Get";
