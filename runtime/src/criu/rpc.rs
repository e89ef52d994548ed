//! The messages of CRIU's RPC, with only the fields that we use.

use prost::Message;

// What a request asks for, and its reply answers.
pub const DUMP: i32 = 1;
pub const RESTORE: i32 = 2;
pub const NOTIFY: i32 = 6;
pub const FEATURES: i32 = 9;
pub const VERSION: i32 = 10;
pub const PRE_DUMP: i32 = 13;

/// The mode in which CRIU leaves cgroups alone.
pub const IGNORE_CGROUPS: i32 = 0;
/// The way of locking the network that does nothing.
pub const NO_NETWORK_LOCK: u32 = 3;

#[derive(Clone, PartialEq, Message)]
pub struct Request {
    #[prost(int32, required, tag = "1")]
    pub kind: i32,
    #[prost(message, optional, tag = "2")]
    pub options: Option<Options>,
    #[prost(bool, tag = "3")]
    pub notify_success: bool,
    #[prost(bool, tag = "4")]
    pub keep_open: bool,
    #[prost(message, optional, tag = "5")]
    pub features: Option<Features>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Options {
    /// This and `work_fd` are numbers in the process that asks.
    #[prost(int32, required, tag = "1")]
    pub images_fd: i32,
    #[prost(int32, optional, tag = "2")]
    pub pid: Option<i32>,
    #[prost(bool, tag = "3")]
    pub leave_running: bool,
    #[prost(bool, tag = "4")]
    pub ext_unix_sk: bool,
    #[prost(bool, tag = "5")]
    pub tcp_established: bool,
    #[prost(bool, tag = "7")]
    pub shell_job: bool,
    #[prost(bool, tag = "8")]
    pub file_locks: bool,
    #[prost(int32, tag = "9")]
    pub log_level: i32,
    #[prost(string, tag = "10")]
    pub log_file: String,
    #[prost(message, optional, tag = "11")]
    pub page_server: Option<PageServer>,
    #[prost(bool, tag = "12")]
    pub notify: bool,
    #[prost(string, optional, tag = "14")]
    pub parent: Option<String>,
    #[prost(bool, tag = "15")]
    pub track_memory: bool,
    #[prost(bool, tag = "16")]
    pub auto_dedup: bool,
    #[prost(int32, optional, tag = "17")]
    pub work_fd: Option<i32>,
    #[prost(bool, tag = "18")]
    pub link_remap: bool,
    #[prost(message, repeated, tag = "23")]
    pub external_mounts: Vec<ExternalMount>,
    /// The restored process becomes a child of CRIU's parent.
    #[prost(bool, tag = "26")]
    pub as_sibling: bool,
    #[prost(message, repeated, tag = "27")]
    pub inherited: Vec<Inherited>,
    #[prost(int32, optional, tag = "34")]
    pub cgroups_mode: Option<i32>,
    #[prost(string, repeated, tag = "37")]
    pub external: Vec<String>,
    #[prost(int32, tag = "38")]
    pub empty_namespaces: i32,
    #[prost(message, repeated, tag = "39")]
    pub joins: Vec<Join>,
    #[prost(string, optional, tag = "44")]
    pub freeze_cgroup: Option<String>,
    #[prost(bool, tag = "46")]
    pub tcp_skip_in_flight: bool,
    #[prost(bool, tag = "48")]
    pub lazy_pages: bool,
    /// The master of the terminal is outside the container.
    #[prost(bool, tag = "50")]
    pub orphan_terminal: bool,
    #[prost(string, optional, tag = "51")]
    pub config_file: Option<String>,
    #[prost(bool, tag = "52")]
    pub tcp_close: bool,
    #[prost(string, optional, tag = "53")]
    pub lsm_profile: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PageServer {
    #[prost(string, tag = "1")]
    pub address: String,
    #[prost(int32, tag = "2")]
    pub port: i32,
}

/// A mount whose content a dump leaves out.
#[derive(Clone, PartialEq, Message)]
pub struct ExternalMount {
    #[prost(string, required, tag = "1")]
    pub point: String,
    #[prost(string, required, tag = "2")]
    pub name: String,
}

/// A descriptor of CRIU's own that stands in for what the images call `name`.
#[derive(Clone, PartialEq, Message)]
pub struct Inherited {
    #[prost(string, required, tag = "1")]
    pub name: String,
    #[prost(int32, required, tag = "2")]
    pub fd: i32,
}

/// A namespace for the restored processes to enter.
#[derive(Clone, PartialEq, Message)]
pub struct Join {
    #[prost(string, required, tag = "1")]
    pub kind: String,
    #[prost(string, required, tag = "2")]
    pub path: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Reply {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(bool, tag = "2")]
    pub success: bool,
    #[prost(message, optional, tag = "5")]
    pub notice: Option<Notice>,
    #[prost(message, optional, tag = "8")]
    pub features: Option<Features>,
    #[prost(string, tag = "9")]
    pub error: String,
    #[prost(message, optional, tag = "10")]
    pub version: Option<Version>,
}

/// CRIU has come to a stage, and waits for leave to go on.
#[derive(Clone, PartialEq, Message)]
pub struct Notice {
    #[prost(string, tag = "1")]
    pub stage: String,
    /// The first restored process, at the stages that name it.
    #[prost(int32, tag = "2")]
    pub pid: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Version {
    #[prost(int32, tag = "1")]
    pub major: i32,
    #[prost(int32, tag = "2")]
    pub minor: i32,
}

/// What a request wants to know of the kernel, and what its reply confirms.
#[derive(Clone, PartialEq, Message)]
pub struct Features {
    #[prost(bool, tag = "1")]
    pub track_memory: bool,
    #[prost(bool, tag = "2")]
    pub lazy_pages: bool,
}
