//! Pods under gVisor, and under another project's shim.
//!
//! `alike` runs stories of native pods as they are. With `DAVIT_SANDBOXED=runsc` or `shim-v2`, any
//! other test runs on that kind too.

mod alike;
mod faults;
mod foreign;
mod gvisor;
mod life;

use davit_tests::sandboxed::Kind;

use crate::prelude::*;

/// Makes a test of each story for each of the two kinds.
macro_rules! on_each_kind {
    ($($name:ident = $story:expr),* $(,)?) => {
        $crate::sandboxed::on_each_kind!(@ runsc Runsc $($name = $story),*);
        $crate::sandboxed::on_each_kind!(@ shim_v2 Shim $($name = $story),*);
    };
    (@ $module:ident $kind:ident $($name:ident = $story:expr),*) => {
        mod $module {
            use super::*;

            $(#[test]
            fn $name() {
                davit_tests::sandboxed::Kind::$kind.run($story);
            })*
        }
    };
}
pub(crate) use on_each_kind;

/// The process that the pod's shim drives: gVisor's sandbox, or the foreign shim.
pub async fn runtime_of(node: &Node, container: &str) -> i32 {
    let pid = node.pid(container).await;
    if Kind::chosen() == Some(Kind::Runsc) { pid } else { process::find(pid).unwrap().parent }
}

/// The configuration of the pod's sandbox container.
pub fn sandbox_spec(pod: &str) -> serde_json::Value {
    let path = Path::new(node::STATE).join("pods").join(pod).join("config.json");
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub async fn becomes_unready(node: &Node, pod: &str) {
    let is_unready = async || node.pod_status(pod).await.state() != PodSandboxState::SandboxReady;
    until("the pod to be not ready", is_unready).await;
}
