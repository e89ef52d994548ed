//! Unix sockets: paths of any length, and descriptors sent along with bytes.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::net::{self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::net::{SocketAddrUnix, SocketFlags, SocketType};

/// The most descriptors that travel with one message.
const MAX_FDS: usize = 4;

/// Listens at `path`, for its owner alone.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    let (_dir, short) = shorten(path)?;
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // The file takes its mode from the socket, so it is never open to others for an instant.
    rustix::fs::fchmod(&socket, rustix::fs::Mode::from(0o600))?;
    net::bind(&socket, &SocketAddrUnix::new(short)?)?;
    net::listen(&socket, -1)?;
    Ok(socket.into())
}

/// Connects to `path` without waiting: a listener whose backlog is full gives an error.
/// The stream is left non-blocking.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    let (_dir, short) = shorten(path)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new(short)?)?;
    Ok(socket.into())
}

/// An address holds only 107 bytes, so the directory is named by a descriptor.
fn shorten(path: &Path) -> io::Result<(File, PathBuf)> {
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty());
    let dir = File::open(dir.unwrap_or(Path::new(".")))?;
    let short = crate::spawn::path_of(&dir).join(path.file_name().unwrap_or_default());
    Ok((dir, short))
}

/// Sends bytes with descriptors attached, and returns how many of the bytes went.
pub fn send(socket: impl AsFd, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other("too many descriptors for one message"));
    }
    let send = || net::sendmsg(&socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL);
    Ok(rustix::io::retry_on_intr(send)?)
}

/// Receives bytes, and the descriptors that came with them. It fails unless all of those arrive.
pub fn receive(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let message = rustix::io::retry_on_intr(|| {
        net::recvmsg(&socket, &mut [IoSliceMut::new(buffer)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut fds = Vec::new();
    for item in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = item {
            fds.extend(rights);
        }
    }
    // The kernel drops those for which we have no room, and gives no other sign of it.
    if message.flags.contains(net::ReturnFlags::CTRUNC) && fds.len() < MAX_FDS {
        return Err(rustix::io::Errno::MFILE.into());
    }
    Ok((message.bytes, fds))
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_descriptor_crosses_a_socket_whose_path_is_too_long_for_an_address() {
        let dir = tempfile::Builder::new().prefix(&"x".repeat(200)).tempdir().unwrap();
        let path = dir.path().join("socket");
        let listener = listen(&path).unwrap();
        std::fs::write(dir.path().join("file"), "content").unwrap();
        let file = File::open(dir.path().join("file")).unwrap();
        send(connect(&path).unwrap(), b"!", &[file.as_fd()]).unwrap();

        let (length, mut fds) = receive(listener.accept().unwrap().0, &mut [0; 8]).unwrap();
        let mut text = String::new();
        File::from(fds.remove(0)).read_to_string(&mut text).unwrap();
        assert_eq!((length, text.as_str()), (1, "content"));
    }
}
