//! Running a program to its end, although it may hang, flood its output or leave children behind.
//!
//! At the deadline its whole process group is killed. The wait is for its exit and not for the end
//! of its output, which a child that it left may hold open.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Output};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, waitpid};

use crate::process::Process;
use crate::spawn::Spawn;

/// How much is kept of each output stream.
const MAX_OUTPUT: usize = 1 << 20;

/// A program to run. One that runs past its deadline fails with [`io::ErrorKind::TimedOut`].
#[derive(Clone, Copy)]
pub struct Job<'a> {
    /// The file to run.
    pub program: &'a Path,
    /// Its arguments, the zeroth included.
    pub args: &'a [OsString],
    /// Its whole environment, as `KEY=value`.
    pub env: &'a [OsString],
    /// Its standard input.
    pub input: &'a [u8],
    /// How long it may take. [`Duration::MAX`] is for ever.
    pub deadline: Duration,
}

impl Job<'_> {
    /// For a program without an executor. Both streams come back together, as `stderr`.
    pub fn run_blocking(self) -> io::Result<Output> {
        // A file, unlike a pipe, needs no reader while the program runs.
        let mut log = in_memory(b"")?;
        let mut group = self.start(&log, &log)?;
        // A hook may run under a seccomp filter that forbids polling, so that is not done in vain.
        if self.deadline != Duration::MAX && !group.leader.exits_within(self.deadline) {
            group.kill();
            group.reap()?;
            return Err(self.late());
        }
        let (status, mut stderr) = (group.reap()?, Vec::new());
        log.rewind()?;
        log.take(MAX_OUTPUT as u64).read_to_end(&mut stderr)?;
        Ok(Output { status, stdout: Vec::new(), stderr })
    }

    fn start(&self, stdout: impl AsFd, stderr: impl AsFd) -> io::Result<Group> {
        // Whole before the program starts. A pipe would be cut short if we died.
        let input = in_memory(self.input)?;
        let (Self { program, args, env, .. }, fds) =
            (*self, [input.as_fd(), stdout.as_fd(), stderr.as_fd()]);
        let pid = Spawn { program, args, env, fds: &fds }.start()?;
        let id = Pid::from_raw(pid).ok_or(Errno::SRCH)?;
        let leader = Process::open(pid).inspect_err(|_| {
            let _ = kill_process_group(id, Signal::KILL);
            let _ = waitpid(Some(id), WaitOptions::empty());
        })?;
        Ok(Group { leader, id: Some(id) })
    }

    fn late(&self) -> io::Error {
        let message = format!("killed after {} s without an answer", self.deadline.as_secs());
        io::Error::new(io::ErrorKind::TimedOut, message)
    }
}

fn in_memory(content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("stream", MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    file.rewind()?;
    Ok(file)
}

/// A child of ours, and the process group that it leads.
struct Group {
    leader: Process,
    /// `None` once the leader is reaped, after which the number may be reused.
    id: Option<Pid>,
}

impl Group {
    fn kill(&self) {
        self.id.map(|id| kill_process_group(id, Signal::KILL));
    }

    fn reap(&mut self) -> io::Result<ExitStatus> {
        let id = self.id.take().ok_or(Errno::CHILD)?;
        let ended = rustix::io::retry_on_intr(|| waitpid(Some(id), WaitOptions::empty()))?;
        Ok(ExitStatus::from_raw(ended.ok_or(Errno::CHILD)?.1.as_raw()))
    }
}

#[cfg(feature = "async")]
mod asynchronous {
    use tokio::io::AsyncReadExt;
    use tokio::net::unix::pipe;

    use super::*;

    impl Job<'_> {
        /// Dropping the future kills the program too, and so does a `stdout` of over 1 MiB, which
        /// fails with [`io::ErrorKind::FileTooLarge`].
        pub async fn run(self) -> io::Result<Output> {
            let ((stdout, their_stdout), (stderr, their_stderr)) =
                (Capture::new()?, Capture::new()?);
            let mut running = KillOnDrop(Some(self.start(their_stdout, their_stderr)?));
            let group = running.0.as_mut().ok_or(Errno::CHILD)?;
            let collected = tokio::time::timeout(self.deadline, collect(group, stdout, stderr));
            collected.await.unwrap_or_else(|_| Err(self.late()))
        }
    }

    async fn collect(group: &mut Group, mut out: Capture, mut log: Capture) -> io::Result<Output> {
        let mut exited = Box::pin(group.leader.exited());
        loop {
            tokio::select! {
                () = &mut exited => break,
                read = out.read(), if out.open => read?,
                read = log.read(), if log.open => read?,
            }
            check_size(&out.bytes)?;
            // A talkative log is no fault.
            log.bytes.truncate(MAX_OUTPUT);
        }
        drop(exited);
        let output = Output { status: group.reap()?, stdout: out.finish(), stderr: log.finish() };
        check_size(&output.stdout).map(|()| output)
    }

    fn check_size(reply: &[u8]) -> io::Result<()> {
        if reply.len() > MAX_OUTPUT {
            let message = format!("its reply is over the limit of {MAX_OUTPUT} bytes");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        Ok(())
    }

    /// A pipe and what has been read from it.
    struct Capture {
        pipe: pipe::Receiver,
        open: bool,
        bytes: Vec<u8>,
    }

    impl Capture {
        /// With the program's end.
        fn new() -> io::Result<(Self, io::PipeWriter)> {
            let (ours, theirs) = io::pipe()?;
            let pipe = pipe::Receiver::from_owned_fd(ours.into())?;
            Ok((Self { pipe, open: true, bytes: Vec::new() }, theirs))
        }

        async fn read(&mut self) -> io::Result<()> {
            self.bytes.reserve(4096);
            self.open = self.pipe.read_buf(&mut self.bytes).await? > 0;
            Ok(())
        }

        /// Adds what the pipe holds now. tokio has made it non-blocking.
        fn finish(mut self) -> Vec<u8> {
            let mut chunk = [0; 4096];
            while self.bytes.len() <= MAX_OUTPUT
                && let Ok(length @ 1..) = rustix::io::read(&self.pipe, &mut chunk)
            {
                self.bytes.extend_from_slice(&chunk[..length]);
            }
            self.bytes
        }
    }

    struct KillOnDrop(Option<Group>);

    impl Drop for KillOnDrop {
        /// A process that is stuck in the kernel dies late, so the reaping is not waited for.
        fn drop(&mut self) {
            let Some(mut group) = self.0.take().filter(|group| group.id.is_some()) else { return };
            group.kill();
            if let Ok(executor) = tokio::runtime::Handle::try_current() {
                executor.spawn(async move {
                    group.leader.exited().await;
                    group.reap()
                });
            }
        }
    }
}
