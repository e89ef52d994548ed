//! An OCI bundle, and a runtime to run it with. `$OCI_RUNTIME` names another than davit's, which
//! shows whether a test checks the specification or only our habits.

use std::fs::File;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use futures_util::FutureExt;
use serde_json::{Value, json};

use crate::image::Layer;
use crate::isolation::{self, Host, scratch};

pub struct Bundle {
    pub runtime: PathBuf,
    pub dir: PathBuf,
    /// Written out before each command.
    pub config: Value,
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Its output, if it succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn fails_with(self, words: &str) {
        assert!(
            self.code != 0 && self.stderr.to_lowercase().contains(&words.to_lowercase()),
            "expected {words:?} in {self:?}"
        );
    }
}

/// A test with a fresh busybox bundle. Afterwards its containers are deleted.
pub fn bundle_story(body: impl AsyncFnOnce(&mut Bundle)) {
    bundle_story_on(Host::Private, body);
}

pub fn bundle_story_on(host: Host, body: impl AsyncFnOnce(&mut Bundle)) {
    isolation::test(host, async || {
        let runtime = std::env::var_os("OCI_RUNTIME")
            .map_or_else(|| crate::program("davit-runtime"), Into::into);
        let mut bundle = Bundle::new(runtime, Layer::busybox().probe());
        // Also after a failure, whose scope would otherwise stand in the way of later tests.
        let outcome = AssertUnwindSafe(body(&mut bundle)).catch_unwind().await;
        // runc refuses to list a root that nothing has made.
        std::fs::create_dir_all("/run/oci").unwrap();
        for id in bundle.call(&["list", "-q"]).ok().lines() {
            bundle.call(&["delete", "--force", id]).ok();
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
    });
}

impl Bundle {
    /// The runtime's own example configuration, without its terminal, around this layer.
    pub fn new(runtime: PathBuf, layer: Layer) -> Self {
        let dir = scratch().join("bundle");
        tar::Archive::new(&layer.into_tar()[..]).unpack(dir.join("rootfs")).unwrap();
        // A user namespace's root must be able to reach the bundle, and cannot make mount points.
        crate::process::shell(&format!(
            "chmod 755 {}; cd {}/rootfs; chmod 1777 tmp; mkdir dev proc sys mnt",
            scratch().display(),
            dir.display()
        ));
        assert!(Command::new(&runtime).arg("spec").current_dir(&dir).status().unwrap().success());
        let mut config: Value =
            std::fs::read_to_string(dir.join("config.json")).unwrap().parse().unwrap();
        config["process"]["terminal"] = json!(false);
        config["linux"]["cgroupsPath"] = json!("/box");
        // runc leaves this one out on a host that it takes for cgroup v1.
        let namespaces = config["linux"]["namespaces"].as_array_mut().unwrap();
        namespaces.retain(|namespace| namespace["type"] != "cgroup");
        namespaces.push(json!({"type": "cgroup"}));
        Self { runtime, dir, config }
    }

    pub fn rootfs(&self) -> PathBuf {
        self.dir.join("rootfs")
    }

    pub fn save(&self) {
        std::fs::write(self.dir.join("config.json"), self.config.to_string()).unwrap();
    }

    pub fn command(&self, args: &[&str]) -> Command {
        self.save();
        let mut command = Command::new(&self.runtime);
        command.args(["--root", "/run/oci"]).args(args).current_dir(&self.dir).stdin(Stdio::null());
        command
    }

    /// The streams are files, since a detached container would keep a pipe open.
    pub fn call(&self, args: &[&str]) -> Outcome {
        let paths = ["stdout", "stderr"]
            .map(|name| self.dir.join(format!("{}.{name}", args[0].trim_matches('-'))));
        let [stdout, stderr] = paths.each_ref().map(|path| File::create(path).unwrap());
        let status = self.command(args).stdout(stdout).stderr(stderr).status().unwrap();
        let [stdout, stderr] =
            paths.map(|path| String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned());
        Outcome { code: status.code().unwrap(), stdout, stderr }
    }

    pub fn set_script(&mut self, script: &str) {
        self.config["process"]["args"] = json!(["sh", "-ec", script]);
    }

    /// Runs a script in the foreground.
    pub fn run(&mut self, script: &str) -> Outcome {
        self.set_script(script);
        self.call(&["run", "box"])
    }

    /// Starts a container called `box` that runs until it is killed, and returns its pid.
    pub fn run_sleeper(&mut self) -> i32 {
        self.config["process"]["args"] = json!(["sleep", "1000000"]);
        self.call(&["run", "-d", "box"]).ok();
        self.state()["pid"].as_i64().unwrap().try_into().unwrap()
    }

    pub fn exec(&self, script: &str) -> Outcome {
        self.call(&["exec", "box", "sh", "-ec", script])
    }

    /// Runs a whole process, given as JSON, in `box`.
    pub fn exec_process(&self, process: Value) -> Outcome {
        std::fs::write(self.dir.join("process.json"), process.to_string()).unwrap();
        self.call(&["exec", "--process", "process.json", "box"])
    }

    /// Runs a shell line in the bundle, in which `$OCI` is the runtime. It must succeed. Returns both streams.
    pub fn shell(&self, line: &str) -> String {
        self.save();
        let output = Command::new("sh")
            .args(["-ec", &format!("exec 2>&1; {line}")])
            .env("OCI", format!("{} --root /run/oci", self.runtime.display()))
            .current_dir(&self.dir)
            .output()
            .unwrap();
        let shown = String::from_utf8_lossy(&output.stdout).into_owned();
        assert!(output.status.success(), "`{line}` failed: {shown}");
        shown
    }

    pub fn state(&self) -> Value {
        self.call(&["state", "box"]).ok().parse().unwrap()
    }

    pub async fn wait_for_status(&self, status: &str) {
        crate::until(status, async || self.state()["status"] == status).await;
    }

    /// Appends to the list at a JSON pointer such as `/linux/devices`.
    pub fn push(&mut self, pointer: &str, item: Value) {
        let list = pointer.split('/').skip(1).fold(&mut self.config, |json, key| &mut json[key]);
        *list = list.as_array().into_iter().flatten().cloned().chain([item]).collect();
    }

    pub fn bind(&mut self, source: &Path, destination: &str, options: &[&str]) {
        self.push("/mounts", json!({"source": source, "destination": destination, "type": "bind", "options": options}));
    }

    pub fn make_cgroups_writable(&mut self) {
        let mut mounts = self.config["mounts"].as_array_mut().unwrap().iter_mut();
        mounts.find(|mount| mount["type"] == "cgroup").unwrap()["options"] = json!(["rw"]);
    }

    pub fn grant(&mut self, capability: &str) {
        for set in ["bounding", "effective", "permitted"] {
            self.push(&format!("/process/capabilities/{set}"), json!(capability));
        }
    }

    /// Replaces the namespace of this type with the one at `path`, or with `None` by the host's.
    pub fn set_namespace(&mut self, kind: &str, path: Option<&str>) {
        let namespaces = self.config["linux"]["namespaces"].as_array_mut().unwrap();
        namespaces.retain(|namespace| namespace["type"] != kind);
        namespaces.extend(path.map(|path| json!({"type": kind, "path": path})));
    }

    /// Adds a user namespace whose ids start at 100000.
    pub fn add_user_namespace(&mut self) {
        self.push("/linux/namespaces", json!({"type": "user"}));
        for key in ["uidMappings", "gidMappings"] {
            self.config["linux"][key] =
                json!([{"containerID": 0, "hostID": 100_000, "size": 65536}]);
        }
    }
}
