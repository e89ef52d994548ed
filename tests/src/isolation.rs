//! Running this program again as a node of its own, where nothing can reach the host or the
//! outside. `tests/isolate` makes the namespaces.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

const SCRIPT: &str = include_str!("../isolate");

/// Marks the run inside.
const INSIDE: &str = "DAVIT_ISOLATED";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Host {
    Private,
    /// Sharing the machine's systemd, processes and cgroups.
    Systemd,
}

impl Host {
    /// That of a story which could run on either. `$DAVIT_SYSTEMD` asks for systemd, in the VM.
    pub fn usual() -> Self {
        if std::env::var_os("DAVIT_SYSTEMD").is_some() { Self::Systemd } else { Self::Private }
    }
}

pub fn is_inside() -> bool {
    std::env::var_os(INSIDE).is_some()
}

/// The node's throwaway directory, which is on a real disk.
pub fn scratch() -> PathBuf {
    assert!(is_inside(), "this must not run on the host");
    std::env::var_os("SCRATCH").unwrap().into()
}

/// The command that runs this program inside, with these arguments.
pub fn command(host: Host, args: impl IntoIterator<Item = impl Into<OsString>>) -> Command {
    assert!(
        rustix::process::geteuid().is_root(),
        "containers need root; the make targets use sudo"
    );
    let mut command = Command::new("sh");
    command
        .args(["-c", SCRIPT, "isolate"])
        .args((host == Host::Systemd).then_some("--with-systemd"));
    command
        .arg(std::env::current_exe().unwrap())
        .args(args.into_iter().map(Into::into))
        .env(INSIDE, "1");
    command
}

/// Runs the body of the current test inside, and fails if it leaves anything behind.
pub fn test(host: Host, body: impl AsyncFnOnce()) {
    if is_inside() {
        return crate::block_on(async {
            let before = crate::leaks::Census::take();
            body().await;
            before.assert_nothing_added().await;
        });
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let output =
        command(host, ["--exact", &name, "--include-ignored", "--nocapture", "--test-threads=1"])
            .output()
            .unwrap();
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    if !output.status.success() {
        tell_at_once(&stderr);
    }
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
}

/// Shows the first panic beside the test's verdict. The test runner holds back what is printed
/// until the last test has ended, which a run that is interrupted never sees.
fn tell_at_once(stderr: &str) {
    let panic = stderr.lines().skip_while(|line| !line.contains("panicked at")).take(12);
    let text: String = panic.map(|line| format!("    {line:.500}\n")).collect();
    std::io::stderr().write_all(text.as_bytes()).unwrap();
}
