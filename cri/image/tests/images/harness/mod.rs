//! A node with a store, and the images, registries and mounts to try it with.

pub mod chunked;
pub mod image;
pub mod mount;
pub mod scripted;
pub mod tar;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use davit_image::{Credentials, Error, ErrorKind, Image, Login, Options, Progress, Store};
use tempfile::TempDir;

pub use self::image::Fixture;
pub use self::mount::{Mount, Tree};
pub use self::scripted::{Reply, Request, Scripted};
pub use self::tar::Tar;

pub struct Node {
    pub store: Store,
    options: Options,
    pub home: TempDir,
}

impl Node {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    pub fn with(adjust: impl FnOnce(&mut Options)) -> Self {
        assert_eq!(run("id -u", Path::new("/")), "0\n", "these tests must run as root");
        let home = tempfile::tempdir().unwrap();
        let mut options = Options {
            registry_config_dirs: vec![home.path().join("certs.d")],
            retry_delay: Duration::from_millis(1),
            ..Options::default()
        };
        adjust(&mut options);
        let store = Store::open(&home.path().join("store"), options.clone()).unwrap();
        Self { store, options, home }
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.home.path().join(relative)
    }

    pub async fn restart(&mut self) {
        self.store.settle().await;
        self.store = Store::open(&self.path("store"), self.options.clone()).unwrap();
    }

    pub fn configure(&self, registry: &str, hosts_toml: &str) {
        let dir = self.path("certs.d").join(registry);
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join("hosts.toml"), hosts_toml).unwrap();
    }

    pub async fn pull(&self, name: &str) -> Result<Image, Error> {
        self.pull_as(name, &Login::default()).await
    }

    pub async fn pull_as(&self, name: &str, login: &Login) -> Result<Image, Error> {
        self.store.pull(&name.parse()?, login, &Progress::default()).await
    }

    /// Pulls an image of these layers from a registry made for the purpose.
    pub async fn pull_layers(&self, layers: &[Tar]) -> Result<Image, Error> {
        self.pull_fixture(&Fixture::of(layers)).await
    }

    /// Also checks that each layer's tar can be written again.
    pub async fn pull_fixture(&self, fixture: &Fixture) -> Result<Image, Error> {
        let image = self.pull(&Scripted::serving(fixture).name()).await?;
        assert_eq!(self.store.verify(image.id.hex()).await.unwrap(), []);
        Ok(image)
    }

    /// The image's root, as a container would see it.
    pub fn mount(&self, image: &Image) -> Mount {
        let (_, lease) = self.store.lease(&image.id.to_string()).unwrap();
        match lease.gated("test").unwrap() {
            Some(gated) => Mount::gated(&self.path("store"), &gated),
            None => Mount::overlay(&self.path("store"), &lease.dirs()),
        }
    }

    /// How many layers and half-made things are on disk, once all work has ended.
    pub async fn dirs_on_disk(&self) -> usize {
        self.store.settle().await;
        let entries = ["store/l", "store/tmp"].map(|dir| fs::read_dir(self.path(dir)).unwrap());
        entries
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.is_dir() && path.extension().is_none_or(|kind| kind != "spares"))
            .count()
    }

    /// Asserts that an operation failed in this way, and left nothing behind.
    pub async fn refused<T>(&self, outcome: Result<T, Error>, kind: ErrorKind, words: &str) {
        assert_fails(outcome, kind, words);
        assert_eq!(self.store.list(), []);
        assert_eq!(self.dirs_on_disk().await, 0);
    }

    /// What a survey finds wrong with the image's first endpoint.
    pub async fn trouble(&self, name: &str) -> Option<davit_image::Trouble> {
        let answers = self.store.survey(&name.parse().unwrap(), &Login::default()).await;
        answers.unwrap().remove(0).outcome.unwrap().unwrap_err().trouble()
    }
}

/// Returns the message.
#[track_caller]
pub fn assert_fails<T>(outcome: Result<T, Error>, kind: ErrorKind, words: &str) -> String {
    let error = outcome.err().unwrap_or_else(|| panic!("no error, where {words:?} was expected"));
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    assert_eq!(error.kind(), kind, "{error}");
    error.to_string()
}

pub fn password(username: &str, password: &str) -> Login {
    let credentials =
        Credentials::Password { username: username.into(), password: password.into() };
    Login { credentials, server: None }
}

/// Runs a shell script in `dir`, and returns its output.
#[track_caller]
pub fn run(script: &str, dir: &Path) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(dir).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "`{script}` failed: {complaint}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Bytes that do not compress.
pub fn noise(length: usize) -> Vec<u8> {
    let step = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1));
    let states = std::iter::successors(Some(length as u64), step);
    states.map(|state| state.to_be_bytes()[0]).take(length).collect()
}

/// What the parent passed to [`rerun`], if this process is such a child.
pub fn rerun_argument() -> Option<String> {
    std::env::var("DAVIT_TEST_ARGUMENT").ok()
}

/// The current test in a process of its own, in a private mount namespace that `setup` prepares.
pub fn rerun(setup: &str, argument: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "--propagation=private", "sh", "-ec"]);
    command
        .arg(format!("{setup}\nexec \"$0\" --exact \"$1\""))
        .arg(std::env::current_exe().unwrap());
    command.arg(std::thread::current().name().unwrap()).env("DAVIT_TEST_ARGUMENT", argument);
    command
}

#[track_caller]
pub fn assert_passes(rerun: &mut Command) {
    let output = rerun.output().unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(report.contains("1 passed"), "{report}");
}
