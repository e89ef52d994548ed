//! Steps that begin and end at another's word, such as a pull's layers and CNI's plugins.

use davit_linux::clock;

use super::{Step, Tracer, excerpt};
use crate::task::lock;

/// A step in flight. Dropping it ends it as cut short.
pub struct Span {
    tracer: Tracer,
    serial: u64,
}

impl Tracer {
    pub fn span(&self, name: &str) -> Span {
        Span { serial: self.begin(excerpt(name).into()), tracer: self.clone() }
    }

    /// A step that another program began a while ago.
    pub fn span_since(&self, name: &str, began: i64) -> Span {
        let span = self.span(name);
        span.change(|step| step.began = began);
        span
    }

    /// Notes the failure of work that began at `since`, unless one of its steps has.
    pub fn refusal(&self, name: &str, since: i64, error: &anyhow::Error) {
        let message = davit_linux::error::describe(error);
        let tells = |step: &Step| step.error.as_ref().is_some_and(|own| message.contains(own));
        if !lock(&self.trace.steps).iter().any(|step| step.began >= since && tells(step)) {
            self.span(name).end(Some(&message));
        }
    }

    /// A part that another program did, and has told of since.
    pub fn past_part(&self, name: &str, began: i64, ended: i64, error: Option<&str>) {
        self.part(name).change(|step| {
            (step.began, step.ended, step.error) = (began, Some(ended), error.map(excerpt));
        });
    }

    /// A part of the step that is in flight.
    pub fn part(&self, name: &str) -> Span {
        let span = self.span(name);
        span.change(|step| step.is_part = true);
        span
    }
}

impl Span {
    /// For a step that has only waited so far.
    pub fn begin_again(&self, name: &str) {
        self.change(|step| (step.name, step.began) = (excerpt(name).into(), clock::now()));
    }

    pub fn end(&self, error: Option<&str>) {
        self.change(|step| (step.ended, step.error) = (Some(clock::now()), error.map(excerpt)));
    }

    /// What it changed, which may be known only after its end.
    pub fn note(&self, changed: &[String]) {
        self.with_step(|step| step.changed = excerpt(&changed.join(", ")).into());
    }

    fn change(&self, change: impl FnOnce(&mut Step)) {
        self.with_step(|step| {
            if step.ended.is_none() {
                change(step);
            }
        });
    }

    fn with_step(&self, change: impl FnOnce(&mut Step)) {
        lock(&self.tracer.trace.steps)
            .iter_mut()
            .rfind(|step| step.serial == self.serial)
            .map(change);
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        self.end(Some("cut short"));
    }
}
