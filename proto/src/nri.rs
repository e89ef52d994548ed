//! The Node Resource Interface, generated from `nri.proto`, and the names that both sides agree on.
//!
//! The messages that mirror a part of the OCI configuration read and write that part's JSON.

pub use generated::*;
use prost::encoding::{decode_key, skip_field};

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

    /// Whether plugins of 0.11 and earlier are told of it through `StateChange`.
    pub fn is_state_change(self) -> bool {
        use Event::{CreateContainer, StopContainer, UpdateContainer, UpdatePodSandbox};
        !matches!(
            self,
            CreateContainer
                | UpdateContainer
                | StopContainer
                | UpdatePodSandbox
                | Self::ValidateContainerAdjustment
        )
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

impl ContainerAdjustment {
    /// Names a field of a later version in an encoded one, which decoding would drop in silence.
    pub fn unknown_field(encoded: &[u8]) -> Option<String> {
        const MEMORY: Known = Known("memory", 8, &[]);
        const CPU: Known = Known("cpu", 7, &[]);
        const RESOURCES: Known = Known("resources", 8, &[(1, MEMORY), (2, CPU)]);
        const LINUX: Known = Known("linux", 12, &[(2, RESOURCES), (11, Known("rdt", 4, &[]))]);
        Known("adjust", 9, &[(6, LINUX)]).unknown_field(encoded)
    }
}

/// A message that grows from version to version: its name, its last field, and those like it within.
struct Known(&'static str, u32, &'static [(u32, Known)]);

impl Known {
    fn unknown_field(&self, mut rest: &[u8]) -> Option<String> {
        let Self(name, last, parts) = self;
        while let Ok((field, kind)) = decode_key(&mut rest) {
            if field > *last {
                return Some(format!("field {field} of {name}"));
            }
            let mut value = rest;
            skip_field(kind, field, &mut rest, Default::default()).ok()?;
            if let Some((_, part)) = parts.iter().find(|(number, _)| *number == field) {
                let length = prost::decode_length_delimiter(&mut value).ok()?;
                if let unknown @ Some(_) = part.unknown_field(value.get(..length)?) {
                    return unknown;
                }
            }
        }
        None
    }
}

fn is_zero<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
