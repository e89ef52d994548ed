//! The protocols that davit speaks: CRI v1 to the kubelet, NRI to plugins, OTLP to a collector
//! of traces, containerd's to other runtimes' shims, and its own to each pod's shim and to the
//! operator's commands.

#[cfg(feature = "cri")]
pub mod admin;
#[cfg(feature = "cri")]
pub mod bounded;
#[cfg(feature = "cri")]
pub mod containerd;
#[cfg(feature = "cri")]
pub mod cri;
#[cfg(feature = "cri")]
pub mod nri;
#[cfg(feature = "cri")]
pub mod otlp;
#[cfg(feature = "shim")]
pub mod shim;
#[cfg(feature = "shim")]
pub mod task;
