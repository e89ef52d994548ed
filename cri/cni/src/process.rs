//! Runs a program that may hang, flood its output or leave children behind.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsFd;
use std::process::{Output, Stdio};
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{self, Pid};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

/// How much is kept of each output stream.
const MAX_OUTPUT: usize = 1 << 20;

/// How often a program that is being written is tried again, and the pause in between.
const BUSY_TRIES: u32 = 20;
const BUSY_PAUSE: Duration = Duration::from_millis(100);

/// Runs the command to its end. At the deadline, or if the future is dropped, its whole process
/// group is killed.
pub(crate) async fn run(
    mut command: Command,
    input: &[u8],
    deadline: Duration,
) -> io::Result<Output> {
    // None of these makes the standard library fork: it uses posix_spawn.
    command.stdin(in_memory(input)?).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let mut group = Group(spawn(&mut command).await?);
    timeout(deadline, collect(&mut group.0)).await.unwrap_or_else(|_| {
        Err(io::Error::other(format!("killed after {} s without an answer", deadline.as_secs())))
    })
}

/// Input that is whole before the program starts. A pipe would be cut short if we died.
fn in_memory(input: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(c"cni-config", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(input)?;
    file.rewind()?;
    Ok(file)
}

/// Network agents overwrite their plugins in place as they start, and the kernel will not run a
/// file that is open for writing.
async fn spawn(command: &mut Command) -> io::Result<Child> {
    let mut spawned = command.spawn();
    for _ in 0..BUSY_TRIES {
        if !spawned.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::ExecutableFileBusy) {
            break;
        }
        sleep(BUSY_PAUSE).await;
        spawned = command.spawn();
    }
    let program = command.as_std().get_program().display();
    spawned.map_err(|error| io::Error::other(format!("cannot run {program}: {error}")))
}

/// Waits for the exit and not for the end of the output, which a child left behind may hold open.
async fn collect(child: &mut Child) -> io::Result<Output> {
    let pipes = child.stdout.take().zip(child.stderr.take());
    let (stdout, stderr) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
    let (mut stdout, mut stderr) = (Capture::new(stdout), Capture::new(stderr));
    let status = loop {
        tokio::select! {
            status = child.wait() => break status?,
            read = stdout.read(), if stdout.open => read?,
            read = stderr.read(), if stderr.open => read?,
        }
        check_size(&stdout.bytes)?;
        // A talkative log is no fault.
        stderr.bytes.truncate(MAX_OUTPUT);
    };
    let (stdout, stderr) = (stdout.finish(), stderr.finish());
    check_size(&stdout)?;
    Ok(Output { status, stdout, stderr })
}

fn check_size(reply: &[u8]) -> io::Result<()> {
    if reply.len() > MAX_OUTPUT {
        return Err(io::Error::other(format!("its reply exceeds {MAX_OUTPUT} bytes")));
    }
    Ok(())
}

/// A pipe and what has been read from it.
struct Capture<Pipe> {
    pipe: Pipe,
    open: bool,
    bytes: Vec<u8>,
}

impl<Pipe: AsyncRead + AsFd + Unpin> Capture<Pipe> {
    fn new(pipe: Pipe) -> Self {
        Self { pipe, open: true, bytes: Vec::new() }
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
            && let Ok(length @ 1..) = unistd::read(&self.pipe, &mut chunk)
        {
            self.bytes.extend_from_slice(&chunk[..length]);
        }
        self.bytes
    }
}

/// The leader of a process group, which dies with this value unless the leader has ended.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        // There is an id only until the leader is reaped, so it cannot have been reused.
        if let Some(leader) = self.0.id() {
            let _ = killpg(Pid::from_raw(leader.cast_signed()), Signal::SIGKILL);
        }
    }
}
