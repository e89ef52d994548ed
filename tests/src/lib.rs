//! The harness behind the end-to-end tests, the demo and the benchmark. It drives davit only as
//! users do: through its socket and its command lines, on the real kernel.

pub mod bundle;
pub mod client;
pub mod collector;
pub mod containerd;
pub mod counter;
pub mod dice;
pub mod image;
pub mod indexed;
pub mod isolation;
pub mod leaks;
pub mod node;
pub mod nri;
pub mod operator;
pub mod process;
pub mod registry;
pub mod request;
pub mod sandboxed;

use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How long anything may take before a test gives up. It must do for an emulated VM.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The directory of the programs under test: `$DAVIT_BIN`, or where `make build` leaves them.
pub fn build() -> PathBuf {
    let usual = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/bin");
    std::path::absolute(std::env::var_os("DAVIT_BIN").unwrap_or(usual.into())).unwrap()
}

/// The directory of a debug build, which has failure points. The probe is built there too.
pub fn debug_build() -> PathBuf {
    let dir = image::probe().parent().unwrap().to_owned();
    assert!(dir.join("davit").exists(), "there is no debug build: run `make debug-build`");
    dir
}

/// One of the programs under test.
pub fn program(name: &str) -> PathBuf {
    let path = build().join(name);
    path.canonicalize()
        .unwrap_or_else(|_| panic!("{} is missing: run `make build`", path.display()))
}

/// Another project's program, as `tests/get-judges` has installed it.
pub fn judge(name: &str) -> PathBuf {
    let path =
        PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/../target/judges/bin")).join(name);
    assert!(path.exists(), "{} is missing: run tests/get-judges", path.display());
    path
}

/// The directory of CRIU and checkpointctl: `$DAVIT_CRIU`, or where `tests/get-criu` puts them.
pub fn criu_dir() -> PathBuf {
    let usual = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/criu/bin");
    let dir = PathBuf::from(std::env::var_os("DAVIT_CRIU").unwrap_or(usual.into()));
    dir.canonicalize()
        .unwrap_or_else(|_| panic!("{} is missing: run tests/get-criu", dir.display()))
}

/// Asks until there is an answer.
pub async fn eventually<T>(what: &str, mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    insist(async || ask().await.ok_or(what)).await
}

/// Asks until there is an answer. Each refusal says what is still awaited.
pub async fn insist<T, E: std::fmt::Display>(mut ask: impl AsyncFnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match ask().await {
            Ok(answer) => return answer,
            Err(what) => assert!(Instant::now() < deadline, "gave up waiting for {what}"),
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Waits for a condition to hold.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}

/// Runs async code on this thread.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}
