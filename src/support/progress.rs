//! Tells the caller how far a run is, and times its phases.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use serde::Serialize;

/// How far a run has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// What is being done.
    pub phase: &'static str,
    /// Units of the phase's work that are done.
    pub done: u64,
    /// All its units, or zero if they are not counted.
    pub total: u64,
}

/// The wall time of one phase.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PhaseTime {
    /// What the phase does.
    pub name: &'static str,
    /// How long it took.
    pub seconds: f64,
}

/// The caller's callback. Any worker thread may call it.
pub(crate) type Observer<'a> = &'a (dyn Fn(Progress) + Sync);

/// Runs the phases of a job one after another, and collects their wall times.
pub(crate) struct Phases<'a> {
    observer: Observer<'a>,
    pub(crate) times: Vec<PhaseTime>,
}

/// The phase that is running, through which worker threads report their progress.
pub(crate) struct Phase<'a> {
    observer: Observer<'a>,
    name: &'static str,
    done: AtomicU64,
}

impl<'a> Phases<'a> {
    pub(crate) fn new(observer: Observer<'a>) -> Self {
        Self {
            observer,
            times: Vec::new(),
        }
    }

    /// Announces the phase `name` to the observer, does its `work`, and records how long that took.
    pub(crate) fn run<T>(&mut self, name: &'static str, work: impl FnOnce(&Phase) -> T) -> T {
        let start = Instant::now();
        let phase = Phase {
            observer: self.observer,
            name,
            done: AtomicU64::new(0),
        };
        phase.advance(0, 0);
        let result = work(&phase);
        self.times.push(PhaseTime {
            name,
            seconds: start.elapsed().as_secs_f64(),
        });
        result
    }
}

impl Phase<'_> {
    /// Reports that `units` more of the phase's `total` units of work are done.
    pub(crate) fn advance(&self, units: u64, total: u64) {
        let done = self.done.fetch_add(units, Relaxed) + units;
        (self.observer)(Progress {
            phase: self.name,
            done,
            total,
        });
    }
}
