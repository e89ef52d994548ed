//! What runs: a container's first process, or a pod's shim, which stands in for the pause
//! container's. The shim lives in the pod's network namespace for as long as the pod does.

use std::time::Duration;

use anyhow::Result;
use davit_proto::containerd::{self as api, Any, Process, ProcessStatus, Timestamp};

use super::containers::{Entry, unknown};
use super::filter::Filter;
use super::wire::{self, Caller, Replies};
use super::{NAMESPACE, metrics};
use crate::fault::{Code, fault, require};
use crate::id::PodId;
use crate::node::{Container, State};
use crate::sandbox::Sample;

/// cAdvisor attends to no other new cgroup while it waits for an answer.
const START_PATIENCE: Duration = Duration::from_secs(5);

/// cAdvisor asks the moment a cgroup appears, so this covers a pod or a container in mid-start.
pub async fn get(mut caller: Caller) -> Result<Replies> {
    let api::GetTaskRequest { container_id: id, exec_id } = caller.request().await?;
    caller.require_namespace(Code::NotFound)?;
    require!(exec_id.is_empty(), NotFound, "davit does not show execs, such as {exec_id:?}");
    if let Some(Entry::Container(container)) = Entry::find(caller.node, &id) {
        return Ok(wire::item(&once_started(&container).await?));
    }
    let pod = PodId::parse(&id).ok_or_else(|| unknown(&id))?;
    let pid = caller.node.sandboxes.witness(&pod).await?.ok_or_else(|| unknown(&id))?;
    Ok(wire::item(&running(&id, pid)))
}

async fn once_started(container: &Container) -> Result<Process> {
    let id = &container.id;
    if container.may_be_starting() {
        let started =
            container.reaches(|state| matches!(state, State::Running(_) | State::Exited(_)));
        let _ = tokio::time::timeout(START_PATIENCE, started).await;
    }
    let state = container.state();
    if let Some(pid) = container.task.details(state.running()).pid {
        return Ok(running(id, pid));
    }
    let exit =
        state.exit().ok_or_else(|| fault!(NotFound, "container {id} has not been started"))?;
    Ok(Process {
        id: id.to_string(),
        pid: 0,
        status: ProcessStatus::Stopped.into(),
        exit_status: exit.code.cast_unsigned(),
        exited_at: Some(Timestamp::at(exit.finished_at)),
    })
}

fn running(id: &str, pid: i32) -> Process {
    let status = ProcessStatus::Running.into();
    Process { id: id.into(), pid: pid.cast_unsigned(), status, ..Default::default() }
}

/// Only those that run, since containerd's CRI deletes a task as it exits.
pub async fn list(mut caller: Caller) -> Result<Replies> {
    let (filter, all) = (caller.filter().await?, Entry::all(&caller));
    let tasks = wire::gather(move |add| {
        select(&all, &filter)
            .try_for_each(|(entry, pid)| add(wire::as_item(&running(entry.id(), pid))))
    });
    wire::whole(tasks.await?).await
}

pub async fn pids(mut caller: Caller) -> Result<Replies> {
    let id = caller.key().await?;
    caller.require_namespace(Code::NotFound)?;
    let entry = Entry::find(caller.node, &id).ok_or_else(|| unknown(&id))?;
    let pids = wire::gather(move |add| {
        let sample = sample_of(&entry)?.filter(|_| pid_of(&entry).is_some());
        let sample = sample.ok_or_else(|| fault!(NotFound, "container {id} is not running"))?;
        for pid in sample.pids().unwrap_or_default() {
            add(wire::as_item(&api::ProcessInfo { pid: pid.cast_unsigned() }))?;
        }
        sample.check()
    });
    wire::whole(pids.await?).await
}

pub async fn metrics(mut caller: Caller) -> Result<Replies> {
    let (filter, all) = (caller.filter().await?, Entry::all(&caller));
    let metrics = wire::gather(move |add| {
        for (entry, _) in select(&all, &filter) {
            let Some(sample) = sample_of(entry)? else { continue };
            let data = Any::pack("io.containerd.cgroups.v2.Metrics", &metrics::of(&sample));
            sample.check()?;
            let timestamp = Some(Timestamp::at(sample.timestamp));
            add(wire::as_item(&api::Metric {
                timestamp,
                id: entry.id().into(),
                data: Some(data),
            }))?;
        }
        Ok(())
    });
    wire::whole(metrics.await?).await
}

/// Those that run and pass the filter, with their pids.
fn select<'a>(all: &'a [Entry], filter: &Filter) -> impl Iterator<Item = (&'a Entry, i32)> {
    let passes = |entry: &&Entry| {
        filter.passes(&|field| match field {
            "id" => Some(entry.id()),
            "namespace" => Some(NAMESPACE),
            _ => None,
        })
    };
    all.iter().filter(passes).filter_map(|entry| Some((entry, pid_of(entry)?)))
}

fn pid_of(entry: &Entry) -> Option<i32> {
    match entry {
        Entry::Pod(pod) => pod.sandbox.details().pid.filter(|_| pod.is_ready()),
        Entry::Container(own) => own.task.details(own.state().running()).pid,
    }
}

/// Blocks.
fn sample_of(entry: &Entry) -> Result<Option<Sample>> {
    match entry {
        Entry::Pod(pod) => pod.sandbox.own_sample(),
        Entry::Container(container) => container.task.sample(),
    }
}
