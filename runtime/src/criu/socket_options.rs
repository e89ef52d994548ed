//! Lets CRIU 4.1 save TCP and UDP sockets on Linux 6.16 and newer.
//!
//! It asks every socket for two options that only Unix sockets use, and gives up now that the kernel
//! refuses them for others. So during a dump, an eBPF program on the container's cgroup turns that
//! refusal into the answer of older kernels, which is zero.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use davit_linux::cgroup::Cgroup;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType};

use crate::device_filter::instruction;
use crate::sys;

// Places in the kernel's `struct bpf_sockopt`, to which the first register points.
const LEVEL: i16 = 24;
const OPTION: i16 = 28;
const RESULT: i16 = 36;

const LOAD: u8 = 0x61;
const STORE: u8 = 0x63;
const MOVE: u8 = 0xb7;
const SKIP_IF_EQUAL: u8 = 0x16;
const SKIP_IF_DIFFERENT: u8 = 0x56;
const EXIT: u8 = 0x95;

/// It lasts until the result is closed. An older kernel needs nothing.
pub fn answer_as_before(cgroup: &Cgroup) -> Result<Option<OwnedFd>> {
    let socket = net::socket(AddressFamily::INET, SocketType::DGRAM, None);
    if socket.and_then(net::sockopt::socket_passcred) != Err(Errno::OPNOTSUPP) {
        return Ok(None);
    }
    let load = |place| instruction(LOAD, 2, 1, place, 0);
    let skip = |when, value: i32, count| instruction(when, 2, 0, count, value.cast_unsigned());
    let program = [
        load(RESULT),
        skip(SKIP_IF_DIFFERENT, -libc::EOPNOTSUPP, 7),
        load(LEVEL),
        skip(SKIP_IF_DIFFERENT, libc::SOL_SOCKET, 5),
        load(OPTION),
        skip(SKIP_IF_EQUAL, libc::SO_PASSCRED, 1),
        skip(SKIP_IF_DIFFERENT, libc::SO_PASSSEC, 2),
        // The kernel has zeroed the value already.
        instruction(MOVE, 2, 0, 0, 0),
        instruction(STORE, 1, 2, RESULT, 0),
        instruction(MOVE, 0, 0, 0, 1),
        instruction(EXIT, 0, 0, 0, 0),
    ];
    sys::link_getsockopt_filter(&program, cgroup.as_fd())
        .map(Some)
        .context("attach the eBPF program that CRIU 4.1 needs for TCP and UDP sockets")
}
