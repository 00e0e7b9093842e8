//! Runs tasks in parallel within a budget of memory. A free worker takes the largest task that
//! fits, so that a long one does not start last.

use std::fs;
use std::sync::{Condvar, Mutex, PoisonError};

struct TaskQueue<T> {
    /// The tasks that have not started, each with the memory that it needs, in rising order of
    /// that.
    waiting: Vec<(u64, T)>,
    running: usize,
    /// The memory that the running tasks need together.
    used: u64,
}

/// Calls `work` on each task, and returns the results in no particular order. Each task comes with
/// the bytes of memory that it needs, and one that needs more than the `budget` runs alone. `work`
/// must not panic, or the other workers could wait for ever.
pub(super) fn run<T: Send, R: Send>(
    mut tasks: Vec<(u64, T)>,
    workers: usize,
    budget: u64,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    tasks.sort_by_key(|task| task.0);
    let workers = workers.min(tasks.len());
    let queue = Mutex::new(TaskQueue {
        waiting: tasks,
        running: 0,
        used: 0,
    });
    let freed = Condvar::new();
    let lock = || queue.lock().unwrap_or_else(PoisonError::into_inner);
    let take = || {
        let mut queue = lock();
        while !queue.waiting.is_empty() {
            let room = match queue.running {
                0 => u64::MAX,
                _ => budget.saturating_sub(queue.used),
            };
            let fitting = queue.waiting.partition_point(|task| task.0 <= room);
            if let Some(index) = fitting.checked_sub(1) {
                let task = queue.waiting.remove(index);
                queue.running += 1;
                queue.used += task.0;
                return Some(task);
            }
            queue = freed.wait(queue).unwrap_or_else(PoisonError::into_inner);
        }
        None
    };
    let results = Mutex::new(Vec::new());
    let worker = || {
        while let Some((memory, task)) = take() {
            let result = work(task);
            (results.lock().unwrap_or_else(PoisonError::into_inner)).push(result);
            let mut queue = lock();
            queue.running -= 1;
            queue.used -= memory;
            freed.notify_all();
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..workers {
            // If a thread cannot be started, the others still get the work done.
            std::thread::Builder::new().spawn_scoped(scope, worker).ok();
        }
        worker();
    });
    results.into_inner().unwrap_or_else(PoisonError::into_inner)
}

/// Half of the memory that is available, to the machine or to the container.
pub(super) fn default_budget() -> u64 {
    let number = |text: &str| text.split_whitespace().next()?.parse::<u64>().ok();
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let machine = (read("/proc/meminfo").split_once("MemAvailable:"))
        .and_then(|(_, rest)| Some(number(rest)? << 10));
    let container = number(&read("/sys/fs/cgroup/memory.max"));
    (machine.into_iter().chain(container).min()).unwrap_or(4 << 30) / 2
}

#[test]
fn tasks_overlap_only_within_the_budget() {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
    let used = AtomicU64::new(0);
    let pair = std::sync::Barrier::new(2);
    let tasks = [30, 5, 7, 9, 5, 8].map(|memory| (memory, memory));
    let mut seen = run(tasks.into(), 4, 10, |memory| {
        let total = used.fetch_add(memory, SeqCst) + memory;
        // This would hang if the two that fit together did not run together.
        if memory == 5 {
            pair.wait();
        }
        std::thread::sleep(std::time::Duration::from_millis(5));
        used.fetch_sub(memory, SeqCst);
        (memory, total)
    });
    seen.sort_unstable();
    assert_eq!(seen, [(5, 5), (5, 10), (7, 7), (8, 8), (9, 9), (30, 30)]);
}
