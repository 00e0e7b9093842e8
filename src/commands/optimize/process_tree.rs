//! Signals a process and all its descendants, where they have no process group of their own. The
//! descendants are found through `/proc`.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

pub(super) struct ProcessTree {
    /// The processes found so far, each with its start time, which tells it from a later process
    /// that reuses the id. They must be remembered, because a process whose parent has died can no
    /// longer be recognised as a descendant.
    members: Vec<(Pid, u64)>,
}

impl ProcessTree {
    pub(super) fn of(head: Pid) -> Self {
        let members = Vec::from_iter(parent_and_start(head).map(|(_, start)| (head, start)));
        Self { members }
    }

    /// Whether any process that has been found so far is still running.
    pub(super) fn is_running(&self) -> bool {
        self.members.iter().any(is_alive)
    }

    /// Sends `signal` to every known process and to all their current descendants.
    pub(super) fn send(&mut self, signal: Signal) {
        self.members.retain(is_alive);
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|it| Pid::from_raw(it.file_name().to_str()?.parse().ok()?));
        let all = Vec::from_iter(pids.filter_map(|pid| Some((pid, parent_and_start(pid)?))));
        let mut next = 0;
        while let Some(&(member, _)) = self.members.get(next) {
            for &(pid, (parent, start)) in &all {
                if parent == member.as_raw_pid() && !self.members.contains(&(pid, start)) {
                    self.members.push((pid, start));
                }
            }
            // The process may have ended meanwhile.
            kill_process(member, signal).ok();
            next += 1;
        }
    }
}

fn is_alive(&(pid, start): &(Pid, u64)) -> bool {
    parent_and_start(pid).is_some_and(|it| it.1 == start)
}

/// Returns the parent's id and the start time, which are fields 4 and 22 of proc_pid_stat(5).
/// Returns `None` if the process is gone or a zombie.
fn parent_and_start(pid: Pid) -> Option<(i32, u64)> {
    let line = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    // The second field is the command's name in parentheses, and may itself hold spaces and
    // parentheses.
    let rest = str::from_utf8(line.rsplit(|&byte| byte == b')').next()?).ok()?;
    let mut fields = rest.split_whitespace();
    fields.next().filter(|&state| state != "Z")?;
    Some((fields.next()?.parse().ok()?, fields.nth(17)?.parse().ok()?))
}
