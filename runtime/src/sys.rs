//! The system calls that no crate wraps safely. All of the library's `unsafe` is here.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::sched::CloneFlags;
use nix::sys::signal::{SigHandler, SigSet, Signal};
use rustix::fs::{Mode, OFlags};

fn check(result: libc::c_long) -> io::Result<i32> {
    i32::try_from(result).ok().filter(|result| *result >= 0).ok_or_else(io::Error::last_os_error)
}

fn number(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd().unsigned_abs()
}

/// Forks into new namespaces and straight into a cgroup. Returns `None` in the child.
///
/// Moving a process to a cgroup later would wait out an RCU grace period.
pub fn clone(flags: CloneFlags, cgroup: Option<BorrowedFd<'_>>) -> io::Result<Option<i32>> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    // SAFETY: `clone_args` is plain integers, for which zero is valid.
    let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
    args.flags = flags.bits().cast_unsigned().into();
    if !flags.contains(CloneFlags::CLONE_PARENT) {
        args.exit_signal = libc::SIGCHLD as u64;
    }
    if let Some(cgroup) = cgroup {
        args.flags |= CLONE_INTO_CGROUP;
        args.cgroup = number(cgroup).into();
    }
    assert!(!flags.contains(CloneFlags::CLONE_VM), "the child must get a copy of memory");
    // SAFETY: the child gets its own copy of memory, as with fork. The runtime has one thread, so
    // no lock is held in that copy.
    let pid = check(unsafe { libc::syscall(libc::SYS_clone3, &raw mut args, size_of_val(&args)) })?;
    Ok((pid != 0).then_some(pid))
}

/// Whether a call failed for want of descriptors or memory, and so says nothing of its object.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

/// The loader and the libraries of this program, by the names under which they were found. A static
/// program has none.
pub fn libraries() -> Vec<std::path::PathBuf> {
    use std::os::unix::ffi::OsStrExt;
    unsafe extern "C" fn note(
        object: *mut libc::dl_phdr_info,
        _: usize,
        all: *mut libc::c_void,
    ) -> libc::c_int {
        // SAFETY: the C library passes a valid entry whose name is a string, and our own vector.
        let (name, all) = unsafe {
            (CStr::from_ptr((*object).dlpi_name), &mut *all.cast::<Vec<std::path::PathBuf>>())
        };
        all.push(std::ffi::OsStr::from_bytes(name.to_bytes()).into());
        0
    }
    let mut all = Vec::<std::path::PathBuf>::new();
    // SAFETY: `note` runs only during this call, while nothing else uses the vector.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut all).cast()) };
    // The program itself and the vDSO have no path.
    all.retain(|path| path.is_absolute());
    all
}

/// Ends a forked child without running anything of its parent's.
pub fn exit(code: i32) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Closes every descriptor from `first` on, except those in `keep`.
///
/// Only for a forked child that will exec or [`exit`] without dropping the values that own them.
pub fn close_from(mut first: u32, keep: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut kept: Vec<u32> = keep.iter().copied().map(number).chain([u32::MAX]).collect();
    kept.sort_unstable();
    for fd in kept {
        if first < fd {
            // SAFETY: it touches no memory, and callers never use the closed descriptors again.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, fd - 1, 0) })?;
        }
        first = first.max(fd.saturating_add(1));
    }
    Ok(())
}

/// Gives every signal its default handling and unblocks it. Both ignored and blocked signals
/// would outlast `execve`.
pub fn reset_signals() -> io::Result<()> {
    // The C library would refuse its own two signals, which `posix_spawn` leaves ignored.
    let default_action = [0u64; 4];
    for signal in 1..=64 {
        // SAFETY: the kernel only reads the action, and all zeros is the default in any layout.
        unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, &raw const default_action, 0usize, 8usize)
        };
    }
    survive_broken_pipes()?;
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Makes writing to a reader that has gone a mere error. `execve` undoes this.
pub fn survive_broken_pipes() -> io::Result<()> {
    extern "C" fn pass(_: i32) {}
    catch(Signal::SIGPIPE, pass)
}

/// Opens `/dev/null` in place of a closed standard stream. Otherwise a file of ours would get its
/// number, and reach the container.
pub fn fill_standard_streams() -> io::Result<()> {
    for _ in (0..3).filter(|fd| !is_inherited(*fd)) {
        std::mem::forget(rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty())?);
    }
    Ok(())
}

/// Until `execve`, exits on the signals that ask for it. The first process of a PID namespace
/// would not even receive them without a handler.
pub fn exit_when_told() -> io::Result<()> {
    extern "C" fn obey(signal: i32) {
        exit(128 + signal)
    }
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM]
        .into_iter()
        .try_for_each(|signal| catch(signal, obey))
}

fn catch(signal: Signal, handler: extern "C" fn(i32)) -> io::Result<()> {
    // SAFETY: of the two handlers above, one does nothing and the other only calls `_exit`.
    unsafe { nix::sys::signal::signal(signal, SigHandler::Handler(handler)) }?;
    Ok(())
}

/// A signal in words, such as "bad system call".
pub fn describe_signal(signal: i32) -> String {
    // SAFETY: it returns a string for any number, which with one thread stays valid while we copy it.
    unsafe { CStr::from_ptr(libc::strsignal(signal)) }.to_string_lossy().to_ascii_lowercase()
}

/// Whether this descriptor came from our caller. All that we open ourselves close at `execve`.
pub fn is_inherited(fd: u32) -> bool {
    // SAFETY: `F_GETFD` touches no memory, and fails harmlessly on a closed descriptor.
    unsafe { libc::fcntl(fd.cast_signed(), libc::F_GETFD) == 0 }
}

/// Has the kernel reap this process's children, and any orphans that it adopts.
pub fn reap_automatically() {
    // SAFETY: ignoring a signal runs no code of ours.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Makes a write beyond `RLIMIT_FSIZE` a mere error, also after `execve`.
pub fn survive_file_size_limit() {
    // SAFETY: ignoring a signal runs no code of ours.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// Joins the named session keyring, making it if need be, so that the caller's keys are left behind.
pub fn join_keyring(name: &CStr) -> io::Result<()> {
    // All rights for a possessor; view, read, search and link for the owner, so `exec` finds it.
    const PERMISSIONS: u32 = 0x3f1b_0000;
    // SAFETY: the kernel only reads the string.
    let key = check(unsafe {
        libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, name.as_ptr())
    })?;
    // SAFETY: it takes only integers.
    check(unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_SETPERM, key, PERMISSIONS) })
        .map(drop)
}

pub fn set_personality(domain: u32) -> io::Result<()> {
    // SAFETY: it takes only an integer.
    check(unsafe { libc::syscall(libc::SYS_personality, domain) }).map(drop)
}

pub fn set_io_priority(priority: i64) -> io::Result<()> {
    const IOPRIO_WHO_PROCESS: i32 = 1;
    // SAFETY: it takes only integers.
    check(unsafe { libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, priority) }).map(drop)
}

/// `nodes` are below 1024.
pub fn set_memory_policy(mode: u32, nodes: &[usize]) -> io::Result<()> {
    let mut mask = [0u64; 16];
    nodes.iter().for_each(|node| mask[node / 64] |= 1 << (node % 64));
    // SAFETY: the kernel reads one bit less than the count that it is given, which is all of `mask`.
    check(unsafe {
        libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), mask.len() * 64 + 1)
    })
    .map(drop)
}

/// The kernel's `struct sched_attr`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SchedAttr {
    pub size: u32,
    pub policy: u32,
    pub flags: u64,
    pub nice: i32,
    pub priority: u32,
    pub runtime: u64,
    pub deadline: u64,
    pub period: u64,
    pub utilization: [u32; 2],
}

pub fn set_scheduler(pid: i32, attributes: SchedAttr) -> io::Result<()> {
    let mut attributes = SchedAttr { size: 56, ..attributes };
    // SAFETY: the structure is 56 bytes long, as its `size` says, and is ours to be written.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, pid, &raw mut attributes, 0) }).map(drop)
}

/// Installs a classic BPF program as a seccomp filter, and returns its listener if it asked for one.
pub fn load_seccomp(program: &[u64], flags: u64) -> io::Result<Option<OwnedFd>> {
    let len = program.len().try_into().map_err(io::Error::other)?;
    let header = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
    // SAFETY: an instruction is 8 bytes, and the kernel only reads `len` of them.
    let fd = check(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const header)
    })?;
    // SAFETY: with this flag the result is a new descriptor, which nothing else owns.
    Ok((flags & libc::SECCOMP_FILTER_FLAG_NEW_LISTENER != 0)
        .then(|| unsafe { OwnedFd::from_raw_fd(fd) }))
}

/// Loads an eBPF program, and shows it the outcome of each `getsockopt` on a cgroup's sockets until
/// the result is closed.
pub fn link_getsockopt_filter(program: &[u64], cgroup: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    const PROG_LOAD: u32 = 5;
    const LINK_CREATE: u32 = 28;
    const PROG_TYPE_CGROUP_SOCKOPT: u32 = 25;
    const ATTACH_GETSOCKOPT: u32 = 21;
    /// The zeros ask for no log, no name and no device.
    #[repr(C)]
    struct Load(u32, u32, *const u64, *const libc::c_char, [u32; 11], u32);

    let (count, licence) = (program.len().try_into().map_err(io::Error::other)?, c"Apache-2.0");
    let (kind, place) = (PROG_TYPE_CGROUP_SOCKOPT, ATTACH_GETSOCKOPT);
    let load = Load(kind, count, program.as_ptr(), licence.as_ptr(), [0; 11], place);
    // SAFETY: `load` is the start of `union bpf_attr`, and the kernel only reads what it points to.
    // The result is a new descriptor, which nothing else owns.
    let loaded = unsafe {
        let fd = libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const load, size_of_val(&load));
        OwnedFd::from_raw_fd(check(fd)?)
    };
    let link = [loaded.as_raw_fd().unsigned_abs(), number(cgroup), place];
    // SAFETY: likewise, and `link` holds only integers.
    unsafe {
        let fd = libc::syscall(libc::SYS_bpf, LINK_CREATE, &raw const link, size_of_val(&link));
        Ok(OwnedFd::from_raw_fd(check(fd)?))
    }
}

/// Loads an eBPF program and makes it one of a cgroup's device filters.
pub fn attach_device_filter(program: &[u64], cgroup: BorrowedFd<'_>) -> io::Result<()> {
    const PROG_LOAD: u32 = 5;
    const PROG_ATTACH: u32 = 8;
    const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
    const ATTACH_CGROUP_DEVICE: u32 = 6;
    // A nested runtime may add filters below; an access must then pass them all.
    const F_ALLOW_MULTI: u32 = 2;
    #[repr(C)]
    struct Load(u32, u32, *const u64, *const libc::c_char);

    let count = program.len().try_into().map_err(io::Error::other)?;
    let load = Load(PROG_TYPE_CGROUP_DEVICE, count, program.as_ptr(), c"Apache-2.0".as_ptr());
    // SAFETY: `load` is the start of `union bpf_attr`, and the kernel only reads what it points to.
    let fd = check(unsafe {
        libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const load, size_of_val(&load))
    })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let loaded = unsafe { OwnedFd::from_raw_fd(fd) };
    let attach =
        [number(cgroup), loaded.as_raw_fd().unsigned_abs(), ATTACH_CGROUP_DEVICE, F_ALLOW_MULTI];
    // SAFETY: `attach` is the start of `union bpf_attr`, and holds only integers.
    check(unsafe {
        libc::syscall(libc::SYS_bpf, PROG_ATTACH, &raw const attach, size_of_val(&attach))
    })
    .map(drop)
}
