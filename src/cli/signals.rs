//! Delays a fatal signal, such as that of Ctrl-C, until the temporary files have been removed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

/// Runs `work`, during which a fatal signal only sets `stop`. `work` should then clean up and fail,
/// after which the process dies of that signal, as its parent expects.
pub(super) fn deferred<T>(stop: &Arc<AtomicBool>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let caught = Arc::new(AtomicUsize::new(0));
    for signal in fatal_signals() {
        signal_hook::flag::register_usize(signal, caught.clone(), signal as usize)?;
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let outcome = work();
    if let (Err(_), signal @ 1..) = (&outcome, caught.load(Ordering::SeqCst)) {
        signal_hook::low_level::emulate_default_handler(signal as i32)?;
    }
    outcome
}

/// The signals by which users end a run, less those that this process ignores, as under `nohup`.
fn fatal_signals() -> impl Iterator<Item = i32> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    let signals = [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter();
    signals.filter(move |signal| ignored.unwrap_or(0) >> (signal - 1) & 1 == 0)
}
