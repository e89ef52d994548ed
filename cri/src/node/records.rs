//! What is stored about each pod and container.

use davit_proto::cri;
use prost::Message;

use crate::request::Labels;
use crate::sandbox::{Placement, StoredState};

#[derive(Clone, PartialEq, Message)]
pub struct PodRecord {
    #[prost(message, required, tag = 1)]
    pub config: cri::PodSandboxConfig,
    #[prost(string, tag = 2)]
    pub handler: String,
    #[prost(int64, tag = 3)]
    pub created_at: i64,
    #[prost(string, tag = 4)]
    pub boot_id: String,
    #[prost(enumeration = "Phase", tag = 5)]
    pub phase: i32,
    #[prost(message, required, tag = 6)]
    pub placement: Placement,
    #[prost(string, repeated, tag = 7)]
    pub ips: Vec<String>,
    /// The CNI attachment with ADD's result, as JSON.
    #[prost(bytes, tag = 8)]
    pub attachment: Vec<u8>,
    /// The version of the protocol that its sandbox speaks. Absent means 1.
    #[prost(uint32, tag = 9)]
    pub sandbox_version: u32,
    /// Whether `handler` was the node's default, and not named by the request.
    #[prost(bool, tag = 10)]
    pub by_default: bool,
    /// The kubelet's last word on the pod's size, if it has changed since the request.
    #[prost(message, optional, tag = 11)]
    pub resized: Option<cri::UpdatePodSandboxResourcesRequest>,
    #[prost(message, optional, tag = 12)]
    pub labels: Option<Labels>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, prost::Enumeration)]
pub enum Phase {
    /// Not yet listed. A daemon that finds this rolls the pod back.
    Starting = 0,
    Ready = 1,
    NotReady = 2,
}

#[derive(Clone, PartialEq, Message)]
pub struct ContainerRecord {
    #[prost(string, tag = 1)]
    pub pod_id: String,
    /// The request without its environment, whose secrets stay off the disk.
    #[prost(message, required, tag = 2)]
    pub config: cri::ContainerConfig,
    #[prost(int64, tag = 3)]
    pub created_at: i64,
    #[prost(string, tag = 4)]
    pub boot_id: String,
    /// The image's name, id and `repository@digest` when the container was made.
    #[prost(string, tag = 5)]
    pub image_name: String,
    #[prost(string, tag = 6)]
    pub image_id: String,
    #[prost(string, tag = 7)]
    pub image_ref: String,
    /// The keys of the layers under its root and its image volumes.
    #[prost(string, repeated, tag = 8)]
    pub layers: Vec<String>,
    #[prost(message, required, tag = 9)]
    pub user: cri::LinuxContainerUser,
    #[prost(int32, tag = 10)]
    pub stop_signal: i32,
    #[prost(string, tag = 11)]
    pub log_path: String,
    /// Absent until it has been started.
    #[prost(message, optional, tag = 12)]
    pub state: Option<StoredState>,
    /// Why its exit code is unknown, if it is.
    #[prost(string, tag = 13)]
    pub lost: String,
    /// How many of `layers` are its root's, which come first. An older davit did not say.
    #[prost(uint32, optional, tag = 14)]
    pub root_layers: Option<u32>,
    /// The id of the container that it was started to debug, if it was.
    #[prost(string, tag = 15)]
    pub debugs: String,
    /// Whether it starts from the images of a checkpoint, and not from its command.
    #[prost(bool, tag = 16)]
    pub resumes: bool,
}
