//! Project quotas, with which XFS and ext4 count and limit what a tree of directories holds.
//!
//! Every function takes any open directory of the file system.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use davit_rootdir::Usage;

/// The requests of `ioctl` by which a file's owner can take it out of its project, with no
/// privilege: `FS_IOC_FSSETXATTR`, and `FS_IOC_SETFLAGS` for programs of 64 and of 32 bits.
pub const ESCAPES: [u32; 3] = [SET_ATTRIBUTES, 0x4008_6602, 0x4004_6602];

const GET_ATTRIBUTES: u32 = 0x801c_581f;
const SET_ATTRIBUTES: u32 = 0x401c_5820;
/// `FS_XFLAG_PROJINHERIT`.
const INHERITED: u32 = 0x200;

/// `struct fsxattr`. Its first word has the flags, and its fourth the project.
type Attributes = [u32; 7];

/// What a file system does about projects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    /// Nothing.
    None,
    /// It counts, and passes over limits.
    Counts,
    /// It counts and limits.
    Enforces,
}

/// What a project holds, and the most that it may. A limit of zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Account {
    /// It includes files that are open and deleted.
    pub used: Usage,
    /// The hard limits.
    pub limit: Usage,
}

/// File systems have many ways to say that they have none, so any failure means that.
pub fn support(dir: impl AsFd) -> Support {
    const GET_STATE: i32 = 0x5808;
    const FLAGS: (u16, u16) = (1 << 4, 1 << 5);
    // `struct fs_quota_statv` starts with a byte for its version, and its second pair is the flags.
    let mut state = [0_u16; 80];
    state[0] = u16::from_ne_bytes([1, 0]);
    match control(dir.as_fd(), GET_STATE, 0, &mut state).map(|()| state[1]) {
        Ok(flags) if flags & FLAGS.1 != 0 => Support::Enforces,
        Ok(flags) if flags & FLAGS.0 != 0 => Support::Counts,
        _ => Support::None,
    }
}

/// One that was never used is empty.
pub fn account(dir: impl AsFd, project: u32) -> io::Result<Account> {
    let mut record = Record::default();
    match control(dir.as_fd(), libc::Q_GETQUOTA, project, &mut record) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        result => result?,
    }
    let [kibibytes, _, bytes, most_inodes, _, inodes, ..] = record;
    let limit = Usage { bytes: kibibytes.saturating_mul(1024), inodes: most_inodes };
    Ok(Account { used: Usage { bytes, inodes }, limit })
}

/// Sets the hard limits, and takes away the soft ones. Bytes are rounded down to kibibytes.
pub fn limit(dir: impl AsFd, project: u32, most: Usage) -> io::Result<()> {
    let valid = u64::from(libc::QIF_LIMITS).to_le();
    let mut record: Record = [most.bytes / 1024, 0, 0, most.inodes, 0, 0, 0, 0, valid];
    control(dir.as_fd(), libc::Q_SETQUOTA, project, &mut record)
}

/// The project that a directory belongs to. Zero is none.
pub fn project_of(dir: impl AsFd) -> io::Result<u32> {
    let mut attributes = Attributes::default();
    attribute_call(dir.as_fd(), GET_ATTRIBUTES, &mut attributes).map(|()| attributes[3])
}

/// Puts an empty directory in a project, and with it all that will be made there.
pub fn assign(dir: impl AsFd, project: u32) -> io::Result<()> {
    let mut attributes = Attributes::default();
    attribute_call(dir.as_fd(), GET_ATTRIBUTES, &mut attributes)?;
    (attributes[0], attributes[3]) = (attributes[0] | INHERITED, project);
    attribute_call(dir.as_fd(), SET_ATTRIBUTES, &mut attributes)
}

/// `struct if_dqblk`: the hard limit, soft limit and use of space, the same of inodes, two times, and
/// the flags that say which of those count.
type Record = [u64; 9];

#[allow(unsafe_code)]
fn control<T, const N: usize>(
    dir: BorrowedFd<'_>,
    command: i32,
    project: u32,
    data: &mut [T; N],
) -> io::Result<()> {
    const PROJECTS: i32 = 2;
    let (fd, command) = (dir.as_raw_fd(), libc::QCMD(command, PROJECTS));
    // SAFETY: Each caller passes integers that are as large as its command's structure, and any bits
    // that the kernel writes to those are valid.
    let result =
        unsafe { libc::syscall(libc::SYS_quotactl_fd, fd, command, project, data.as_mut_ptr()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[allow(unsafe_code)]
fn attribute_call(dir: BorrowedFd<'_>, request: u32, data: &mut Attributes) -> io::Result<()> {
    // SAFETY: Both requests take a `struct fsxattr`, which is these 28 bytes.
    let result = unsafe { libc::ioctl(dir.as_raw_fd(), request.into(), data.as_mut_ptr()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
