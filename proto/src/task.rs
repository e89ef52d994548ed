//! The protocol of other runtimes' shims, generated from `task.proto`.

pub use generated::*;

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/davit.task.rs"));
}

/// containerd's namespace for Kubernetes, which shims put in the names of their files.
pub const NAMESPACE: &str = "k8s.io";

impl Any {
    /// `name` is that of one of the OCI's types in Go.
    pub fn of_oci(name: &str, json: Vec<u8>) -> Self {
        let type_url = format!("types.containerd.io/opencontainers/runtime-spec/1/{name}");
        Self { type_url, value: json }
    }
}
