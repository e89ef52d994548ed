//! The records in CRIU's images, with only the fields that we read or write.

use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct Inventory {
    #[prost(uint32, required, tag = "1")]
    pub version: u32,
    #[prost(bool, tag = "2")]
    pub fdinfo_per_id: bool,
    /// Those of CRIU itself. A restore creates each namespace in which the first process differs.
    #[prost(message, optional, tag = "3")]
    pub outside: Option<Ids>,
    #[prost(bool, tag = "4")]
    pub ns_per_id: bool,
    #[prost(uint32, optional, tag = "5")]
    pub cgroup_set: Option<u32>,
    #[prost(uint32, optional, tag = "6")]
    pub lsm: Option<u32>,
    #[prost(bool, tag = "10")]
    pub tcp_close: bool,
    #[prost(uint32, optional, tag = "11")]
    pub network_lock: Option<u32>,
    #[prost(bytes, optional, tag = "12")]
    pub plugins: Option<Vec<u8>>,
    #[prost(string, optional, tag = "13")]
    pub run_id: Option<String>,
}

/// Numbers that are equal where two processes share something.
#[derive(Clone, PartialEq, Message)]
pub struct Ids {
    #[prost(uint32, required, tag = "1")]
    pub memory: u32,
    #[prost(uint32, required, tag = "2")]
    pub files: u32,
    #[prost(uint32, required, tag = "3")]
    pub fs: u32,
    #[prost(uint32, required, tag = "4")]
    pub handlers: u32,
    #[prost(uint32, tag = "5")]
    pub pid: u32,
    #[prost(uint32, tag = "6")]
    pub net: u32,
    #[prost(uint32, tag = "7")]
    pub ipc: u32,
    #[prost(uint32, tag = "8")]
    pub uts: u32,
    #[prost(uint32, tag = "9")]
    pub mnt: u32,
    #[prost(uint32, tag = "10")]
    pub user: u32,
    #[prost(uint32, tag = "11")]
    pub cgroup: u32,
    #[prost(uint32, tag = "12")]
    pub time: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Process {
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    #[prost(uint32, repeated, packed = "false", tag = "5")]
    pub threads: Vec<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PidNamespace {
    #[prost(string, optional, tag = "1")]
    pub external: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct IpcLimits {
    #[prost(uint32, repeated, packed = "false", tag = "1")]
    pub sem: Vec<u32>,
    #[prost(uint32, required, tag = "2")]
    pub msgmax: u32,
    #[prost(uint32, required, tag = "3")]
    pub msgmnb: u32,
    #[prost(uint32, required, tag = "4")]
    pub msgmni: u32,
    #[prost(uint32, required, tag = "5")]
    pub auto_msgmni: u32,
    #[prost(uint64, required, tag = "6")]
    pub shmmax: u64,
    #[prost(uint64, required, tag = "7")]
    pub shmall: u64,
    #[prost(uint32, required, tag = "8")]
    pub shmmni: u32,
    #[prost(uint32, required, tag = "9")]
    pub shm_rmid_forced: u32,
    #[prost(uint32, required, tag = "10")]
    pub queues_max: u32,
    #[prost(uint32, required, tag = "11")]
    pub msg_max: u32,
    #[prost(uint32, required, tag = "12")]
    pub msgsize_max: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Mount {
    #[prost(uint32, tag = "3")]
    pub device: u32,
    #[prost(bytes, tag = "7")]
    pub point: Vec<u8>,
}

/// A thread. A process's first also has `task`, and a zombie has nothing else.
#[derive(Clone, PartialEq, Message)]
pub struct Core {
    #[prost(message, optional, tag = "3")]
    pub task: Option<Task>,
    #[prost(message, optional, tag = "5")]
    pub thread: Option<Thread>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Task {
    #[prost(uint32, tag = "1")]
    pub state: u32,
    #[prost(message, optional, tag = "8")]
    pub rlimits: Option<Rlimits>,
    /// Where these two of an old format are present, CRIU prefers them to the thread's.
    #[prost(uint32, optional, tag = "11")]
    pub seccomp_mode: Option<u32>,
    #[prost(uint32, optional, tag = "12")]
    pub seccomp_filter: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Rlimits {
    /// In the order of their numbers.
    #[prost(message, repeated, tag = "1")]
    pub each: Vec<Rlimit>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Rlimit {
    #[prost(uint64, tag = "2")]
    pub hard: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Thread {
    #[prost(sint32, tag = "3")]
    pub nice: i32,
    #[prost(uint32, tag = "5")]
    pub priority: u32,
    #[prost(message, optional, tag = "10")]
    pub credentials: Option<Credentials>,
    #[prost(uint32, tag = "11")]
    pub seccomp_mode: u32,
    /// The index of the last filter that it loaded.
    #[prost(uint32, optional, tag = "12")]
    pub seccomp_filter: Option<u32>,
}

/// A set of capabilities is two words, the low one first.
#[derive(Clone, PartialEq, Message)]
pub struct Credentials {
    #[prost(uint32, tag = "1")]
    pub uid: u32,
    #[prost(uint32, tag = "2")]
    pub gid: u32,
    #[prost(uint32, tag = "3")]
    pub euid: u32,
    #[prost(uint32, tag = "4")]
    pub egid: u32,
    #[prost(uint32, tag = "5")]
    pub suid: u32,
    #[prost(uint32, tag = "6")]
    pub sgid: u32,
    #[prost(uint32, tag = "7")]
    pub fsuid: u32,
    #[prost(uint32, tag = "8")]
    pub fsgid: u32,
    #[prost(uint32, repeated, packed = "false", tag = "9")]
    pub inheritable: Vec<u32>,
    #[prost(uint32, repeated, packed = "false", tag = "10")]
    pub permitted: Vec<u32>,
    #[prost(uint32, repeated, packed = "false", tag = "11")]
    pub effective: Vec<u32>,
    #[prost(uint32, repeated, packed = "false", tag = "12")]
    pub bounding: Vec<u32>,
    #[prost(uint32, repeated, packed = "false", tag = "14")]
    pub groups: Vec<u32>,
    #[prost(string, optional, tag = "15")]
    pub label: Option<String>,
    #[prost(string, optional, tag = "16")]
    pub socket_label: Option<String>,
    #[prost(uint32, tag = "18")]
    pub no_new_privs: u32,
    #[prost(uint32, repeated, packed = "false", tag = "19")]
    pub ambient: Vec<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Filters {
    #[prost(message, repeated, tag = "1")]
    pub each: Vec<Filter>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Filter {
    #[prost(bytes, tag = "1")]
    pub program: Vec<u8>,
    #[prost(uint32, optional, tag = "2")]
    pub previous: Option<u32>,
    #[prost(uint64, tag = "3")]
    pub flags: u64,
}

/// The first record of a map of pages. A [`Run`] follows for each stretch of memory.
#[derive(Clone, PartialEq, Message)]
pub struct PageMap {
    /// The number of the image that holds the pages.
    #[prost(uint32, tag = "1")]
    pub pages: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Run {
    #[prost(uint32, tag = "2")]
    pub pages: u32,
    #[prost(uint32, tag = "4")]
    pub flags: u32,
}
