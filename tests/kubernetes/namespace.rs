//! A story's own namespace, and the pods in it.

use std::any::Any;
use std::process::Command;
use std::sync::{PoisonError, RwLock};

use serde_json::{Value, json};

use crate::cluster::{cluster, kubectl, stdout, text, until, with_input};

pub const BUSYBOX: &str = "busybox:latest";
/// Waits, and ends at once when it is told to.
pub const IDLE: &str = "trap exit TERM; sleep 9999 & wait";

static NODE: RwLock<()> = RwLock::new(());

pub struct Namespace {
    pub name: String,
    _turn: Box<dyn Any>,
}

impl Namespace {
    /// For a story that can run beside others.
    pub fn shared(name: &str) -> Self {
        Self::create(name, Box::new(NODE.read().unwrap_or_else(PoisonError::into_inner)))
    }

    /// For a story that times, counts or disturbs the node. No other story's pod is left on it.
    pub fn alone(name: &str) -> Self {
        let turn = NODE.write().unwrap_or_else(PoisonError::into_inner);
        let pods = || kubectl("get pods --all-namespaces --no-headers");
        until("end of other stories", pods, |pods| !pods.contains("story-"));
        Self::create(name, Box::new(turn))
    }

    /// A second one for a story that has its turn already.
    pub fn beside(name: &str) -> Self {
        Self::create(name, Box::new(()))
    }

    fn create(name: &str, turn: Box<dyn Any>) -> Self {
        let namespace = Self { name: format!("story-{name}-{}", std::process::id()), _turn: turn };
        kubectl(&format!("create namespace {}", namespace.name));
        namespace.kubectl("wait serviceaccount/default --for create --timeout 4m");
        namespace
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = cluster("kubectl");
        command.args(["--namespace", &self.name]).args(words.split_whitespace());
        command
    }

    pub fn kubectl(&self, words: &str) -> String {
        stdout(&mut self.command(words))
    }

    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))).unwrap()
    }

    pub fn list(&self, kind: &str) -> Vec<Value> {
        self.get(kind)["items"].as_array().unwrap().clone()
    }

    pub fn apply(&self, object: &Value) {
        let output = with_input(&mut self.command("apply -f -"), &object.to_string());
        assert!(output.status.success(), "{}", text(&output.stderr));
    }

    pub fn create_pod(&self, name: &str, mut spec: Value) {
        spec["terminationGracePeriodSeconds"] = 10.into();
        self.apply(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}),
        );
    }

    /// Creates a pod, and returns its status once it is ready.
    pub fn run_pod(&self, name: &str, spec: Value) -> Value {
        self.create_pod(name, spec);
        self.await_status(name, "readiness", is_ready)
    }

    pub fn await_status(&self, pod: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        until(what, || self.get(&format!("pod {pod}"))["status"].take(), holds)
    }

    /// Runs a script in a pod. `target` is its name, with any flags of `kubectl exec`.
    pub fn sh(&self, target: &str, script: &str) -> String {
        stdout(self.command(&format!("exec {target} -- sh -ec")).arg(script)).trim_end().into()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let events = self.command("events").output().unwrap();
            eprintln!("The namespace's events:\n{}", text(&events.stdout));
        }
        let _ = self.command(&format!("delete namespace {} --wait=false", self.name)).output();
    }
}

/// A busybox container that runs a script, with any further fields.
pub fn container(name: &str, script: &str, mut fields: Value) -> Value {
    let fields_of = fields.as_object_mut().unwrap();
    fields_of.entry("image").or_insert(BUSYBOX.into());
    fields_of.entry("imagePullPolicy").or_insert("IfNotPresent".into());
    (fields["name"], fields["command"]) = (name.into(), json!(["sh", "-c", script]));
    fields
}

/// The spec of a pod with only such a container.
pub fn one_container(script: &str, fields: Value) -> Value {
    json!({"containers": [container("main", script, fields)]})
}

pub fn is_ready(status: &Value) -> bool {
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

/// The status of a pod's first container.
pub fn first(status: &Value) -> &Value {
    &status["containerStatuses"][0]
}
