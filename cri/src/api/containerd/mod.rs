//! containerd's API, as far as node agents and ctr use it. `docs/agents.md` is its manual.
//!
//! The kubelet's cAdvisor is one such agent. It labels a cgroup, and reads a pod's network figures,
//! only if a runtime that it knows claims the cgroup.

mod about;
mod containers;
mod content;
mod events;
mod filter;
mod images;
mod metrics;
mod streams;
mod tasks;
mod transfer;
mod wire;

use futures_util::FutureExt;
use tonic::body::Body;

use self::wire::{Caller, Work};
use super::Answer;
use crate::fault::fault;
use crate::node::Node;

/// The one namespace that holds anything, which is where containerd keeps what its CRI makes.
const NAMESPACE: &str = "k8s.io";

/// The bytes that containerd allows a label.
const MAX_LABEL: usize = 4096;

pub fn route(node: &'static Node, request: hyper::Request<Body>) -> Answer {
    let uri = request.uri().clone();
    wire::serve(node, request, Box::new(move |caller| answer(uri.path(), caller)))
}

fn answer(path: &str, caller: Caller) -> Work {
    match path.strip_prefix("/containerd.services.").unwrap_or(path) {
        "/grpc.health.v1.Health/Check" => about::health(caller).boxed(),
        "version.v1.Version/Version" => about::version().boxed(),
        "introspection.v1.Introspection/Server" => about::server(caller).boxed(),
        "introspection.v1.Introspection/Plugins" => about::plugins(caller).boxed(),
        "introspection.v1.Introspection/PluginInfo" => about::plugin(caller).boxed(),
        "namespaces.v1.Namespaces/Get" => about::namespace(caller).boxed(),
        "namespaces.v1.Namespaces/List" => about::namespaces(caller).boxed(),
        "containers.v1.Containers/Get" => containers::get(caller).boxed(),
        "containers.v1.Containers/List" => containers::list(caller).boxed(),
        "containers.v1.Containers/ListStream" => containers::stream(caller).boxed(),
        "tasks.v1.Tasks/Get" => tasks::get(caller).boxed(),
        "tasks.v1.Tasks/List" => tasks::list(caller).boxed(),
        "tasks.v1.Tasks/ListPids" => tasks::pids(caller).boxed(),
        "tasks.v1.Tasks/Metrics" => tasks::metrics(caller).boxed(),
        "images.v1.Images/Get" => images::get(caller).boxed(),
        "images.v1.Images/List" => images::list(caller).boxed(),
        "images.v1.Images/Delete" => images::delete(caller).boxed(),
        "content.v1.Content/Info" => content::info(caller).boxed(),
        "content.v1.Content/List" => content::list(caller).boxed(),
        "content.v1.Content/Read" => content::read(caller).boxed(),
        "events.v1.Events/Subscribe" => events::subscribe(caller).boxed(),
        "streaming.v1.Streaming/Stream" => streams::open(caller).boxed(),
        "transfer.v1.Transfer/Transfer" => transfer::transfer(caller).boxed(),
        "leases.v1.Leases/Create" => about::lease(caller).boxed(),
        "leases.v1.Leases/Delete"
        | "leases.v1.Leases/AddResource"
        | "leases.v1.Leases/DeleteResource" => about::change_lease(caller).boxed(),
        "leases.v1.Leases/List" | "leases.v1.Leases/ListResources" => {
            async { Ok(wire::nothing()) }.boxed()
        }
        call => {
            let refusal = fault!(
                Unimplemented,
                "this is davit, which has no {call:.100}: containerd's API serves here only to read, \
                 and to import, export, tag and remove images as ctr 2 does without --local; \
                 containers are run through the CRI"
            );
            async { Err(refusal) }.boxed()
        }
    }
}
