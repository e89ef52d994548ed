//! Random sequences of calls, checked against a model of the states.

use std::collections::BTreeMap;

use ContainerState::{ContainerCreated, ContainerExited, ContainerRunning};
use davit_tests::dice::{Dice, rounds};
use tonic::Status;

use crate::prelude::*;

/// Few, so that they collide.
const NAMES: [&str; 3] = ["a", "b", "c"];

struct Pod {
    name: &'static str,
    ready: bool,
}

struct Container {
    pod: String,
    name: &'static str,
    state: ContainerState,
}

#[derive(Default)]
struct Model {
    pods: BTreeMap<String, Pod>,
    containers: BTreeMap<String, Container>,
    /// In the order of their making, with the last that was removed, so that a seed repeats.
    pod_ids: Vec<String>,
    container_ids: Vec<String>,
    /// The sleepers that were there first. Under systemd the node is a whole machine.
    bystanders: usize,
}

/// Returns the answer of a call that was to succeed.
#[track_caller]
fn expect<T: std::fmt::Debug>(result: Result<T, Status>, code: Code) -> Option<T> {
    assert_eq!(result.as_ref().map_or_else(Status::code, |_| Code::Ok), code, "{result:?}");
    result.ok()
}

impl Model {
    async fn run_pod(&mut self, node: &Node, name: &'static str, on_host: bool) {
        let taken = self.pods.values().any(|pod| pod.name == name);
        let result = node.try_run_pod(if on_host { host_pod(name) } else { pod(name) }).await;
        if let Some(id) = expect(result, if taken { Code::AlreadyExists } else { Code::Ok }) {
            self.pods.insert(id.clone(), Pod { name, ready: true });
            self.pod_ids.push(id);
        }
    }

    async fn stop_pod(&mut self, node: &Node, id: &str) {
        expect(node.try_stop_pod(id).await, Code::Ok);
        self.pods.get_mut(id).into_iter().for_each(|pod| pod.ready = false);
        let inside = self.containers.values_mut().filter(|container| container.pod == id);
        inside.for_each(|container| container.state = ContainerExited);
    }

    fn forget_pod(&mut self, id: &str) {
        self.pods.remove(id);
        self.containers.retain(|_, container| container.pod != id);
        self.pod_ids.retain(|known| known == id || self.pods.contains_key(known));
    }

    fn forget_container(&mut self, id: &str) {
        self.containers.remove(id);
        self.container_ids.retain(|known| known == id || self.containers.contains_key(known));
    }

    async fn create(&mut self, node: &Node, pod: &str, name: &'static str) {
        let code = match self.pods.get(pod) {
            None => Code::NotFound,
            _ if self.containers.values().any(|other| other.pod == pod && other.name == name) => {
                Code::AlreadyExists
            }
            Some(Pod { ready: false, .. }) => Code::FailedPrecondition,
            _ => Code::Ok,
        };
        if let Some(id) = expect(node.try_create(pod, sleeper(name)).await, code) {
            self.containers
                .insert(id.clone(), Container { pod: pod.into(), name, state: ContainerCreated });
            self.container_ids.push(id);
        }
    }

    /// The answer to a call that is valid only in these states.
    fn needs(&self, id: &str, states: &[ContainerState]) -> Code {
        match self.containers.get(id) {
            None => Code::NotFound,
            Some(container) if states.contains(&container.state) => Code::Ok,
            Some(_) => Code::FailedPrecondition,
        }
    }

    fn advance(&mut self, id: &str, from: ContainerState, to: ContainerState) {
        let container = self.containers.get_mut(id).filter(|container| container.state == from);
        container.into_iter().for_each(|container| container.state = to);
    }

    async fn take_a_turn(&mut self, node: &mut Node, dice: &Dice) {
        let (name, pod, id) = (
            *dice.pick(&NAMES),
            dice.pick(&self.pod_ids).clone(),
            dice.pick(&self.container_ids).clone(),
        );
        match dice.roll(32) {
            0..4 => self.run_pod(node, name, dice.roll(4) > 0).await,
            4 => self.stop_pod(node, &pod).await,
            5 => {
                expect(node.try_remove_pod(&pod).await, Code::Ok);
                self.forget_pod(&pod);
            }
            6..13 => self.create(node, &pod, name).await,
            13..20 => {
                expect(node.try_start(&id).await, self.needs(&id, &[ContainerCreated]));
                self.advance(&id, ContainerCreated, ContainerRunning);
            }
            20..22 => {
                expect(node.try_stop(&id, 0).await, Code::Ok);
                self.advance(&id, ContainerRunning, ContainerExited);
            }
            22 => {
                expect(node.try_remove(&id).await, Code::Ok);
                self.forget_container(&id);
            }
            23..26 => drop(expect(
                node.try_exec(&id, &["true"], 0).await,
                self.needs(&id, &[ContainerRunning]),
            )),
            26 | 27 => {
                let request = cri::UpdateContainerResourcesRequest {
                    container_id: id.clone(),
                    ..Default::default()
                };
                let result = node.runtime().update_container_resources(request).await;
                expect(result, self.needs(&id, &[ContainerCreated, ContainerRunning]));
            }
            28 | 29 => {
                race_on_container(node, &id).await;
                self.forget_container(&id);
            }
            30 => {
                race_on_pod(node, &pod, &id).await;
                self.forget_pod(&pod);
            }
            _ => node.restart().await,
        }
    }

    async fn assert_matches(&self, node: &Node) {
        let pods = node.pods(Default::default()).await;
        let pods: BTreeMap<_, _> = pods
            .iter()
            .map(|pod| (&pod.id, pod.state() == PodSandboxState::SandboxReady))
            .collect();
        assert_eq!(pods, self.pods.iter().map(|(id, pod)| (id, pod.ready)).collect());
        let containers = node.containers(Default::default()).await;
        let states: BTreeMap<_, _> =
            containers.iter().map(|container| (&container.id, container.state())).collect();
        assert_eq!(
            states,
            self.containers.iter().map(|(id, container)| (id, container.state)).collect()
        );
        let running = states.values().filter(|state| **state == ContainerRunning).count();
        let expected = self.bystanders + running;
        until("as many processes as running containers", async || sleepers() == expected).await;
    }
}

fn sleepers() -> usize {
    process::all().iter().filter(|process| process.name == "sleep").count()
}

/// Stops and removals must all succeed. The other calls may lose the race.
async fn race_on_container(node: &Node, id: &str) {
    let (_, _, stopped, removed, again) = tokio::join!(
        node.try_start(id),
        node.try_exec(id, &["sleep", "1000"], 0),
        node.try_stop(id, 0),
        node.try_remove(id),
        node.try_remove(id),
    );
    stopped.and(removed).and(again).unwrap();
}

async fn race_on_pod(node: &Node, pod: &str, any: &str) {
    let launch = async { node.try_start(&node.try_create(pod, sleeper("late")).await?).await };
    let (_, _, stopped, removed, again) = tokio::join!(
        launch,
        node.try_exec(any, &["true"], 0),
        node.try_stop_pod(pod),
        node.try_remove_pod(pod),
        node.try_remove_pod(pod),
    );
    stopped.and(removed).and(again).unwrap();
}

#[test]
fn random_calls_get_the_answers_and_leave_the_states_that_the_model_predicts() {
    story(async |node| {
        let (dice, unknown) = (Dice::new(3), vec!["0".repeat(64)]);
        let mut model = Model {
            pod_ids: unknown.clone(),
            container_ids: unknown,
            bystanders: sleepers(),
            ..Model::default()
        };
        for _ in 0..rounds(1_000, 20_000) {
            model.take_a_turn(node, &dice).await;
            model.assert_matches(node).await;
        }
    });
}
