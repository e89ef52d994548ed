//! The records of open and mapped files in CRIU's images.

use prost::Message;

// The values of `File::kind`.
pub const PATH: u32 = 1;
pub const FIFO: u32 = 3;
pub const INET_SOCKET: u32 = 4;
pub const UNIX_SOCKET: u32 = 5;
pub const INOTIFY: u32 = 8;
pub const PACKET_SOCKET: u32 = 10;
pub const TERMINAL: u32 = 11;
pub const TUN: u32 = 15;
/// Pipes, eventfd, epoll, signalfd, netlink sockets, timerfd, memfd and pidfd, which anyone can make.
pub const HARMLESS: [u32; 8] = [2, 6, 7, 9, 13, 17, 18, 20];

// The values of `Remap::kind`.
pub const LINKED: u32 = 0;
pub const GHOST: u32 = 1;
pub const DEAD_PROCESS: u32 = 2;

/// The two records that a restore changes stay encoded, so that none of their fields is lost.
#[derive(Clone, PartialEq, Message)]
pub struct File {
    #[prost(uint32, required, tag = "1")]
    pub kind: u32,
    #[prost(uint32, required, tag = "2")]
    pub id: u32,
    /// A [`Path`].
    #[prost(bytes, optional, tag = "3")]
    pub path: Option<Vec<u8>>,
    #[prost(message, optional, tag = "4")]
    pub inet: Option<InetSocket>,
    #[prost(message, optional, tag = "13")]
    pub inotify: Option<Inotify>,
    /// A [`UnixSocket`].
    #[prost(bytes, optional, tag = "16")]
    pub unix: Option<Vec<u8>>,
    #[prost(message, optional, tag = "17")]
    pub fifo: Option<Fifo>,
    #[prost(message, optional, tag = "19")]
    pub terminal: Option<Terminal>,
}

/// Whatever is opened by its name.
#[derive(Clone, PartialEq, Message)]
pub struct Path {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(uint32, tag = "2")]
    pub flags: u32,
    #[prost(bytes, tag = "6")]
    pub name: Vec<u8>,
    #[prost(sint32, tag = "7")]
    pub mount: i32,
    #[prost(bool, tag = "9")]
    pub external: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct InetSocket {
    #[prost(uint32, tag = "4")]
    pub kind: u32,
    #[prost(uint32, tag = "7")]
    pub port: u32,
    #[prost(message, optional, tag = "14")]
    pub options: Option<SocketOptions>,
}

#[derive(Clone, PartialEq, Message)]
pub struct UnixSocket {
    /// Any bit means that it belongs to a process outside the checkpoint.
    #[prost(uint32, tag = "6")]
    pub roles: u32,
    #[prost(bytes, tag = "11")]
    pub name: Vec<u8>,
    #[prost(bytes, tag = "14")]
    pub dir: Vec<u8>,
    #[prost(sint32, tag = "17")]
    pub mount: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Inotify {
    #[prost(message, repeated, tag = "5")]
    pub watches: Vec<Watch>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Watch {
    #[prost(message, optional, tag = "7")]
    pub handle: Option<Handle>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Handle {
    #[prost(bytes, optional, tag = "4")]
    pub path: Option<Vec<u8>>,
}

/// A [`Path`] whose name was gone, and what holds its content.
#[derive(Clone, PartialEq, Message)]
pub struct Remap {
    #[prost(uint32, required, tag = "1")]
    pub file: u32,
    #[prost(uint32, required, tag = "2")]
    pub content: u32,
    #[prost(uint32, tag = "3")]
    pub kind: u32,
}

/// A deleted file. Its bytes follow, whole or as each [`Chunk`] says.
#[derive(Clone, PartialEq, Message)]
pub struct Ghost {
    #[prost(uint32, tag = "1")]
    pub uid: u32,
    #[prost(uint32, tag = "2")]
    pub gid: u32,
    #[prost(uint32, tag = "3")]
    pub mode: u32,
    #[prost(bool, tag = "9")]
    pub chunked: bool,
    #[prost(uint64, tag = "10")]
    pub size: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Chunk {
    #[prost(uint64, tag = "1")]
    pub length: u64,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
}

/// All that is kept of a [`Path`] whose place another file takes, as with a standard stream.
#[derive(Clone, PartialEq, Message)]
pub struct Stream {
    #[prost(uint32, required, tag = "1")]
    pub id: u32,
    #[prost(uint32, required, tag = "2")]
    pub flags: u32,
    #[prost(uint64, required, tag = "3")]
    pub position: u64,
    #[prost(bytes, required, tag = "5")]
    pub owner: Vec<u8>,
    #[prost(bytes, required, tag = "6")]
    pub name: Vec<u8>,
    #[prost(bool, tag = "9")]
    pub external: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Fifo {
    /// The number of its [`Path`].
    #[prost(uint32, optional, tag = "3")]
    pub path: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Terminal {
    #[prost(uint32, tag = "3")]
    pub flags: u32,
    #[prost(uint32, optional, tag = "6")]
    pub path: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SocketOptions {
    #[prost(uint32, tag = "10")]
    pub mark: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Memory {
    #[prost(message, repeated, tag = "14")]
    pub areas: Vec<Area>,
}

/// A mapping. That of a file names its [`Path`], and the flags to open it with.
#[derive(Clone, PartialEq, Message)]
pub struct Area {
    #[prost(uint64, tag = "4")]
    pub file: u64,
    #[prost(uint32, tag = "7")]
    pub kind: u32,
    #[prost(uint32, optional, tag = "10")]
    pub flags: Option<u32>,
}
