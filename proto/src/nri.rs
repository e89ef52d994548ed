//! The Node Resource Interface, generated from `nri.proto`, and the names that both sides agree on.
//!
//! The messages that mirror a part of the OCI configuration read and write that part's JSON.

pub use generated::*;

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/nri.pkg.api.v1alpha1.rs"));
}

/// The ttrpc service that a plugin serves.
pub const PLUGIN: &str = "nri.pkg.api.v1alpha1.Plugin";
/// The ttrpc service that the daemon serves.
pub const RUNTIME: &str = "nri.pkg.api.v1alpha1.Runtime";

impl Event {
    /// Its bit in [`ConfigureResponse::events`].
    pub fn bit(self) -> i32 {
        (1 << self as i32) >> 1
    }

    /// The method that tells of it.
    pub fn method(self) -> &'static str {
        match self {
            Self::Unknown => "",
            Self::RunPodSandbox => "RunPodSandbox",
            Self::StopPodSandbox => "StopPodSandbox",
            Self::RemovePodSandbox => "RemovePodSandbox",
            Self::CreateContainer => "CreateContainer",
            Self::PostCreateContainer => "PostCreateContainer",
            Self::StartContainer => "StartContainer",
            Self::PostStartContainer => "PostStartContainer",
            Self::UpdateContainer => "UpdateContainer",
            Self::PostUpdateContainer => "PostUpdateContainer",
            Self::StopContainer => "StopContainer",
            Self::RemoveContainer => "RemoveContainer",
            Self::UpdatePodSandbox => "UpdatePodSandbox",
            Self::PostUpdatePodSandbox => "PostUpdatePodSandbox",
            Self::ValidateContainerAdjustment => "ValidateContainerAdjustment",
        }
    }
}

fn is_zero<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
